// softmax(scale * Q K + bias) V, for the group of standard nodes that spells it out. Such a graph seldom
// declares its sizes, so whatever the attention kernels cannot take is computed step by step.
#include "cuda/onnx/dense/float_attention.h"
#include "cuda/onnx/dense/softmax.h"
#include "ops/attention/contract.h"
#include "ops/onnx/dense/product.h"
#include "ops/onnx/standard/contract.h"

namespace spillway::ops {
namespace {

Window dense_copy(Context& context, const Window& view) {
  if (view.strides == Window(view.tensor).strides) return view;
  const Window dense(scratch_tensor(context, view.tensor.type, view.tensor.shape));
  copy(context, dense, view);
  return dense;
}

cuda::Strides strides_of(const Window& view) { return {view.strides[0], view.strides[1], view.strides[2]}; }

class SpelledOutAttention : public Kernel {
 public:
  SpelledOutAttention(const Node& node, Libraries& libraries)
      : libraries_(libraries), scale_(node.float_attribute("scale").value()) {
    check_types(node, is_float, {1, 2, 3});
    libraries.check_product(node, false);
    for (int i = 0; const char* name : {"query_order", "key_order", "value_order"})
      orders_[i++] = resolve_axes(node.ints_attribute(name).value(), 4);
  }

  void run(Context& context) override {
    const Window query = read(context, 0), key = read(context, 1), value = read(context, 2);
    const Tensor bias = context.input(3);
    if (suits_kernels(query.tensor, key.tensor, value.tensor, bias))
      return attend(context, query, Window(key).permute({0, 1, 3, 2}), value, bias);

    Tensor scores = product(context, query, key, scale_, false);
    if (bias) {
      const Tensor sum = scratch_tensor(context, scores.type, common_shape(scores.shape, bias.shape));
      map(context, cuda::Formula::Add, sum, std::array{Window(scores), Window(bias)});
      scores = sum;
    }
    const Tensor weights = scratch_tensor(context, scores.type, scores.shape);
    if (weights.bytes() > 0) {
      cuda::softmax({scores.data, weights.data, scores.type, scores.shape.product(0, 3), 1,
                     limited(scores.shape[3], 1, cuda::kMaxSoftmaxLength, "the number of keys")},
                    context.stream());
    }
    product(context, weights, value, 1, true);
  }

 private:
  Window read(Context& context, int input) const {
    const Tensor tensor = context.input(input);
    require(tensor.shape.rank() == 4, "input ", input, " must have 4 dimensions, got ", tensor.shape);
    return Window(tensor).permute(orders_[input]);
  }

  bool suits_kernels(const Tensor& query, const Tensor& key, const Tensor& value, const Tensor& bias) const {
    const int64_t batch = query.shape[0], heads = query.shape[1], tokens = query.shape[2],
                  size = query.shape[3], keys = key.shape[3];
    const Shape scores{batch, heads, tokens, keys};
    const auto aligned = [](const Tensor& x) { return cuda::alignment_of(x.data) == 16; };
    return key.shape == Shape{batch, heads, size, keys} && value.shape == Shape{batch, heads, keys, size} &&
           query.bytes() > 0 && keys > 0 && scale_ > 0 && size % 8 == 0 &&
           size <= (is_half(query.type) ? cuda::kMaxHeadSize : cuda::kMaxFloatHeadSize) &&
           batch <= cuda::kMaxAttentionBatch && std::max(heads * tokens, keys) <= cuda::kMaxAttentionLength &&
           aligned(query) && aligned(key) && aligned(value) &&
           (!bias || (bias.shape.back() == keys && common_shape(scores, bias.shape) == scores));
  }

  void attend(Context& context, Window query, Window key, Window value, const Tensor& bias) const {
    if (query.strides[3] != 1) query = dense_copy(context, query);
    if (key.strides[3] != 1 || key.strides != value.strides)
      key = dense_copy(context, key), value = dense_copy(context, value);
    const Shape& shape = query.tensor.shape;
    const Tensor output = context.output(0, shape);
    const bool in_place = cuda::alignment_of(output.data) == 16;
    const Tensor result = in_place ? output : scratch_tensor(context, output.type, shape);
    cuda::Attention p{output.type, int(shape[0]), int(shape[2]), int(shape[1]), int(shape[1]), int(shape[3])};
    p.query = {query.data(), strides_of(query)};
    p.present = {key.data(), value.data(), int(key.tensor.shape[2]), strides_of(key)};
    p.scoring = {.scale = scale_, .window = cuda::kMaxAttentionLength};
    p.scoring.bias = bind_bias(bias, "the bias", p, p.tokens);
    p.output = result.data, p.output_strides = strides_of(result);
    run_attention(p, libraries_.tf32, context);
    copy_whole(context, output, result);
  }

  // As MatMul.
  Tensor product(Context& context, const Window& a, const Window& b, float factor, bool is_output) const {
    const Shape &left = a.tensor.shape, &right = b.tensor.shape;
    require(left[3] == right[2], "the inner dimensions of ", left, " and ", right, " differ");
    const Shape batch = common_shape({left[0], left[1]}, {right[0], right[1]}),
                shape{batch[0], batch[1], left[2], right[3]};
    const auto matrices = [&](const Window& x) {
      const auto axis = [&](int i) { return Stride{x.tensor.shape[i], x.strides[i]}; };
      return Matrices{x.data(), broadcast_axes({axis(0), axis(1)}, batch), {axis(2)}, {axis(3)}};
    };
    const Tensor result =
        is_output ? context.output(0, shape) : scratch_tensor(context, a.tensor.type, shape);
    multiply({matrices(a), matrices(b), result.data, result.type, factor}, libraries_, context);
    return result;
  }

  Libraries& libraries_;
  float scale_;
  std::vector<int> orders_[3];
};

}  // namespace

Operator spelled_out_attention() { return with_libraries<SpelledOutAttention>({"ai.spillway", "Attention"}); }

}  // namespace spillway::ops
