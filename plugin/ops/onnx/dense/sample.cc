// GridSample, RoiAlign and DeformConv.
#include "cuda/onnx/dense/sample.h"

#include <algorithm>

#include "cuda/onnx/dense/channels.h"
#include "ops/onnx/dense/list.h"
#include "ops/onnx/dense/product.h"
#include "ops/onnx/dense/window.h"

namespace spillway::ops {
namespace {

cuda::Images bind_images(const Tensor& x, int least_rank, int most_rank) {
  const int rank = limited(x.shape.rank(), least_rank, most_rank, "the input's rank");
  cuda::Images images{x.data, x.type, x.shape[0], x.shape[1], {1, 1, 1}};
  narrow<int>(x.shape.product(2, rank), "the size of a plane");
  for (int axis = 2; axis < rank; ++axis)
    images.extents[axis + 3 - rank] = limited(x.shape[axis], 1, cuda::Window::kMaxExtent, "a spatial extent");
  return images;
}

class GridSample : public Kernel {
 public:
  explicit GridSample(const Node& node) {
    using enum cuda::GridSample::Filter;
    using enum cuda::GridSample::Outside;
    check_types(node, is_float);
    decline_unless(is_float(node.input(1).type), "the grid cannot be ", node.input(1).type);
    fixed_.filter = choice<cuda::GridSample::Filter>(node, "mode",
                                                     {{"linear", linear},
                                                      {"bilinear", linear},
                                                      {"nearest", nearest},
                                                      {"cubic", cubic},
                                                      {"bicubic", cubic}});
    fixed_.outside = choice<cuda::GridSample::Outside>(
        node, "padding_mode", {{"zeros", zeros}, {"border", border}, {"reflection", reflection}});
    fixed_.align_corners = flag(node, "align_corners");
  }

  void run(Context& context) override {
    const Tensor x = context.input(0), grid = context.input(1);
    cuda::GridSample p = fixed_;
    p.images = bind_images(x, 3, 5), p.rank = x.shape.rank() - 2;
    require(grid.shape.rank() == x.shape.rank() && grid.shape[0] == x.shape[0] && grid.shape.back() == p.rank,
            "a grid of ", grid.shape, " does not fit an input of ", x.shape);
    Shape shape(grid.shape.begin(), grid.shape.end() - 1);
    shape.insert(shape.begin() + 1, x.shape[1]);
    p.grid = grid.data, p.grid_type = grid.type;
    p.output = context.output(0, shape).data, p.positions = shape.product(2, shape.rank());
    cuda::sample_grid(p, context.stream());
  }

 private:
  cuda::GridSample fixed_{};
};

class RoiAlign : public Kernel {
 public:
  explicit RoiAlign(const Node& node)
      : fixed_{
            .rows = limited(node.int_attribute("output_height").value_or(1), 1, INT32_MAX, "output_height"),
            .columns = limited(node.int_attribute("output_width").value_or(1), 1, INT32_MAX, "output_width"),
            .samples = limited(node.int_attribute("sampling_ratio").value_or(0), 0, 1024, "sampling_ratio"),
            .scale = node.float_attribute("spatial_scale").value_or(1),
            .half_pixel = choice<bool>(node, "coordinate_transformation_mode",
                                       {{"half_pixel", node.version >= 16}, {"output_half_pixel", false}}),
            .maximum = choice<bool>(node, "mode", {{"avg", false}, {"max", true}})} {
    check_types(node, is_float, {1});
  }

  void run(Context& context) override {
    cuda::RoiAlign p = fixed_;
    const Tensor owners = context.input(2);
    p.images = bind_images(context.input(0), 4, 4), p.count = owners.shape.elements();
    p.owners = static_cast<int64_t*>(data_of(owners, "batch_indices", {p.count}));
    p.boxes = data_of(context.input(1), "rois", {p.count, 4});
    p.output = context.output(0, {p.count, p.images.channels, p.rows, p.columns}).data;
    p.fault = context.fault();
    cuda::align_regions(p, context.stream());
  }

 private:
  cuda::RoiAlign fixed_;
};

// The weights times the sampled patches.
class DeformConv : public Kernel {
 public:
  DeformConv(const Node& node, Libraries& libraries)
      : libraries_(libraries),
        attributes_(node),
        groups_(limited(node.int_attribute("group").value_or(1), 1, INT32_MAX, "group")),
        offset_groups_(
            limited(node.int_attribute("offset_group").value_or(1), 1, INT32_MAX, "offset_group")) {
    check_types(node, is_float, {1, 2, 3, 4});
    const std::optional<Shape>& shape = node.input(0).shape;
    decline_unless(!shape || shape->rank() == 4, "only two spatial axes are supported");
    libraries.check_product(node, true);
  }

  void run(Context& context) override {
    const Tensor x = context.input(0), w = context.input(1);
    const cuda::Images images = bind_images(x, 4, 4);
    require(w.shape.rank() == 4 && w.shape[0] % groups_ == 0 && images.channels % offset_groups_ == 0 &&
                images.channels == checked_product(w.shape[1], groups_, "the channels"),
            "weights of ", w.shape, " do not fit an input of ", x.shape, " in ", groups_, " groups and ",
            offset_groups_, " of offsets");
    PlacedWindow window = attributes_.slide(x.shape, w.shape);
    const int64_t taps = Shape{offset_groups_, w.shape[2], w.shape[3]}.elements();
    const void* offsets = data_of(context.input(2), "offset", window.output_shape(images.batch, 2 * taps));
    const void* mask = data_of(context.input(4), "mask", window.output_shape(images.batch, taps));
    const void* bias = data_of(context.input(3), "B", {w.shape[0]});
    const Tensor y = context.output(0, window.output_shape(images.batch, w.shape[0]));
    if (y.bytes() == 0) return;

    const int64_t depth = w.shape.product(1, 4), positions = y.shape.product(2, 4);
    void* patches =
        context.scratch(Shape{images.batch, groups_, depth, positions, size_of(x.type)}.elements());
    cuda::gather_patches({images, window, offsets, mask, patches, offset_groups_}, context.stream());
    const Axes a = axes_of({groups_, w.shape[0] / groups_, depth}),
               b = axes_of({images.batch, groups_, depth, positions});
    multiply({{w.data, {{images.batch, 0}, a[0]}, {a[1]}, {a[2]}},
              {patches, {b[0], b[1]}, {b[2]}, {b[3]}},
              y.data,
              y.type},
             libraries_, context);
    if (bias) {
      cuda::map_channels(
          {.planes = {y.data, y.data, y.type, images.batch, w.shape[0], positions}, .bias = {bias, y.type}},
          context.stream());
    }
  }

 private:
  Libraries& libraries_;
  WindowAttributes attributes_;
  int groups_, offset_groups_;
};

}  // namespace

void add_sampling_operators(std::vector<Operator>& list) {
  list.push_back(with_kernel<GridSample>({"", "GridSample", 16}));
  list.push_back(with_kernel<GridSample>({"com.microsoft", "GridSample"}));
  list.push_back(with_kernel<RoiAlign>({"", "RoiAlign", 10}));
  list.push_back(with_libraries<DeformConv>({"", "DeformConv", 19}));
}

}  // namespace spillway::ops
