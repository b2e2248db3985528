// Attributes that name one of several choices.
#pragma once

#include <span>

#include "cuda/dense/activation.h"
#include "ops/decoder.h"

namespace spillway::ops {

// The first choice is the default.
template <class T>
T choice(const Node& node, const char* name, std::initializer_list<std::pair<const char*, T>> choices) {
  const std::string given = node.string_attribute(name).value_or(choices.begin()->first);
  for (const auto& [word, value] : choices) {
    if (given == word) return value;
  }
  fail(name, " cannot be '", given, "'");
}

inline bool is_set(const Node& node, const char* name) { return node.int_attribute(name).value_or(0) != 0; }

// In any letter case. Takes the parameters that it has from the front of the lists, as far as they reach.
cuda::Activation read_activation(const std::string& name, std::span<const float>& alphas,
                                 std::span<const float>& betas);

}  // namespace spillway::ops
