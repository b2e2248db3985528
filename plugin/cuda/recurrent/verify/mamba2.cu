#include "cuda/recurrent/verify/mamba2.h"
#include "cuda/runtime/activation.cuh"
#include "cuda/runtime/rows.cuh"

namespace spillway::cuda {
namespace {

using Half = __nv_bfloat16;

constexpr int kHeadSize = Mamba2::kHeadSize, kStateSize = Mamba2::kStateSize, kTaps = Mamba2::kTaps;
constexpr int kHistory = kTaps - 1;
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

// A block holds 32 columns of a head's state in registers, and each of its warps one part of their rows.
// The operator's contract fixes the number of parts, and the order of the readout's sums.
template <int kParts>
__global__ void __launch_bounds__(kParts* kWarp) scan_kernel(const __grid_constant__ Mamba2 p) {
  constexpr int kThreads = kParts * kWarp, kHeld = kStateSize / kParts, kOwn = kRound / kParts;
  constexpr int kKeys = 2 * kStateSize / kThreads;  // of B and C, for each thread and token
  __shared__ __align__(16) float keys[kRound][2 * kStateSize];
  __shared__ float impulses[kRound][kWarp], decays[kRound], sums[kRound][kParts][kWarp];
  const int head = blockIdx.y, part = threadIdx.x / kWarp, lane = threadIdx.x % kWarp;
  const int group = head / (p.heads / p.groups), feature = head * kHeadSize + blockIdx.x * kWarp + lane;
  const auto state_at = [&](int64_t slot) {
    return ((slot * p.heads + head) * kStateSize + part * kHeld) * kHeadSize + feature % kHeadSize;
  };

  // A round's operands wait in registers during the previous one. Each warp has its own tokens of x.
  Half next_keys[kRound][kKeys] = {}, next_x[kOwn] = {}, next_steps[kOwn] = {};
  const auto fetch = [&](int64_t first) {
    const Half* convolved = static_cast<const Half*>(p.convolved) + first * p.channels();
    for (int t = 0; t < kRound; ++t) {
      for (int i = 0; i < kKeys; ++i) {
        const int key = i * kThreads + threadIdx.x;
        const int channel = p.inner() + (key / kStateSize * p.groups + group) * kStateSize + key % kStateSize;
        if (first + t < p.tokens) next_keys[t][i] = convolved[t * p.channels() + channel];
      }
    }
    for (int i = 0; i < kOwn; ++i) {
      const int t = i * kParts + part;
      if (first + t >= p.tokens) break;
      next_x[i] = convolved[t * p.channels() + feature];
      next_steps[i] = static_cast<const Half*>(p.projection)[(first + t + 1) * p.width() - p.heads + head];
    }
  };
  await_previous();

  const int slot = *p.slot;
  const float step_bias = p.step_bias[head], rate = p.rate[head], skip = p.skip[head];
  fetch(0);
  float state[kHeld];
#pragma unroll
  for (int n = 0; n < kHeld; ++n) {
    state[n] = slot >= 0 && slot < p.slots ? p.state[state_at(slot) + n * kHeadSize] : NAN;
  }

  for (int first = 0; first < p.tokens; first += kRound) {
    float x[kOwn];
    for (int t = 0; t < kRound; ++t) {
      for (int i = 0; i < kKeys; ++i) keys[t][i * kThreads + threadIdx.x] = next_keys[t][i];
    }
    for (int i = 0; i < kOwn; ++i) {
      const float raw = float(next_steps[i]) + step_bias, soft = raw > 20 ? raw : log1pf(expf(raw));
      const float step = soft < p.least_step || isnan(p.least_step) ? p.least_step : soft;
      x[i] = next_x[i];
      impulses[i * kParts + part][lane] = step * x[i];
      if (lane == 0) decays[i * kParts + part] = expf(rate * step);
    }
    __syncthreads();
    fetch(first + kRound);

#pragma unroll 1
    for (int t = 0; t < min(kRound, p.tokens - first); ++t) {
      const float impulse = impulses[t][lane], decay = decays[t];
      float sum = 0;
#pragma unroll
      for (int n = 0; n < kHeld; n += 4) {
        const auto b = load_vector<4>(keys[t] + part * kHeld + n);
        const auto c = load_vector<4>(keys[t] + kStateSize + part * kHeld + n);
        for (int i = 0; i < 4; ++i) {
          state[n + i] = fmaf(decay, state[n + i], impulse * b.at[i]);
          sum = fmaf(c.at[i], state[n + i], sum);
        }
      }
      sums[t][part][lane] = sum;
      if (const int snapshot = first + t - (p.tokens - p.kept()); snapshot >= 0) {
#pragma unroll
        for (int n = 0; n < kHeld; ++n) p.states[state_at(snapshot) + n * kHeadSize] = state[n];
      }
    }
    __syncthreads();
    for (int i = 0; i < kOwn; ++i) {
      const int t = i * kParts + part;
      if (first + t >= p.tokens) break;
      float total = __fmul_rn(skip, x[i]);
      for (int other = 0; other < kParts; ++other) total += sums[t][other][lane];
      p.readout[int64_t{first + t} * p.inner() + feature] = total;
    }
  }
}

// A row is one group of one token.
__global__ void __launch_bounds__(kMaxRowThreads) normalize_kernel(const __grid_constant__ Mamba2 p) {
  const int width = p.inner() / p.groups, token = blockIdx.x / p.groups,
            start = blockIdx.x % p.groups * width;
  const Half* gate = static_cast<const Half*>(p.projection) + int64_t{token} * p.width() + start;
  const int64_t origin = int64_t{token} * p.inner() + start;
  const auto gated = [&](int column) { return p.readout[origin + column] * silu(gate[column]); };
  await_previous();
  float scale = p.scale[start + threadIdx.x], value = gated(threadIdx.x), squares = value * value;
  for (int column = threadIdx.x + blockDim.x; column < width; column += blockDim.x) {
    squares += gated(column) * gated(column);
  }
  const float factor = rsqrtf(row_sum(squares) / width + p.epsilon);
  for (int column = threadIdx.x; column < width; column += blockDim.x) {
    if (column != threadIdx.x) scale = p.scale[start + column], value = gated(column);
    static_cast<Half*>(p.output)[origin + column] = value * factor * scale;
  }
}

}  // namespace

void mix_mamba2(const Mamba2& p, Stream stream) {
  constexpr int kThreads = 128;
  launch(convolve_kernel, {dim3(ceil_div(p.tokens, kRound), ceil_div(p.channels(), kThreads)), kThreads},
         stream, p);
  const bool lone = p.tokens == 1 && p.slots == 1;
  launch(lone ? scan_kernel<2> : scan_kernel<4>, {dim3(kHeadSize / kWarp, p.heads), (lone ? 2 : 4) * kWarp},
         stream, p);
  static_assert(kHeadSize > kWarp && kHeadSize % kWarp == 0);  // a row has a block, and no idle thread
  launch(normalize_kernel, threads_per_row(int64_t{p.tokens} * p.groups, p.inner() / p.groups), stream, p);
}

}  // namespace spillway::cuda
