// Decides which nodes of a graph the provider runs.
#pragma once

#include "ort/capacity.h"
#include "ort/fusion.h"

namespace spillway::ort {

// One node, or the members of a fusion.
struct Claim {
  std::vector<const OrtNode*> nodes;
  std::optional<Fusion> fusion;
};

// The runtime asks about the bodies of control flow first, and may ask about a graph more than once.
class Partitioner {
 public:
  // With `cpu_fallback`, arithmetic on shapes is left to the runtime's CPU provider.
  Partitioner(ops::Session& session, std::string provider_name, bool cpu_fallback);

  // In topological order. Logs why it declines a node; throws if the model must be refused.
  std::vector<Claim> partition(const Graph& graph);

  int expert_nodes() const { return static_cast<int>(experts_.size()); }  // that it has claimed
  double weight_bytes() const { return capacity_.use().weights; }

  // For people: where each node goes, and why.
  std::string report() const;

 private:
  bool supports(const ops::Node& node, const ops::Operator* op);
  bool is_shape_arithmetic(const ops::Node& node, const ops::Operator* op) const;
  bool fits(int position, const ops::Node& node, const ops::Operator* op, bool settled);
  void decline(const ops::Node& node, Severity severity, const std::string& reason);
  void check_inputs(const Graph& graph);
  void log_once(Severity severity, const std::string& message);

  ops::Session& session_;
  const std::string provider_name_;
  const bool cpu_fallback_;
  Capacity capacity_;
  std::string overflow_;           // the node of this graph from which on nothing is taken, if any
  std::set<std::string> shapes_;   // small values that are computed from shapes, in host memory
  std::set<std::string> experts_;  // by their outputs
  std::set<std::string> logged_;
  std::map<std::string, std::vector<std::string>> rows_;  // of the report, by graph
  std::string graph_key_;
};

}  // namespace spillway::ort
