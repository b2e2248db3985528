// The recurrence token by token, with the state in registers. It serves decode, and whatever has no chunks.
//
// For each token:  S = decay S;  delta = beta (value - S' key);  S += key delta';  output = S' query.
// A block has 32 columns of one head's S, and eight lanes share the keys of a column. Tokens come in rounds
// of eight: each warp stages one in shared memory, and then all threads apply them in order.
#include "cuda/recurrent/parts.cuh"
#include "cuda/runtime/vector.cuh"

namespace spillway::cuda::recurrence {
namespace {

constexpr int kLanes = 8;  // that share a column. Lane l holds keys 4l to 4l + 3 of every 32: a quad.
constexpr int kThreads = kSlab * kLanes;
constexpr int kRound = kThreads / kWarp;  // tokens that are staged at once, each by one warp
static_assert(kSlab == kWarp && kRound == kLanes && kRound >= kMaxSpeculation);

using Quad = Vector<float, 4>;

template <int kQuads>
struct Staging {
  struct {
    Quad query[kQuads][kLanes], key[kQuads][kLanes], decays[kQuads][kLanes];
    float value[kSlab], decay, beta, query_key;
  } tokens[kRound];
  Quad turned[kSlab][kQuads * kLanes + 1];
};

// A thread's part of the state.
template <int kQuads>
struct Column {
  Quad quads[kQuads]{};

  // To keep accesses to a key-major state coalesced, threads swap their roles of lane and column for them.
  struct Role {
    int lane, column;

    __device__ explicit Role(bool key_major)
        : lane(key_major ? threadIdx.x / kSlab : threadIdx.x % kLanes),
          column(key_major ? threadIdx.x % kSlab : threadIdx.x / kLanes) {}
  };

  __device__ void turn(Staging<kQuads>& shared, Role from, Role to) {
    for (int i = 0; i < kQuads; ++i) shared.turned[from.column][i * kLanes + from.lane] = quads[i];
    __syncthreads();
    for (int i = 0; i < kQuads; ++i) quads[i] = shared.turned[to.column][i * kLanes + to.lane];
  }

  // Calls `move(registers, memory)` for each whole quad, or else each element, that the state has.
  template <class Move>
  __device__ void visit(const Recurrence& p, Recurrence::State state, int64_t origin, Move move) {
    const Role role(state.key_major);
    const int column = blockIdx.x * kSlab + role.column, keys = p.key_size - 4 * role.lane;
    if (!state.data || column >= p.value_size) return;
    origin += state_offset(p, state.key_major, 4 * role.lane, column);
    const auto elements = [&]<class Stored>(Stored* data) {
      const int step = state.key_major ? p.value_size : 1;
      Stored held[kQuads][4];  // converted apart from the moves, so that no load waits for another
      for (int i = 0; i < kQuads; ++i) {
        for (int j = 0; j < 4; ++j) {
          held[i][j] = quads[i].at[j];
          if (i * kWarp + j < keys) move(held[i][j], data[(i * kWarp + j) * step]);
        }
      }
      for (int i = 0; i < 4 * kQuads; ++i) quads[i / 4].at[i % 4] = held[i / 4][i % 4];
    };
    if (state.type != DType::f32 || state.key_major || p.key_size % 4 != 0 || !vector_aligned(state.data)) {
      return visit_state_type(state, origin, elements);
    }
    Quad* const stored = reinterpret_cast<Quad*>(static_cast<float*>(state.data) + origin);
    for (int i = 0; i < kQuads; ++i) {
      if (i * kWarp < keys) move(quads[i], stored[i * kLanes]);
    }
  }

  __device__ float dot(const Quad (&vector)[kQuads]) const {
    float sums[4] = {};
    for (int i = 0; i < kQuads; ++i) {
      for (int j = 0; j < 4; ++j) sums[j] += quads[i].at[j] * vector[i].at[j];
    }
    float sum = (sums[0] + sums[1]) + (sums[2] + sums[3]);
    for (int step = kLanes / 2; step > 0; step /= 2) sum += __shfl_xor_sync(kAllLanes, sum, step);
    return sum;
  }
};

// A lane's part of one token as it lies in memory. Nothing waits for these loads until the token is staged.
template <class T, int kQuads>
struct RawToken {
  T query[kQuads]{}, key[kQuads]{}, value{};
  T narrow_gates[kQuads + 1]{};  // decays, then beta; only the array of the gates' type is loaded
  float wide_gates[kQuads + 1]{};

