// Resize and Upsample, in one pass for each two neighbouring axes that change.
#include "cuda/onnx/dense/resize.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "ops/contract/toolkit.h"
#include "ops/onnx/dense/list.h"

namespace spillway::ops {
namespace {

using Filter = cuda::Resize::Filter;

constexpr int kMaxExtent = 1 << 30;

enum class Mapping { half_pixel, symmetric, pytorch, align_corners, asymmetric, shifted, crop };
enum class Aspect { stretch, not_larger, not_smaller };

// What is asked of one axis.
struct Change {
  int64_t input, output;
  float scale = 1;
  double length;  // the output's, before it is rounded down
  float start = 0, end = 1;

  bool is_none() const { return output == input && scale == 1 && start == 0 && end == 1; }
};

std::vector<float> host_floats(const Tensor& tensor) {
  std::vector<float> values(tensor ? tensor.shape.elements() : 0);
  for (size_t i = 0; i < values.size(); ++i) {
    values[i] = tensor.type == DType::f64 ? static_cast<float>(tensor.as<double>()[i])
                                          : load_number(tensor.as<uint8_t>(), tensor.type, i);
  }
  return values;
}

class Resize : public Kernel {
 public:
  explicit Resize(const Node& node)
      : old_(node.version < 11),
        antialias_(flag(node, "antialias")),
        axes_(node.ints_attribute("axes")),
        scales_(node.floats_attribute("scales")),
        aspect_(choice<Aspect>(node, "keep_aspect_ratio_policy",
                               {{"stretch", Aspect::stretch},
                                {"not_larger", Aspect::not_larger},
                                {"not_smaller", Aspect::not_smaller}})),
        mapping_(choice<Mapping>(node, "coordinate_transformation_mode",
                                 {{"half_pixel", old_ ? Mapping::asymmetric : Mapping::half_pixel},
                                  {"half_pixel_symmetric", Mapping::symmetric},
                                  {"pytorch_half_pixel", Mapping::pytorch},
                                  {"align_corners", Mapping::align_corners},
                                  {"asymmetric", Mapping::asymmetric},
                                  {"tf_half_pixel_for_nn", Mapping::shifted},
                                  {"tf_crop_and_resize", Mapping::crop}})),
        fixed_{.type = node.input(0).type,
               .cubic_a = node.float_attribute("cubic_coeff_a").value_or(-0.75f),
               .exclude_outside = flag(node, "exclude_outside"),
               .extrapolate = mapping_ == Mapping::crop,
               .fill = node.float_attribute("extrapolation_value").value_or(0)} {
    const auto nearest = choice<Filter>(node, "nearest_mode",
                                        {{"round_prefer_floor", Filter::round_down},
                                         {"round_prefer_ceil", Filter::round_up},
                                         {"floor", Filter::floor},
                                         {"ceil", Filter::ceil}});
    filter_ = choice<Filter>(node, "mode",
                             {{"nearest", nearest}, {"linear", Filter::linear}, {"cubic", Filter::cubic}});
    const bool copies = filter_ < Filter::linear && !fixed_.extrapolate;
    if (!copies || !is_sized(fixed_.type) || size_of(fixed_.type) > 4) check_types(node, is_float);
  }

  void run(Context& context) override {
    Tensor x = context.input(0);
    const std::vector<Change> changes = read_changes(context, x.shape);
    Shape shape;
    for (const Change& change : changes) shape.push_back(change.output);
    const Tensor y = context.output(0, shape);
    if (y.bytes() == 0) return;
    require(x.bytes() > 0, "an empty input of ", x.shape, " cannot be resized to ", shape);

    const int rank = shape.rank();
    const auto next_change = [&](int before) {
      while (--before >= 0 && changes[before].is_none()) continue;
      return before;
    };
    if (next_change(rank) < 0) return cuda::copy(y.data, x.data, y.bytes(), context.stream());
    for (int last = next_change(rank); last >= 0; last = next_change(last - 1)) {
      const int first = last > 0 && !changes[last - 1].is_none() ? last - 1 : last;
      cuda::Resize p = fixed_;
      p.input = x.data, p.outer = x.shape.product(0, first), p.inner = x.shape.product(last + 1, rank);
      p.width = place(changes[last]);
      if (first < last) p.height = place(changes[first]);
      x.shape[first] = shape[first], x.shape[last] = shape[last];
      p.output = x.data = next_change(first) < 0 ? y.data : context.scratch(x.bytes());
      cuda::resize(p, context.scratch(cuda::workspace_bytes(p)), context.stream());
    }
  }

