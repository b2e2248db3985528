// The runtime's views of a node, each presented as an ops::Node.
#pragma once

#include <filesystem>
#include <variant>

#include "ops/node.h"
#include "ort/api.h"

namespace spillway::ort {

// Sets a value's type and shape. `info` is null for anything but a tensor.
void read_type(const Api& api, const OrtTensorInfo* info, ops::Value& value);

// "MoEPacked 'layer0'", for messages.
std::string describe(const ops::Node& node);

// Where constants are stored. The runtime tells that while partitioning only, and kernels need it later.
class ExternalFiles {
 public:
  ExternalFiles(std::filesystem::path folder, std::filesystem::path source_root)
      : folder_(std::move(folder)), source_root_(std::move(source_root)) {}

  // The option source_root, which is relative to the model's folder and by default that folder.
  std::filesystem::path root(const std::filesystem::path& model) const;

  void add(const ops::Value& constant, const std::filesystem::path& model, Text location, int64_t offset);
  std::optional<os::FileRegion> find(const std::string& name) const;

 private:
  std::filesystem::path folder_;  // empty unless the session names one in place of the model's
  std::filesystem::path source_root_;
  std::map<std::string, std::optional<os::FileRegion>> regions_;  // empty where subgraphs share a name
};

// A node whose attributes are OrtOpAttr objects.
class AttributedNode : public ops::Node {
 public:
  std::optional<int64_t> int_attribute(Text key) const override;
  std::optional<float> float_attribute(Text key) const override;
  std::optional<std::string> string_attribute(Text key) const override;
  std::optional<std::vector<int64_t>> ints_attribute(Text key) const override;
  std::optional<std::vector<float>> floats_attribute(Text key) const override;
  std::optional<std::vector<std::string>> strings_attribute(Text key) const override;
  std::optional<ops::Literal> tensor_attribute(Text key) const override;

 protected:
  explicit AttributedNode(const Api& api) : api_(api) {}

  const Api& api_;

 private:
  virtual const OrtOpAttr* find(Text key) const = 0;

  template <class Elements>
  std::optional<Elements> read(Text key, AttributeType expected, Text expected_name) const;
};

// While partitioning.
class GraphNode final : public AttributedNode {
 public:
  GraphNode(const Api& api, const OrtGraph* graph, const OrtNode* node, ExternalFiles& files);

  std::vector<std::string> attribute_names() const override;

  const OrtNode* handle;
  std::string domain;
  std::string provider;  // that an earlier pass gave it to, if any

 private:
  const OrtOpAttr* find(Text key) const override;

  std::map<std::string, const OrtOpAttr*> attributes_;
};

// At kernel creation.
class KernelNode final : public ops::Node {
 public:
  KernelNode(const Api& api, const OrtKernelInfo* info, Text operator_name, const ExternalFiles& files);

  std::optional<int64_t> int_attribute(Text key) const override;
  std::optional<float> float_attribute(Text key) const override;
  std::optional<std::string> string_attribute(Text key) const override;
  std::optional<std::vector<int64_t>> ints_attribute(Text key) const override;
  std::optional<std::vector<float>> floats_attribute(Text key) const override;
  std::optional<std::vector<std::string>> strings_attribute(Text key) const override;
  std::optional<ops::Literal> tensor_attribute(Text key) const override;
  std::vector<std::string> attribute_names() const override { return {}; }

 private:
  const Api& api_;
  const OrtKernelInfo* info_;
};

// A node that is in no model, for running an operator's kernel on other nodes' behalf.
class MadeNode final : public ops::Node {
 public:
  using Attributes = std::map<std::string, std::variant<int64_t, float, std::string, std::vector<int64_t>>>;

  void set(Text operator_name, std::vector<ops::Value> operands, Attributes attributes);

  std::optional<int64_t> int_attribute(Text key) const override { return find<int64_t>(key); }
  std::optional<float> float_attribute(Text key) const override { return find<float>(key); }
  std::optional<std::string> string_attribute(Text key) const override { return find<std::string>(key); }
  std::optional<std::vector<int64_t>> ints_attribute(Text key) const override {
    return find<std::vector<int64_t>>(key);
  }
  std::optional<std::vector<float>> floats_attribute(Text) const override { return {}; }
  std::optional<std::vector<std::string>> strings_attribute(Text) const override { return {}; }
  std::optional<ops::Literal> tensor_attribute(Text) const override { return {}; }
  std::vector<std::string> attribute_names() const override { return {}; }

 private:
  template <class T>
  std::optional<T> find(Text key) const {
    const auto found = attributes_.find(key);
    return found == attributes_.end() ? std::nullopt : std::optional(std::get<T>(found->second));
  }

  Attributes attributes_;
};

}  // namespace spillway::ort
