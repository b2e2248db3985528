// Conv, FusedConv and ConvTranspose. cuDNN convolves, and a second kernel adds the bias and activates.
#include <algorithm>

#include "cuda/onnx/dense/channels.h"
#include "cuda/onnx/rearrange.h"
#include "ops/onnx/dense/libraries.h"
#include "ops/onnx/dense/list.h"
#include "ops/onnx/dense/window.h"

namespace spillway::ops {
namespace {

using Axis = cuda::Window::Axis;

// to[i + shift] = from[i] along each axis, and zero where nothing arrives.
void reframe(const Tensor& from, const Tensor& to, const Shape& shifts, Context& context) {
  cuda::clear(to.data, to.bytes(), context.stream());
  const int rank = from.shape.rank(), bytes = size_of(from.type);
  cuda::Walk walk;
  cuda::Offsets start{0, 0};
  for (int axis = rank; axis-- > 0;) {
    const int64_t skipped = std::max<int64_t>(-shifts[axis], 0), gap = std::max<int64_t>(shifts[axis], 0);
    const int64_t count = std::min(from.shape[axis] - skipped, to.shape[axis] - gap);
    if (count <= 0) return;
    const cuda::Offsets stride{from.shape.product(axis + 1, rank), to.shape.product(axis + 1, rank)};
    walk.wrap(count, stride);
    start.a += skipped * stride.a, start.b += gap * stride.b;
  }
  cuda::copy_strided(to.as<uint8_t>() + start.b * bytes, from.as<uint8_t>() + start.a * bytes, bytes, walk,
                     context.stream());
}

class Conv : public Kernel {
 public:
  Conv(const Node& node, Libraries& libraries)
      : libraries_(libraries),
        attributes_(node),
        transposed_(node.type == "ConvTranspose"),
        groups_(limited(node.int_attribute("group").value_or(1), 1, INT32_MAX, "group")) {
    check_types(node, is_float, {1, 2, 3});
    const auto parameters = node.floats_attribute("activation_params").value_or(std::vector<float>{});
    std::span<const float> left = parameters;
    activation_ = read_activation(node.string_attribute("activation").value_or("Identity"), left, left);
    libraries.check_convolution();
  }

  void run(Context& context) override {
    const Tensor x = context.input(0), w = context.input(1);
    require(
        x.shape.rank() > 2 && w.shape.rank() == x.shape.rank() && w.shape[0] % groups_ == 0 &&
            x.shape[1] == (transposed_ ? w.shape[0] : checked_product(w.shape[1], groups_, "the channels")),
        "weights of ", w.shape, " do not fit an input of ", x.shape, " in ", groups_, " groups");
    PlacedWindow window =
        transposed_ ? attributes_.spread(x.shape, w.shape) : attributes_.slide(x.shape, w.shape);
    const int64_t channels = transposed_ ? checked_product(w.shape[1], groups_, "the channels") : w.shape[0];
    const Tensor y = context.output(0, window.output_shape(x.shape[0], channels));
    const cuda::ChannelMap finish{
        .planes = {y.data, y.data, y.type, y.shape[0], channels, y.shape.product(2, y.shape.rank())},
        .bias = {data_of(context.input(2), "B", {channels}), y.type},
        .addend = data_of(context.input(3), "Z", y.shape),
        .activation = activation_};
    if (y.bytes() == 0) return;

    if (x.bytes() == 0) {
      cuda::clear(y.data, y.bytes(), context.stream());
    } else if (std::ranges::all_of(window.used(), [&](const Axis& axis) { return pads_evenly(axis); })) {
      convolve(x, w, y, window, context);
    } else {
      convolve_unevenly(x, w, y, window, context);
    }
    if (finish.bias.data || finish.addend || activation_.kind != Activation::Kind::identity)
      cuda::map_channels(finish, context.stream());
  }

 private:
  // Whether `before` on both sides, which is all that cuDNN takes everywhere, gives the same windows.
  bool pads_evenly(const Axis& axis) const {
    const int64_t room = (transposed_ ? axis.output : axis.input) + 2 * int64_t{axis.before} - axis.span();
    return room >= 0 && room / axis.stride + 1 == (transposed_ ? axis.input : axis.output);
  }

  // Through a copy of the padded side.
  void convolve_unevenly(const Tensor& x, const Tensor& w, const Tensor& y, PlacedWindow window,
                         Context& context) const {
    Tensor padded = transposed_ ? y : x;
    Shape shifts(padded.shape.size());
    for (int i = 0; i < window.rank; ++i) {
      Axis& axis = window.used()[i];
      padded.shape[i + 2] += axis.before + axis.after;
      shifts[i + 2] = transposed_ ? -axis.before : axis.before;
      axis.before = 0;
    }
    padded.data =
        context.scratch(checked_product(padded.shape.elements(), size_of(x.type), "the padded size"));
    if (!transposed_) reframe(x, padded, shifts, context);
    convolve(transposed_ ? x : padded, w, transposed_ ? padded : y, window, context);
    if (transposed_) reframe(padded, y, shifts, context);
  }

  void convolve(const Tensor& x, const Tensor& w, const Tensor& y, PlacedWindow window,
                Context& context) const {
    cuda::Convolution p{x.data, w.data, y.data, x.type, transposed_, x.shape, w.shape, y.shape};
    for (const Axis& axis : window.used())
      p.pads.push_back(axis.before), p.strides.push_back(axis.stride), p.dilations.push_back(axis.dilation);
    if (window.rank == 1) {
      for (auto* list : {&p.input_shape, &p.weight_shape, &p.output_shape, &p.pads, &p.strides, &p.dilations})
        list->insert(list->end() - libraries_.conv1d_as_row, list == &p.pads ? 0 : 1);
    }
    libraries_.cudnn.convolve(p, scratch_of(context), context.stream());
  }

  Libraries& libraries_;
  WindowAttributes attributes_;
  bool transposed_;
  int groups_;
  Activation activation_;
};

}  // namespace

void add_convolution_operators(std::vector<Operator>& list) {
  list.push_back(with_libraries<Conv>({"", "Conv"}));
  list.push_back(with_libraries<Conv>({"", "ConvTranspose"}));
  list.push_back(with_libraries<Conv>({"com.microsoft", "FusedConv"}));
}

}  // namespace spillway::ops
