#include "ort/fusion.h"

#include <algorithm>

#include "ort/registry.h"

namespace spillway::ort {
namespace {

class Matcher {
 public:
  explicit Matcher(const Graph& graph) : graph_(graph) {}

  // With its first result made by the node at `root`.
  std::optional<Match> find(const Pattern& pattern, int root, std::vector<ops::Value>& results) const {
    Match match{&graph_};
    if (!is_free(root) || !extend(match, pattern.results[0], graph_.nodes[root].output(0))) return {};
    results = {graph_.nodes[root].output(0)};
    for (const Term& term : std::span(pattern.results).subspan(1)) {
      const auto found = std::ranges::find_if(
          graph_.nodes, [&](const GraphNode& node) { return extend(match, term, node.output(0)); });
      if (found == graph_.nodes.end()) return {};
      results.push_back(found->output(0));
    }
    return match;
  }

  void take(const std::set<int>& nodes) { taken_.insert(nodes.begin(), nodes.end()); }

 private:
  bool is_free(int position) const {
    return graph_.nodes[position].provider.empty() && !taken_.contains(position);
  }

  // Leaves `match` as it was if the value is not what the term describes.
  bool extend(Match& match, const Term& term, const ops::Value& value) const {
    if (!value || (term.scalar && !graph_.scalar(value))) return false;
    if (const auto known = match.values.find(term.name); known != match.values.end())
      return known->second->name == value.name;
    const auto fits = [&](const Term& alternative) { return extend(match, alternative, value); };
    if (!term.alternatives.empty() && std::ranges::none_of(term.alternatives, fits)) return false;
    if (!term.type.empty() && !extend_by_node(match, term, value)) return false;
    if (!term.name.empty()) match.values[term.name] = &value;
    return true;
  }

  bool extend_by_node(Match& match, const Term& term, const ops::Value& value) const {
    const std::optional<int> position = graph_.producer(value.name);
    if (!position || !is_free(*position)) return false;
    const GraphNode& node = graph_.nodes[*position];
    if (term.type != (node.domain.empty() ? node.type : node.domain + "." + node.type)) return false;
    if (term.accepts && !term.accepts(node)) return false;
    const size_t orders = node.type == "Add" || node.type == "Mul" ? 2 : 1;
    for (size_t order = 0; order < orders; ++order) {
      Match attempt = match;
      size_t i = 0;
      while (i < term.inputs.size() && extend(attempt, term.inputs[i], node.input(i ^ order))) ++i;
      if (i < term.inputs.size()) continue;
      attempt.nodes.insert(*position);
      match = std::move(attempt);
      return true;
    }
    return false;
  }

  const Graph& graph_;
  std::set<int> taken_;
};

// The fused node must give exactly the values that others read, and read none that it replaces.
void check_boundary(const Graph& graph, const Fusion& fusion) {
  const auto outside = [&](int position) { return !fusion.members.contains(position); };
  for (const int member : fusion.members) {
    const std::string& name = graph.nodes[member].output(0).name;
    const bool needed = graph.outputs.contains(name) || std::ranges::any_of(graph.readers(name), outside);
    const bool given = std::ranges::count(fusion.node.outputs, name, &ops::Value::name);
    decline_unless(needed == given, name, needed ? " is read elsewhere" : " is never read");
    decline_unless(!std::ranges::count(fusion.node.inputs, name, &ops::Value::name), name, " is read twice");
  }
}

}  // namespace

const ops::Value& Match::operator[](Text name) const {
  static const ops::Value absent;
  const auto found = values.find(name);
  return found == values.end() ? absent : *found->second;
}

const ops::Node& Match::node(Text name) const {
  return graph->nodes[graph->producer((*this)[name].name).value()];
}

std::vector<Fusion> find_fusions(const Graph& graph, ops::Session& session) {
  std::vector<Fusion> fusions;
  if (session.device() != ops::Device::gpu) return fusions;
  Matcher matcher(graph);
  for (const Pattern& pattern : patterns()) {
    if (!(session.options().*pattern.enabled)) continue;
    // From the back, so that the longest form of a pattern is met first.
    for (int root = static_cast<int>(graph.nodes.size()); root-- > 0;) {
      Fusion fusion;
      const std::optional<Match> match = matcher.find(pattern, root, fusion.node.outputs);
      if (!match || match->nodes.size() == 1) continue;
      fusion.members = match->nodes;
      fusion.node.name = graph.nodes[root].name;
      try {
        pattern.build(*match, fusion);
        check_boundary(graph, fusion);
        fusion.op = find_operator(fusion.domain, fusion.node, session.device());
        decline_unless(fusion.op != nullptr, "there is no kernel for ", fusion.node.type);
        fusion.op->check(fusion.node, session);
      } catch (const Error& reason) {
        session.log()(Severity::info,
                      concat("did not fuse ", describe(graph.nodes[root]), ": ", reason.what()));
        continue;
      }
      matcher.take(fusion.members);
      fusions.push_back(std::move(fusion));
    }
  }
  return fusions;
}

}  // namespace spillway::ort
