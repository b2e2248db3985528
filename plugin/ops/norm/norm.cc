// The norms, as contracts over one kernel.
#include "cuda/norm/norm.h"

#include <algorithm>

#include "cuda/onnx/rearrange.h"
#include "ops/contract/toolkit.h"
#include "ops/onnx/reduce.h"

namespace spillway::ops {
namespace {

void decline_statistics(const Node& node) {
  decline_unless(!node.output(1) && !node.output(2), "the outputs for training are not computed");
}

// Whether `part` is the axes of `whole` from `axis` on, leading ones aside. Unknown dimensions match.
bool is_tail(const Shape& part, const Shape& whole, int axis) {
  for (int back = 1; back <= std::max(part.rank(), whole.rank() - axis); ++back) {
    const int64_t has = back <= part.rank() ? part.end()[-back] : 1;
    const int64_t wants = back <= whole.rank() - axis ? whole.end()[-back] : 1;
    if (has != wants && has >= 0 && wants >= 0) return false;
  }
  return true;
}

// The data of an optional parameter that spans `whole` from `axis` on.
const void* parameter(const char* name, const Tensor& part, const Shape& whole, int axis) {
  require(!part || is_tail(part.shape, whole, axis), name, " is ", part.shape, " but must span ", whole,
          " from axis ", axis);
  return part.data;
}

// The rows begin at `axis` of the output's `shape`.
cuda::Norm bind_rows(Context& context, const Tensor& input, const Shape& shape, int axis,
                     const Tensor& scale) {
  return {.input = input.data,
          .scale = parameter("the scale", scale, shape, axis),
          .output = context.output(0, shape).data,
          .type = input.type,
          .rows = narrow<int>(shape.product(0, axis), "the number of rows"),
          .skip_rows = 1,
          .width = narrow<int>(shape.product(axis, shape.rank()), "the width of a row")};
}

template <cuda::Norm::Kind kKind>
class AxisNorm : public Kernel {
 public:
  explicit AxisNorm(const Node& node)
      : axis_(node.int_attribute("axis").value_or(-1)),
        epsilon_(node.float_attribute("epsilon").value_or(1e-5f)) {
    check_types(node, is_float, {1, 2});
    if (kKind != cuda::Norm::centered) decline_statistics(node);
    const int64_t stash = node.int_attribute("stash_type").value_or(1);
    decline_unless(stash == 1, "stash_type must be 1 (float32), got ", stash);
    for (const int index : {1, 2}) {
      const auto &input = node.input(0).shape, &part = node.input(index).shape;
      if (!input || !part) continue;
      decline_unless(is_tail(*part, *input, resolve_axis(axis_, input->rank())),
                     index == 1 ? "a scale of " : "a bias of ", *part, " is not broadcast over ", *input);
    }
  }

  void run(Context& context) override {
    const Tensor input = context.input(0);
    const int axis = resolve_axis(axis_, input.shape.rank());
    cuda::Norm problem = bind_rows(context, input, input.shape, axis, context.input(1));
    problem.kind = kKind;
    problem.epsilon = epsilon_;
    problem.shift = parameter("the bias", context.input(2), input.shape, axis);
    if constexpr (kKind == cuda::Norm::centered) {
      Shape rows = input.shape;
      std::fill(rows.begin() + axis, rows.end(), 1);
      problem.mean = context.output(1, rows).as<float>();
      problem.factor = context.output(2, rows).as<float>();
      require(problem.width > 0 || (!problem.mean && !problem.factor), "rows of ", input.shape,
              " have no mean");
    }
    cuda::normalize(problem, context.stream());
  }

 private:
  int64_t axis_;
  float epsilon_;
};

template <cuda::Norm::Kind kKind>
class SkipNorm : public Kernel {
 public:
  explicit SkipNorm(const Node& node) : epsilon_(node.float_attribute("epsilon").value_or(1e-12f)) {
    check_types(node, is_float, {1, 2, 3, 4});
    decline_statistics(node);
  }

