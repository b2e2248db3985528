// Finds groups of nodes that one of our operators computes at once. The patterns are in patterns.cc.
#pragma once

#include "ops/session.h"
#include "ort/graph.h"

namespace spillway::ort {

// Describes a value: any one, the first output of some node, or one of several alternatives.
// A name stands for the same value wherever a pattern uses it.
struct Term {
  Term(Text given = "") : name(given) {}

  std::string name;
  std::string type;          // of the node, after its domain and a dot where it has one
  std::vector<Term> inputs;  // its first ones; those of Add and Mul match in either order
  bool (*accepts)(const ops::Node&) = nullptr;
  bool scalar = false;             // a constant float without axes
  std::vector<Term> alternatives;  // the first that matches is taken
};

struct Match {
  const Graph* graph;
  std::map<std::string, const ops::Value*> values;  // by the terms' names
  std::set<int> nodes;

  const ops::Value& operator[](Text name) const;  // absent if it is in an alternative that was not taken
  const ops::Node& node(Text name) const;         // that produces a value
};

// The node that stands for a group.
struct Fusion {
  MadeNode node;
  Text domain = "com.microsoft";
  std::vector<int> flat_inputs;  // which its kernel sees with one dimension
  const ops::Operator* op = nullptr;
  std::set<int> members;
};

struct Pattern {
  bool Options::* enabled;
  // The group's outputs. Each must depend on every input that is not a constant, or groups could form cycles.
  std::vector<Term> results;
  // Gives the node its type, inputs and attributes. Throws Unsupported if it would compute something else.
  void (*build)(const Match& match, Fusion& fusion);
};

std::span<const Pattern> patterns();  // an earlier one has first choice of the nodes

// Among the nodes that no provider has yet. Logs why a group that looks like a pattern is not fused.
std::vector<Fusion> find_fusions(const Graph& graph, ops::Session& session);

}  // namespace spillway::ort
