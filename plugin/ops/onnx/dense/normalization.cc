// Softmax in its three forms, and the normalizations of channels.
#include "cuda/onnx/dense/channels.h"
#include "cuda/onnx/dense/softmax.h"
#include "ops/contract/toolkit.h"
#include "ops/onnx/dense/list.h"

namespace spillway::ops {
namespace {

class Softmax : public Kernel {
 public:
  explicit Softmax(const Node& node)
      : logarithm_(node.type == "LogSoftmax"),
        flattens_(node.version < 13),
        repeats_bias_(flag(node, "is_inner_broadcast")),
        axis_(node.int_attribute("axis").value_or(flattens_ ? 1 : -1)) {
    check_types(node, is_float, {1});
  }

  void run(Context& context) override {
    const Tensor x = context.input(0), y = context.output(0, x.shape);
    const int rank = x.shape.rank(), axis = resolve_axis(axis_, rank), end = flattens_ ? rank : axis + 1;
    if (x.bytes() == 0) return;
    cuda::Softmax p{x.data,
                    y.data,
                    x.type,
                    x.shape.product(0, axis),
                    x.shape.product(end, rank),
                    limited(x.shape.product(axis, end), 1, cuda::kMaxSoftmaxLength, "the length of a row"),
                    logarithm_};
    if (const Tensor bias = context.input(1)) {
      p.bias = bias.data, p.bias_rows = bias.shape.elements() / p.length;
      require(p.bias_rows > 0 && bias.shape.elements() % p.length == 0 && p.outer % p.bias_rows == 0,
              "a bias of ", bias.shape, " does not fit the rows of ", x.shape, " from axis ", axis);
      p.bias_repeats = repeats_bias_ ? p.outer / p.bias_rows : 1;
    }
    cuda::softmax(p, context.stream());
  }

 private:
  bool logarithm_;
  bool flattens_;      // a row has all the axes from `axis_` on
  bool repeats_bias_;  // each row of the bias serves neighbouring rows, instead of the whole being tiled
  int64_t axis_;
};

// A tensor of one axis has one channel.
cuda::Planes bind_planes(Context& context) {
  const Tensor x = context.input(0);
  const int rank = x.shape.rank();
  require(rank > 0, "the input must have a batch axis");
  return {x.data,     context.output(0, x.shape).data, x.type,
          x.shape[0], rank > 1 ? x.shape[1] : 1,       x.shape.product(2, rank)};
}

// Batch, instance and group normalization.
class ChannelNorm : public Kernel {
 public:
  explicit ChannelNorm(const Node& node)
      : epsilon_(node.float_attribute("epsilon").value_or(1e-5f)), groups_(node.int_attribute("num_groups")) {
    for (const Value& input : node.inputs)
      decline_unless(is_float(input.type), "there is no GPU kernel for ", input.type);
    bool trains = flag(node, "training_mode");
    for (size_t i = 1; i < node.outputs.size(); ++i) trains |= bool(node.output(i));
    decline_unless(!trains, "training is not supported");
    decline_unless(node.int_attribute("spatial") != 0, "statistics for each position are not supported");
    decline_unless(node.int_attribute("stash_type").value_or(1) == 1, "statistics are computed in float32");
    require(groups_.value_or(1) > 0, "num_groups must be positive, got ", groups_.value_or(1));
  }

  void run(Context& context) override {
    cuda::ChannelMap p{.planes = bind_planes(context), .epsilon = epsilon_};
    const int64_t channels = p.planes.channels;
    const auto parameter = [&](int index, const char* name) {
      const Tensor tensor = context.input(index);
      return cuda::ChannelMap::Parameter{data_of(tensor, name, {channels}), tensor.type};
    };
    p.scale = parameter(1, "scale"), p.bias = parameter(2, "the bias");
    p.mean = parameter(3, "the mean"), p.variance = parameter(4, "the variance");
    require(channels % groups_.value_or(1) == 0, channels, " channels do not divide into ",
            groups_.value_or(1), " groups");
    if (p.planes.elements() == 0) return;
    if (p.mean.data) return cuda::map_channels(p, context.stream());
    p.group = channels / groups_.value_or(channels);
    cuda::normalize_groups(p, context.scratch(cuda::statistics_bytes(p)), context.stream());
  }

 private:
  float epsilon_;
  std::optional<int64_t> groups_;
};

class LocalResponseNorm : public Kernel {
 public:
  explicit LocalResponseNorm(const Node& node)
      : fixed_{.size = limited(node.int_attribute("size").value_or(0), 1, INT32_MAX, "size"),
               .alpha = node.float_attribute("alpha").value_or(1e-4f),
               .beta = node.float_attribute("beta").value_or(0.75f),
               .bias = node.float_attribute("bias").value_or(1)} {
    check_types(node, is_float);
  }

  void run(Context& context) override {
    cuda::LocalResponse p = fixed_;
    p.planes = bind_planes(context);
    cuda::normalize_response(p, context.stream());
  }

 private:
  cuda::LocalResponse fixed_;
};

}  // namespace

void add_normalization_operators(std::vector<Operator>& list) {
  list.push_back(with_kernel<Softmax>({"", "Softmax"}));
  list.push_back(with_kernel<Softmax>({"", "LogSoftmax"}));
  list.push_back(with_kernel<Softmax>({"com.microsoft", "BiasSoftmax"}));
  list.push_back(with_kernel<ChannelNorm>({"", "BatchNormalization", 7}));
  list.push_back(with_kernel<ChannelNorm>({"", "InstanceNormalization", 6}));
  list.push_back(with_kernel<ChannelNorm>({"", "GroupNormalization", 21}));
  list.push_back(with_kernel<LocalResponseNorm>({"", "LRN"}));
}

}  // namespace spillway::ops
