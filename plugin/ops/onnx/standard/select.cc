// Operators that choose elements by their values.
#include <algorithm>

#include "cuda/onnx/standard/scan.h"
#include "cuda/onnx/standard/sort.h"
#include "cuda/onnx/standard/suppress.h"
#include "cuda/onnx/top_k.h"
#include "ops/onnx/standard/contract.h"
#include "ops/onnx/standard/list.h"

namespace spillway::ops {
namespace {

constexpr int kMaxSortedWidth = 1 << 30;

// The result is sorted whatever `sorted` says.
class TopK : public Kernel {
 public:
  explicit TopK(const Node& node)
      : axis_(node.int_attribute("axis").value_or(-1)),
        fixed_count_(node.int_attribute("k")),
        largest_(node.int_attribute("largest").value_or(1) != 0) {
    check_type(node.input(0), cuda::kNumbers);
  }

  void run(Context& context) override {
    const Tensor input = context.input(0);
    const int axis = resolve_axis(axis_, input.shape.rank());
    const int width = limited(input.shape[axis], 0, kMaxSortedWidth, "the length of the axis");
    Shape shape = input.shape;
    const int count = shape[axis] =
        limited(fixed_count_ ? *fixed_count_ : host_integer(context.input(1), "K"), 0, width, "K");
    const int64_t outer = shape.product(0, axis), inner = shape.product(axis + 1, shape.rank());
    void* const values = context.output(0, shape).data;
    int64_t* const indices = context.output(1, shape).as<int64_t>();
    const bool fills_the_gpu =
        cuda::has_short_rows(width, count) || width > cuda::kMaxTopCount || outer <= cuda::kMaxTopCount;
    if (is_float(input.type) && inner == 1 && count <= cuda::kMaxTopCount && fills_the_gpu) {
      const cuda::TopK problem{
          input.data, values, indices, input.type, narrow<int>(outer, "the number of rows"),
          width,      count,  largest_};
      const int64_t bytes = cuda::workspace_bytes(problem);
      return cuda::select(problem, bytes > 0 ? context.scratch(bytes) : nullptr, context.stream());
    }
    cuda::sort({input.data, values, indices, input.type, outer, inner, width, count, largest_},
               scratch_of(context), context.stream());
  }

 private:
  int64_t axis_;
  std::optional<int64_t> fixed_count_;
  bool largest_;
};

struct RunningSums {
  const int64_t* sums;
  int64_t total;
};

// Waits for the device, since the total is the size of an output.
RunningSums add_up(Context& context, const Tensor& counts) {
  const int64_t length = counts.shape.elements();
  if (length == 0) return {};
  require(!cuda::is_capturing(context.stream()),
          "the output's size depends on the values of the input, which a CUDA graph cannot follow; unset "
          "enable_cuda_graph");
  const Tensor sums = scratch_tensor(context, DType::i64, {length});
  cuda::scan({counts.data, sums.data, counts.type, sums.type, 1, length, 1}, scratch_of(context),
             context.stream());
  RunningSums result{sums.as<int64_t>()};
  cuda::copy(&result.total, result.sums + length - 1, sizeof result.total, context.stream());
  cuda::synchronize(context.stream());
  return result;
}

// Of the elements that are not zero, counted through the whole tensor.
Tensor find_positions(Context& context, const Tensor& input) {
  const auto [sums, total] = add_up(context, converted(context, input, DType::boolean));
  const Tensor positions = scratch_tensor(context, DType::i64, {total});
  cuda::list_ones(sums, input.shape.elements(), positions.as<int64_t>(), context.stream());
  return positions;
}

class NonZero : public Kernel {
 public:
  explicit NonZero(const Node& node) { check_type(node.input(0), cuda::kAnyType); }

  void run(Context& context) override {
    const Tensor input = context.input(0), positions = find_positions(context, input);
    const int rank = input.shape.rank();
    const int64_t count = positions.shape[0];
    int64_t* const output = context.output(0, {rank, count}).as<int64_t>();
    for (int axis = 0; axis < rank; ++axis) {
      cuda::find_coordinates(positions.as<int64_t>(), count, input.shape.product(axis + 1, rank),
                             input.shape[axis], output + axis * count, context.stream());
    }
  }
};

// A condition may be shorter or longer than the axis.
class Compress : public Kernel {
 public:
  explicit Compress(const Node& node) : axis_(node.int_attribute("axis")) { check_types(node, is_sized); }

  void run(Context& context) override {
    Tensor input = context.input(0), condition = context.input(1);
    require(condition.shape.rank() == 1, "condition must be a vector, got ", condition.shape);
    if (!axis_) input.shape = {input.shape.elements()};
    const int axis = resolve_axis(axis_.value_or(0), input.shape.rank());
    condition.shape[0] = std::min(condition.shape[0], input.shape[axis]);
    gather_along(context, input, axis, find_positions(context, condition));
  }

 private:
  std::optional<int64_t> axis_;
};

class NonMaxSuppression : public Kernel {
 public:
  explicit NonMaxSuppression(const Node& node)
      : centered_(limited(node.int_attribute("center_point_box").value_or(0), 0, 1, "center_point_box")) {}

  void run(Context& context) override {
    const Tensor boxes = context.input(0), scores = context.input(1);
    const Tensor most = context.input(2), overlap = context.input(3), floor = context.input(4);
    const Shape& shape = scores.shape;
    require(shape.rank() == 3, "scores must have 3 dimensions, got ", shape);
    const int count = limited(shape[2], 0, kMaxSortedWidth, "the number of boxes");
    const Tensor sorted = scratch_tensor(context, DType::f32, shape),
                 kept = scratch_tensor(context, DType::i64, {shape[0], shape[1]});
    const cuda::Suppression problem{
        .boxes = static_cast<const float*>(data_of(boxes, "boxes", {shape[0], count, 4})),
        .scores = sorted.as<float>(),
        .order = scratch_tensor(context, DType::i64, shape).as<int64_t>(),
        .kept = kept.as<int64_t>(),
        .batch = narrow<int>(shape[0], "the batch"),
        .classes = narrow<int>(shape[1], "the number of classes"),
        .count = count,
        .most = most ? static_cast<int>(
                           std::clamp<int64_t>(host_integer(most, "max_output_boxes_per_class"), 0, count))
                     : 0,
        .overlap = overlap ? static_cast<float>(host_real(overlap, "iou_threshold")) : 0,
        .has_floor = bool(floor),
        .floor = floor ? static_cast<float>(host_real(floor, "score_threshold")) : 0,
        .centered = centered_};
    require(problem.overlap >= 0 && problem.overlap <= 1, "iou_threshold must be from 0 to 1, got ",
            problem.overlap);
    cuda::sort(
        {scores.data, sorted.data, problem.order, DType::f32, kept.shape.elements(), 1, count, count, true},
        scratch_of(context), context.stream());
    cuda::suppress(problem, context.stream());
    const auto [ends, total] = add_up(context, kept);
    cuda::list_kept(problem, ends, context.output(0, {total, 3}).as<int64_t>(), context.stream());
  }

 private:
  bool centered_;
};

}  // namespace

void add_selecting_operators(std::vector<Operator>& list) {
  list.push_back(standard<TopK>("TopK", 1, {1}));
  list.push_back(standard<NonZero>("NonZero", 9));
  list.push_back(standard<Compress>("Compress", 9));
  list.push_back(standard<NonMaxSuppression>("NonMaxSuppression", 10, {2, 3, 4}));
}

}  // namespace spillway::ops
