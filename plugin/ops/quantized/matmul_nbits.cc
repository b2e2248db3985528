// com.microsoft::MatMulNBits: Y = A * B^T + bias, with B's codes, scales and zero points as they are given.
#include <cstring>

#include "ops/quantized/column_order.h"
#include "ops/quantized/packed_contract.h"
#include "ops/quantized/scaling_contract.h"
#include "ops/session.h"

namespace spillway::ops {
namespace {

enum Input { kA, kB, kScalesInput, kZerosInput, kGroupIndex, kBias, kInputs };
constexpr const char* kNames[] = {"A", "B", "scales", "zero_points", "g_idx", "bias"};

class MatMulNBits final : public Kernel {
 public:
  MatMulNBits(const Node& node, const Session& session)
      : session_(session),
        k_(matrix_side(required_int(node, "K"), "K")),
        allows_int16_(node.int_attribute("accuracy_level") == 4) {
    const int64_t bits = node.int_attribute("bits").value_or(4);
    const int64_t prepacked = node.int_attribute("weight_prepacked").value_or(0);
    require(bits == 2 || bits == 4 || bits == 8, "bits must be 2, 4 or 8, not ", bits);
    require(prepacked >= 0 && prepacked <= 2, "weight_prepacked must be 0, 1 or 2, not ", prepacked);
    const int block = block_size(required_int(node, "block_size"), "block_size"),
              stored = round_up(k_, block);
    const int n = matrix_side(required_int(node, "N"), "N");

    const DType type = node.input(kA).type;
    bank_.format = integer_format(bits, prepacked == 1, "bits");
    bank_.rows = n,
    bank_.columns = matrix_columns(round_up(stored, kGroup), bank_.format, "K, in whole blocks,");
    require(n % bundle_rows(bank_.format) == 0, "N must be a multiple of ", bundle_rows(bank_.format),
            " for ", bank_.format, ", not ", n);
    bank_.scaling = scaling_of(type, n, stored, block, static_cast<int>(bits));
    bank_.bias_type = type;
    stored_bytes_ = stored * bits / 8;
    require(!prepacked || stored == bank_.columns, "prepacked rows must be a multiple of 64 long, not ",
            stored);

    require_float(node.input(kA), "A");
    require_bytes(node.input(kB), "B");
    sizes_[kB] = n * stored_bytes_, sizes_[kScalesInput] = bank_.scaling.count, sizes_[kBias] = n;
    if (const Value& zeros = node.input(kZerosInput)) {
      decline_unless(zeros.type == DType::u8 || zeros.type == type, "zero_points must be uint8 or ", type,
                     ", not ", zeros.type);
      bank_.scaling.zeros = zeros.type == type ? Scaling::Zeros::floats : Scaling::Zeros::packed;
      sizes_[kZerosInput] =
          zeros.type == type ? bank_.scaling.count : int64_t{n} * bank_.scaling.zero_row_bits / 8;
    }
    for (int i = kB; i < kInputs; ++i) {
      const Value& value = node.input(i);
      if (i != kGroupIndex && value.constant && value.shape) check_size(i, *value.shape);
      if (value && i != kBias) constant_ &= value.constant;
    }
    if (node.input(kGroupIndex)) {
      decline_unless(!prepacked && node.input(kB).constant,
                     "with g_idx, B must be a constant that is not prepacked");
      order_ = ColumnOrder::of_groups(node.input(kGroupIndex), k_, block, static_cast<int>(bits));
    } else if (prepacked == 2) {
      require(bits != 2 && block >= 32 && k_ == stored,
              "weight_prepacked=2 needs 4 or 8 bits, and whole blocks of 32 or more");
      order_ = ColumnOrder::of_sm90(k_, static_cast<int>(bits));
    }
    if (node.input(kA).shape) count_rows(*node.input(kA).shape, k_, "A");
  }

  void run(Context& context) override {
    Tensor input = context.input(kA);
    const int rows = count_rows(input.shape, k_, "A");
    const auto checked = [&](Input index) {
      const Tensor tensor = context.input(index);
      if (tensor) check_size(index, tensor.shape);
      return tensor;
    };
    Bank bank = bank_;
    Tensor codes = checked(kB);
    bank.planes[kScales].data = checked(kScalesInput).as<uint8_t>();
    bank.planes[kZeros].data = checked(kZerosInput).as<uint8_t>();
    bank.bias.data = checked(kBias).as<uint8_t>();
    Shape shape = input.shape;
    shape.back() = bank.rows;
    const Tensor output = context.output(0, shape);
    if (rows == 0) return;

    if (order_) order_->apply(input, codes, bank.rows, session_, context);
    const bool in_place = stored_bytes_ == bank.row_bytes();
    if (!in_place) codes = padded(codes, bank.rows, bank.row_bytes(), context);
    if (k_ < bank.columns) input = padded(input, rows, bank.columns, context);
    run_product({.weights = bank,
                 .codes = codes,
                 .input = input,
                 .output = output,
                 .rows = rows,
                 .constant = constant_ && in_place,
                 .tactic = tactic_for(tactics, rows),
                 .allows_int16 = allows_int16_},
                session_, context);
  }

  const Bank& weights() const { return bank_; }
  Tactics tactics{};

 private:
  // Exporters give these tensors several shapes.
  void check_size(int input, const Shape& shape) const {
    require(shape.elements() == sizes_[input], kNames[input], " must have ", sizes_[input],
            " elements, but its shape is ", shape);
  }

  // A copy whose rows are filled up to `length` with zeros.
  Tensor padded(const Tensor& tensor, int64_t rows, int64_t length, Context& context) const {
    Tensor copy{nullptr, tensor.type, {rows, length}};
    copy.data = context.scratch(copy.bytes());
    const int64_t from = tensor.bytes() / rows, to = copy.bytes() / rows;
    if (session_.device() == Device::cpu) {
      std::memset(copy.data, 0, copy.bytes());
      for (int64_t row = 0; row < rows; ++row)
        std::memcpy(copy.as<uint8_t>() + row * to, tensor.as<uint8_t>() + row * from, from);
    } else if constexpr (kWithCuda) {
      cuda::clear(copy.data, copy.bytes(), context.stream());
      cuda::copy_rows(copy.data, to, tensor.data, from, from, rows, context.stream());
    }
    return copy;
  }

  const Session& session_;
  int k_;
  bool allows_int16_, constant_ = true;
  Bank bank_;             // without data; its rows are whole groups
  int64_t stored_bytes_;  // of a row of B
  int64_t sizes_[kInputs] = {};
  std::unique_ptr<ColumnOrder> order_;
};

}  // namespace

Operator matmul_nbits() {
  return with_kernel<MatMulNBits>(
      {.domain = "com.microsoft", .name = "MatMulNBits", .on_cpu = true, .host_inputs = {kGroupIndex}});
}

}  // namespace spillway::ops
