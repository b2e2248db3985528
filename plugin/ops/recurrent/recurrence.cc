// com.microsoft's GatedDeltaNet and LinearAttention, two contracts over one recurrence; LinearAttentionGate.
#include "cuda/recurrent/recurrence.h"

#include <cmath>

#include "ops/recurrent/contract.h"
#include "ops/session.h"

namespace spillway::ops {
namespace {

using cuda::Recurrence;

constexpr int kMaxHeads = problems::kMaxRecurrentHeads, kMaxValueSize = problems::kMaxRecurrentValueSize;

struct Rule {
  bool gated, delta;

  explicit Rule(const Node& node) {
    const int rule = choice(node, "update_rule", {"gated_delta", "gated", "delta", "linear"});
    gated = rule < 2;
    delta = rule % 2 == 0;
  }
};

float read_scale(const Node& node) {
  const float scale = node.float_attribute("scale").value_or(0);
  require(std::isfinite(scale), "scale must be finite, got ", scale);
  return scale;
}

// Negative where the graph does not say.
int64_t declared_width(const Value& value) {
  return value.shape && !value.shape->empty() ? value.shape->back() : -1;
}

void decline_large_heads(int64_t key_size, int64_t value_size) {
  decline_unless(key_size <= cuda::kMaxRecurrentKeySize, "a key head has at most ",
                 cuda::kMaxRecurrentKeySize, " elements, got ", key_size);
  decline_unless(value_size <= kMaxValueSize, "a value head has at most ", kMaxValueSize, " elements, got ",
                 value_size);
}

void set_head_sizes(Recurrence& p, int64_t key_size, int64_t value_size) {
  p.key_size = limited(key_size, 1, cuda::kMaxRecurrentKeySize, "the size of a key head");
  p.value_size = limited(value_size, 1, kMaxValueSize, "the size of a value head");
  if (p.scale == 0) p.scale = 1 / std::sqrt(static_cast<float>(key_size));
}

Recurrence::Operand operand(const void* data, int64_t heads, int size, const char* what) {
  const int count = limited(heads, 1, kMaxHeads, what);
  return {data, count, count * size};
}

void start(const Recurrence& p, Context& context) {
  require(p.value.heads % p.key.heads == 0, "the value's ", p.value.heads,
          " heads are not a multiple of the key's ", p.key.heads);
  const int64_t bytes = cuda::workspace_bytes(p);
  cuda::recur(p, bytes > 0 ? context.scratch(bytes) : nullptr, context.stream());
}

class GatedDeltaNet : public Kernel {
 public:
  enum Input {
    kQuery,
    kKey,
    kValue,
    kStarts,
    kDecay,
    kBeta,
    kState,
    kALog,
    kBias,
    kCounts,
    kActive,
    kInputs
  };

  explicit GatedDeltaNet(const Node& node) : packed_(!node.input(kKey)) {
    decline_extensions(node, kInputs, 3,
                       {"beta_activation", "chunk_size", "gate_activation", "gate_lower_bound", "qk_l2_norm",
                        "scale", "state_update_capacity", "update_rule"});
    check_types(node, is_float, {kKey, kValue});
    require(packed_ == !node.input(kValue), "key and value come together");
    require(!packed_ || node.input(kState), "packed QKV needs initial_state");
    decline_large_heads(declared_width(node.input(packed_ ? kState : kKey)),
                        declared_width(node.input(kValue)));
    fixed_.type = node.input(kQuery).type;
    fixed_.scale = read_scale(node);
    fixed_.normalize = ranged_attribute(node, "qk_l2_norm", 0, 0, 1);
    fixed_.gates = read_gates(node);
    fixed_.capture.capacity = ranged_attribute(node, "state_update_capacity", 0, 0, cuda::kMaxSpeculation);
    require(bool(node.input(kCounts)) == (fixed_.capture.capacity > 0),
            "capture_count is needed exactly when state_update_capacity is positive; that is ",
            fixed_.capture.capacity);
  }

