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

constexpr int kReplayThreads = 256, kReplayItems = 4;  // elements of the state for each thread

// Blocks are (part of the state, head, sequence).
__device__ void replay(const Recurrence& p, int replays) {
  const Heads heads(p);
  const Captured updates(p);
  float* const state = p.slots.data + state_origin(p, heads.value);
  const int first = blockIdx.x * kReplayItems * kReplayThreads + threadIdx.x,
            size = p.key_size * p.value_size;
  float elements[kReplayItems];
  int columns[kReplayItems], keys[kReplayItems];
  for (int i = 0; i < kReplayItems; ++i) {
    const int at = min(first + i * kReplayThreads, size - 1);
    elements[i] = state[at], columns[i] = at / p.key_size, keys[i] = at % p.key_size;
  }
#pragma unroll 4
  for (int token = 0; token < replays; ++token) {
    const int head = token * p.value.heads + heads.value;
    const float* const key = updates.keys + (token * p.key.heads + heads.key) * p.key_size;
    for (int i = 0; i < kReplayItems; ++i) {
      const float decay = updates.decays[p.gates.decay_by_key ? head * p.key_size + keys[i] : head];
      elements[i] = elements[i] * decay + key[keys[i]] * updates.deltas[head * p.value_size + columns[i]];
    }
  }
  for (int i = 0; i < kReplayItems; ++i) {
    if (const int at = first + i * kReplayThreads; at < size) state[at] = elements[i];
  }
}

// Applies the updates that an earlier run recorded and that turned out right. No earlier kernel of this run
// touches that state, so this one waits only at its end.
__global__ void replay_kernel(const Recurrence p) {
  admit_next();
  if (const Slot slot(p.slots, blockIdx.z); slot.origin >= 0 && slot.replays > 0) replay(p, slot.replays);
  if (blockIdx.x + blockIdx.y + blockIdx.z == 0) await_previous();
}

// What the problems on slots have in common.
template <class Problem>
Recurrence in_slots(const Problem& problem, Recurrence p) {
  p.sequences = sequences_of(problem.batch);
  p.type = p.gates.type = problem.type;
  p.past = p.present = {problem.slots.data, DType::f32};
  p.capture = {nullptr, problem.slots.tentative, kMaxSpeculation};
  p.output = problem.output;
  p.slots = problem.slots;
  return p;
}

// The heads that start at `column` of the input.
template <class Problem>
Recurrence::Operand operand_of(const Problem& p, int column, int heads) {
  return {static_cast<const uint8_t*>(p.input) + column * size_of(p.type), heads, p.width()};
}

// Decoding sequences go token by token even beside a prompt, so that their results do not depend on it.
void run_in_slots(Recurrence p, const Scratch& scratch, Stream stream) {
  if (p.slots.tentative) {
    const int parts = ceil_div(p.key_size * p.value_size, kReplayThreads * kReplayItems);
    launch(replay_kernel, {dim3(parts, p.value.heads, p.sequences.count), kReplayThreads}, stream, p);
  }
  if (is_chunked(p)) {
    Recurrence prompts = p;
    prompts.shortest = kMaxSpeculation + 1;
    run_chunked(prompts, kMaxSequenceTokens, scratch(chunked_workspace_bytes(p)), stream);
    p.longest = kMaxSpeculation;
  }
  run_stepwise(p, 0, kMaxSequenceTokens, stream);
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

void run(const SlotDeltaNet& p, const Scratch& scratch, Stream stream) {
  const int keys = p.key_heads * p.size;
  const Recurrence own{
      .query = operand_of(p, 0, p.key_heads),
      .key = operand_of(p, keys, p.key_heads),
      .value = operand_of(p, 2 * keys, p.value_heads),
      .key_size = p.size,
      .value_size = p.size,
      .normalize = true,
      .scale = 1 / std::sqrt(static_cast<float>(p.size)),
      .gates = {.decay = p.alpha.data,
                .beta = p.beta.data,
                .decay_by_key = p.by_key,
                .bias_by_key = p.by_key,
                .beta_by_head = true,
                .sigmoid_beta = true,
                .activation = p.bound < 0 ? Recurrence::Gates::sigmoid : Recurrence::Gates::softplus,
                .a_log = p.a_log,
                .bias = p.bias,
                .bound = p.bound,
                .decay_stride = p.alpha.row_step,
                .beta_stride = p.beta.row_step},
      .tiled = p.tiled};
  run_in_slots(in_slots(p, own), scratch, stream);
}

void run(const SlotMamba2& p, const Scratch& scratch, Stream stream) {
  const Recurrence own{.query = operand_of(p, p.inner() + p.groups * p.state_size, p.groups),
                       .key = operand_of(p, p.inner(), p.groups),
                       .value = operand_of(p, 0, p.heads),
                       .key_size = p.state_size,
                       .value_size = p.head_size,
                       .scale = 1,
                       .gates = {.decay = p.steps.data, .decay_stride = p.steps.row_step},
                       .steps = {p.rate, p.bias, p.skip}};
  run_in_slots(in_slots(p, own), scratch, stream);
}

void activate_gates(const GateProjection& p, Stream stream) {
  Grid grid = thread_per_item(p.elements);
  grid.blocks.y = p.beta ? 2 : 1;
  launch(gates_kernel, grid, stream, p);
}

}  // namespace spillway::cuda
