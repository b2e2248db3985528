// The fused operators around a shared expert.
#include "cuda/experts/shared_expert.h"

#include <cmath>

#include "cuda/onnx/matmul.h"
#include "ops/contract/toolkit.h"

namespace spillway::ops {
namespace {

Shape with_last(Shape shape, int64_t size) {
  shape.back() = size;
  return shape;
}

int side(int64_t size, const char* what) { return limited(size, 0, cuda::kMaxDenseSide, what); }

class RouterGateUpProj : public Kernel {
 public:
  explicit RouterGateUpProj(const Node& node)
      : experts_(side(node.int_attribute("router_size").value_or(-1), "router_size")) {
    check_types(node, is_half, {1});
    const std::string activation = node.string_attribute("activation").value_or("swiglu");
    require(activation == "swiglu", "activation must be swiglu, got ", activation);
    const float limit = node.float_attribute("limit").value_or(0);
    silu_ = {.kind = Activation::Kind::silu,
             .alpha = node.float_attribute("activation_alpha").value_or(1),
             .beta = node.float_attribute("activation_beta").value_or(0),
             .limit = limit > 0 ? limit : INFINITY};
  }

  void run(Context& context) override {
    const Tensor x = context.input(0), w = context.input(1);
    require(!x.shape.empty() && w.shape.rank() == 2 && w.shape[0] == x.shape.back(), "X is ", x.shape,
            " but W is ", w.shape);
    const int rows = side(x.shape.product(0, x.shape.rank() - 1), "the number of rows");
    const int columns = side(w.shape[1], "W's width"), inner = (columns - experts_) / 2;
    require(inner > 0 && experts_ + 2 * inner == columns, "W's ", columns, " columns are not router_size, ",
            experts_, ", and two equal parts");
    void* logits = context.output(0, with_last(x.shape, experts_)).data;
    void* activated = context.output(1, with_last(x.shape, inner)).data;
    if (rows == 0) return;

    void* product = context.scratch(int64_t{rows} * columns * size_of(x.type));
    const cuda::DenseMatMul problem{x.data, w.data, product, x.type, rows, side(w.shape[0], "W's height"),
                                    columns};
    const int64_t bytes = cuda::workspace_bytes(problem);
    cuda::matmul(problem, bytes > 0 ? context.scratch(bytes) : nullptr, context.stream());
    cuda::split_router({product, logits, activated, x.type, rows, experts_, inner, silu_}, context.stream());
  }

 private:
  int experts_;
  Activation silu_;
};

class GatedAdd : public Kernel {
 public:
  explicit GatedAdd(const Node& node) { check_types(node, is_float, {1, 2, 3}); }

  void run(Context& context) override {
    const Tensor x = context.input(0), y = context.input(1), gate = context.input(2),
                 weight = context.input(3);
    require(!x.shape.empty() && y.shape == x.shape, "X and Y must share a shape of rank 1 or more, got ",
            x.shape, " and ", y.shape);
    require(!weight || (weight.shape.rank() == 2 && weight.shape[1] == 1), "gate_weight must be [K, 1], got ",
            weight.shape);
    const Shape gate_shape = with_last(x.shape, weight ? weight.shape[0] : 1);
    require(gate.shape == gate_shape, "gate must be ", gate_shape, ", got ", gate.shape);
    cuda::gated_add({.x = x.data,
                     .y = y.data,
                     .gate = gate.data,
                     .weight = weight.data,
                     .output = context.output(0, x.shape).data,
                     .type = x.type,
                     .rows = narrow<int>(x.shape.product(0, x.shape.rank() - 1), "the number of rows"),
                     .width = narrow<int>(x.shape.back(), "the width of a row"),
                     .depth = narrow<int>(gate_shape.back(), "the width of the gate"),
                     .projected = bool(weight)},
                    context.stream());
  }
};

}  // namespace

void add_shared_expert_operators(std::vector<Operator>& list) {
  list.push_back(with_kernel<RouterGateUpProj>({"com.microsoft", "RouterGateUpProj"}));
  list.push_back(with_kernel<GatedAdd>({"com.microsoft", "GatedAdd"}));
}

}  // namespace spillway::ops
