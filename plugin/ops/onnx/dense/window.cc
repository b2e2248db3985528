#include "ops/onnx/dense/window.h"

#include <algorithm>

namespace spillway::ops {
namespace {

using cuda::Window;

int extent(int64_t value, int least, const char* what) {
  return limited(value, least, Window::kMaxExtent, what);
}

std::vector<int64_t> read_list(const Node& node, const char* name, int least) {
  const auto values = node.ints_attribute(name).value_or(std::vector<int64_t>{});
  for (const int64_t value : values) extent(value, least, name);
  return values;
}

int entry(const std::vector<int64_t>& list, int index, int fallback) {
  return list.empty() ? fallback : static_cast<int>(list[index]);
}

}  // namespace

Shape PlacedWindow::output_shape(int64_t batch, int64_t channels) {
  Shape shape{batch, channels};
  for (const Axis& axis : used()) shape.push_back(axis.output);
  return shape;
}

WindowAttributes::WindowAttributes(const Node& node)
    : padding_(choice<Padding>(node, "auto_pad",
                               {{"NOTSET", Padding::given},
                                {"", Padding::given},
                                {"VALID", Padding::none},
                                {"SAME_UPPER", Padding::more_after},
                                {"SAME_LOWER", Padding::more_before}})),
      round_up_(flag(node, "ceil_mode")),
      kernel_(read_list(node, "kernel_shape", 1)),
      strides_(read_list(node, "strides", 1)),
      dilations_(read_list(node, "dilations", 1)),
      pads_(read_list(node, "pads", 0)),
      output_padding_(read_list(node, "output_padding", 0)),
      output_shape_(read_list(node, "output_shape", 0)) {
  const std::optional<Shape>& input = node.input(0).shape;
  decline_unless(std::ssize(kernel_) <= Window::kMaxRank && (!input || input->rank() <= 2 + Window::kMaxRank),
                 "there are more than ", Window::kMaxRank, " spatial axes");
  require(padding_ == Padding::given || std::ranges::count(pads_, 0) == std::ssize(pads_),
          "pads and auto_pad are both set");
}

PlacedWindow WindowAttributes::start(const Shape& input, const Shape& weights) const {
  const int rank = input.rank() - 2;
  require(rank >= 1 && rank <= Window::kMaxRank, "the input must have 3 to 5 dimensions, got ", input);
  const Shape kernel =
      weights.empty() ? Shape(kernel_.begin(), kernel_.end()) : Shape(weights.begin() + 2, weights.end());
  require(kernel.rank() == rank && (kernel_.empty() || kernel_ == kernel), "a kernel of ", kernel,
          " does not fit kernel_shape or the input of ", input);
  const auto check_count = [&](const std::vector<int64_t>& list, const char* name, int count) {
    require(list.empty() || std::ssize(list) == count, name, " must have ", count, " values, got ",
            list.size());
  };
  check_count(strides_, "strides", rank), check_count(dilations_, "dilations", rank);
  check_count(pads_, "pads", 2 * rank), check_count(output_padding_, "output_padding", rank);
  if (output_shape_.size() != input.size()) check_count(output_shape_, "output_shape", rank);

  PlacedWindow window{{}, rank};
  for (int i = 0; i < rank; ++i) {
    Window::Axis& axis = window.used()[i];
    axis = {.input = extent(input[i + 2], 0, "a spatial extent"),
            .kernel = extent(kernel[i], 1, "the kernel's extent"),
            .stride = entry(strides_, i, 1),
            .dilation = entry(dilations_, i, 1),
            .before = entry(pads_, i, 0),
            .after = entry(pads_, rank + i, 0)};
    extent(axis.span(), 1, "the dilated kernel's extent");
  }
  return window;
}

void WindowAttributes::split(int64_t total, Window::Axis& axis) const {
  const int padding = extent(std::max<int64_t>(total, 0), 0, "the padding");
  axis.before = (padding + (padding_ != Padding::more_after)) / 2, axis.after = padding - axis.before;
}

PlacedWindow WindowAttributes::slide(const Shape& input, const Shape& weights) const {
  PlacedWindow window = start(input, weights);
  for (Window::Axis& axis : window.used()) {
    if (padding_ >= Padding::more_after) {
      axis.output = ceil_div(axis.input, axis.stride);
      split(int64_t{axis.output - 1} * axis.stride + axis.span() - axis.input, axis);
      continue;
    }
    const int64_t room =
        axis.input + axis.before + axis.after - axis.span() + (round_up_ ? axis.stride - 1 : 0);
    require(room >= 0, "a kernel that spans ", axis.span(), " does not fit the padded input of ", input);
    int64_t last = room / axis.stride;
    if (round_up_ && last * axis.stride >= axis.input + axis.before) --last;  // it would start in the padding
    axis.output = extent(last + 1, 0, "an output extent");
  }
  return window;
}

PlacedWindow WindowAttributes::spread(const Shape& input, const Shape& weights) const {
  PlacedWindow window = start(input, weights);
  for (int i = 0; i < window.rank; ++i) {
    Window::Axis& axis = window.used()[i];
    const int64_t reach = extent(int64_t{axis.input - 1} * axis.stride + axis.span(), 0, "an output extent");
    const int64_t whole = reach + entry(output_padding_, i, 0);
    if (!output_shape_.empty()) {
      axis.output = static_cast<int>(output_shape_.end()[i - window.rank]);
      split(whole - axis.output, axis);
    } else {
      if (padding_ >= Padding::more_after) split(whole - int64_t{axis.input} * axis.stride, axis);
      axis.output = extent(whole - axis.before - axis.after, 0, "an output extent");
    }
    axis.after = static_cast<int>(reach - axis.before - axis.output);
  }
  return window;
}

}  // namespace spillway::ops
