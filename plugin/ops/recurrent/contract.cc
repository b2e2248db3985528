#include "ops/recurrent/contract.h"

#include <algorithm>

namespace spillway::ops {

cuda::Sequences equal_sequences(int64_t count, int64_t length) {
  return {.count = limited(count, 0, cuda::kMaxSequences, "the batch size"),
          .length = limited(length, 0, cuda::kMaxSequenceTokens, "the sequence length"),
          .tokens = limited(count * length, 0, cuda::kMaxSequenceTokens, "the number of tokens")};
}

cuda::Sequences ragged_sequences(Context& context, const Tensor& starts, int64_t tokens) {
  require(starts.shape.rank() == 1, "the cumulative lengths must be [batch + 1], got ", starts.shape);
  return {.starts = starts.as<int32_t>(),
          .count = limited(starts.shape[0] - 1, 1, cuda::kMaxSequences, "the batch size"),
          .tokens = limited(tokens, 0, cuda::kMaxSequenceTokens, "the number of tokens"),
          .fault = context.fault()};
}

StateWindow bind_window(Context& context, int past_input, Shape state, int window, int tokens) {
  const int64_t elements = state.elements();
  if (window > 0) state.insert(state.begin(), window);
  uint8_t* const past = input_data<uint8_t>(context, past_input, "past_state", state);
  const Tensor present = context.output(1, state);
  const int earlier = std::max(window - 1, 0);
  const int64_t slot = elements * size_of(present.type);
  if (const int unused = window - std::max(tokens, 1); unused > 0 && slot > 0) {
    cuda::clear(present.data, unused * slot, context.stream());
  }
  return {past ? past + earlier * slot : nullptr, present.as<uint8_t>() + earlier * slot, earlier};
}

}  // namespace spillway::ops
