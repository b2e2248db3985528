#include "ort/capacity.h"

#include <algorithm>
#include <cmath>

namespace spillway::ort {
namespace {

// A node's scratch space is at most a copy of its activations, such as a cache that attention stages, and
// this much for partial sums and the libraries.
constexpr double kFixedScratch = 32 << 20;
constexpr double kUsualExpertWorkingBytes = 256 << 20;

}  // namespace

void Capacity::begin(const Graph& graph) {
  graph_ = &graph;
  ledgers_[graph.key] = {};
  counted_.clear(), live_.clear();
  use_ = {};
  for (const auto& [key, ledger] : ledgers_) {
    for (const auto& [name, bytes] : ledger.weights) use_.weights += counted_.insert(name).second ? bytes : 0;
    use_.working = std::max(use_.working, ledger.working);
  }
  bodies_ = use_.working;
  measure_all();
}

Capacity::Use Capacity::take(int position, const ops::Node& node, const ops::Operator* op, bool has_experts,
                             double limit) {
  const bool offloads = has_experts && options_.mode != Options::Mode::disabled;
  const auto on_host = [&](auto list, int index) { return op && std::ranges::count(op->*list, index) > 0; };
  std::map<std::string, double> weights, activations;
  double scratch = kFixedScratch;
  if (offloads)
    weights["the experts' working memory"] = options_.device_working_bytes.value_or(kUsualExpertWorkingBytes);
  for (int i = 0; i < std::ssize(node.inputs); ++i) {
    const ops::Value& input = node.inputs[i];
    if (!input || (on_host(&ops::Operator::host_inputs, i) && (!has_experts || offloads))) continue;
    (graph_->producer(input.name) ? activations : weights)[input.name] = bytes_of(input);
    scratch += input.constant ? 0 : bytes_of(input);
  }
  for (int i = 0; i < std::ssize(node.outputs); ++i) {
    const ops::Value& output = node.outputs[i];
    if (output && !on_host(&ops::Operator::host_outputs, i)) activations[output.name] = bytes_of(output);
  }
  for (auto* values : {&weights, &activations})
    std::erase_if(*values, [&](const auto& entry) { return counted_.contains(entry.first); });

  const auto sum = [](const auto& entries) {
    double total = 0;
    for (const auto& [key, bytes] : entries) total += bytes;
    return total;
  };
  live_.erase(live_.begin(), live_.lower_bound(position));
  // The runtime asks about a node's bodies before the node, and they run while its activations are live.
  const double working = sum(live_) + sum(activations) + scratch + (op && !op->create ? bodies_ : 0);
  const Use wanted{use_.weights + sum(weights), std::max(use_.working, working)};
  if (wanted.total() > limit) return wanted;

  Ledger& ledger = ledgers_[graph_->key];
  ledger.working = std::max(ledger.working, working);
  ledger.weights.insert(weights.begin(), weights.end());
  for (const auto& [name, bytes] : weights) counted_.insert(name);
  for (const auto& [name, bytes] : activations)
    counted_.insert(name), live_.emplace(last_reader(name), bytes);
  return use_ = wanted;
}

void Capacity::measure_all() {
  symbols_.clear(), sizes_.clear();
  for (const GraphNode& node : graph_->nodes) {
    for (const ops::Value& input : node.inputs) bind_symbols(input);
  }
  for (const GraphNode& node : graph_->nodes) {
    Size largest;
    for (const ops::Value& input : node.inputs) {
      if (!input) continue;
      const Size size = sizes_.contains(input.name) ? sizes_[input.name] : measure(input, {});
      if (!input.constant)
        largest = {std::max(largest.elements, size.elements), std::max(largest.open, size.open)};
    }
    for (const ops::Value& output : node.outputs) {
      if (output) measure(output, largest);
    }
  }
}

void Capacity::bind_symbols(const ops::Value& input) {
  const auto given = options_.partition.input_shapes.find(input.name);
  if (given == options_.partition.input_shapes.end()) return;
  const ops::Shape shape(given->second.begin(), given->second.end());
  Size& size = sizes_[input.name] = {};
  const std::vector<std::string> names = graph_->symbols(input);
  if (input.shape && input.shape->rank() != shape.rank())
    fail("session.max_shape_override gives ", input.name, " the shape ", shape, ", but it is ", *input.shape);
  for (int axis = 0; axis < shape.rank(); ++axis) {
    size.elements *= shape[axis];
    if (!input.shape || (*input.shape)[axis] >= 0) continue;
    size.open *= shape[axis];
    if (!names[axis].empty()) symbols_[names[axis]] = std::max(symbols_[names[axis]], shape[axis]);
  }
}

// Where the graph does not settle a size, a value with a fixed last dimension has as many rows as the largest
// of its node's `inputs`, and any other as many elements.
Capacity::Size Capacity::measure(const ops::Value& value, Size inputs) {
  const std::vector<std::string> names = graph_->symbols(value);
  double fixed = 1, open = 1;
  bool settled = value.shape.has_value();
  for (size_t axis = 0; axis < names.size(); ++axis) {
    if (const int64_t size = (*value.shape)[axis]; size >= 0) {
      fixed *= size;
    } else if (const auto known = symbols_.find(names[axis]); known != symbols_.end()) {
      open *= known->second;
    } else {
      settled = false;
    }
  }
  if (settled) return sizes_[value.name] = {fixed * open, open};
  if (graph_->parent_type.empty() && !graph_->producer(value.name)) open_inputs_.insert(value.name);
  open = std::max(open, inputs.open);
  const bool has_rows = value.shape && value.shape->back() >= 0;
  return sizes_[value.name] = {has_rows ? fixed * open : std::max(fixed * open, inputs.elements), open};
}

// Types without a size of their own are the 4-bit ones.
double Capacity::bytes_of(const ops::Value& value) const {
  const int size = size_of(value.type);
  return std::ceil(sizes_.at(value.name).elements * (size > 0 ? size : 0.5));
}

int Capacity::last_reader(const std::string& value) const {
  const std::vector<int> readers = graph_->readers(value);
  return graph_->outputs.contains(value) ? INT32_MAX : readers.empty() ? 0 : readers.back();
}

}  // namespace spillway::ort