  void run(Context& context) override {
    constexpr bool kHasBeta = kKind == cuda::Norm::centered;
    const Tensor input = context.input(0), skip = context.input(1);
    const int last = resolve_axis(-1, input.shape.rank());
    require(is_tail(skip.shape, input.shape, 0) || (last == 2 && is_tail(skip.shape, input.shape, 1)),
            "skip is ", skip.shape, " but the input is ", input.shape);
    cuda::Norm problem = bind_rows(context, input, input.shape, last, context.input(2));
    problem.kind = kKind;
    problem.epsilon = epsilon_;
    problem.skip = skip.data;
    problem.skip_rows = narrow<int>(skip.shape.product(0, skip.shape.rank() - 1), "the number of rows");
    if (kHasBeta) problem.shift = parameter("beta", context.input(3), input.shape, last);
    problem.bias = parameter("bias", context.input(3 + kHasBeta), input.shape, last);
    problem.sum = context.output(3, input.shape).data;
    cuda::normalize(problem, context.stream());
  }

 private:
  float epsilon_;
};

class GatedNorm : public Kernel {
 public:
  explicit GatedNorm(const Node& node) : epsilon_(node.float_attribute("epsilon").value_or(1e-5f)) {
    check_types(node, is_float, {1, 2});
    const std::string activation = node.string_attribute("activation").value_or("silu");
    silu_ = activation == "silu" || activation == "swish";
    require(silu_ || activation == "sigmoid", "activation must be silu, swish or sigmoid, got ", activation);
  }

  void run(Context& context) override {
    const Tensor input = context.input(0), scale = context.input(1), gate = context.input(2);
    const int64_t width = scale.shape.rank() == 1 ? scale.shape[0] : 0;
    require(width > 0 && !input.shape.empty() && input.shape.back() % width == 0, "scale is ", scale.shape,
            " but must be a vector whose length divides the last dimension of ", input.shape);
    require(gate.shape == input.shape, "gate is ", gate.shape, " but X is ", input.shape);
    cuda::normalize({.input = input.data,
                     .scale = scale.data,
                     .output = context.output(0, input.shape).data,
                     .type = input.type,
                     .rows = narrow<int>(input.shape.elements() / width, "the number of rows"),
                     .skip_rows = 1,
                     .width = narrow<int>(width, "the width of a row"),
                     .epsilon = epsilon_,
                     .gate = gate.data,
                     .silu = silu_},
                    context.stream());
  }

 private:
  float epsilon_;
  bool silu_;
};

class LpNorm : public Kernel {
 public:
  explicit LpNorm(const Node& node)
      : axis_(node.int_attribute("axis").value_or(-1)),
        kind_(limited(node.int_attribute("p").value_or(2), 1, 2, "p") == 1 ? cuda::Norm::l1
                                                                           : cuda::Norm::l2) {
    check_types(node, is_float);
  }

  void run(Context& context) override {
    const Tensor input = context.input(0), output = context.output(0, input.shape);
    const int rank = input.shape.rank(), axis = resolve_axis(axis_, rank);
    if (input.shape.elements() == 0) return;
    const int64_t outer = input.shape.product(0, axis), inner = input.shape.product(axis + 1, rank);
    const int width = narrow<int>(input.shape[axis], "the length of the axis");
    const auto transpose = [&](void* to, const void* from, int64_t rows, int64_t columns) {
      cuda::Walk walk;
      walk.wrap(rows, {columns, 1});
      walk.wrap(columns, {1, rows});
      walk.wrap(outer, {rows * columns, rows * columns});
      cuda::copy_strided(to, from, size_of(input.type), walk, context.stream());
    };
    // Another axis than the last is moved there and back.
    void* moved = inner > 1 ? context.scratch(input.bytes()) : nullptr;
    if (moved) transpose(moved, input.data, width, inner);
    cuda::normalize({.input = moved ? moved : input.data,
                     .output = moved ? moved : output.data,
                     .type = input.type,
                     .rows = narrow<int>(outer * inner, "the number of rows"),
                     .skip_rows = 1,
                     .width = width,
                     .kind = kind_},
                    context.stream());
    if (moved) transpose(output.data, moved, inner, width);
  }

