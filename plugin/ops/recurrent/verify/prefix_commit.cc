// SpeculativePrefixCommit. The schema fixes every type.
#include "cuda/recurrent/verify/prefix_commit.h"

#include "ops/recurrent/contract.h"
#include "ops/recurrent/verify/list.h"

namespace spillway::ops {
namespace {

enum Input { kPredicted, kFed, kStatuses, kControl, kContext, kPrefixes, kRing, kInputs };

// How many words a tensor of any shape has for each request.
int words_each(const Tensor& tensor, const char* name, int requests, int least) {
  const int64_t words = tensor.shape.elements();
  require(words % requests == 0 && words / requests >= least, name, " must have ", least,
          " or more words for each of ", requests, " requests, got ", tensor.shape);
  return narrow<int>(words / requests, name);
}

// Binds the output that follows a state. Each request's thread would overwrite another's if they overlapped.
int64_t* updated(Context& context, int output, const Tensor& state, const char* name, int requests,
                 int words) {
  require(state.shape.elements() == int64_t{requests} * words, name, " must have ", words,
          " words for each of ", requests, " requests, got ", state.shape);
  const Tensor result = context.output(output, state.shape);
  const int64_t distance =
      std::abs(reinterpret_cast<intptr_t>(result.data) - reinterpret_cast<intptr_t>(state.data));
  require(distance == 0 || distance >= state.bytes(), "updated_", name, " overlaps ", name, " in part");
  return result.as<int64_t>();
}

class SpeculativePrefixCommit : public Kernel {
 public:
  explicit SpeculativePrefixCommit(const Node& node)
      : rows_(ranged_attribute(node, "head_rows", cuda::kMaxVerifiedRows, 3, cuda::kMaxVerifiedRows)) {
    decline_extensions(node, kInputs, 3, {"head_rows"});
  }

  void run(Context& context) override {
    const Tensor predicted = context.input(kPredicted), fed = context.input(kFed),
                 statuses = context.input(kStatuses), control = context.input(kControl),
                 committed = context.input(kContext), prefixes = context.input(kPrefixes),
                 ring = context.input(kRing);
    const Shape& shape = predicted.shape;
    require(shape.rank() == 1 || shape.rank() == 2, "next_tokens must be [batch, rows] or [rows], got ",
            shape);
    const int requests = limited(shape.rank() == 2 ? shape[0] : 1, 1, cuda::kMaxSequences, "the batch size");
    const int rows = limited(shape.back(), 1, cuda::kMaxSequenceTokens, "the number of rows");
    require(ring.shape.elements() == 2, "ptrs must hold an address and a number of records, got ",
            ring.shape);
    cuda::commit_prefix(
        {.predicted = predicted.as<int64_t>(),
         .fed = fed.as<int64_t>(),
         .statuses = statuses.as<int32_t>(),
         .control = control.as<int64_t>(),
         .context = committed.as<int64_t>(),
         .prefixes = prefixes.as<int64_t>(),
         .ring = ring.as<int64_t>(),
         .cache_lengths = context.output(0, {requests}).as<int32_t>(),
         .new_control = updated(context, 1, control, "ctl", requests, cuda::kControlWords),
         .new_context = updated(context, 2, committed, "ctx_commit", requests, cuda::kContextWords),
         .requests = requests,
         .rows = rows,
         .expected_rows = rows_,
         .fed_stride = words_each(fed, "input_ids", requests, rows),
         .prefix_stride = words_each(prefixes, "prefixes", requests, rows_ * cuda::kContextWords),
         .status_count = limited(statuses.shape.elements(), 0, 1 << 30, "the number of status words")},
        context.stream());
  }

 private:
  int rows_;
};

}  // namespace

Operator speculative_prefix_commit() {
  return with_kernel<SpeculativePrefixCommit>({"com.microsoft", "SpeculativePrefixCommit"});
}

}  // namespace spillway::ops
