#include "ort/graph.h"

namespace spillway::ort {

Graph::Graph(const Api& api, const OrtGraph* graph, ExternalFiles& files) : api_(api) {
  // Notes the values that a pair of the runtime's functions lists.
  const auto names = [&](auto count, auto fill, auto owner) {
    std::vector<std::string> list;
    for (const OrtValueInfo* info : api.list<const OrtValueInfo*>(count, fill, owner)) {
      if (info) infos_[list.emplace_back(api.get(fn::GetValueInfoName, info))] = info;
    }
    return list;
  };
  for (const OrtNode* node : api.list<const OrtNode*>(fn::Graph_GetNumNodes, fn::Graph_GetNodes, graph)) {
    const int position = static_cast<int>(nodes.size());
    nodes.emplace_back(api, graph, node, files);
    for (const auto& name : names(fn::Node_GetNumInputs, fn::Node_GetInputs, node))
      readers_.emplace(name, position);
    for (const auto& name : names(fn::Node_GetNumImplicitInputs, fn::Node_GetImplicitInputs, node))
      readers_.emplace(name, position);
    for (const auto& name : names(fn::Node_GetNumOutputs, fn::Node_GetOutputs, node))
      producers_[name] = position;
  }
  inputs = names(fn::Graph_GetNumInputs, fn::Graph_GetInputs, graph);
  for (const auto& name : names(fn::Graph_GetNumOutputs, fn::Graph_GetOutputs, graph)) outputs.insert(name);
  if (const OrtNode* parent = api.get(fn::Graph_GetParentNode, graph)) {
    parent_type = api.get(fn::Node_GetOperatorType, parent);
    key = concat(parent_type, " '", api.get(fn::Node_GetName, parent), "', graph '",
                 api.get(fn::Graph_GetName, graph), "' of ", outputs.empty() ? "nothing" : *outputs.begin());
  }
}

std::optional<int> Graph::producer(const std::string& value) const {
  const auto found = producers_.find(value);
  return found == producers_.end() ? std::nullopt : std::optional(found->second);
}

std::vector<int> Graph::readers(const std::string& value) const {
  std::vector<int> positions;
  for (auto [at, end] = readers_.equal_range(value); at != end; ++at) positions.push_back(at->second);
  return positions;
}

const uint8_t* Graph::only_element(const ops::Value& value) const {
  if (!value.constant || !value.shape || value.shape->elements() != 1) return nullptr;
  const OrtValue* tensor = api_.get(fn::ValueInfo_GetInitializerValue, infos_.at(value.name));
  return tensor ? static_cast<const uint8_t*>(api_.get(fn::GetTensorData, tensor)) : nullptr;
}

std::optional<int64_t> Graph::integer(const ops::Value& value) const {
  const bool wide = value.type == DType::i64;
  const uint8_t* data = wide || value.type == DType::i32 ? only_element(value) : nullptr;
  if (!data) return std::nullopt;
  return wide ? load_bits<int64_t>(data) : load_bits<int32_t>(data);
}

std::optional<float> Graph::scalar(const ops::Value& value) const {
  const uint8_t* data = is_float(value.type) && value.shape == ops::Shape{} ? only_element(value) : nullptr;
  return data ? std::optional(load_number(data, value.type, 0)) : std::nullopt;
}

std::vector<std::string> Graph::symbols(const ops::Value& value) const {
  if (!value.shape) return {};
  const OrtTypeInfo* type = api_.get(fn::GetValueInfoTypeInfo, infos_.at(value.name));
  const auto names = api_.list<Text>(fn::GetDimensionsCount, fn::GetSymbolicDimensions,
                                     api_.get(fn::CastTypeInfoToTensorInfo, type));
  return {names.begin(), names.end()};
}

}  // namespace spillway::ort