  __device__ void load(const Recurrence& p, const Heads& heads, int token) {
    const int lane = threadIdx.x % kWarp, column = blockIdx.x * kSlab + lane, keys = p.key_size - lane;
    const T* const queries = row_of<T>(p.query, token, heads.query, p.key_size) + lane;
    const T* const key_row = row_of<T>(p.key, token, heads.key, p.key_size) + lane;
    for (int i = 0; i < kQuads; ++i) {
      if (i * kWarp < keys) query[i] = queries[i * kWarp], key[i] = key_row[i * kWarp];
    }
    if (column < p.value_size) value = row_of<T>(p.value, token, heads.value, p.value_size)[column];
    const auto load_gates = [&]<class G>(G(&gates)[kQuads + 1]) {
      const G* const decay = static_cast<const G*>(p.gates.decay);
      const int64_t row = int64_t{token} * p.value.heads + heads.value;
      if (p.gates.decay_by_key) {
        for (int i = 0; i < kQuads; ++i) {
          if (i * kWarp < keys) gates[i] = decay[row * p.key_size + lane + i * kWarp];
        }
      } else if (decay) {
        gates[0] = decay[decay_index(p, token, heads.value)];
      }
      if (p.gates.beta)
        gates[kQuads] = static_cast<const G*>(p.gates.beta)[beta_index(p, token, heads.value)];
    };
    p.gates.type == DType::f32 ? load_gates(wide_gates) : load_gates(narrow_gates);
  }

