#include <climits>

#include "cuda/recurrent/verify/prefix_commit.h"
#include "cuda/runtime/vector.cuh"

namespace spillway::cuda {
namespace {

enum Word { kPending = 0, kLength = 1, kMuted = 3, kSequence = 4, kErrors = 5, kAccepted = 6, kCached = 7 };
enum Flag { kBadStatus = 2, kBadState = 4, kBadRing = 16 };

constexpr int kRecordWords = 8, kRecordBytes = kRecordWords * sizeof(int64_t);

__device__ int64_t join(int64_t low, int64_t high) { return uint32_t(low) | uint64_t(high) << 32; }

__device__ int check(const PrefixCommit& p, const int64_t* control, int64_t address, int64_t records) {
  const bool state = p.rows == p.expected_rows && control[kLength] >= 0 &&
                     control[kLength] <= LLONG_MAX - p.rows && control[kCached] >= 0 &&
                     control[kCached] <= INT_MAX - p.rows;
  const bool ring = address > 0 && address % sizeof(int64_t) == 0 && records > 0 &&
                    records <= (LLONG_MAX - address) / kRecordBytes / p.requests && control[kSequence] >= 0 &&
                    control[kSequence] < LLONG_MAX;
  return (state ? 0 : kBadState) | (ring ? 0 : kBadRing);
}

// A thread a request. It reads all of its state before it writes any.
__global__ void commit_kernel(const __grid_constant__ PrefixCommit p) {
  const int64_t request = thread_item();
  await_previous();
  int32_t status = 0;
  for (int i = threadIdx.x % kWarp; i < p.status_count; i += kWarp) status |= p.statuses[i];
  status = __reduce_or_sync(kAllLanes, status);
  if (request >= p.requests) return;

  int64_t control[kControlWords], tokens[kMaxVerifiedRows];
  for (int i = 0; i < kControlWords; ++i) control[i] = p.control[request * kControlWords + i];
  int accepted = 0;
  for (int i = 0; i < kMaxVerifiedRows; ++i) {
    tokens[i] = i < p.rows ? p.predicted[request * p.rows + i] : 0;
    const bool confirmed = i + 1 < p.rows && p.fed[request * p.fed_stride + i + 1] == tokens[i];
    accepted += confirmed && accepted == i;
  }
  const int64_t address = p.ring[0], records = p.ring[1];
  if (const int errors = control[kMuted] ? 0 : check(p, control, address, records)) {
    control[kErrors] |= errors;
    control[kMuted] = 1;
  }

  const bool commits = !control[kMuted];
  const int64_t* context = commits ? p.prefixes + request * p.prefix_stride + accepted * kContextWords
                                   : p.context + request * kContextWords;
  const int64_t pair[kContextWords] = {context[0], context[1]};
  const int64_t cached = commits ? control[kCached] : 0;
  if (commits) {
    control[kPending] = p.predicted[request * p.rows + accepted];
    control[kLength] += accepted + 1;
    control[kCached] += accepted + 1;
    control[kAccepted] = accepted;
    control[kErrors] |= status ? kBadStatus : 0;
    ++control[kSequence];
  }
  p.cache_lengths[request] = cached;
  for (int i = 0; i < kContextWords; ++i) p.new_context[request * kContextWords + i] = pair[i];
  for (int i = 0; i < kControlWords; ++i) p.new_control[request * kControlWords + i] = control[i];
  if (!commits) return;

  const int64_t place = request * records + (control[kSequence] - 1) % records;
  volatile int64_t* record = reinterpret_cast<int64_t*>(address) + place * kRecordWords;
  record[1] = join(tokens[0], tokens[4]);
  record[2] = join(tokens[1], tokens[5]);
  record[3] = join(accepted, tokens[6]);
  record[4] = status;
  record[5] = join(control[kPending], tokens[7]);
  record[6] = control[kLength];
  record[7] = join(tokens[2], tokens[3]);
  __threadfence_system();  // the host polls the first word
  record[0] = control[kSequence];
}

}  // namespace

void commit_prefix(const PrefixCommit& p, Stream stream) {
  launch(commit_kernel, thread_per_item(p.requests), stream, p);
}

}  // namespace spillway::cuda
