#include "ops/quantized/column_order.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "cpu/split.h"
#include "cuda/product/reorder.h"
#include "cuda/runtime/memory.h"
#include "formats/column_order.h"

namespace spillway::ops {

std::unique_ptr<ColumnOrder> ColumnOrder::of_groups(const Value& g_idx, int columns, int block, int bits) {
  decline_unless(g_idx.host_data && g_idx.shape, "g_idx must be a constant");
  require(g_idx.type == DType::i32 && g_idx.shape->elements() >= columns, "g_idx must be ", columns,
          " of int32");
  const auto* const groups = static_cast<const int32_t*>(g_idx.host_data);
  std::vector<int32_t> order(columns);
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, {}, [&](int column) { return groups[column]; });
  for (int column = 0; column < columns; ++column) {
    const int group = groups[order[column]];
    require(group >= 0 && group < ceil_div(columns, block), "g_idx names block ", group,
            ", which does not exist");
  }
  for (int column = 0; column < columns; ++column)
    decline_unless(groups[order[column]] == column / block, "g_idx must give each block its ", block,
                   " columns");
  return std::ranges::is_sorted(order) ? nullptr : std::make_unique<ColumnOrder>(std::move(order), bits);
}

// Within 16 bytes, column 8a + h is field a of 16-bit half h.
std::unique_ptr<ColumnOrder> ColumnOrder::of_sm90(int columns, int bits) {
  const int fields = 16 / bits, run = 8 * fields;
  std::vector<int32_t> order(columns);
  for (int place = 0; place < columns; ++place)
    order[place] = place / run * run + place % fields * 8 + place % run / fields;
  return std::make_unique<ColumnOrder>(std::move(order), 0);
}

void ColumnOrder::prepare(const Tensor& codes, int rows, const Session& session) {
  const int columns = static_cast<int>(order_.size());
  const int64_t row_bytes = codes.bytes() / rows;
  if (session.device() == Device::cpu) {
    if (bits_ == 0) return;
    sorted_ = allocate_host_chunk(round_up(codes.bytes(), Memory::kAlignment));
    for (int64_t at = 0; at < codes.bytes(); at += row_bytes) {
      for (int index = 0; index < row_bytes; ++index)
        sorted_.get()[at + index] =
            reordered_byte(codes.as<uint8_t>() + at, order_.data(), columns, bits_, index);
    }
  } else if constexpr (kWithCuda) {
    const auto stream = cuda::create_stream();  // the run's may be capturing
    const int64_t bytes = std::span(order_).size_bytes();
    order_on_device_ = cuda::allocate_within(session.budget(), bytes, "the order of columns");
    cuda::copy(order_on_device_.get(), order_.data(), bytes, stream.get());
    if (bits_ > 0) {
      sorted_ =
          cuda::allocate_within(session.budget(), round_up(codes.bytes(), 16), "weights sorted by g_idx");
      cuda::reorder({codes.data, sorted_.get(), reinterpret_cast<int32_t*>(order_on_device_.get()), rows,
                     columns, bits_, row_bytes},
                    stream.get());
    }
    cuda::synchronize(stream.get());
  }
}

void ColumnOrder::apply(Tensor& input, Tensor& codes, int rows, const Session& session, Context& context) {
  std::call_once(prepared_, [&] { prepare(codes, rows, session); });
  if (sorted_) codes.data = sorted_.get();
  const int columns = static_cast<int>(order_.size()), size = size_of(input.type);
  const int64_t count = input.shape.elements() / columns;
  const void* const from = std::exchange(input.data, context.scratch(input.bytes()));
  if (session.device() == Device::cpu) {
    cpu::for_each_row(context.parallel(), count, columns, [&](int64_t row) {
      const auto gather = [&]<class Word>(Word) {
        for (int j = 0; j < columns; ++j)
          input.as<Word>()[row * columns + j] = static_cast<const Word*>(from)[row * columns + order_[j]];
      };
      size == 4 ? gather(uint32_t{}) : gather(uint16_t{});
    });
  } else if constexpr (kWithCuda) {
    cuda::reorder({from, input.data, reinterpret_cast<int32_t*>(order_on_device_.get()), count, columns,
                   8 * size, int64_t{columns} * size},
                  context.stream());
  }
}

}  // namespace spillway::ops
