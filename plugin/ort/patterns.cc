// The groups of nodes that are fused.
#include <algorithm>
#include <cmath>

#include "ort/fusion.h"

namespace spillway::ort {
namespace {

using ops::Node;
using ops::Shape;
using ops::Value;

Term op(Text type, std::vector<Term> inputs, bool (*accepts)(const Node&) = nullptr) {
  Term term;
  term.type = type, term.inputs = std::move(inputs), term.accepts = accepts;
  return term;
}

Term one_of(std::vector<Term> alternatives) {
  Term term;
  term.alternatives = std::move(alternatives);
  return term;
}

Term named(Text name, Term term) {
  term.name = name;
  return term;
}

Term scalar(Text name) {
  Term term(name);
  term.scalar = true;
  return term;
}

Term silu(const Term& x) {
  return one_of(
      {op("Swish", {x}, [](const Node& node) { return node.float_attribute("alpha").value_or(1) == 1; }),
       op("com.microsoft.QuickGelu", {x},
          [](const Node& node) { return node.float_attribute("alpha") == 1; }),
       op("Mul", {x, op("Sigmoid", {x})})});
}

// A depthwise convolution over the past and the input, and the new past, which is the end of the two.
std::vector<Term> causal_conv() {
  const Term both = named("both", op("Concat", {"past", "input"}));
  const Term conv = named("conv", op("Conv", {both, "weight"}));
  const Term addend = named("addend", one_of({op("Reshape", {"reshaped"}), {}}));
  const Term sum = one_of({op("Add", {conv, addend}), conv});
  const Term length = named("length", op("Gather", {named("shape", op("Shape", {both})), "axis"}));
  const auto listed = [](const Term& x) { return one_of({op("Reshape", {x}), op("Unsqueeze", {x}), x}); };
  const Term start = one_of({listed(op("Sub", {length, "kept"})), "start"});
  return {one_of({named("activated", silu(sum)), sum}),
          named("present", op("Slice", {both, start, one_of({listed(length), "end"}), "axes"}))};
}

// Negative where the graph does not say.
int64_t declared(const Value& value, int axis) {
  return value.shape && value.shape->rank() == 3 ? (*value.shape)[axis] : -1;
}

bool is_time_axis(std::optional<int64_t> axis) { return axis == 2 || axis == -1; }

bool all_are(const Node& node, Text key, int64_t wanted) {
  const auto values = node.ints_attribute(key).value_or(std::vector<int64_t>{});
  return std::ranges::count(values, wanted) == std::ssize(values);
}

bool slices_the_end(const Match& match, int64_t kept) {
  const auto integer = [&](Text name) { return match.graph->integer(match[name]); };
  const int64_t length = declared(match["both"], 2);
  const Value& step = match.node("present").input(4);
  const bool measures =
      !match["length"] || (is_time_axis(integer("axis")) && !match.node("shape").int_attribute("end") &&
                           match.node("shape").int_attribute("start").value_or(0) == 0);
  const bool starts = integer("kept") == kept || (kept > 0 && integer("start") == -kept) ||
                      (length >= 0 && integer("start") == length - kept);
  const bool ends = !match["end"] || integer("end") >= (length < 0 ? INT32_MAX : length);
  return measures && starts && ends && is_time_axis(integer("axes")) &&
         (!step || match.graph->integer(step) == 1);
}

void build_causal_conv(const Match& match, Fusion& fusion) {
  const Node &concat = match.node("both"), &conv = match.node("conv");
  const Value &weight = match["weight"], &addend = match["addend"];
  const Value& bias = !addend ? conv.input(2) : match["reshaped"] ? match["reshaped"] : addend;
  const int64_t channels = declared(weight, 0);
  decline_unless(weight.constant && (!bias || bias.constant), "the weight and the bias must be constants");
  decline_unless(declared(weight, 1) == 1 && conv.int_attribute("group").value_or(1) == channels,
                 "the convolution is not depthwise in one dimension");
  const std::string padding = conv.string_attribute("auto_pad").value_or("NOTSET");
  decline_unless(
      all_are(conv, "pads", 0) && all_are(conv, "strides", 1) && (padding == "NOTSET" || padding == "VALID"),
      "the convolution has padding or a stride");
  decline_unless(!addend || (!conv.input(2) &&
                             (addend.shape == Shape{1, channels, 1} || addend.shape == Shape{channels, 1})),
                 "what is added is not one bias for each channel");
  const auto dilations = conv.ints_attribute("dilations").value_or(std::vector<int64_t>{1});
  decline_unless(dilations.size() == 1, "the convolution has ", dilations.size(), " dilations");
  const int64_t kept = checked_product(declared(weight, 2) - 1, dilations[0], "the convolution's reach");
  decline_unless(concat.inputs.size() == 2 && is_time_axis(concat.int_attribute("axis")) &&
                     declared(match["past"], 2) == kept,
                 "the input does not follow a past of the declared length ", kept);
  decline_unless(slices_the_end(match, kept), "the slice is not of the last ", kept, " positions");
  fusion.node.set("CausalConvWithState", {match["input"], weight, bias, match["past"]},
                  {{"dilation", dilations[0]}, {"activation", match["activated"] ? "silu" : "none"}});
  fusion.flat_inputs = {2};
}

// x (1 + erf(x / √2)) / 2, with its three factors in any order.
Term gelu(const Term& x) {
  const Term scaled = one_of({op("Div", {x, scalar("root")}), op("Mul", {x, scalar("inverse root")})});
  const Term sum = op("Add", {op("Erf", {scaled}), scalar("one")}), half = scalar("half");
  return one_of({op("Mul", {op("Mul", {sum, x}), half}), op("Mul", {sum, op("Mul", {x, half})}),
                 op("Mul", {op("Mul", {sum, half}), x})});
}

void build_gelu(const Match& match, Fusion& fusion) {
  const Value& x = match["x"];
  const auto is = [&](Text name, double wanted) {
    return !match[name] ||
           std::abs(*match.graph->scalar(match[name]) / wanted - 1) < (is_half(x.type) ? 2e-4 : 1e-6);
  };
  decline_unless(
      is("root", std::sqrt(2.0)) && is("inverse root", std::sqrt(0.5)) && is("one", 1) && is("half", 0.5),
      "its constants are not those of GELU");
  if (!match["first"]) return fusion.node.set("Gelu", {x}, {});
  const bool swapped = match["first"].constant;
  const Value &input = match[swapped ? "second" : "first"], &bias = match[swapped ? "first" : "second"];
  decline_unless(input.shape && !input.shape->empty() && input.shape->back() > 0 &&
                     bias.shape == Shape{input.shape->back()},
                 "what is added is not one bias for each column");
  fusion.node.set("BiasGelu", {input, bias}, {});
}

// Two products with a softmax between. It is `whole` with the transposes and factors of its operands.
Term attention(bool whole) {
  const auto times = [](const Term& x, Text factor) { return one_of({op("Mul", {x, scalar(factor)}), x}); };
  const auto operand = [&](Text name, Text transposed) -> Term {
    const auto has_order = [](const Node& node) { return node.ints_attribute("perm").has_value(); };
    return whole ? one_of({named(transposed, op("Transpose", {name}, has_order)), name}) : name;
  };
  const Term query = operand("query", "query_order"), key = operand("key", "key_order");
  const Term product =
      op("MatMul", {whole ? times(query, "query factor") : query, whole ? times(key, "key factor") : key});
  const Term scaled = one_of({op("Div", {product, scalar("divisor")}), times(product, "factor")});
  const Term weights = named("weights", op("Softmax", {one_of({op("Add", {scaled, "bias"}), scaled})}));
  return op("MatMul", {weights, operand("value", "value_order")});
}

void build_attention(const Match& match, Fusion& fusion) {
  const auto rank = [&](Text name) { return match[name].shape ? match[name].shape->rank() : -1; };
  decline_unless(!match["bias"] || (rank("bias") >= 1 && rank("bias") <= 4),
                 "its bias is not declared to have 1 to 4 dimensions");
  const Node& softmax = match.node("weights");
  const int64_t axis = softmax.int_attribute("axis").value_or(softmax.version < 13 ? 1 : -1);
  decline_unless(axis == 3 || axis == -1, "the softmax is not over the keys");
  const auto factor = [&](Text name) { return match[name] ? *match.graph->scalar(match[name]) : 1; };
  const float scale = factor("query factor") * factor("key factor") * factor("factor") / factor("divisor");
  decline_unless(std::isfinite(scale), "its scale is not finite");
  MadeNode::Attributes attributes{{"scale", scale}};
  for (const std::string operand : {"query", "key", "value"}) {
    const std::string name = operand + "_order";
    const bool transposed = bool(match[name.c_str()]);
    const auto order =
        transposed ? *match.node(name.c_str()).ints_attribute("perm") : std::vector<int64_t>{0, 1, 2, 3};
    decline_unless(transposed ? order.size() == 4 : rank(operand.c_str()) == 4, "its ", operand,
                   " is not declared to have 4 dimensions");
    attributes[name] = order;
  }
  fusion.domain = "ai.spillway";
  fusion.node.set("Attention", {match["query"], match["key"], match["value"], match["bias"]}, attributes);
}

}  // namespace

std::span<const Pattern> patterns() {
  static const Pattern all[] = {
      {&Options::fuse_transformer, {attention(true)}, build_attention},
      {&Options::fuse_transformer, {attention(false)}, build_attention},
      {&Options::fuse_transformer, {gelu(named("x", op("Add", {"first", "second"})))}, build_gelu},
      {&Options::fuse_transformer, {gelu("x")}, build_gelu},
      {&Options::fuse_causal_conv, causal_conv(), build_causal_conv},
      {&Options::fuse_swish,
       {op("Mul", {silu("gate"), "up"})},
       [](const Match& match, Fusion& fusion) {
         fusion.node.set("SwiGLU", {match["gate"], match["up"]}, {{"broadcast", int64_t{1}}});
       }},
      {&Options::fuse_swish,
       {silu("x")},
       [](const Match& match, Fusion& fusion) {
         fusion.node.set("QuickGelu", {match["x"]}, {{"alpha", 1.f}});
       }},
  };
  return all;
}

}  // namespace spillway::ort
