// What the recurrence's stepwise and chunked kernels share.
#pragma once

#include "cuda/recurrent/recurrence.h"
#include "cuda/recurrent/sequences.cuh"

namespace spillway::cuda::recurrence {

// The columns of a state, one for each element of a value, are independent. A block owns this many.
inline constexpr int kSlab = 32;

// Blocks are (slab, output head, sequence). Output heads that share a state each compute it.
inline dim3 slab_blocks(const Recurrence& p) {
  return dim3(ceil_div(p.value_size, kSlab), p.output_heads(), p.sequences.count);
}

// Those that the output head `blockIdx.y` uses.
struct Heads {
  int query, key, value;
  bool owns_state;

  __device__ explicit Heads(const Recurrence& p) {
    const unsigned outputs = p.output_heads();
    query = p.tiled ? blockIdx.y % p.query.heads : blockIdx.y * p.query.heads / outputs;
    key = p.tiled ? blockIdx.y % p.key.heads : blockIdx.y * p.key.heads / outputs;
    value = blockIdx.y * p.value.heads / outputs;
    owns_state = value * outputs == blockIdx.y * p.value.heads;
  }
};

template <class T>
__device__ __forceinline__ const T* row_of(const Recurrence::Operand& x, int token, int head, int size) {
  return static_cast<const T*>(x.data) + int64_t{token} * x.stride + head * size;
}

// Of the sequence `blockIdx.z`.
__device__ __forceinline__ int64_t state_origin(const Recurrence& p, int head) {
  if (p.slots.data) return Slot(p.slots, blockIdx.z).origin + int64_t{head} * (p.key_size * p.value_size);
  return int64_t{blockIdx.z * p.value.heads + head} * (p.key_size * p.value_size);
}

__device__ __forceinline__ int state_offset(const Recurrence& p, bool key_major, int key, int column) {
  return key_major ? key * p.value_size + column : column * p.key_size + key;
}

// Calls `body` with a pointer of the state's type to its element `origin`.
template <class Body>
__device__ __forceinline__ void visit_state_type(Recurrence::State state, int64_t origin, Body body) {
  if (state.type == DType::f32) {
    body(static_cast<float*>(state.data) + origin);
  } else if (state.type == DType::f16) {
    body(static_cast<__half*>(state.data) + origin);
  } else {
    body(static_cast<__nv_bfloat16*>(state.data) + origin);
  }
}

__device__ __forceinline__ float sigmoid(float x) { return __fdividef(1, 1 + expf(-x)); }
__device__ __forceinline__ float softplus(float x) { return fmaxf(x, 0) + log1pf(expf(-fabsf(x))); }
__device__ __forceinline__ float inverse_length(float squares) { return rsqrtf(squares + 1e-12f); }

// What multiplies the state.
__device__ __forceinline__ float decay_factor(const Recurrence::Gates& gates, float raw, float a_log,
                                              float bias) {
  if (gates.activation == gates.none) return expf(raw);
  const float rate = expf(a_log), x = raw + bias;
  return expf(gates.activation == gates.softplus ? -rate * softplus(x) : gates.bound * sigmoid(rate * x));
}

// What `TimeSteps` has for one head, or zeros.
struct HeadSteps {
  float rate = 0, bias = 0, skip = 0;

  __device__ HeadSteps(const Recurrence& p, int head) {
    if (p.steps.rate) rate = p.steps.rate[head], bias = p.steps.bias[head], skip = p.steps.skip[head];
  }

  // A comparison, since fmaxf would hide NaN.
  __device__ float step(const Recurrence& p, float raw) const {
    const float soft = softplus(raw + bias);
    return soft < p.steps.least || isnan(p.steps.least) ? p.steps.least : soft;
  }
  __device__ float decay(float step) const { return expf(rate * step); }
};

// Of a decay by head.
__device__ __forceinline__ int64_t decay_index(const Recurrence& p, int token, int head) {
  return int64_t{token} * max(p.gates.decay_stride, p.value.heads) + head;
}

__device__ __forceinline__ int64_t beta_index(const Recurrence& p, int token, int head) {
  return p.gates.beta_by_head ? int64_t{token} * max(p.gates.beta_stride, p.value.heads) + head : token;
}

// Whether this launch runs the sequence `blockIdx.z`, which has `length` tokens.
__device__ __forceinline__ bool takes(const Recurrence& p, int length) {
  if (!p.slots.data) return true;
  return Slot(p.slots, blockIdx.z).serves(length, p.sequences.fault) && length >= p.shortest &&
         length <= p.longest;
}

// The updates of the sequence `blockIdx.z`, token after token in each array.
struct Captured {
  float *decays, *keys, *deltas;

  __device__ explicit Captured(const Recurrence& p) {
    const int capacity = p.capture.capacity;
    decays = p.slots.data ? p.slots.data + state_origin(p, p.value.heads)
                          : p.capture.rows + int64_t{blockIdx.z} * capacity * p.captured_width();
    keys = decays + capacity * p.decay_width();
    deltas = keys + capacity * p.key.heads * p.key_size;
  }
};

// Both run only the tokens of each sequence that come before `end`.
void run_stepwise(const Recurrence& problem, int begin, int end, Stream stream);
void run_chunked(const Recurrence& problem, int end, void* workspace, Stream stream);

bool can_chunk(const Recurrence& problem);
int64_t chunked_workspace_bytes(const Recurrence& problem);

}  // namespace spillway::cuda::recurrence