  void run(Context& context) override {
    Recurrence p = fixed_;
    const Shape tokens = packed_ ? bind_packed(context, p) : bind_separate(context, p);
    p.sequences = divide(context, tokens);
    bind_gates(context, tokens, p);
    const Shape state{p.sequences.count, p.value.heads, p.value_size, p.key_size};
    p.past = {input_data(context, kState, "initial_state", state), DType::f32};
    p.present = {context.output(1, state).data, DType::f32};
    p.output = context.output(0, with(tokens, {p.value.heads, p.value_size})).data;
    bind_capture(context, p);
    start(p, context);
  }

 private:
  static Shape with(Shape front, const Shape& back) {
    for (const int64_t size : back) front.push_back(size);
    return front;
  }

  static Recurrence::Gates read_gates(const Node& node) {
    using Gates = Recurrence::Gates;
    const Rule rule(node);
    const Value &decay = node.input(kDecay), &beta = node.input(kBeta);
    require(bool(decay) == rule.gated, "this update_rule ", rule.gated ? "needs" : "takes no", " decay");
    require(bool(beta) == rule.delta, "this update_rule ", rule.delta ? "needs" : "takes no", " beta");
    const DType type = decay ? decay.type : beta ? beta.type : DType::f32;
    require(type == DType::f32 || type == node.input(kQuery).type,
            "decay and beta must be float32 or of the query's type, got ", type);

    const int word = choice(node, "gate_activation", {"none", "softplus", "qwen", "sigmoid", "kda"});
    const Gates::Activation activation = word == 0   ? Gates::none
                                         : word <= 2 ? Gates::softplus
                                                     : Gates::sigmoid;
    require(activation == Gates::none || (decay && node.input(kALog) && node.input(kBias)),
            "gate_activation needs decay, a_log and dt_bias");
    const float bound = node.float_attribute("gate_lower_bound").value_or(-5);
    require(activation != Gates::sigmoid || (std::isfinite(bound) && bound < 0),
            "gate_lower_bound must be finite and negative, got ", bound);
    return {.type = type,
            .beta_by_head = true,
            .sigmoid_beta = choice(node, "beta_activation", {"none", "sigmoid"}) == 1,
            .activation = activation,
            .bound = bound};
  }

  // These two return the leading axes: [tokens] or [batch, length].
  static Shape bind_separate(Context& context, Recurrence& p) {
    const Tensor query = context.input(kQuery), value = context.input(kValue);
    const int rank = query.shape.rank();
    require(rank == 3 || rank == 4, "query must have 3 or 4 dimensions, got ", query.shape);
    const Shape tokens(query.shape.begin(), query.shape.end() - 2);
    require(value.shape.rank() == rank && Shape(value.shape.begin(), value.shape.end() - 2) == tokens,
            "value is ", value.shape, " but query is ", query.shape);
    set_head_sizes(p, query.shape.back(), value.shape.back());
    p.query = p.key = operand(query.data, query.shape[rank - 2], p.key_size, "the number of query heads");
    p.key.data = input_data(context, kKey, "key", query.shape);
    p.value = operand(value.data, value.shape[rank - 2], p.value_size, "the number of value heads");
    return tokens;
  }

  static Shape bind_packed(Context& context, Recurrence& p) {
    const Tensor qkv = context.input(kQuery);
    const Shape state = context.input(kState).shape;
    require(qkv.shape.rank() == 2 || qkv.shape.rank() == 3, "packed QKV must have 2 or 3 dimensions, got ",
            qkv.shape);
    require(state.rank() == 4, "initial_state must have 4 dimensions, got ", state);
    set_head_sizes(p, state[3], state[2]);
    p.value = operand(nullptr, state[1], p.value_size, "the number of value heads");
    const int64_t rest = qkv.shape.back() - p.value.stride;
    require(rest > 0 && rest % (2 * p.key_size) == 0, "packed QKV of ", qkv.shape,
            " does not fit a state of ", state);
    p.query = p.key = operand(qkv.data, rest / (2 * p.key_size), p.key_size, "the number of query heads");
    p.key.data = qkv.as<uint8_t>() + rest / 2 * size_of(p.type);
    p.value.data = qkv.as<uint8_t>() + rest * size_of(p.type);
    p.query.stride = p.key.stride = p.value.stride = static_cast<int>(qkv.shape.back());
    return Shape(qkv.shape.begin(), qkv.shape.end() - 1);
  }

