// ONNX's TopK, as far as sampling needs it.
#include "cuda/top_k.h"

#include "ops/decoder.h"

namespace spillway::ops {
namespace {

// The result is sorted whatever `sorted` says.
class TopK : public Kernel {
 public:
  explicit TopK(const Node& node) : largest_(node.int_attribute("largest").value_or(1) != 0) {
    check_types(node, is_float);
    const std::optional<Shape>& result = node.output(0).shape;
    decline_unless(
        result && !result->empty() && result->back() >= 0 && result->back() <= cuda::kMaxTopCount &&
            resolve_axis(node.int_attribute("axis").value_or(-1), result->rank()) == result->rank() - 1,
        "only a known K of up to ", cuda::kMaxTopCount, " along the last axis is supported");
  }

  void run(Context& context) override {
    const Tensor input = context.input(0);
    const Shape k = host_integers(context.input(1));
    require(k.size() == 1 && !input.shape.empty(), "K must be one number and X have an axis, got ", k,
            " and ", input.shape);
    const int width = limited(input.shape.back(), 0, 1 << 30, "the width of a row");
    Shape shape = input.shape;
    const int count = shape.back() = limited(k[0], 0, std::min(width, cuda::kMaxTopCount), "K");
    const cuda::TopK problem{input.data,
                             context.output(0, shape).data,
                             context.output(1, shape).as<int64_t>(),
                             input.type,
                             narrow<int>(shape.product(0, shape.rank() - 1), "the number of rows"),
                             width,
                             count,
                             largest_};
    const int64_t bytes = cuda::workspace_bytes(problem);
    cuda::select(problem, bytes > 0 ? context.scratch(bytes) : nullptr, context.stream());
  }

 private:
  bool largest_;
};

}  // namespace

Operator top_k() {
  return with_kernel<TopK>({.domain = "", .name = "TopK", .first_version = 11, .host_inputs = {1}});
}

}  // namespace spillway::ops
