// Mamba2Verify, a contract over the one recurrence. The schema fixes every type.
#include "cuda/recurrent/verify/mamba2.h"

#include "ops/recurrent/contract.h"
#include "ops/recurrent/verify/list.h"

namespace spillway::ops {
namespace {

using cuda::Mamba2;

enum Input { kProjection, kHistory, kState, kTaps, kBias, kStepBias, kRate, kSkip, kScale, kSlot, kInputs };

constexpr int kMaxHeads = 1 << 14;

// Where the snapshots have a buffer of their own, the slots that no token fills are copied.
void* bind_snapshots(Context& context, int output, const void* past, const Shape& shape, int filled) {
  const Tensor snapshots = context.output(output, shape);
  const int64_t start = snapshots.bytes() / shape[0] * filled;
  if (snapshots.data != past && start < snapshots.bytes()) {
    cuda::copy(snapshots.as<uint8_t>() + start, static_cast<const uint8_t*>(past) + start,
               snapshots.bytes() - start, context.stream());
  }
  return snapshots.data;
}

void* output_or_scratch(Context& context, int output, const Shape& shape, DType type) {
  const Tensor wanted = context.output(output, shape);
  return wanted ? wanted.data : context.scratch(shape.elements() * size_of(type));
}

int read_size(const Node& node, const char* name, int usual, int most) {
  const int size = ranged_attribute(node, name, usual, 1, INT32_MAX);
  decline_unless(size <= most, name, " must be at most ", most, ", got ", size);
  return size;
}

class Mamba2Verify : public Kernel {
 public:
  explicit Mamba2Verify(const Node& node)
      : fixed_{.heads = ranged_attribute(node, "heads", 0, 1, kMaxHeads),
               .groups = ranged_attribute(node, "n_groups", 0, 1, kMaxHeads),
               .head_size = read_size(node, "head_dim", 64, problems::kMaxRecurrentValueSize),
               .state_size = read_size(node, "d_state", 128, problems::kMaxRecurrentKeySize),
               .least_step = node.float_attribute("time_step_min").value_or(1e-3f),
               .epsilon = node.float_attribute("epsilon").value_or(1e-5f)} {
    decline_extensions(node, kInputs, 5,
                       {"d_state", "epsilon", "head_dim", "heads", "n_groups", "time_step_min"});
    check_types(node, [](DType type) { return type == DType::bf16; });
    require(fixed_.heads % fixed_.groups == 0, "n_groups, ", fixed_.groups, ", must divide heads, ",
            fixed_.heads);
  }

  void run(Context& context) override {
    Mamba2 p = fixed_;
    const Tensor projection = context.input(kProjection), history = context.input(kHistory),
                 taps = context.input(kTaps);
    require(projection.shape.rank() == 2 && projection.shape[1] == p.width(), "projection must be [tokens, ",
            p.width(), "], got ", projection.shape);
    require(history.shape.rank() == 3, "conv_state must be [slots, channels, 3], got ", history.shape);
    p.tokens = limited(projection.shape[0], 1, cuda::kMaxSequenceTokens, "the number of tokens");
    p.slots = limited(history.shape[0], 1, cuda::kMaxSequenceTokens, "the number of slots");
    const Shape histories{p.slots, p.channels(), Mamba2::kTaps - 1};
    const Shape states{p.slots, p.heads, p.state_size, p.head_size};
    Shape taps_shape{p.channels(), Mamba2::kTaps};
    if (taps.shape.rank() == 3) taps_shape.insert(taps_shape.begin() + 1, 1);

    p.projection = projection.data;
    p.history = data_of(history, "conv_state", histories);
    p.state = input_data<float>(context, kState, "ssm_state", states);
    p.taps = data_of(taps, "conv_weight", taps_shape);
    p.bias = input_data(context, kBias, "conv_bias", {p.channels()});
    p.step_bias = input_data<float>(context, kStepBias, "dt_bias", {p.heads});
    p.rate = input_data<float>(context, kRate, "A_negative", {p.heads});
    p.skip = input_data<float>(context, kSkip, "D", {p.heads});
    p.scale = input_data<float>(context, kScale, "norm_weight", {p.inner()});
    p.slot = input_data<int32_t>(context, kSlot, "state_row", {1});
    p.output = context.output(0, {p.tokens, p.inner()}).data;
    p.histories = bind_snapshots(context, 1, p.history, histories, p.kept());
    p.states = static_cast<float*>(bind_snapshots(context, 2, p.state, states, p.kept()));
    p.convolved = output_or_scratch(context, 3, {p.tokens, p.channels()}, DType::bf16);
    p.readout = static_cast<float*>(output_or_scratch(context, 4, {p.tokens, p.inner()}, DType::f32));
    cuda::mix_mamba2(p, scratch_of(context), context.stream());
  }

 private:
  Mamba2 fixed_;
};

}  // namespace

Operator mamba2_verify() { return with_kernel<Mamba2Verify>({"com.microsoft", "Mamba2Verify"}); }

}  // namespace spillway::ops