  static cuda::Sequences divide(Context& context, const Shape& tokens) {
    if (const Tensor starts = context.input(kStarts)) {
      require(tokens.rank() == 1, "cu_seqlens needs one axis of tokens, got ", tokens);
      return ragged_sequences(context, starts, tokens[0]);
    }
    if (tokens.rank() == 2) return equal_sequences(tokens[0], tokens[1]);
    const Shape state = context.input(kState).shape;
    require(state.rank() == 4, "without cu_seqlens, initial_state must give the batch size");
    require(state[0] > 0 && tokens[0] % state[0] == 0, tokens[0], " tokens do not divide into ", state[0],
            " sequences");
    return equal_sequences(state[0], tokens[0] / state[0]);
  }

  static void bind_gates(Context& context, const Shape& tokens, Recurrence& p) {
    Recurrence::Gates& gates = p.gates;
    const int heads = p.value.heads;
    const Shape by_head = with(tokens, {heads});
    gates.decay_by_key = context.input(kDecay).shape.rank() > by_head.rank();
    gates.decay =
        input_data(context, kDecay, "decay", gates.decay_by_key ? with(by_head, {p.key_size}) : by_head);
    gates.beta = input_data(context, kBeta, "beta", by_head);
    if (gates.activation == gates.none) return;
    gates.a_log = input_data<float>(context, kALog, "a_log", {heads});
    const Tensor bias = context.input(kBias);
    gates.bias = bias.as<float>();
    gates.bias_by_key = gates.decay_by_key &&
                        (bias.shape == Shape{heads, p.key_size} || bias.shape == Shape{heads * p.key_size});
    require(gates.bias_by_key || bias.shape == Shape{heads}, "dt_bias must be [", heads, "], or [", heads,
            ", ", p.key_size, "] with a decay for each key element, got ", bias.shape);
  }

  static void bind_capture(Context& context, Recurrence& p) {
    const Tensor rows = context.output(2, {p.sequences.count, p.capture.capacity * p.captured_width()});
    if (!rows || rows.bytes() == 0) return;
    const int32_t* const active = input_data<int32_t>(context, kActive, "state_update_active", {1});
    if (active && *active == 0) return cuda::clear(rows.data, rows.bytes(), context.stream());
    p.capture.rows = rows.as<float>();
    p.capture.counts = input_data<int32_t>(context, kCounts, "capture_count", {p.sequences.count});
  }

  bool packed_;
  Recurrence fixed_{};  // what the attributes settle
};

class LinearAttention : public Kernel {
 public:
  explicit LinearAttention(const Node& node)
      : rule_(node),
        query_heads_(ranged_attribute(node, "q_num_heads", 0, 1, kMaxHeads)),
        heads_(ranged_attribute(node, "kv_num_heads", 0, 1, kMaxHeads)),
        window_(ranged_attribute(node, "state_window", 0, 0, cuda::kMaxSpeculation)),
        scale_(read_scale(node)),
        state_type_(node.output(1).type) {
    decline_extensions(node, kInputs, 2,
                       {"chunk_size", "kv_num_heads", "q_num_heads", "scale", "state_window", "update_rule"});
    check_types(node, is_float, {kKey, kValue, kDecay, kBeta});
    decline_unless(is_float(state_type_), "there is no GPU kernel for a state of ", state_type_);
    require(!rule_.gated || node.input(kDecay), "this update_rule needs decay");
    require(!rule_.delta || node.input(kBeta), "this update_rule needs beta");
    require(query_heads_ % heads_ == 0 || heads_ % query_heads_ == 0, "one of q_num_heads (", query_heads_,
            ") and kv_num_heads (", heads_, ") must be a multiple of the other");
    decline_large_heads(declared_width(node.input(kQuery)) / query_heads_,
                        declared_width(node.input(kValue)) / heads_);
  }

