// A graph while it is partitioned: its nodes in topological order, and who makes and reads each value.
#pragma once

#include <deque>
#include <set>

#include "ort/nodes.h"

namespace spillway::ort {

class Graph {
 public:
  Graph(const Api& api, const OrtGraph* graph, ExternalFiles& files);

  std::deque<GraphNode> nodes;
  std::vector<std::string> inputs;
  std::set<std::string> outputs;
  std::string parent_type;  // of the node whose body this is; empty for the main graph
  std::string key;          // the same whenever the runtime asks about this graph

  // Nodes are given by their positions, in order. A node reads what its bodies read.
  std::optional<int> producer(const std::string& value) const;
  std::vector<int> readers(const std::string& value) const;

  std::optional<int64_t> integer(const ops::Value& value) const;    // of a constant that is one integer
  std::optional<float> scalar(const ops::Value& value) const;       // of a constant float without axes
  std::vector<std::string> symbols(const ops::Value& value) const;  // the names of its dimensions, or empty

 private:
  const uint8_t* only_element(const ops::Value& value) const;  // null unless it is a constant with one

  const Api& api_;
  std::map<std::string, int> producers_;
  std::multimap<std::string, int> readers_;
  std::map<std::string, const OrtValueInfo*> infos_;
};

}  // namespace spillway::ort
