// A sequence's lead is the tokens that read the past state, and all those of a decode step. One block does
// the lead of 32 channels and then replaces their state, so that may happen in place. A second kernel does
// the rest.
#include "cuda/recurrent/causal_conv.h"
#include "cuda/recurrent/sequences.cuh"
#include "cuda/runtime/vector.cuh"

namespace spillway::cuda {
namespace {

constexpr int kWarps = kMaxSpeculation, kThreads = kWarps * kWarp;
constexpr int kItems = 16;  // tokens that a thread computes at once, past the lead
constexpr int kTaps = 4;    // whose loads are in flight together

SPILLWAY_SHARED int lead_of(const CausalConv& p) {
  const int reach = (p.taps - 1) * p.dilation;
  return reach > kWarps ? reach : kWarps;
}

// The tokens and channels of a block past the lead. Lanes run along whichever axis is contiguous.
SPILLWAY_SHARED int piece_size(const CausalConv& p) { return kItems * (p.channels_last ? kWarps : kWarp); }
SPILLWAY_SHARED int piece_width(const CausalConv& p) { return p.channels_last ? kWarp : kWarps; }

__device__ __forceinline__ float silu(float x) { return __fdividef(x, 1 + __expf(-x)); }

// One channel of one sequence.
template <class T>
struct Line {
  const CausalConv& p;
  TokenRange range;
  int channel, input_step, output_step, weight_step;
  const T *input, *weight;
  T* output;

  __device__ Line(const CausalConv& problem, TokenRange tokens, int index)
      : p(problem),
        range(tokens),
        channel(index),
        input_step(p.channels_last ? p.input_stride : 1),
        output_step(p.channels_last ? p.channels : 1),
        weight_step(p.slots.data ? p.channels : 1) {
    const int64_t start = range.start, offset = p.channels_last ? channel : int64_t{channel} * range.length;
    input = static_cast<const T*>(p.input) + start * p.input_stride + offset;
    output = static_cast<T*>(p.output) + start * p.channels + offset;
    weight = static_cast<const T*>(p.weight) + int64_t{channel} * (p.slots.data ? 1 : p.taps);
  }

  __device__ T bias() const { return p.bias ? static_cast<const T*>(p.bias)[channel] : T{}; }

