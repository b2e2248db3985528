// com.microsoft's CausalConvWithState and VarlenCausalConvWithState, two contracts over one convolution.
#include "cuda/recurrent/causal_conv.h"

#include "ops/recurrent/contract.h"

namespace spillway::ops {
namespace {

using cuda::CausalConv;

constexpr int kMaxWidth = cuda::kMaxConvolutionWidth, kMaxHistory = 1 << 16;

CausalConv read_common(const Node& node) {
  return {.type = node.input(0).type,
          .dilation = ranged_attribute(node, "dilation", 1, 1, kMaxHistory),
          .silu = choice(node, "activation", {"none", "silu", "swish"}) > 0,
          .capacity = ranged_attribute(node, "state_update_capacity", 0, 0, cuda::kMaxSpeculation)};
}

// Needs the number of channels. A history of 0 becomes what the taps reach.
void bind_weights(Context& context, int bias_input, CausalConv& p) {
  const Tensor weight = context.input(1);
  require(weight.shape.rank() == 3 && weight.shape[0] == p.channels && weight.shape[1] == 1,
          "weight must be [", p.channels, ", 1, taps], got ", weight.shape);
  p.weight = weight.data;
  p.bias = input_data(context, bias_input, "bias", {p.channels});
  p.taps = limited(weight.shape[2], 1, kMaxHistory, "the number of taps");
  const int reach = limited(int64_t{p.taps - 1} * p.dilation, 0, kMaxHistory, "(taps - 1) x dilation");
  if (p.history == 0) p.history = reach;
  require(p.history >= reach, "state_length is ", p.history, " but the taps reach back ", reach);
}

void bind_capture(Context& context, CausalConv& p) {
  p.capture = context.output(2, {p.sequences.count, p.capacity, p.channels}).data;
}

class CausalConvWithState : public Kernel {
 public:
  explicit CausalConvWithState(const Node& node)
      : fixed_(read_common(node)),
        window_(ranged_attribute(node, "state_window", 0, 0, cuda::kMaxSpeculation)),
        slice_start_(ranged_attribute(node, "input_channel_offset", 0, 0, kMaxWidth)),
        slice_width_(ranged_attribute(node, "input_channels", 0, 0, kMaxWidth)) {
    decline_extensions(
        node, kInputs, 3,
        {"activation", "channels_last", "dilation", "input_channel_offset", "input_channels", "ndim",
         "state_channels_last", "state_length", "state_update_capacity", "state_window"});
    check_types(node, is_float, {kWeight, kBias, kState});
    const int64_t dimensions = node.int_attribute("ndim").value_or(1);
    decline_unless(dimensions == 1, "only one spatial dimension is supported, but ndim is ", dimensions);
    fixed_.channels_last = ranged_attribute(node, "channels_last", 0, 0, 1);
    fixed_.history = ranged_attribute(node, "state_length", 0, 0, kMaxHistory);
    const int state_layout = ranged_attribute(node, "state_channels_last", -1, -1, 1);
    fixed_.state_channels_last = state_layout < 0 ? fixed_.channels_last : state_layout;
    extended_ = slice_start_ || slice_width_ || fixed_.history || fixed_.capacity || state_layout >= 0;
    require(!extended_ || (fixed_.channels_last && window_ == 0),
            "the extended attributes need channels_last=1 and state_window=0");
  }

  void run(Context& context) override {
    CausalConv p = fixed_;
    const Tensor input = context.input(kInput);
    Shape shape = input.shape;
    require(shape.rank() == 3 || (shape.rank() > 3 && p.channels_last && !extended_),
            "input must have 3 dimensions, got ", shape);
    p.sequences = equal_sequences(shape[0], shape[p.channels_last ? 1 : 2]);
    p.input_stride = limited(p.channels_last ? shape.product(2, shape.rank()) : shape[1], 1, kMaxWidth,
                             "the number of channels");
    p.channels = slice_width_ ? slice_width_ : p.input_stride;
    require(slice_start_ + p.channels <= p.input_stride, p.channels, " channels from ", slice_start_,
            " do not fit an input of ", shape);
    p.input = input.as<uint8_t>() + slice_start_ * size_of(p.type);
    bind_weights(context, kBias, p);
    if (extended_) shape[2] = p.channels;
    p.output = context.output(0, shape).data;

    shape[1] = p.history;
    if (!p.state_channels_last) shape = {p.sequences.count, p.channels, p.history};
    const StateWindow states = bind_window(context, kState, shape, window_, p.sequences.length);
    p.past = states.past;
    p.present = states.present;
    p.earlier_states = states.earlier_states;
    bind_capture(context, p);
    cuda::convolve(p, context.stream());
  }

