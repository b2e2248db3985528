#include "ort/schemas.h"

#include <atomic>

#include "ops/operator.h"
#include "ort/nodes.h"

namespace spillway::ort {
namespace {

// A node during shape inference, where values have no names. Its n-th named dimension reads as -2 - n,
// so a contract that copies a dimension to the output carries the name along.
class InferredNode final : public AttributedNode {
 public:
  InferredNode(const Api& api, const OrtShapeInferContext* context, Text operator_name)
      : AttributedNode(api), context_(context) {
    type = operator_name;
    version = 1;
    inputs.resize(api.get(fn::ShapeInferContext_GetInputCount, context));
    for (size_t i = 0; i < inputs.size(); ++i) {
      OrtTensorInfo* info = nullptr;
      if (api.succeeds(fn::ShapeInferContext_GetInputTypeShape, context, i, &info)) read_input(i, info);
    }
  }

  std::vector<std::string> attribute_names() const override { return {}; }

  void set_output(size_t index, const ops::Value& value) const {
    const auto info = api_.make(fn::CreateTensorTypeAndShapeInfo, fn::ReleaseTensorTypeAndShapeInfo);
    api_(fn::SetTensorElementType, info.get(), static_cast<int>(value.type));
    if (value.shape) {
      std::vector<std::string> names;
      std::vector<int64_t> sizes;
      for (const int64_t size : *value.shape) {
        names.push_back(symbol(size));
        sizes.push_back(std::max<int64_t>(size, -1));
      }
      std::vector<Text> texts;
      for (const std::string& text : names) texts.push_back(text.c_str());
      api_(fn::SetDimensions, info.get(), sizes.data(), sizes.size());
      api_(fn::SetSymbolicDimensions, info.get(), texts.data(), texts.size());
    }
    api_(fn::ShapeInferContext_SetOutputTypeShape, context_, index, info.get());
  }

 private:
  void read_input(size_t index, const OrtTensorInfo* info) {
    ops::Value& value = inputs[index];
    read_type(api_, info, value);
    if (value.type != DType::undefined) value.name = concat("input ", index);
    if (!value.shape) return;
    const auto names = api_.list<Text>(fn::GetDimensionsCount, fn::GetSymbolicDimensions, info);
    for (size_t axis = 0; axis < names.size(); ++axis) {
      if ((*value.shape)[axis] >= 0 || !*names[axis]) continue;
      (*value.shape)[axis] = -2 - std::ssize(symbols_);
      symbols_.push_back(names[axis]);
    }
  }

  // An unknown dimension without a name would be stored as the size -1, and equal every other such one.
  std::string symbol(int64_t size) const {
    static std::atomic<uint64_t> unknowns;
    if (size >= 0) return "";
    const size_t index = -2 - size;
    return index < symbols_.size() ? symbols_[index] : concat("spillway_unknown_", unknowns++);
  }

  const OrtOpAttr* find(Text key) const override {
    const OrtOpAttr* attribute = nullptr;
    return api_.succeeds(fn::ShapeInferContext_GetAttribute, context_, key, &attribute) ? attribute : nullptr;
  }

  const OrtShapeInferContext* context_;
  std::vector<std::string> symbols_;
};

}  // namespace

// The runtime cannot be given an output's type without its rank. So an operator has a variant for each float
// type, in which the output's type is the first input's, and one that leaves all types open.
struct Schemas::CustomOp : OrtCustomOp {
  CustomOp(const Api& runtime, const ops::Operator& described, DType variant)
      : OrtCustomOp{},
        api(runtime),
        op(described),
        type(variant),
        provider(concat("SpillwaySchema ", variant)) {
    version = api.version();
    GetName = [](const OrtCustomOp* self) { return of(self).op.name; };
    GetExecutionProviderType = [](const OrtCustomOp* self) { return of(self).provider.c_str(); };
    GetInputType = GetOutputType = [](const OrtCustomOp* self, size_t index) {
      return static_cast<int>(index == 0 ? of(self).type : DType::undefined);
    };
    GetInputTypeCount = [](const OrtCustomOp* self) { return of(self).op.schema->optional_inputs.size(); };
    GetOutputTypeCount = [](const OrtCustomOp* self) { return 1 + of(self).op.schema->infer_further.size(); };
    GetInputCharacteristic = [](const OrtCustomOp* self, size_t index) {
      return of(self).op.schema->optional_inputs[index] ? Presence::optional : Presence::required;
    };
    GetOutputCharacteristic = [](const OrtCustomOp*, size_t) { return Presence::required; };
    GetInputMemoryType = [](const OrtCustomOp*, size_t) { return Placement::standard; };
    connect<&CustomOp::infer>(InferOutputShapeFn);
  }

  static const CustomOp& of(const OrtCustomOp* self) { return *static_cast<const CustomOp*>(self); }

  // The runtime drops an error from here. The node passes with a likely type, for its contract to refuse.
  void infer(OrtShapeInferContext* context) {
    const InferredNode node(api, context, op.name);
    const DType first_type = node.input(0).type;
    ops::Value output{.type = is_float(first_type) ? first_type : DType::f32};
    try {
      output = op.schema->infer(node);
    } catch (const Error&) {
    }
    const bool has_rank = output.shape && !output.shape->empty();  // an unknown rank may arrive as 0
    if (has_rank || output.type != first_type) node.set_output(0, output);
    for (size_t i = 0; i < op.schema->infer_further.size(); ++i)
      node.set_output(1 + i, op.schema->infer_further[i](node));
  }

  const Api api;
  const ops::Operator& op;
  const DType type;
  const std::string provider;  // one that does not exist, so the kernel comes from our registry
};

Schemas::Schemas(const Api& api, Domains which) {
  for (const ops::Operator& op : ops::operators()) {
    const Domains group = op.domain == std::string_view("com.microsoft") ? Domains::microsoft : Domains::ours;
    if (!op.schema || group != which) continue;
    if (!domains_.contains(op.domain)) {
      domains_.emplace(op.domain, api.make(fn::CreateCustomOpDomain, fn::ReleaseCustomOpDomain, op.domain));
    }
    for (const DType variant : {DType::f32, DType::f16, DType::bf16, DType::undefined}) {
      operators_.push_back(std::make_unique<CustomOp>(api, op, variant));
      api(fn::CustomOpDomain_Add, domains_.at(op.domain).get(), operators_.back().get());
    }
  }
}

Schemas::~Schemas() = default;

std::vector<OrtCustomOpDomain*> Schemas::domains() const {
  std::vector<OrtCustomOpDomain*> list;
  for (const auto& [name, domain] : domains_) list.push_back(domain.get());
  return list;
}

}  // namespace spillway::ort
