#include "cuda/recurrent/recurrence.h"
#include "cuda/recurrent/verify/mamba2.h"
#include "cuda/runtime/activation.cuh"
#include "cuda/runtime/rows.cuh"

namespace spillway::cuda {
namespace {

using Half = __nv_bfloat16;

constexpr int kTaps = Mamba2::kTaps, kHistory = kTaps - 1;
constexpr int kRound = 8;  // tokens that are loaded at once
static_assert(kRound >= kHistory);

__device__ float silu(float x) { return x * precise_sigmoid(x); }

// A thread takes one channel of a round. Those of the first round alone read the history, so they write it.
__global__ void convolve_kernel(const __grid_constant__ Mamba2 p) {
  const int channels = p.channels(), channel = blockIdx.y * blockDim.x + threadIdx.x;
  const int first = blockIdx.x * kRound;
  await_previous();
  if (channel >= channels) return;

  const Half* input = static_cast<const Half*>(p.projection) + p.inner() + channel;
  const int slot = *p.slot;
  Half window[kHistory + kRound];
  for (int i = 0; i < kHistory + kRound; ++i) {
    const int64_t token = first + i - kHistory;
    window[i] = token >= 0 && token < p.tokens ? input[token * p.width()] : Half{};
  }
  float taps[kTaps], bias = static_cast<const Half*>(p.bias)[channel];
  for (int i = 0; i < kTaps; ++i) taps[i] = static_cast<const Half*>(p.taps)[channel * kTaps + i];
  const bool valid = slot >= 0 && slot < p.slots;
  const auto history_at = [&](int64_t index) { return (index * channels + channel) * kHistory; };
  if (valid && first == 0) {
    for (int i = 0; i < kHistory; ++i) window[i] = static_cast<const Half*>(p.history)[history_at(slot) + i];
  }

  for (int i = 0; i < kRound; ++i) {
    if (first + i >= p.tokens) break;
    float sum = valid ? bias : NAN;
    for (int j = 0; j < kTaps; ++j) sum += taps[j] * float(window[i + j]);
    static_cast<Half*>(p.convolved)[int64_t{first + i} * channels + channel] = silu(sum);
  }
  if (first > 0) return;
  for (int index = 0; index < p.kept(); ++index) {
    for (int i = 0; i < kHistory; ++i) {
      const int64_t token = p.tokens - p.kept() + index + 1 - kHistory + i;
      const Half value = token >= 0 ? input[token * p.width()] : token == -1 ? window[2] : window[1];
      static_cast<Half*>(p.histories)[history_at(index) + i] = valid ? value : Half(NAN);
    }
  }
}

// Copies the snapshot that the tokens start from, which only the device knows.
__global__ void choose_state_kernel(const __grid_constant__ Mamba2 p, float* to) {
  const int64_t item = thread_item();
  await_previous();
  const int slot = *p.slot;
  if (item < p.state_floats())
    to[item] = slot >= 0 && slot < p.slots ? p.state[slot * p.state_floats() + item] : NAN;
}

Recurrence recurrence_of(const Mamba2& p, float* past) {
  const auto operand = [&](int column, int heads) {
    return Recurrence::Operand{static_cast<const Half*>(p.convolved) + column, heads, p.channels()};
  };
  return {.sequences = {.count = 1, .length = p.tokens, .tokens = p.tokens},
          .query = operand(p.inner() + p.groups * p.state_size, p.groups),
          .key = operand(p.inner(), p.groups),
          .value = operand(0, p.heads),
          .key_size = p.state_size,
          .value_size = p.head_size,
          .type = DType::bf16,
          .scale = 1,
          .gates = {.decay = static_cast<const Half*>(p.projection) + p.width() - p.heads,
                    .type = DType::bf16,
                    .decay_stride = p.width()},
          .steps = {p.rate, p.step_bias, p.skip, p.least_step},
          .past = {past, DType::f32, true},
          .present = {p.states + (p.kept() - 1) * p.state_floats(), DType::f32, true},
          .earlier_states = p.kept() - 1,
          .output = p.readout,
          .float_output = true};
}

// A row is one group of one token.
__global__ void __launch_bounds__(kMaxRowThreads) normalize_kernel(const __grid_constant__ Mamba2 p) {
  const int64_t token = thread_row() / p.groups;
  const int size = p.inner() / p.groups, start = thread_row() % p.groups * size;
  const int end =
      token < p.tokens ? size : 0;  // rows may share a warp, whose lanes must all take part in the sum
  const Half* gate = static_cast<const Half*>(p.projection) + token * p.width() + start;
  const int64_t origin = token * p.inner() + start;
  const auto gated = [&](int column) { return p.readout[origin + column] * silu(gate[column]); };
  await_previous();
  float squares = 0;
  for (int column = threadIdx.x; column < end; column += blockDim.x) squares += gated(column) * gated(column);
  const float factor = rsqrtf(row_sum(squares) / size + p.epsilon);
  for (int column = threadIdx.x; column < end; column += blockDim.x)
    static_cast<Half*>(p.output)[origin + column] = gated(column) * factor * p.scale[start + column];
}

}  // namespace

void mix_mamba2(const Mamba2& p, const Scratch& scratch, Stream stream) {
  constexpr int kThreads = 128;
  auto* const past = static_cast<float*>(scratch(p.state_floats() * sizeof(float)));
  launch(choose_state_kernel, thread_per_item(p.state_floats()), stream, p, past);
  launch(convolve_kernel, {dim3(ceil_div(p.tokens, kRound), ceil_div(p.channels(), kThreads)), kThreads},
         stream, p);
  const Recurrence recurrence = recurrence_of(p, past);
  const int64_t bytes = workspace_bytes(recurrence);
  recur(recurrence, bytes > 0 ? scratch(bytes) : nullptr, stream);
  launch(normalize_kernel, threads_per_row(int64_t{p.tokens} * p.groups, p.inner() / p.groups), stream, p);
}

}  // namespace spillway::cuda