 private:
  std::vector<Change> read_changes(Context& context, const Shape& shape) const {
    std::vector<int> axes(shape.size());
    std::iota(axes.begin(), axes.end(), 0);
    if (axes_ && !axes_->empty()) axes = resolve_axes(*axes_, shape.rank());
    const std::vector<float> scales = scales_.value_or(host_floats(context.input(old_ ? 1 : 2)));
    const std::vector<float> region = host_floats(mapping_ == Mapping::crop ? context.input(1) : Tensor{});
    const Shape sizes = host_integers(context.input(3));
    require(scales.size() + sizes.size() == axes.size() && (scales.empty() || sizes.empty()),
            "either scales or sizes must have ", axes.size(), " values, got ", scales.size(), " and ",
            sizes.size());
    require(region.empty() || region.size() == 2 * axes.size(), "roi must have ", 2 * axes.size(),
            " values, got ", region.size());

    std::vector<Change> changes;
    for (const int64_t extent : shape) changes.push_back({extent, extent});
    const auto ratio = [&](size_t i) {
      return sizes[i] == shape[axes[i]] ? 1 : static_cast<float>(sizes[i]) / shape[axes[i]];
    };
    float common = aspect_ == Aspect::not_larger ? INFINITY : 0;
    for (size_t i = 0; i < sizes.size(); ++i)
      common = aspect_ == Aspect::not_larger ? std::min(common, ratio(i)) : std::max(common, ratio(i));
    for (size_t i = 0; i < axes.size(); ++i) {
      Change& change = changes[axes[i]];
      const bool exact = !sizes.empty() && aspect_ == Aspect::stretch;
      change.scale = exact ? ratio(i) : sizes.empty() ? scales[i] : common;
      change.length = exact               ? sizes[i]
                      : change.scale == 1 ? static_cast<double>(change.input)
                                          : change.scale * change.input;
      require(change.length == change.input || (change.length >= 0 && change.length <= kMaxExtent), "axis ",
              axes[i], " of ", shape, " cannot be resized to ", change.length);
      change.output = static_cast<int64_t>(change.length + (sizes.empty() ? 0 : 0.5));
      if (!region.empty()) change.start = region[i], change.end = region[axes.size() + i];
    }
    return changes;
  }

  cuda::Resize::Axis place(const Change& change) const {
    cuda::Resize::Axis axis{limited(change.input, 1, kMaxExtent, "a resized extent"),
                            static_cast<int>(change.output), filter_};
    if (old_ && filter_ < Filter::linear) axis.filter = change.scale < 1 ? Filter::ceil : Filter::floor;
    if (antialias_) axis.narrowing = std::min(change.scale, 1.f);
    const float last = static_cast<float>(axis.input - 1);
    if (mapping_ == Mapping::align_corners || mapping_ == Mapping::crop) {
      const bool single = axis.output == 1;
      axis.numerator = (change.end - change.start) * last;
      // As in ONNX Runtime and PyTorch. ONNX's reference takes the length before it is rounded down.
      axis.denominator = single ? 1 : static_cast<float>(axis.output - 1);
      axis.offset = change.start * last + (single && mapping_ == Mapping::crop ? axis.numerator / 2 : 0);
    } else if (mapping_ != Mapping::pytorch || axis.output > 1) {
      // The scale that stands for a size is rounded, which would move a coordinate off a tie.
      const bool sized = change.length == change.output && change.scale == change.output / float(axis.input);
      axis.numerator = sized ? axis.input : 1, axis.denominator = sized ? axis.output : change.scale;
      axis.shift = mapping_ == Mapping::asymmetric ? 0 : 0.5f;
      axis.offset = mapping_ == Mapping::shifted ? 0 : -axis.shift;
      if (mapping_ == Mapping::symmetric)
        axis.offset += static_cast<float>(axis.input / 2.0 * (1 - axis.output / change.length));
    }
    return axis;
  }

  bool old_;  // Upsample, or Resize of opset 10
  bool antialias_;
  std::optional<std::vector<int64_t>> axes_;
  std::optional<std::vector<float>> scales_;
  Aspect aspect_;
  Mapping mapping_;
  Filter filter_;
  cuda::Resize fixed_;
};

}  // namespace

void add_resizing_operators(std::vector<Operator>& list) {
  list.push_back(
      with_kernel<Resize>({.domain = "", .name = "Resize", .first_version = 10, .host_inputs = {1, 2, 3}}));
  list.push_back(with_kernel<Resize>(
      {.domain = "", .name = "Upsample", .first_version = 7, .last_version = 9, .host_inputs = {1}}));
}

}  // namespace spillway::ops
