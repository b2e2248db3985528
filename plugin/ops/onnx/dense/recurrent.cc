// RNN, GRU and LSTM: one product over all the inputs, then a product and a kernel for each step.
#include <cmath>

#include "cuda/onnx/dense/cells.h"
#include "ops/onnx/dense/attributes.h"
#include "ops/onnx/dense/list.h"
#include "ops/onnx/dense/product.h"

namespace spillway::ops {
namespace {

using Kind = cuda::Cells::Kind;
using Phase = cuda::Cells::Phase;

constexpr int kMaxSize = 1 << 26;

void read_activations(const Node& node, cuda::Cells& p) {
  using Names = std::vector<std::string>;
  const Names usual = p.kind == Kind::lstm  ? Names{"Sigmoid", "Tanh", "Tanh"}
                      : p.kind == Kind::gru ? Names{"Sigmoid", "Tanh"}
                                            : Names{"Tanh"};
  const Names names = node.strings_attribute("activations").value_or(Names{});
  const size_t count = usual.size() * p.directions;
  // RNN's schema fills in two, whatever the direction.
  require(names.empty() || names.size() == count || (p.kind == Kind::plain && names.size() == 2),
          "activations must have ", count, " names, got ", names.size());
  const auto alphas = node.floats_attribute("activation_alpha").value_or(std::vector<float>{});
  const auto betas = node.floats_attribute("activation_beta").value_or(std::vector<float>{});
  std::span<const float> alphas_left = alphas, betas_left = betas;
  for (size_t i = 0; i < count; ++i) {
    p.activations[i / usual.size()][i % usual.size()] =
        read_activation(names.empty() ? usual[i % usual.size()] : names[i], alphas_left, betas_left);
  }
}

class Recurrent : public Kernel {
 public:
  Recurrent(const Node& node, Libraries& libraries)
      : libraries_(libraries), size_(node.int_attribute("hidden_size")) {
    check_types(node, is_float, {1, 2, 3, 5, 6, 7});
    libraries.check_product(node, false);
    cuda::Cells& p = fixed_;
    p.kind = node.type == "LSTM" ? Kind::lstm : node.type == "GRU" ? Kind::gru : Kind::plain;
    p.type = node.input(0).type;
    std::tie(p.directions, p.reverse) = choice<std::pair<int, bool>>(
        node, "direction", {{"forward", {1, false}}, {"reverse", {1, true}}, {"bidirectional", {2, true}}});
    p.batch_first = flag(node, "layout");
    p.resets_first = p.kind == Kind::gru && !flag(node, "linear_before_reset");
    p.couples_gates = flag(node, "input_forget");
    p.clip = node.float_attribute("clip").value_or(INFINITY);
    require(p.clip > 0, "clip must be positive, got ", p.clip);
    read_activations(node, p);
  }

  void run(Context& context) override {
    cuda::Cells p = bind(context);
    if (p.batch == 0) return;
    const Tensor x = context.input(0);
    const int64_t size = p.size, width = p.gates() * size, depth = x.shape[2], tokens = x.shape.product(0, 2);
    const void* w = data_of(context.input(1), "W", {p.directions, width, depth});
    const auto* r = static_cast<uint8_t*>(data_of(context.input(2), "R", {p.directions, width, size}));
    const auto room = [&](int64_t rows, int64_t columns, DType type) {
      return context.scratch(
          Shape{p.directions, std::max<int64_t>(rows, 1), columns, size_of(type)}.elements());
    };
    void *from_input = room(tokens, width, p.type), *from_hidden = room(p.batch, width, p.type);
    void* from_reset = room(p.batch, size, p.type);
    p.from_input = from_input, p.from_hidden = from_hidden, p.from_reset = from_reset;
    p.hidden = room(p.batch, size, p.type), p.reset_hidden = room(p.batch, size, p.type);
    p.cell = static_cast<float*>(room(p.batch, size, DType::f32));
    multiply({{x.data, {}, {{tokens, depth}}, {{depth, 1}}},
              {w, {}, {{depth, 1}}, {{p.directions * width, depth}}},
              from_input,
              p.type},
             libraries_, context);

    // The steps share one workspace.
    std::pair<int64_t, void*> workspace{};
    const cuda::Scratch scratch = [&](int64_t bytes) {
      return bytes <= workspace.first ? workspace.second
                                      : (workspace = {bytes, context.scratch(bytes)}).second;
    };
    const auto recur = [&](const void* state, int first_gate, int gates, void* output) {
      libraries_.cublas.multiply({{state, false, size, p.batch * size},
                                  {r + first_gate * size * size * size_of(p.type), true, size, width * size},
                                  output,
                                  p.type,
                                  p.batch,
                                  p.size,
                                  gates * p.size,
                                  p.directions},
                                 scratch, context.stream());
    };
    cuda::run_cells(p, Phase::start, 0, context.stream());
    for (int step = 0; step < p.steps; ++step) {
      recur(p.hidden, 0, p.gates() - p.resets_first, from_hidden);
      if (p.resets_first) {
        cuda::run_cells(p, Phase::reset, step, context.stream());
        recur(p.reset_hidden, 2, 1, from_reset);
      }
      cuda::run_cells(p, Phase::advance, step, context.stream());
    }
    cuda::run_cells(p, Phase::finish, 0, context.stream());
  }

 private:
  cuda::Cells bind(Context& context) const {
    cuda::Cells p = fixed_;
    const Shape x = context.input(0).shape, r = context.input(2).shape;
    require(x.rank() == 3 && r.rank() == 3, "X and R must have 3 dimensions, got ", x, " and ", r);
    p.steps = limited(x[p.batch_first], 0, kMaxSize, "the number of steps");
    p.batch = limited(x[!p.batch_first], 0, kMaxSize, "the batch size");
    p.size = limited(size_.value_or(r[2]), 1, kMaxSize, "hidden_size");
    const Shape state =
        p.batch_first ? Shape{p.batch, p.directions, p.size} : Shape{p.directions, p.batch, p.size};
    Shape all = state;
    all.insert(all.begin() + p.batch_first, p.steps);
    p.bias = data_of(context.input(3), "B", {p.directions, 2 * p.gates() * p.size});
    p.lengths = static_cast<int32_t*>(data_of(context.input(4), "sequence_lens", {p.batch}));
    p.first_hidden = data_of(context.input(5), "initial_h", state);
    p.first_cell = data_of(context.input(6), "initial_c", state);
    p.peepholes = data_of(context.input(7), "P", {p.directions, 3 * p.size});
    p.outputs = context.output(0, all).data;
    p.last_hidden = context.output(1, state).data, p.last_cell = context.output(2, state).data;
    p.fault = context.fault();
    return p;
  }

  Libraries& libraries_;
  std::optional<int64_t> size_;
  cuda::Cells fixed_{};
};

}  // namespace

void add_recurrent_layers(std::vector<Operator>& list) {
  for (const char* name : {"RNN", "GRU", "LSTM"}) list.push_back(with_libraries<Recurrent>({"", name, 7}));
}

}  // namespace spillway::ops