  void run(Context& context) override {
    const Tensor query = context.input(kQuery);
    require(query.shape.rank() == 3, "query must have 3 dimensions, got ", query.shape);
    const int64_t batch = query.shape[0], length = query.shape[1];
    const auto parts = [&](Input input, const char* name, int divisor) {
      const Shape shape = context.input(input).shape;
      require(shape.rank() == 3 && shape[0] == batch && shape[1] == length && shape[2] % divisor == 0, name,
              " must be [", batch, ", ", length, ", a multiple of ", divisor, "], got ", shape);
      return shape[2] / divisor;
    };
    Recurrence p{.sequences = equal_sequences(batch, length), .type = query.type, .scale = scale_};
    set_head_sizes(p, parts(kQuery, "query", query_heads_), parts(kValue, "value", heads_));
    p.query = operand(query.data, query_heads_, p.key_size, "q_num_heads");
    p.key = operand(context.input(kKey).data, parts(kKey, "key", p.key_size), p.key_size,
                    "the number of key heads");
    p.value = operand(context.input(kValue).data, heads_, p.value_size, "kv_num_heads");

    p.gates.type = p.type;
    if (rule_.gated) {
      p.gates.decay_by_key = parts(kDecay, "decay", heads_) != 1;
      p.gates.decay = input_data(context, kDecay, "decay", {batch, length, p.decay_width()});
    }
    if (rule_.delta) {
      p.gates.beta_by_head = parts(kBeta, "beta", 1) != 1;
      p.gates.beta = input_data(context, kBeta, "beta", {batch, length, p.gates.beta_by_head ? heads_ : 1});
    }

    const StateWindow states =
        bind_window(context, kState, {batch, heads_, p.key_size, p.value_size}, window_, p.sequences.length);
    p.past = {states.past, state_type_, true};
    p.present = {states.present, state_type_, true};
    p.earlier_states = states.earlier_states;
    p.output = context.output(0, {batch, length, p.output_heads() * p.value_size}).data;
    start(p, context);
  }

 private:
  enum Input { kQuery, kKey, kValue, kState, kDecay, kBeta, kInputs };

  Rule rule_;
  int query_heads_, heads_, window_;
  float scale_;
  DType state_type_;
};

class LinearAttentionGate : public Kernel {
 public:
  explicit LinearAttentionGate(const Node& node) {
    decline_extensions(node, kInputs, 2, {});
    check_types(node, is_float, {kB});
    require(!node.output(1) || node.input(kB), "the output beta needs the input b");
  }

  void run(Context& context) override {
    const Tensor a = context.input(kA);
    require(a.shape.rank() > 0, "a must have an axis of heads");
    const Shape heads{a.shape.back()};
    cuda::activate_gates({.a = a.data,
                          .b = input_data(context, kB, "b", a.shape),
                          .bias = input_data<float>(context, kBias, "dt_bias", heads),
                          .scale = input_data<float>(context, kScale, "decay_scale", heads),
                          .decay = context.output(0, a.shape).data,
                          .beta = context.output(1, a.shape).data,
                          .type = a.type,
                          .elements = narrow<int>(a.shape.elements(), "the number of gates"),
                          .heads = narrow<int>(heads[0], "the number of heads")},
                         context.stream());
  }

 private:
  enum Input { kA, kBias, kScale, kB, kInputs };
};

template <class K>
Operator with_fixed_chunks(Operator entry) {
  entry = with_kernel<K>(entry);
  entry.create = [](const Node& node, Session& session) -> std::unique_ptr<Kernel> {
    if (constexpr int kDefault = 64; node.int_attribute("chunk_size").value_or(kDefault) != kDefault) {
      session.log()(Severity::warning, concat(node.name, ": chunk_size has no effect in Spillway"));
    }
    return std::make_unique<K>(node);
  };
  return entry;
}

}  // namespace

void add_recurrence_operators(std::vector<Operator>& list) {
  list.push_back(with_fixed_chunks<GatedDeltaNet>(
      {.domain = "com.microsoft", .name = "GatedDeltaNet", .host_inputs = {GatedDeltaNet::kActive}}));
  list.push_back(with_fixed_chunks<LinearAttention>({"com.microsoft", "LinearAttention"}));
  list.push_back(with_kernel<LinearAttentionGate>({"com.microsoft", "LinearAttentionGate"}));
}

}  // namespace spillway::ops
