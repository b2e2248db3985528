// Decides which nodes of a graph the provider runs.
#pragma once

#include <set>

#include "ops/session.h"
#include "ort/nodes.h"

namespace spillway::ort {

bool runs_on(const ops::Operator& op, ops::Device device);

class Partitioner {
 public:
  // With `cpu_fallback`, arithmetic on shapes is left to the runtime's CPU provider.
  Partitioner(ops::Session& session, bool cpu_fallback) : session_(session), cpu_fallback_(cpu_fallback) {}

  // Takes nodes in topological order. Logs why it declines one; throws if the model must be refused.
  bool claim(const GraphNode& node);
  int expert_nodes() const { return static_cast<int>(experts_.size()); }  // that it has claimed

 private:
  bool is_shape_arithmetic(const ops::Node& node, const ops::Operator* op) const;
  void decline(const ops::Node& node, Severity severity, const std::string& reason);

  ops::Session& session_;
  bool cpu_fallback_;
  std::set<std::string> shapes_;    // small values that are computed from shapes, in host memory
  std::set<std::string> experts_;   // by their outputs
  std::set<std::string> declined_;  // the runtime may ask about a node more than once
};

}  // namespace spillway::ort
