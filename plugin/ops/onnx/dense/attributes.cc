#include "ops/onnx/dense/attributes.h"

#include <algorithm>
#include <cctype>
#include <cmath>

namespace spillway::ops {

Activation read_activation(const std::string& name, std::span<const float>& alphas,
                           std::span<const float>& betas) {
  struct Row {
    std::string_view name;
    int parameters;  // how many of alpha and beta it takes
    Activation activation;
  };
  using enum Activation::Kind;
  constexpr Row kRows[] = {{"Identity", 0, {identity}},
                           {"Relu", 0, {relu}},
                           {"Tanh", 0, {tanh}},
                           {"Sigmoid", 0, {sigmoid}},
                           {"Affine", 2, {affine, 1, 0}},
                           {"LeakyRelu", 1, {leaky_relu, 0.01f}},
                           {"ThresholdedRelu", 1, {thresholded_relu, 1}},
                           {"ScaledTanh", 2, {scaled_tanh, 1, 1}},
                           {"HardSigmoid", 2, {hard_sigmoid, 0.2f, 0.5f}},
                           {"Elu", 1, {elu, 1}},
                           {"Softsign", 0, {softsign}},
                           {"Softplus", 0, {softplus}},
                           {"Clip", 2, {clip, -INFINITY, INFINITY}}};
  const auto lower = [](unsigned char c) { return std::tolower(c); };
  const auto take = [](std::span<const float>& list, float& value) {
    if (!list.empty()) value = list[0], list = list.subspan(1);
  };
  for (Row row : kRows) {
    if (!std::ranges::equal(row.name, name, {}, lower, lower)) continue;
    if (row.parameters > 0) take(alphas, row.activation.alpha);
    if (row.parameters > 1) take(betas, row.activation.beta);
    return row.activation;
  }
  throw Unsupported(concat("the activation '", name, "' is not supported"));
}

}  // namespace spillway::ops