  __device__ float gate(const Recurrence& p, int i) const {
    return p.gates.type == DType::f32 ? wide_gates[i] : float(narrow_gates[i]);
  }
};

template <class T, int kQuads>
__global__ void __launch_bounds__(kThreads) stepwise_kernel(const Recurrence p, int begin, int end) {
  extern __shared__ Quad memory[];
  auto& shared = *reinterpret_cast<Staging<kQuads>*>(memory);
  using Role = typename Column<kQuads>::Role;
  const Role role(false), turned_role(true);
  const Heads heads(p);
  const int warp = threadIdx.x / kWarp, lane = threadIdx.x % kWarp, column = blockIdx.x * kSlab + role.column;
  const int64_t origin = state_origin(p, heads.value);
  const bool writes = role.lane == 0 && column < p.value_size;

  if (const int element = (blockIdx.x * kThreads + threadIdx.x) * (kQuads * 4);
      p.past.data && element < p.key_size * p.value_size) {
    prefetch(static_cast<uint8_t*>(p.past.data) + (origin + element) * (p.past.type == DType::f32 ? 4 : 2));
  }
  // With slots, no kernel of the run writes the lengths or the constants, so they can be read early.
  if (!p.slots.data) await_previous();
  const TokenRange range = tokens_of(p.sequences, blockIdx.z);
  if (!takes(p, range.length)) return await_previous();
  end = min(end, range.length);
  float a_log = 0, bias[kQuads] = {};
  if (p.gates.activation != p.gates.none) {
    a_log = p.gates.a_log[heads.value];
    for (int i = 0; i < kQuads; ++i) {
      const int key = min(i * kWarp + lane, p.key_size - 1);
      bias[i] = p.gates.bias[p.gates.bias_by_key ? heads.value * p.key_size + key : heads.value];
    }
  }
  const HeadSteps steps(p, heads.value);
  const int captured = p.capture.counts ? min(p.capture.counts[blockIdx.z], p.capture.capacity) : 0;
  const Captured updates(p);
  await_previous();

  // 1. The first round's tokens and the state load together.
  RawToken<T, kQuads> raw;
  if (begin + warp < end) raw.load(p, heads, range.start + begin + warp);
  Column<kQuads> state;
  state.visit(p, p.past, origin, [](auto& own, const auto& stored) { own = stored; });
  if (p.past.key_major) state.turn(shared, turned_role, role);

  // `earlier` counts tokens back from the last.
  const auto store_state = [&](int earlier) {
    if (!heads.owns_state) return;
    Column<kQuads> copy = state;
    if (p.present.key_major) {
      __syncthreads();
      copy.turn(shared, role, turned_role);
    }
    copy.visit(p, p.present, origin - earlier * p.state_elements(),
               [](const auto& own, auto& stored) { stored = own; });
  };

  // 2. A warp stages a token: it normalizes the query and the key, and activates the gates.
  const auto stage = [&](int position) {
    auto& staged = shared.tokens[warp];
    const auto element = [&](Quad(&vector)[kQuads][kLanes], int i) -> float& {
      return vector[i][lane / 4].at[lane % 4];
    };
    const auto dot = [](const T(&a)[kQuads], const T(&b)[kQuads]) {
      float sum = 0;
      for (int i = 0; i < kQuads; ++i) sum += float(a[i]) * float(b[i]);
      return warp_sum(sum);
    };
    float query_scale = p.scale, key_scale = 1;
    const float query_key = dot(raw.query, raw.key);
    if (p.normalize) {
      query_scale *= inverse_length(dot(raw.query, raw.query));
      key_scale = inverse_length(dot(raw.key, raw.key));
    }
    for (int i = 0; i < kQuads; ++i) {
      element(staged.query, i) = float(raw.query[i]) * query_scale;
      element(staged.key, i) = float(raw.key[i]) * key_scale;
    }
    staged.value[lane] = raw.value;
    float decay, beta = 1;
    if (p.steps.rate) {
      beta = steps.step(p, raw.gate(p, 0));
      decay = steps.decay(beta);
    } else {
      decay = decay_factor(p.gates, raw.gate(p, 0), a_log, bias[0]);
      if (p.gates.beta) beta = raw.gate(p, kQuads);
    }
    if (lane == 0) {
      staged.decay = decay;
      staged.beta = p.gates.beta && p.gates.sigmoid_beta ? sigmoid(beta) : beta;
      staged.query_key = query_key * query_scale * key_scale;
    }
    if (p.gates.decay_by_key) {
#pragma unroll
      for (int i = 0; i < kQuads; ++i) {
        element(staged.decays, i) = decay_factor(p.gates, raw.gate(p, i), a_log, bias[i]);
      }
    }

    if (position >= captured || blockIdx.x > 0) return;
    const int row = position * p.value.heads + heads.value;
    if (!p.gates.decay_by_key && lane == 0) updates.decays[row] = decay;
    for (int key = lane; key < p.key_size; key += kWarp) {
      if (p.gates.decay_by_key) updates.decays[row * p.key_size + key] = element(staged.decays, key / kWarp);
      updates.keys[(position * p.key.heads + heads.key) * p.key_size + key] =
          element(staged.key, key / kWarp);
    }
  };

  const int output_stride = p.output_heads() * p.value_size;
  int64_t output = int64_t{range.start + begin} * output_stride + blockIdx.y * p.value_size + column;
  for (int first = begin; first < end; first += kRound) {
    if (first != begin) __syncthreads();
    if (first + warp < end) stage(first + warp);
    __syncthreads();
    if (const int next = first + kRound + warp; next < end) raw.load(p, heads, range.start + next);

    // 3. The rule above, for each token of the round, while the next round loads.
#pragma unroll 1
    for (int position = first; position < min(first + kRound, end); ++position, output += output_stride) {
      const auto& token = shared.tokens[position - first];
      Quad key[kQuads], query[kQuads];
      for (int i = 0; i < kQuads; ++i) key[i] = token.key[i][role.lane], query[i] = token.query[i][role.lane];
      for (int i = 0; i < kQuads; ++i) {
        Quad decay{token.decay, token.decay, token.decay, token.decay};
        if (p.gates.decay_by_key) decay = token.decays[i][role.lane];
        for (int j = 0; j < 4; ++j) state.quads[i].at[j] *= decay.at[j];
      }
      // The query reads the state before the update, so that the two sums across lanes overlap.
      const float recalled = state.dot(key), read = state.dot(query), value = token.value[role.column];
      const float delta = token.beta * (p.gates.beta ? value - recalled : value);
      for (int i = 0; i < kQuads; ++i) {
        for (int j = 0; j < 4; ++j) state.quads[i].at[j] += key[i].at[j] * delta;
      }
      const float result = read + token.query_key * delta + (p.steps.rate ? steps.skip * value : 0);
      if (writes && p.float_output) static_cast<float*>(p.output)[output] = result;
      if (writes && !p.float_output) static_cast<T*>(p.output)[output] = result;
      if (writes && position < captured) {
        updates.deltas[(position * p.value.heads + heads.value) * p.value_size + column] = delta;
      }
      if (const int later = end - 1 - position; later > 0 && later <= p.earlier_states) store_state(later);
    }
  }
  if (!p.slots.data || captured <= 0) store_state(0);
}

}  // namespace

void run_stepwise(const Recurrence& p, int begin, int end, Stream stream) {
  visit_float(p.type, [&]<class T>(T) {
    constexpr int kFew = 4, kMany = kMaxRecurrentKeySize / kWarp;
    const bool few = p.key_size <= kFew * kWarp;
    launch(few ? stepwise_kernel<T, kFew> : stepwise_kernel<T, kMany>,
           {slab_blocks(p), kThreads, int(few ? sizeof(Staging<kFew>) : sizeof(Staging<kMany>))}, stream, p,
           begin, end);
  });
}

}  // namespace spillway::cuda::recurrence
