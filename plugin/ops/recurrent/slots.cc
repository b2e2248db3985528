// ai.spillway's SlotConv, SlotDeltaNet and SlotMamba2. problems/recurrent.h has their formulas and the rules
// of slots.
#include "cpu/recurrent.h"
#include "cuda/recurrent/causal_conv.h"
#include "cuda/recurrent/recurrence.h"
#include "ops/contract/ragged.h"

namespace spillway::ops {
namespace {

// The operators begin with these. `states` [slots, floats] is an input of the graph that they write to, at
// the attribute `offset` in each row.
enum Input { kInput, kStates, kStarts, kSlots, kTentative, kReplays, kOwnInputs };

class SlotKernel : public Kernel {
 protected:
  SlotKernel(const Node& node, const Session& session)
      : device_(session.device()),
        type_(activation_type(node.input(kInput).type, session)),
        offset_(ranged_attribute(node, "offset", 0, 0, INT32_MAX)) {
    require_type(node, DType::f32, {kStates});
    require_type(node, DType::i32, {kStarts, kSlots, kTentative, kReplays});
    require(bool(node.input(kTentative)) == bool(node.input(kReplays)),
            "tentative and replays come together");
  }

  // The problem must have its sizes already.
  template <class Problem>
  void bind_slots(Context& context, Problem& p) const {
    const Tensor slots = context.input(kSlots);
    const int sequences = limited(slots.shape.elements(), 1, cuda::kMaxSequences, "the number of sequences");
    p.type = type_;
    p.batch = {input_data<int32_t>(context, kStarts, "starts", {sequences + 1}), sequences,
               rows_in(context.input(kInput), "input"), device_ == Device::gpu ? context.fault() : nullptr};
    p.slots = {.of_sequence = slots.as<int32_t>(),
               .tentative = input_data<int32_t>(context, kTentative, "tentative", {sequences}),
               .replays = input_data<int32_t>(context, kReplays, "replays", {sequences})};
    bind_states(context.input(kStates), offset_, p.slot_floats(), p.slots);
  }

  const Device device_;
  const DType type_;

 private:
  const int offset_;
};

class SlotConv : public SlotKernel {
 public:
  enum { kWeight = kOwnInputs, kBias };

  SlotConv(const Node& node, const Session& session)
      : SlotKernel(node, session),
        input_(node, "input_columns"),
        dilation_(ranged_attribute(node, "dilation", 1, 1, 64)),
        silu_(flag(node, "silu", true)) {
    require_type(node, type_, {kWeight, kBias});
    require(input_.groups == 1, "the input's columns must be one group");
  }

  void run(Context& context) override {
    problems::SlotConv p{.channels = input_.size, .dilation = dilation_, .silu = silu_};
    p.taps = limited(rows_in(context.input(kWeight), "weight"), 2, 1 << 10, "the number of taps");
    p.weight = input_data(context, kWeight, "weight", {p.taps, p.channels});
    p.bias = input_data(context, kBias, "bias", {p.channels});
    bind_slots(context, p);
    p.input = input_.in(context.input(kInput), p.batch.tokens, "input");
    p.output = context.output(0, {p.batch.tokens, p.channels}).data;
    if (device_ == Device::cpu) return cpu::run(p, context.parallel());
    if constexpr (kWithCuda) cuda::run(p, context.stream());
  }

  static Value infer(const Node& node) {
    return rows_of(node, node.input(kInput).type, Columns(node, "input_columns").width());
  }

 private:
  Columns input_;
  int dilation_;
  bool silu_;
};

class SlotDeltaNet : public SlotKernel {
 public:
  enum { kAlpha = kOwnInputs, kBeta, kALog, kBias };

  SlotDeltaNet(const Node& node, const Session& session)
      : SlotKernel(node, session), alpha_(node, "alpha_columns"), beta_(node, "beta_columns") {
    require_type(node, type_, {kAlpha, kBeta});
    require_type(node, DType::f32, {kALog, kBias});
    fixed_.key_heads = ranged_attribute(node, "key_heads", 0, 1, problems::kMaxRecurrentHeads);
    fixed_.value_heads = limited(beta_.size, 1, problems::kMaxRecurrentHeads, "the number of value heads");
    fixed_.size = ranged_attribute(node, "head_size", 0, 1, problems::kMaxRecurrentKeySize);
    fixed_.tiled = flag(node, "tiled");
    fixed_.by_key = flag(node, "decay_by_key");
    fixed_.bound = node.float_attribute("bound").value_or(0);
    require(fixed_.bound <= 0, "bound must be negative, or 0 for none, got ", fixed_.bound);
    require(alpha_.groups == 1 && beta_.groups == 1 && alpha_.size == fixed_.decays() &&
                beta_.size % fixed_.key_heads == 0,
            "alpha must have a column for each decay, and beta a multiple of key_heads");
  }

