#include "ort/nodes.h"

#include <span>

namespace spillway::ort {
namespace {

// For the functions that give a length when passed no buffer.
template <class Elements, class Function, class... Arguments>
std::optional<Elements> read_sized(const Api& api, Function function, Arguments... arguments) {
  size_t count = 0;
  if (!api.succeeds(function, arguments..., nullptr, &count)) return std::nullopt;
  Elements elements(count, 0);
  if (count > 0) api(function, arguments..., elements.data(), &count);
  if (std::is_same_v<Elements, std::string> && count > 0) elements.pop_back();  // the terminator
  return elements;
}

template <class T, class Function>
std::optional<T> read_scalar(const Api& api, Function function, const OrtKernelInfo* info, Text key) {
  T value{};
  return api.succeeds(function, info, key, &value) ? std::optional(value) : std::nullopt;
}

ops::Literal read_literal(const Api& api, const OrtValue* tensor) {
  int type = 0;
  const int64_t* sizes = nullptr;
  const size_t rank = api.get(fn::GetTensorElementTypeAndShapeDataReference, tensor, &type, &sizes);
  ops::Literal literal{static_cast<DType>(type), ops::Shape(sizes, sizes + rank)};
  decline_unless(size_of(literal.type) > 0, "an attribute holds a tensor of ", literal.type);
  const auto* data = static_cast<const uint8_t*>(api.get(fn::GetTensorData, tensor));
  literal.bytes.assign(data, data + api.get(fn::GetTensorSizeInBytes, tensor));
  return literal;
}

ops::Value read_graph_value(const Api& api, const OrtValueInfo* info) {
  ops::Value value;
  if (!info) return value;
  value.name = api.get(fn::GetValueInfoName, info);
  if (const OrtTypeInfo* type = nullptr; api.succeeds(fn::GetValueInfoTypeInfo, info, &type) && type) {
    read_type(api, api.get(fn::CastTypeInfoToTensorInfo, type), value);
  }
  value.constant = api.get(fn::ValueInfo_IsConstantInitializer, info);
  return value;
}

template <class Count, class Name, class Type>
std::vector<ops::Value> read_kernel_values(const Api& api, const OrtKernelInfo* info, Count count, Name name,
                                           Type type) {
  std::vector<ops::Value> values(api.get(count, info));
  for (size_t i = 0; i < values.size(); ++i) {
    values[i].name = read_sized<std::string>(api, name, info, i).value_or("");
    if (!values[i]) continue;
    const auto type_info = api.make(type, fn::ReleaseTypeInfo, info, i);
    read_type(api, api.get(fn::CastTypeInfoToTensorInfo, type_info.get()), values[i]);
  }
  return values;
}

}  // namespace

void read_type(const Api& api, const OrtTensorInfo* info, ops::Value& value) {
  if (!info) return;
  value.type = static_cast<DType>(api.get(fn::GetTensorElementType, info));
  if (!api(fn::TensorTypeAndShape_HasShape, info)) return;
  const auto dimensions = api.list<int64_t>(fn::GetDimensionsCount, fn::GetDimensions, info);
  value.shape.emplace(dimensions.begin(), dimensions.end());
}

std::string describe(const ops::Node& node) { return concat(node.type, " '", node.name, "'"); }

std::filesystem::path ExternalFiles::root(const std::filesystem::path& model) const {
  return (folder_.empty() ? model.parent_path() : folder_) / source_root_;
}

void ExternalFiles::add(const ops::Value& constant, const std::filesystem::path& model, Text location,
                        int64_t offset) {
  if (!constant.shape || size_of(constant.type) == 0) return;
  // Older runtimes ignore the session's folder for a model that they read from a file.
  const bool in_root = !source_root_.empty() || exists(root(model) / location);
  const auto path = weakly_canonical(absolute((in_root ? root(model) : model.parent_path()) / location));
  const int64_t bytes =
      checked_product(constant.shape->elements(), size_of(constant.type), "a tensor's size");
  auto& known = regions_.try_emplace(constant.name, os::FileRegion{path, offset, bytes}).first->second;
  if (known && (known->path != path || known->offset != offset)) known.reset();
}

std::optional<os::FileRegion> ExternalFiles::find(const std::string& name) const {
  const auto found = regions_.find(name);
  return found == regions_.end() ? std::nullopt : found->second;
}

template <class Elements>
std::optional<Elements> AttributedNode::read(Text key, AttributeType expected, Text expected_name) const {
  const OrtOpAttr* attribute = find(key);
  if (!attribute) return std::nullopt;
  require(api_.get(fn::OpAttr_GetType, attribute) == expected, "attribute ", key, " must be ", expected_name);
  size_t bytes = 0;
  api_.succeeds(fn::ReadOpAttr, attribute, expected, nullptr, 0, &bytes);
  Elements elements(bytes / sizeof(typename Elements::value_type), 0);
  if (bytes > 0) api_(fn::ReadOpAttr, attribute, expected, elements.data(), bytes, &bytes);
  return elements;
}

std::optional<int64_t> AttributedNode::int_attribute(Text key) const {
  const auto values = read<std::vector<int64_t>>(key, AttributeType::integer, "an integer");
  return values ? std::optional(values->at(0)) : std::nullopt;
}

std::optional<float> AttributedNode::float_attribute(Text key) const {
  const auto values = read<std::vector<float>>(key, AttributeType::real, "a float");
  return values ? std::optional(values->at(0)) : std::nullopt;
}

std::optional<std::string> AttributedNode::string_attribute(Text key) const {
  return read<std::string>(key, AttributeType::string, "a string");
}

std::optional<std::vector<int64_t>> AttributedNode::ints_attribute(Text key) const {
  return read<std::vector<int64_t>>(key, AttributeType::integers, "a list of integers");
}

std::optional<std::vector<float>> AttributedNode::floats_attribute(Text key) const {
  return read<std::vector<float>>(key, AttributeType::reals, "a list of floats");
}

std::optional<std::vector<std::string>> AttributedNode::strings_attribute(Text key) const {
  const auto joined = read<std::string>(key, AttributeType::strings, "a list of strings");
  if (!joined) return std::nullopt;
  decline_unless(api_.has(fn::KernelInfoGetAttributeArray_string),
                 "this version of ONNX Runtime does not give kernels the attribute ", key);
  std::vector<std::string> strings;
  std::istringstream stream(*joined);
  for (std::string text; std::getline(stream, text, '\0');) strings.push_back(text);
  return strings;
}

std::optional<ops::Literal> AttributedNode::tensor_attribute(Text key) const {
  const OrtOpAttr* attribute = find(key);
  if (!attribute) return std::nullopt;
  return read_literal(api_,
                      api_.make(fn::OpAttr_GetTensorAttributeAsOrtValue, fn::ReleaseValue, attribute).get());
}

GraphNode::GraphNode(const Api& api, const OrtGraph* graph, const OrtNode* node, ExternalFiles& files)
    : AttributedNode(api), handle(node), domain(api.get(fn::Node_GetDomain, node)) {
  if (const Text owner = api.get(fn::Node_GetEpName, node)) provider = owner;
  type = api.get(fn::Node_GetOperatorType, node);
  version = api.get(fn::Node_GetSinceVersion, node);
  for (const auto* info : api.list<const OrtValueInfo*>(fn::Node_GetNumInputs, fn::Node_GetInputs, node)) {
    ops::Value& value = inputs.emplace_back(read_graph_value(api, info));
    if (!value.constant) continue;
    if (value.type == DType::i32 && value.shape && value.shape->rank() == 1) {
      if (const OrtValue* tensor = api.get(fn::ValueInfo_GetInitializerValue, info))
        value.host_data = api.get(fn::GetTensorData, tensor);
    }
    const auto external =
        api.make(fn::ValueInfo_GetExternalInitializerInfo, fn::ReleaseExternalInitializerInfo, info);
    if (!external) continue;
    files.add(value, api.get(fn::Graph_GetModelPath, graph),
              api(fn::ExternalInitializerInfo_GetFilePath, external.get()),
              api(fn::ExternalInitializerInfo_GetFileOffset, external.get()));
    value.file = files.find(value.name);
  }
  for (const auto* info : api.list<const OrtValueInfo*>(fn::Node_GetNumOutputs, fn::Node_GetOutputs, node)) {
    outputs.push_back(read_graph_value(api, info));
  }
  for (const auto* entry :
       api.list<const OrtOpAttr*>(fn::Node_GetNumAttributes, fn::Node_GetAttributes, node)) {
    attributes_[api.get(fn::OpAttr_GetName, entry)] = entry;
  }
  name = api.get(fn::Node_GetName, node);
  if (name.empty()) name = output(0).name;
}

std::vector<std::string> GraphNode::attribute_names() const {
  std::vector<std::string> names;
  for (const auto& [key, attribute] : attributes_) names.push_back(key);
  return names;
}

const OrtOpAttr* GraphNode::find(Text key) const {
  const auto found = attributes_.find(key);
  return found == attributes_.end() ? nullptr : found->second;
}

KernelNode::KernelNode(const Api& api, const OrtKernelInfo* info, Text operator_name,
                       const ExternalFiles& files)
    : api_(api), info_(info) {
  type = operator_name;
  version = api.get(fn::KernelInfo_GetOperatorSinceVersion, info);
  inputs = read_kernel_values(api, info, fn::KernelInfo_GetInputCount, fn::KernelInfo_GetInputName,
                              fn::KernelInfo_GetInputTypeInfo);
  outputs = read_kernel_values(api, info, fn::KernelInfo_GetOutputCount, fn::KernelInfo_GetOutputName,
                               fn::KernelInfo_GetOutputTypeInfo);
  for (size_t i = 0; i < inputs.size(); ++i) {
    ops::Value& value = inputs[i];
    if (!value) continue;
    int constant = 0;
    const OrtValue* tensor = api.get(fn::KernelInfoGetConstantInput_tensor, info, i, &constant);
    if (!constant) continue;
    value.constant = true;
    value.file = files.find(value.name);
    if (api(fn::MemoryDevice_GetDeviceType, api(fn::Value_GetMemoryDevice, tensor)) == DeviceType::cpu) {
      value.host_data = api.get(fn::GetTensorData, tensor);
    }
  }
  name = read_sized<std::string>(api, fn::KernelInfo_GetNodeName, info).value_or("");
  if (name.empty()) name = output(0).name;
}

std::optional<int64_t> KernelNode::int_attribute(Text key) const {
  return read_scalar<int64_t>(api_, fn::KernelInfoGetAttribute_int64, info_, key);
}

std::optional<float> KernelNode::float_attribute(Text key) const {
  return read_scalar<float>(api_, fn::KernelInfoGetAttribute_float, info_, key);
}

std::optional<std::string> KernelNode::string_attribute(Text key) const {
  return read_sized<std::string>(api_, fn::KernelInfoGetAttribute_string, info_, key);
}

std::optional<std::vector<int64_t>> KernelNode::ints_attribute(Text key) const {
  return read_sized<std::vector<int64_t>>(api_, fn::KernelInfoGetAttributeArray_int64, info_, key);
}

std::optional<std::vector<float>> KernelNode::floats_attribute(Text key) const {
  return read_sized<std::vector<float>>(api_, fn::KernelInfoGetAttributeArray_float, info_, key);
}

std::optional<std::vector<std::string>> KernelNode::strings_attribute(Text key) const {
  OrtAllocator* allocator = api_.get(fn::GetAllocatorWithDefaultOptions);
  char** texts = nullptr;
  size_t count = 0;
  if (!api_.has(fn::KernelInfoGetAttributeArray_string) ||
      !api_.succeeds(fn::KernelInfoGetAttributeArray_string, info_, key, allocator, &texts, &count)) {
    return std::nullopt;
  }
  const std::vector<std::string> strings(texts, texts + count);
  for (char* text : std::span(texts, count)) allocator->Free(allocator, text);
  if (texts) allocator->Free(allocator, texts);
  return strings;
}

std::optional<ops::Literal> KernelNode::tensor_attribute(Text key) const {
  OrtAllocator* allocator = api_.get(fn::GetAllocatorWithDefaultOptions);
  OrtValue* tensor = nullptr;
  if (!api_.succeeds(fn::KernelInfoGetAttribute_tensor, info_, key, allocator, &tensor)) return std::nullopt;
  return read_literal(api_, Handle<OrtValue>(tensor, api_.address(fn::ReleaseValue)).get());
}

void MadeNode::set(Text operator_name, std::vector<ops::Value> operands, Attributes attributes) {
  type = operator_name;
  version = 1;
  inputs = std::move(operands);
  attributes_ = std::move(attributes);
}

}  // namespace spillway::ort
