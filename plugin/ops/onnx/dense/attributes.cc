#include "ops/onnx/dense/attributes.h"

#include <algorithm>
#include <cctype>
#include <cmath>

namespace spillway::ops {

cuda::Activation read_activation(const std::string& name, std::span<const float>& alphas,
                                 std::span<const float>& betas) {
  struct Row {
    std::string_view name;
    int parameters;
    cuda::Activation activation;
  };
#define SPILLWAY_ROW(word, count, alpha, beta, formula) \
  {#word, count, {cuda::Activation::Kind::word, alpha, beta}},
  constexpr Row kRows[] = {SPILLWAY_ACTIVATIONS(SPILLWAY_ROW)};
#undef SPILLWAY_ROW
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