  void run(Context& context) override {
    problems::SlotDeltaNet p = fixed_;
    bind_slots(context, p);
    const int tokens = p.batch.tokens;
    p.input = input_data(context, kInput, "input", {tokens, p.width()});
    p.alpha = alpha_.in(context.input(kAlpha), tokens, "alpha");
    require(!p.by_key || p.alpha.row_step == p.decays(), "with decay_by_key, alpha must be a whole matrix");
    p.beta = beta_.in(context.input(kBeta), tokens, "beta");
    p.a_log = input_data<float>(context, kALog, "a_log", {p.value_heads});
    p.bias = input_data<float>(context, kBias, "bias", {p.decays()});
    p.output = context.output(0, {tokens, p.value_heads * p.size}).data;
    if (device_ == Device::cpu) return cpu::run(p, context.parallel());
    if constexpr (kWithCuda) cuda::run(p, scratch_of(context), context.stream());
  }

  static Value infer(const Node& node) {
    const int size = ranged_attribute(node, "head_size", 0, 1, problems::kMaxRecurrentKeySize);
    return rows_of(node, node.input(kInput).type, Columns(node, "beta_columns").width() * size);
  }

 private:
  Columns alpha_, beta_;
  problems::SlotDeltaNet fixed_{};  // what the attributes settle
};

class SlotMamba2 : public SlotKernel {
 public:
  enum { kSteps = kOwnInputs, kRate, kBias, kSkip };

  SlotMamba2(const Node& node, const Session& session)
      : SlotKernel(node, session), steps_(node, "step_columns"), fixed_(read_sizes(node)) {
    require_type(node, type_, {kSteps});
    require_type(node, DType::f32, {kRate, kBias, kSkip});
  }

  void run(Context& context) override {
    problems::SlotMamba2 p = fixed_;
    bind_slots(context, p);
    const int tokens = p.batch.tokens;
    p.input = input_data(context, kInput, "input", {tokens, p.width()});
    p.steps = steps_.in(context.input(kSteps), tokens, "steps");
    p.rate = input_data<float>(context, kRate, "rate", {p.heads});
    p.bias = input_data<float>(context, kBias, "bias", {p.heads});
    p.skip = input_data<float>(context, kSkip, "skip", {p.heads});
    p.output = context.output(0, {tokens, p.inner()}).data;
    if (device_ == Device::cpu) return cpu::run(p, context.parallel());
    if constexpr (kWithCuda) cuda::run(p, scratch_of(context), context.stream());
  }

  static Value infer(const Node& node) {
    return rows_of(node, node.input(kInput).type, read_sizes(node).inner());
  }

 private:
  static problems::SlotMamba2 read_sizes(const Node& node) {
    const Columns steps(node, "step_columns");
    problems::SlotMamba2 p{};
    p.heads = limited(steps.size, 1, problems::kMaxRecurrentHeads, "the number of heads");
    p.groups = ranged_attribute(node, "groups", 0, 1, p.heads);
    p.head_size = ranged_attribute(node, "head_size", 0, 1, problems::kMaxRecurrentValueSize);
    p.state_size = ranged_attribute(node, "state_size", 0, 1, problems::kMaxRecurrentKeySize);
    require(steps.groups == 1 && p.heads % p.groups == 0,
            "steps must have a column for each head, and those be a multiple of groups");
    return p;
  }

  Columns steps_;
  problems::SlotMamba2 fixed_;  // what the attributes settle
};

}  // namespace

void add_slot_operators(std::vector<Operator>& list) {
  list.push_back(ragged_operator<SlotConv>("SlotConv", {false, false, false, false, true, true, false, true},
                                           SlotConv::infer));
  list.push_back(ragged_operator<SlotDeltaNet>(
      "SlotDeltaNet", {false, false, false, false, true, true, false, false, false, false},
      SlotDeltaNet::infer));
  list.push_back(ragged_operator<SlotMamba2>(
      "SlotMamba2", {false, false, false, false, true, true, false, false, false, false}, SlotMamba2::infer));
}

}  // namespace spillway::ops
