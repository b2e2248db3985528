// Chooses between the recurrence's kernels, and computes gates that come as a node of their own.
#include "cuda/recurrent/parts.cuh"
#include "cuda/runtime/vector.cuh"

namespace spillway::cuda {
namespace {

using namespace recurrence;

// The chunked form has one more launch, and takes a short sequence as long as a whole chunk.
bool is_chunked(const Recurrence& p) {
  return p.sequences.tokens > kMaxSpeculation * p.sequences.count + 16 && can_chunk(p);
}

// Several blocks then read the part of a state that one of them writes.
bool needs_copy(const Recurrence& p) {
  return p.query.heads > p.value.heads && p.past.data == p.present.data;
}

// Room for one state in float: a copy of `past`, or what the chunks hand to the window's tokens.
int64_t spare_state_bytes(const Recurrence& p) {
  const bool needed = needs_copy(p) || (p.earlier_states > 0 && is_chunked(p));
  return needed ? round_up(p.state_elements() * size_of(DType::f32), 256) : 0;
}

__global__ void gates_kernel(const GateProjection p) {
  const int64_t item = thread_item();
  const int head = static_cast<unsigned>(item) % p.heads;
  await_previous();
  if (item >= p.elements) return;
  const float bias = p.bias[head], scale = p.scale[head];
  // The second row of blocks computes beta.
  const float x = load_float(blockIdx.y ? p.b : p.a, p.type, item);
  store_float(blockIdx.y ? p.beta : p.decay, p.type, item,
              blockIdx.y ? sigmoid(x) : scale * softplus(x + bias));
}

}  // namespace

int64_t workspace_bytes(const Recurrence& p) {
  return spare_state_bytes(p) + (is_chunked(p) ? chunked_workspace_bytes(p) : 0);
}

void recur(const Recurrence& problem, void* workspace, Stream stream) {
  Recurrence p = problem;
  void* const chunk_workspace = static_cast<uint8_t*>(workspace) + spare_state_bytes(p);
  const bool chunked = is_chunked(p);
  if (chunked && p.earlier_states > 0) {
    const int begin = p.sequences.length - 1 - p.earlier_states;
    p.present = {workspace, DType::f32};
    run_chunked(p, begin, chunk_workspace, stream);
    p.past = std::exchange(p.present, problem.present);
    return run_stepwise(p, begin, kMaxSequenceTokens, stream);
  }
  if (needs_copy(p) && p.past.data) {
    copy(workspace, p.past.data, p.state_elements() * size_of(p.past.type), stream);
    p.past.data = workspace;
  }
  if (!chunked) return run_stepwise(p, 0, kMaxSequenceTokens, stream);
  if (p.capture.rows) {
    Recurrence prefix = p;
    prefix.present.data = nullptr;
    run_stepwise(prefix, 0, p.capture.capacity, stream);
  }
  run_chunked(p, kMaxSequenceTokens, chunk_workspace, stream);
}

void activate_gates(const GateProjection& p, Stream stream) {
  Grid grid = thread_per_item(p.elements);
  grid.blocks.y = p.beta ? 2 : 1;
  launch(gates_kernel, grid, stream, p);
}

}  // namespace spillway::cuda
