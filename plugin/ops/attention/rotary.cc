// Rotary embeddings outside attention.
#include "cuda/attention/rotary.h"

#include <cmath>

#include "ops/contract/toolkit.h"

namespace spillway::ops {
namespace {

constexpr int kMaxWidth = 1 << 30;

int size_attribute(const Node& node, const char* name) {
  return limited(node.int_attribute(name).value_or(0), 0, kMaxWidth, name);
}

// Rows of `width` that are [batch, sequence, heads], unless `heads_first` is set afterwards.
cuda::Rotation bind_heads(Context& context, const Tensor& input, int64_t sequence, int64_t heads,
                          int64_t width) {
  const int columns = limited(width, 1, kMaxWidth, "the head size");
  return {.input = input.data,
          .type = input.type,
          .rows = narrow<int>(input.shape.elements() / columns, "the number of heads of all tokens"),
          .width = columns,
          .pitch = columns,
          .heads = narrow<int>(heads, "the number of heads"),
          .sequence = narrow<int>(sequence, "the sequence length"),
          .fault = context.fault()};
}

// `rows` are the dimensions that the tables must have before their last.
void bind_tables(cuda::Rotation& p, const Tensor& cosines, const Tensor& sines, int rotated, Shape rows) {
  require(rotated % 2 == 0 && rotated > 0 && rotated <= p.width,
          "the rotated width must be even, positive and at most the head size of ", p.width, ", got ",
          rotated);
  p.table_rows = rows.elements();
  rows.push_back(p.pairs = rotated / 2);
  require(cosines.shape == rows && sines.shape == rows, "the cosines and sines must be ", rows, ", got ",
          cosines.shape, " and ", sines.shape);
  p.cosines = cosines.data;
  p.sines = sines.data;
}

Shape position_rows(const Tensor& table) {
  require(table.shape.rank() == 2, "with position_ids the tables must have 2 dimensions, got ", table.shape);
  return {table.shape[0]};
}

void bind_positions(cuda::Rotation& p, const Tensor& positions, const Shape& shape, bool may_count) {
  p.positions = positions.as<int64_t>();
  p.counted = may_count && positions.shape.rank() < 2 && positions.shape.elements() == 1;
  require(p.counted || positions.shape == shape, "position_ids must be ", shape,
          may_count ? " or one position" : "", ", got ", positions.shape);
}

// What the three plain rotations share. `is_packed_batching` allows a sequence longer than the tables, which
// is always allowed here, since each position is checked.
class Rotary : public Kernel {
 public:
  explicit Rotary(const Node& node)
      : heads_(size_attribute(node, "num_heads")),
        rotated_(size_attribute(node, "rotary_embedding_dim")),
        interleaved_(flag(node, "interleaved")) {
    check_types(node, is_float);
  }

 protected:
  // Without `position_ids`, the tables have a row for each token.
  cuda::Rotation bind(Context& context, const Tensor& cosines, const Tensor& sines, bool by_position) const {
    const Tensor input = context.input(0);
    const Shape& shape = input.shape;
    require(shape.rank() == 3 || shape.rank() == 4, "the input must have 3 or 4 dimensions, got ", shape);
    const bool heads_first = shape.rank() == 4;
    const int64_t sequence = shape.end()[-2];
    const Shape table_rows = by_position ? position_rows(cosines) : Shape{shape[0], sequence};
    int64_t heads = heads_first ? shape[1] : heads_;
    require(heads_ == 0 || heads == heads_, "num_heads is ", heads_, " but the input is ", shape);
    if (!heads_first) {
      if (heads == 0 && rotated_ == 0 && by_position && cosines.shape[1] > 0) {
        heads = shape[2] / 2 / cosines.shape[1];
      }
      require(heads > 0 && shape[2] % heads == 0, "num_heads must divide the input's ", shape[2],
              " columns, got ", heads);
    }
    cuda::Rotation p = bind_heads(context, input, sequence, heads, heads_first ? shape[3] : shape[2] / heads);
    bind_tables(p, cosines, sines, rotated_ ? rotated_ : p.width, table_rows);
    p.heads_first = heads_first;
    p.interleaved = interleaved_;
    p.output = context.output(0, shape).data;
    return p;
  }

 private:
  int heads_, rotated_;
  bool interleaved_;
};

class OnnxRotary : public Rotary {
 public:
  using Rotary::Rotary;

  void run(Context& context) override {
    const Tensor positions = context.input(3);
    cuda::Rotation p = bind(context, context.input(1), context.input(2), bool(positions));
    if (positions) bind_positions(p, positions, {context.input(0).shape[0], p.sequence}, false);
    cuda::rotate(p, context.stream());
  }
};

class MicrosoftRotary : public Rotary {
 public:
  explicit MicrosoftRotary(const Node& node) : Rotary(node) {
    const float scale = node.float_attribute("scale").value_or(1);
    decline_unless(scale == 1, "scale has no defined effect and must be 1, got ", scale);
  }