  __device__ T with_dynamic_taps(int position, float previous, float current) const {
    const auto add = [](float a, float b) { return float(T(__fadd_rn(a, b))); };
    const auto times = [](float a, float b) { return float(T(__fmul_rn(a, b))); };
    const int64_t token = range.start + position;
    const T* const deltas =
        static_cast<const T*>(p.dynamic.deltas) + token * p.dynamic.stride + channel / p.dynamic.group_size;
    const float earlier = times(add(weight[0], deltas[p.dynamic.groups]), previous);
    return add(times(add(weight[1], deltas[0]), current),
               times(earlier, static_cast<const T*>(p.dynamic.mask)[token]));
  }
};

// `State` is the type in which the past inputs are kept.
template <class T, class State>
__global__ void __launch_bounds__(kThreads) lead_kernel(const CausalConv p) {
  const int sequence = blockIdx.y, channel = blockIdx.x * kWarp + threadIdx.x % kWarp;
  const int warp = threadIdx.x / kWarp, step = p.state_channels_last ? p.channels : 1;
  const bool active = channel < p.channels;
  const Slot slot(p.slots, sequence);
  const int64_t slice = int64_t{p.channels} * p.history;
  const int64_t origin = (p.slots.data ? slot.origin : sequence * slice) +
                         (p.state_channels_last ? channel : int64_t{channel} * p.history);
  // Recorded inputs follow the history, so replaying them only moves its end.
  const State* const past_end =
      static_cast<const State*>(p.past) + origin + int64_t{p.history + slot.replays} * step;
  if (active && warp < p.taps)
    prefetch(static_cast<const T*>(p.weight) +
             (p.slots.data ? warp * p.channels + channel : int64_t{channel} * p.taps));
  if (active && p.past && warp < p.history) prefetch(past_end - (1 + warp) * step);
  if (active && p.bias && warp == 0) prefetch(static_cast<const T*>(p.bias) + channel);
  if (!p.slots.data) await_previous();  // with slots, no kernel of the run writes the lengths

  const Line<T> line(p, tokens_of(p.sequences, sequence), channel);
  const int length = line.range.length;
  const bool is_served = !p.slots.data || slot.serves(length, p.sequences.fault);
  await_previous();
  if (!is_served) return;
  const auto sample = [&](int position) {
    if constexpr (!std::is_same_v<T, State>) {
      return position < 0 ? T(past_end[int64_t{position} * step])
                          : line.input[int64_t{position} * line.input_step];
    } else {
      const T* const at = (position < 0 ? past_end : line.input) +
                          int64_t{position} * (position < 0 ? step : line.input_step);
      return position >= 0 || p.past ? *at : T{};
    }
  };
  for (int position = warp; active && position < min(length, lead_of(p)); position += kWarps) {
    T& output = line.output[int64_t{position} * line.output_step];
    if (p.dynamic.deltas) {
      output = line.with_dynamic_taps(position, sample(position - 1), sample(position));
      continue;
    }
    const T bias = line.bias();
    float sum = 0;
#pragma unroll 1
    for (int first = 0; first < p.taps; first += kTaps) {
      T weights[kTaps] = {}, samples[kTaps] = {};
      for (int i = 0; i < kTaps; ++i) {
        if (first + i >= p.taps) continue;
        weights[i] = line.weight[(first + i) * line.weight_step];
        samples[i] = sample(position - (p.taps - 1 - first - i) * p.dilation);
      }
      for (int i = 0; i < kTaps; ++i) sum += float(weights[i]) * float(samples[i]);
    }
    sum += float(bias);
    output = p.silu ? silu(sum) : sum;
  }

  if (active && p.capture && warp < p.capacity) {
    const int count = p.capture_counts ? min(p.capture_counts[sequence], length) : length;
    static_cast<T*>(p.capture)[int64_t{sequence * p.capacity + warp} * p.channels + channel] =
        warp < count ? sample(warp) : T{};
  }

  // Entries only move towards the front, and the state that `past` may share comes last.
  const int kept = p.history + (slot.tentative ? length : 0);
  for (int later = min(p.earlier_states, max(length - 1, 0)); later >= 0; --later) {
    State* const present = static_cast<State*>(p.present) + origin - later * slice * p.sequences.count;
#pragma unroll 1
    for (int first = 0; first < kept; first += kWarps) {
      const int entry = first + warp;
      const bool moves = active && entry < kept;
      const T value = moves ? sample(length - later - kept + entry) : T{};
      __syncthreads();
      if (moves) present[int64_t{entry} * step] = value;
    }
  }
}

// The first `count` of kCount tokens, `step` apart.
template <int kCount, class T>
__device__ __forceinline__ void convolve_items(const Line<T>& line, int first, int step, int count) {
  const CausalConv& p = line.p;
  const int input_step = step * line.input_step, output_step = step * line.output_step;
  const float bias = line.bias();
  float sums[kCount];
  for (float& sum : sums) sum = bias;
#pragma unroll 1
  for (int tap = 0; tap < p.taps; ++tap) {
    const T* const input = line.input + int64_t{first - (p.taps - 1 - tap) * p.dilation} * line.input_step;
    const float weight = line.weight[tap * line.weight_step];
    T samples[kCount] = {};
    for (int i = 0; i < kCount; ++i) {
      if (i < count) samples[i] = input[i * input_step];
    }
    for (int i = 0; i < kCount; ++i) sums[i] += weight * float(samples[i]);
  }
  if (p.silu) {
    for (float& sum : sums) sum = silu(sum);
  }
  T* const output = line.output + int64_t{first} * line.output_step;
  for (int i = 0; i < kCount; ++i) {
    if (i < count) output[i * output_step] = sums[i];
  }
}

// Each piece has `groups` blocks, side by side along the channels.
template <class T>
__global__ void __launch_bounds__(kThreads, 4) rest_kernel(const CausalConv p, unsigned groups) {
  const int warp = threadIdx.x / kWarp, lane = threadIdx.x % kWarp;
  const int channel = blockIdx.x % groups * piece_width(p) + (p.channels_last ? lane : warp);
  await_previous();
  const Piece piece = find_piece(p.sequences, blockIdx.x / groups, piece_size(p));
  const int first = lead_of(p) + piece.offset + (p.channels_last ? warp * kItems : lane);
  const int step = p.channels_last ? 1 : kWarp, left = piece.sequence.length - first;
  if (left <= 0 || channel >= p.channels) return;
  const int count = min(p.channels_last ? left : ceil_div(left, kWarp), kItems);
  const Line<T> line(p, piece.sequence, channel);
  if (p.dynamic.deltas) {
#pragma unroll 1
    for (int position = first; position < first + count; ++position) {
      const T* const input = line.input + int64_t{position} * line.input_step;
      line.output[int64_t{position} * line.output_step] =
          line.with_dynamic_taps(position, input[-line.input_step], *input);
    }
  } else if (count == kItems) {
    convolve_items<kItems>(line, first, step, kItems);
  } else {
    constexpr int kFew = 4;
#pragma unroll 1
    for (int done = 0; done < count; done += kFew)
      convolve_items<kFew>(line, first + done * step, step, count - done);
  }
}

}  // namespace

void convolve(const CausalConv& p, Stream stream) {
  const Sequences& all = p.sequences;
  const int longest = all.starts ? all.tokens : all.length, groups = ceil_div(p.channels, piece_width(p));
  const int64_t pieces = longest > lead_of(p) ? count_pieces(all, piece_size(p)) : 0;
  const int blocks = narrow<int>(pieces * groups, "the number of thread blocks");
  visit_float(p.type, [&]<class T>(T) {
    launch(p.slots.data ? lead_kernel<T, float> : lead_kernel<T, T>,
           {dim3(ceil_div(p.channels, kWarp), all.count), kThreads}, stream, p);
    launch(rest_kernel<T>, {dim3(blocks), kThreads}, stream, p, groups);
  });
}

void run(const SlotConv& p, Stream stream) {
  convolve({.sequences = sequences_of(p.batch),
            .type = p.type,
            .channels = p.channels,
            .taps = p.taps,
            .dilation = p.dilation,
            .silu = p.silu,
            .channels_last = true,
            .input_stride = p.input.row_step,
            .input = p.input.data,
            .output = p.output,
            .weight = p.weight,
            .bias = p.bias,
            .state_channels_last = true,
            .history = p.history(),
            .past = p.slots.data,
            .present = p.slots.data,
            .slots = p.slots},
           stream);
}

}  // namespace spillway::cuda
