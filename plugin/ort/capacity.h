// Estimates the device memory that the GPU's nodes need, as they are taken one by one.
#pragma once

#include "ops/session.h"
#include "ort/graph.h"

namespace spillway::ort {

// Sizes are floating point, so that no declared shape can overflow them.
class Capacity {
 public:
  struct Use {
    double weights = 0;  // and the inputs, which also last a whole run
    double working = 0;  // activations and scratch space, at their peak

    double total() const { return weights + working; }
  };

  explicit Capacity(const Options& options) : options_(options) {}

  // Forgets what an earlier pass took of this graph, which must outlive the calls of `take`.
  void begin(const Graph& graph);

  // Counts the node at `position`, unless that would pass `limit`. Returns the use with the node either way.
  // `op` may be null. Expert nodes name their weights as host inputs.
  Use take(int position, const ops::Node& node, const ops::Operator* op, bool has_experts, double limit);

  Use use() const { return use_; }
  const std::set<std::string>& open_inputs() const { return open_inputs_; }  // their dimensions count as 1

 private:
  struct Size {
    double elements = 1;
    double open = 1;  // the product of the dimensions that are not fixed
  };

  struct Ledger {
    std::map<std::string, double> weights;
    double working = 0;
  };

  void bind_symbols(const ops::Value& input);
  Size measure(const ops::Value& value, Size inputs);
  void measure_all();
  double bytes_of(const ops::Value& value) const;
  int last_reader(const std::string& value) const;

  const Options& options_;
  std::map<std::string, Ledger> ledgers_;  // by graph
  std::set<std::string> open_inputs_;

  // Of the graph at hand.
  const Graph* graph_ = nullptr;
  std::map<std::string, int64_t> symbols_;
  std::map<std::string, Size> sizes_;
  std::set<std::string> counted_;    // the weights of every graph, and this one's activations
  std::multimap<int, double> live_;  // activations, by their last readers
  double bodies_ = 0;                // the most working memory of another graph
  Use use_;
};

}  // namespace spillway::ort