  void run(Context& context) override {
    cuda::Rotation p = bind(context, context.input(2), context.input(3), true);
    bind_positions(p, context.input(1), {context.input(0).shape[0], p.sequence}, true);
    cuda::rotate(p, context.stream());
  }
};

class MultimodalRotary : public Rotary {
 public:
  explicit MultimodalRotary(const Node& node)
      : Rotary(node),
        scale_(node.float_attribute("scale").value_or(1)),
        alternate_(flag(node, "mrope_layout")) {
    const auto sections = node.ints_attribute("mrope_section").value_or(std::vector<int64_t>{});
    require(sections.size() == 3, "mrope_section must have 3 entries, got ", sections.size());
    for (int i = 0; i < 3; ++i) sections_[i] = limited(sections[i], 0, kMaxWidth / 2, "a section");
  }

  void run(Context& context) override {
    cuda::Rotation p = bind(context, context.input(2), context.input(3), true);
    const int64_t batch = context.input(0).shape[0];
    bind_positions(p, context.input(1), {3, batch, p.sequence}, false);
    const int total = sections_[0] + sections_[1] + sections_[2];
    require(total == p.pairs, "mrope_section must add up to ", p.pairs, ", got ", total);
    p.scale = scale_;
    p.sections = {batch * p.sequence, sections_[1], sections_[2], alternate_};
    cuda::rotate(p, context.stream());
  }

 private:
  float scale_;
  bool alternate_;
  int sections_[3];
};

class NormRotary : public Kernel {
 public:
  explicit NormRotary(const Node& node)
      : start_(size_attribute(node, "input_start")),
        width_(size_attribute(node, "input_width")),
        rotated_(size_attribute(node, "rotary_embedding_dim")),
        flatten_(flag(node, "flatten_batch")) {
    check_types(node, is_half);
    norm_ = {.epsilon = node.float_attribute("epsilon").value_or(1e-6f),
             .table_type = node.input(3).type,
             .output_type = flag(node, "output_fp16") ? DType::f16 : DType::bf16};
    require(std::isfinite(norm_.epsilon) && norm_.epsilon >= 0,
            "epsilon must be finite and not negative, got ", norm_.epsilon);
    norm_.round_norm = node.input(0).type == DType::bf16 && norm_.table_type == DType::bf16 &&
                       norm_.output_type == DType::bf16;
    norm_.round_product = !flag(node, "use_fp32_arithmetic", true) && norm_.round_norm;
  }

  void run(Context& context) override {
    const Tensor input = context.input(0), scale = context.input(1), cosines = context.input(3);
    require(input.shape.rank() == 4, "X must have 4 dimensions, got ", input.shape);
    const int64_t batch = flatten_ ? 1 : input.shape[0], heads = input.shape[2];
    const int64_t sequence = input.shape.product(flatten_ ? 0 : 1, 2);
    cuda::Rotation p = bind_heads(context, input, sequence, heads, input.shape[3]);
    if (width_ > 0) p.width = width_;
    require(start_ <= p.pitch - p.width, p.width, " columns from input_start ", start_, " do not fit X, ",
            input.shape);
    require(scale.shape == Shape{p.width}, "scale must be [", p.width, "], got ", scale.shape);
    bind_tables(p, cosines, context.input(4), rotated_, position_rows(cosines));
    bind_positions(p, context.input(2), {batch, sequence}, true);
    const Shape prefill = host_integers(context.input(5));
    require(!context.input(5) || prefill == Shape{0} || prefill == Shape{1},
            "prefill_numerics must be one value, 0 or 1, got ", prefill);

    if (p.rows > 0) p.input = input.as<char>() + int64_t{start_} * size_of(input.type);
    p.output = context.output(0, {batch, sequence, heads * p.width}).data;
    cuda::HeadNorm norm = norm_;
    norm.scale = scale.as<float>();
    norm.normalized = context.output(1, {input.shape[0], input.shape[1], heads, p.width}).as<float>();
    norm.round_product |= norm.round_norm && prefill == Shape{1};
    cuda::normalize_and_rotate(p, norm, context.stream());
  }

 private:
  int start_, width_, rotated_;
  bool flatten_;
  cuda::HeadNorm norm_;
};

}  // namespace

void add_rotary_operators(std::vector<Operator>& list) {
  list.push_back(with_kernel<OnnxRotary>({"", "RotaryEmbedding", 23}));
  list.push_back(with_kernel<MicrosoftRotary>({"com.microsoft", "RotaryEmbedding"}));
  list.push_back(with_kernel<MultimodalRotary>({"com.microsoft", "MRotaryEmbedding"}));
  list.push_back(
      with_kernel<NormRotary>({.domain = "com.microsoft", .name = "RMSNormRotary", .host_inputs = {5}}));
}

}  // namespace spillway::ops
