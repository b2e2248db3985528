// MaxPool, AveragePool and LpPool, and their global forms.
#include <algorithm>

#include "ops/onnx/dense/list.h"
#include "ops/onnx/dense/window.h"

namespace spillway::ops {
namespace {

using Kind = cuda::Pooling::Kind;

cuda::Pooling read_pooling(const Node& node) {
  cuda::Pooling p{.type = node.input(0).type, .indices_by_column = flag(node, "storage_order")};
  p.kind = node.type.ends_with("MaxPool")    ? Kind::maximum
           : node.type.ends_with("LpPool")   ? Kind::norm
           : flag(node, "count_include_pad") ? Kind::mean_with_padding
                                             : Kind::mean;
  p.power = static_cast<float>(limited(node.int_attribute("p").value_or(2), 1, INT32_MAX, "p"));
  if (node.type != "MaxPool" || (p.type != DType::i8 && p.type != DType::u8)) check_types(node, is_float);
  return p;
}

class Pool : public Kernel {
 public:
  explicit Pool(const Node& node) : fixed_(read_pooling(node)), attributes_(node) {}

  void run(Context& context) override {
    const Tensor x = context.input(0);
    PlacedWindow window = attributes_.slide(x.shape);
    const Shape shape = window.output_shape(x.shape[0], x.shape[1]);
    const int size = narrow<int>(x.shape.product(2, shape.rank()), "the size of a plane");
    narrow<int>(shape.product(2, shape.rank()), "the size of an output plane");
    cuda::Pooling p = fixed_;
    p.input = x.data, p.output = context.output(0, shape).data, p.planes = shape.product(0, 2);
    p.indices = context.output(1, shape).as<int64_t>();
    const bool whole = std::ranges::all_of(window.used(), [](const cuda::Window::Axis& axis) {
      return axis.kernel == axis.input && axis.span() == axis.input && axis.output == 1 && axis.before == 0;
    });
    if (whole && is_float(p.type) && !p.indices) return cuda::pool_whole_planes(p, size, context.stream());
    cuda::pool(p, window, context.stream());
  }

 private:
  cuda::Pooling fixed_;
  WindowAttributes attributes_;
};

class GlobalPool : public Kernel {
 public:
  explicit GlobalPool(const Node& node) : fixed_(read_pooling(node)) {}

  void run(Context& context) override {
    const Tensor x = context.input(0);
    require(x.shape.rank() >= 2, "the input must have a batch and channels, got ", x.shape);
    Shape shape = x.shape;
    std::fill(shape.begin() + 2, shape.end(), 1);
    cuda::Pooling p = fixed_;
    p.input = x.data, p.output = context.output(0, shape).data, p.planes = shape.elements();
    cuda::pool_whole_planes(p, x.shape.product(2, shape.rank()), context.stream());
  }

 private:
  cuda::Pooling fixed_;
};

}  // namespace

void add_pooling_operators(std::vector<Operator>& list) {
  list.push_back(with_kernel<Pool>({"", "AveragePool"}));
  list.push_back(with_kernel<Pool>({"", "LpPool", 2}));
  list.push_back(with_kernel<Pool>({"", "MaxPool"}));
  list.push_back(with_kernel<GlobalPool>({"", "GlobalAveragePool"}));
  list.push_back(with_kernel<GlobalPool>({"", "GlobalMaxPool"}));
}

}  // namespace spillway::ops