 private:
  enum Input { kInput, kWeight, kBias, kState, kInputs };

  CausalConv fixed_;  // what the attributes settle
  int window_, slice_start_, slice_width_;
  bool extended_;
};

class VarlenCausalConvWithState : public Kernel {
 public:
  explicit VarlenCausalConvWithState(const Node& node)
      : fixed_(read_common(node)), delta_offset_(ranged_attribute(node, "delta_offset", 0, 0, kMaxWidth)) {
    decline_extensions(node, kInputs, 3,
                       {"activation", "delta_offset", "dilation", "group_size", "state_update_capacity"});
    check_types(node, is_float, {kWeight, kBias, kState, kDeltas, kMask});
    fixed_.channels_last = true;
    fixed_.dynamic.group_size = ranged_attribute(node, "group_size", 1, 1, kMaxWidth);
    require(bool(node.input(kCounts)) == (fixed_.capacity > 0),
            "capture_count is needed exactly when state_update_capacity is positive; that is ",
            fixed_.capacity);
    require(bool(node.input(kDeltas)) == bool(node.input(kMask)),
            "kernel_delta and previous_mask come together");
    if (node.input(kDeltas)) {
      require(fixed_.dilation == 1 && !fixed_.silu && !node.input(kBias),
              "kernel_delta rules out dilation, an activation and bias");
    } else {
      require(delta_offset_ == 0 && fixed_.dynamic.group_size == 1,
              "delta_offset and group_size need kernel_delta");
    }
  }

  void run(Context& context) override {
    CausalConv p = fixed_;
    const Tensor input = context.input(kInput);
    require(input.shape.rank() == 2, "input must be [tokens, channels], got ", input.shape);
    p.sequences = ragged_sequences(context, context.input(kStarts), input.shape[0]);
    p.channels = p.input_stride = limited(input.shape[1], 1, kMaxWidth, "the number of channels");
    p.input = input.data;
    bind_weights(context, kBias, p);
    if (context.input(kDeltas)) bind_dynamic_taps(context, p);
    p.output = context.output(0, input.shape).data;
    const Shape state{p.sequences.count, p.channels, p.history};
    p.past = input_data(context, kState, "initial_state", state);
    p.present = context.output(1, state).data;
    p.capture_counts = input_data<int32_t>(context, kCounts, "capture_count", {p.sequences.count});
    bind_capture(context, p);
    cuda::convolve(p, context.stream());
  }

 private:
  enum Input { kInput, kWeight, kStarts, kBias, kState, kCounts, kDeltas, kMask, kInputs };

  void bind_dynamic_taps(Context& context, CausalConv& p) const {
    CausalConv::DynamicTaps& dynamic = p.dynamic;
    require(p.taps == 2, "kernel_delta needs 2 taps, got ", p.taps);
    require(p.channels % dynamic.group_size == 0, "group_size (", dynamic.group_size, ") must divide the ",
            p.channels, " channels");
    dynamic.groups = p.channels / dynamic.group_size;
    const Tensor deltas = context.input(kDeltas);
    const Shape& shape = deltas.shape;
    require(shape.rank() == 3 && shape[0] == p.sequences.tokens && shape[1] >= delta_offset_ + 2 &&
                shape[2] == dynamic.groups,
            "kernel_delta must be [", p.sequences.tokens, ", at least ", delta_offset_ + 2, ", ",
            dynamic.groups, "], got ", shape);
    dynamic.stride = narrow<int>(shape.product(1, 3), "a row of kernel_delta");
    dynamic.deltas = deltas.as<uint8_t>() + int64_t{delta_offset_} * dynamic.groups * size_of(p.type);
    dynamic.mask = input_data(context, kMask, "previous_mask", {p.sequences.tokens, 1});
  }

  CausalConv fixed_;  // what the attributes settle
  int delta_offset_;
};

}  // namespace

void add_causal_conv_operators(std::vector<Operator>& list) {
  list.push_back(with_kernel<CausalConvWithState>({"com.microsoft", "CausalConvWithState"}));
  list.push_back(with_kernel<VarlenCausalConvWithState>({"com.microsoft", "VarlenCausalConvWithState"}));
}

}  // namespace spillway::ops