 private:
  int64_t axis_;
  cuda::Norm::Kind kind_;
};

// `mask_index_type` only steers shape inference.
class EmbedNorm : public Kernel {
 public:
  explicit EmbedNorm(const Node& node) : epsilon_(node.float_attribute("epsilon").value_or(1e-12f)) {
    require(bool(node.input(1)) == bool(node.input(4)), "segment_ids and segment_embedding go together");
  }

  void run(Context& context) override {
    const Tensor ids = context.input(0), segment_ids = context.input(1), position_ids = context.input(8);
    const Tensor words = context.input(2), positions = context.input(3), segments = context.input(4);
    const Tensor mask = context.input(7);
    require(ids.shape.rank() == 2 && words.shape.rank() == 2,
            "input_ids and word_embedding must have 2 dimensions, got ", ids.shape, " and ", words.shape);
    const Shape shape{ids.shape[0], ids.shape[1], words.shape[1]};
    const auto check_ids = [&](const char* name, const Tensor& other) {
      require(!other || other.shape == ids.shape, name, " is ", other.shape, " but input_ids is ", ids.shape);
    };
    const auto lookup = [&](const char* name, const Tensor& table, const Tensor& rows) {
      require(!table || (table.shape.rank() == 2 && table.shape[1] == shape[2] && table.shape[0] > 0), name,
              " must have rows of ", shape[2], ", got ", table.shape);
      return cuda::Norm::Lookup{rows.as<int32_t>(), table ? table.shape[0] : 0};
    };
    const bool shared_positions = !position_ids || position_ids.shape == Shape{1, shape[1]};
    if (!shared_positions) check_ids("position_ids", position_ids);
    check_ids("segment_ids", segment_ids);
    check_ids("mask", mask);

    cuda::Norm problem = bind_rows(context, words, shape, 2, context.input(5));
    problem.kind = cuda::Norm::centered;
    problem.epsilon = epsilon_;
    problem.skip = positions.data;
    problem.skip_rows = shared_positions ? narrow<int>(shape[1], "the sequence length") : problem.rows;
    problem.bias = segments.data;
    problem.shift = parameter("beta", context.input(6), shape, 2);
    problem.sum = context.output(2, shape).data;
    problem.input_lookup = lookup("word_embedding", words, ids);
    problem.skip_lookup = lookup("position_embedding", positions, position_ids);
    problem.bias_lookup = lookup("segment_embedding", segments, segment_ids);
    problem.fault = context.fault();
    cuda::normalize(problem, context.stream());

    // Without a mask this is a sum of nothing.
    if (const Tensor lengths = context.output(1, {shape[0]})) {
      sum_axes(context, {mask.data, DType::i32, {shape[0], mask ? shape[1] : 0}}, {1}, lengths.data);
    }
  }

 private:
  float epsilon_;
};

}  // namespace

void add_norm_operators(std::vector<Operator>& list) {
  using enum cuda::Norm::Kind;
  list.push_back(with_kernel<AxisNorm<root_mean_square>>({"", "SimplifiedLayerNormalization"}));
  list.push_back(with_kernel<AxisNorm<root_mean_square>>({"", "RMSNormalization", 23}));
  list.push_back(with_kernel<AxisNorm<centered>>({"", "LayerNormalization"}));
  list.push_back(with_kernel<LpNorm>({"", "LpNormalization"}));
  list.push_back(
      with_kernel<SkipNorm<root_mean_square>>({"com.microsoft", "SkipSimplifiedLayerNormalization"}));
  list.push_back(with_kernel<SkipNorm<centered>>({"com.microsoft", "SkipLayerNormalization"}));
  list.push_back(with_kernel<GatedNorm>({"com.microsoft", "GatedRMSNorm"}));
  list.push_back(with_kernel<EmbedNorm>({"com.microsoft", "EmbedLayerNormalization"}));
}

}  // namespace spillway::ops
