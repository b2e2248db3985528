// The indexer's first kernel: it checks each request, pools its new entries, and prepares the queries.
//
// An *entry* stands for `ratio` neighbouring tokens: it is the mean of their keys, normalized and rotated.
// Tokens that do not fill one yet are *pending*, and are kept for the next step. With a ratio of 4:
//
//     rows        p p p n n n n n n n      p: pending before the step; n: new
//     entries     |-----| |-----|          these two close in this step
//     pending                     n n
//
// A gated entry (CSA) is a softmax-weighted mean that also takes in the rows of the entry before it. Those
// therefore stay pending too, and are the *overlap*.
#pragma once

#include <cfloat>

#include "cuda/attention/sparse/indexer_work.cuh"
#include "cuda/attention/sparse/ragged_token.cuh"
#include "cuda/attention/sparse/team.cuh"

namespace spillway::cuda {

// A position outside the tables takes their nearest row.
template <class T>
__device__ Angles<T> angles_at(const Indexer& p, int request, int64_t position) {
  const Indexer::Tables& tables = p.rotary;
  const int64_t row = position < 0 ? 0 : std::min(position, tables.length - 1);
  const int64_t offset = request * tables.request_stride + row * tables.width;
  const T *cos = static_cast<const T*>(tables.cos) + offset,
          *sin = static_cast<const T*>(tables.sin) + offset;
  if (p.gated) return {cos, sin, tables.width, p.head_size - 2 * tables.width, true, 0};
  return {cos, sin, tables.width / 2, 0, false, tables.width / 2};
}

// One request's step. Its pending tokens and then its new ones are numbered as one sequence of rows.
template <class T>
class Request {
 public:
  // A block constructs it.
  __device__ Request(const Indexer& problem, const IndexerWork& work, int index)
      : p(problem), work_(work), index_(index) {
    p.starts ? read_packed() : read_alike();
    overlap_ = p.gated && pending_ >= p.ratio ? p.ratio : 0;
    if (accepted()) closed_ = counted(pending_ - overlap_ + tokens_) / p.ratio;
    if (accepted() && closed_ > p.capacity - entries_)
      status_ = SelectionStatus::overflow, culprit_ = entries_ + closed_, closed_ = 0;
  }

  // The request's blocks, of which this is the `worker`-th, divide the work.
  __device__ void pool(void* shared, int worker, int workers) const {
    const int thread = worker * Team::kThreads + threadIdx.x, threads = workers * Team::kThreads;
    // 1. What each new token may see.
    for (int token = thread; token < tokens_; token += threads) work_.views[first_ + token] = view(token);
    if (p.pools_all && accepted()) append_keys(thread, threads);
    // 2. The entries that close, a team of lanes for each.
    Team team(shared, p.head_size);
    for (int entry = thread / Team::kLanes; entry < closed_; entry += threads / Team::kLanes)
      close(team, entry);
    // 3. A record of the step, from which a rejected draft's accepted tokens can be applied.
    if (worker == 0 && p.capture.output) capture_keys();
  }

  // Overwrites what the step began with, so it follows every block's `pool`.
  __device__ void commit() const {
    const int start = closed_ == 0 ? 0 : overlap_ + (closed_ - p.gated) * p.ratio;
    const int left = pending_ + (accepted() ? tokens_ : 0) - start;
    __syncthreads();
    if (!p.pools_all) move_pending(start, left);
    if (threadIdx.x > 0) return;
    if (p.lengths) p.lengths[2 * index_] = entries_ + closed_, p.lengths[2 * index_ + 1] = left;
    if (p.status) p.status[index_] = int32_t(status_);
    if (!p.status && !accepted()) report(p.fault, Fault::sequence_length, culprit_);
  }

 private:
  __device__ bool accepted() const { return status_ == SelectionStatus::ok; }
  __device__ int width() const { return p.head_size << p.gated; }

  // Clamps a length from the device. The first that is out of range rejects the request.
  __device__ int within(int value, int least, int most) {
    if (accepted() && (value < least || value > most)) status_ = SelectionStatus::invalid, culprit_ = value;
    return max(least, min(value, most));
  }

  // Of a batch whose requests all have the same lengths.
  __device__ void read_alike() {
    tokens_ = p.tokens / p.batch, first_ = index_ * tokens_;
    const int held = p.held_on_device ? *p.held_on_device : p.held;
    if (p.pools_all) {
      past_ = pending_ = within(held, 0, min(p.pending.rows, p.mask ? p.mask_width : INT_MAX) - tokens_);
    } else {
      entries_ = within(held, 0, p.capacity), pending_ = p.pending.past_rows;
    }
  }

  __device__ void read_packed() {
    const int past = p.pasts[index_], entries = p.past_lengths[2 * index_],
              pending = p.past_lengths[2 * index_ + 1];
    first_ = p.starts[index_];
    const int end = p.starts[index_ + 1];
    // One bad offset leaves open whose tokens are whose, so it rejects all. The first request takes them.
    bool bad = p.starts[0] != 0 || p.starts[p.batch] != p.tokens;
    for (int i = threadIdx.x; i < p.batch; i += Team::kThreads) bad |= p.starts[i] > p.starts[i + 1];
    if (__syncthreads_or(bad)) {
      status_ = SelectionStatus::invalid, culprit_ = end;
      first_ = 0, tokens_ = index_ == 0 ? p.tokens : 0;
    } else {
      tokens_ = end - first_;
    }
    entries_ = within(entries, 0, p.capacity), pending_ = within(pending, 0, (p.ratio << p.gated) - 1);
    past_ = within(past, 0, INT_MAX - tokens_);
    if (!p.gated) within(past, entries_ * p.ratio + pending_, entries_ * p.ratio + pending_);
  }

  // How many of the first `rows` count, and which row is the n-th of them.
  __device__ int counted(int rows) const {
    return p.mask && rows > 0 ? work_.ranks[int64_t{index_} * p.mask_width + rows - 1] : rows;
  }
  __device__ int nth_row(int n) const {
    return p.mask ? work_.places[int64_t{index_} * p.mask_width + n] : n;
  }

  __device__ const T* pending_row(int row, bool gates) const {
    return static_cast<const T*>(gates ? p.pending.past_gates : p.pending.past_keys) +
           (int64_t{index_} * p.pending.past_rows + row) * width();
  }

  // The key, or the gates, of a pending or a new token.
  __device__ const T* row(int number, bool gates = false) const {
    if (number < pending_) return pending_row(number, gates);
    return static_cast<const T*>(gates ? p.gate : p.key) + int64_t{first_ + number - pending_} * p.key_stride;
  }

  __device__ View view(int token) const {
    if (!accepted()) return {index_, 0, 0, status_};
    if (!p.gated) {
      const int seen = counted(past_ + token + 1);
      return {index_, seen / p.ratio, seen};
    }
    const int64_t position = p.positions[first_ + token];
    const uint64_t complete = position < 0 ? 0 : (uint64_t(position) + 1) / p.ratio;
    return {index_, int(std::min<uint64_t>(complete, entries_ + closed_))};
  }

  __device__ void append_keys(int thread, int threads) const {
    const int chunks = p.head_size / kChunk;
    for (int i = thread; i < tokens_ * chunks; i += threads) {
      const int number = pending_ + i / chunks, column = i % chunks * kChunk;
      store_floats(p.pending.keys, kTypeOf<T>,
                   (int64_t{index_} * p.pending.rows + number) * p.head_size + column,
                   load_floats(row(number) + column));
    }
  }

  __device__ __forceinline__ Floats mean(int first, int column) const {
    Floats sum{};
#pragma unroll 4
    for (int slot = 0; slot < p.ratio; ++slot) {
      const Floats x = load_floats(row(nth_row(first + slot)) + column);
      for (int i = 0; i < kChunk; ++i) sum.at[i] += x.at[i];
    }
    const float share = 1.f / p.ratio;
    for (float& each : sum.at) each *= share;
    return sum;
  }

  // The first half of the channels of the rows before `first`, and the second half of its own.
  __device__ __forceinline__ Floats gated_mean(int first, int column) const {
    Floats sum{}, weights{}, peaks;
    for (float& peak : peaks.at) peak = -FLT_MAX;
#pragma unroll 2
    for (int slot = first > 0 ? -p.ratio : 0; slot < p.ratio; ++slot) {
      const int channel = column + (slot < 0 ? 0 : p.head_size);
      const Floats x = load_floats(row(first + slot) + channel),
                   gates = load_floats(row(first + slot, true) + channel);
      const Floats bias =
          load_floats(static_cast<const T*>(p.bias) + (slot < 0 ? slot + p.ratio : slot) * width() + channel);
      for (int i = 0; i < kChunk; ++i) {
        const float logit = gates.at[i] + bias.at[i], peak = fmaxf(peaks.at[i], logit);
        const float decay = __expf(peaks.at[i] - peak), weight = __expf(logit - peak);
        sum.at[i] = sum.at[i] * decay + weight * x.at[i];
        weights.at[i] = weights.at[i] * decay + weight, peaks.at[i] = peak;
      }
    }
    for (int i = 0; i < kChunk; ++i) sum.at[i] = weights.at[i] > 0 ? __fdividef(sum.at[i], weights.at[i]) : 0;
    return sum;
  }

  // Pools the step's `entry`-th new entry, and stores it.
  __device__ void close(Team& team, int entry) const {
    const int first = overlap_ + entry * p.ratio;
    const int64_t position = p.mask ? nth_row(first) : int64_t{entries_ + entry} * p.ratio;
    team.prepare([&](int column) { return p.gated ? gated_mean(first, column) : mean(first, column); },
                 static_cast<const T*>(p.key_norm), p.epsilon, angles_at<T>(p, index_, position));
    const int last_token = first + p.ratio - 1 - pending_;
    team.each_column([&](int column) {
      const Floats x = team.chunk(column);
      store_floats(p.entries, p.entry_type,
                   (int64_t{index_} * p.capacity + entries_ + entry) * p.head_size + column, x);
      if (p.capture.output && last_token < captured()) capture(last_token, column, x);
    });
  }

  __device__ int captured() const {
    if (!accepted() || (p.capture.active && *p.capture.active == 0)) return 0;
    return min(p.capture.counts[index_], min(tokens_, p.capture.slots));
  }

  __device__ void capture(int slot, int column, const Floats& x) const {
    store_floats(p.capture.output, kTypeOf<T>, (index_ * p.capture.slots + slot) * p.head_size + column, x);
  }

  // The slots of all tokens but those that close an entry.
  __device__ void capture_keys() const {
    const int chunks = p.head_size / kChunk, count = captured();
    for (int i = threadIdx.x; i < p.capture.slots * chunks; i += Team::kThreads) {
      const int slot = i / chunks, column = i % chunks * kChunk;
      if (slot >= count) {
        capture(slot, column, {});
      } else if ((pending_ + slot + 1) % p.ratio != 0) {
        capture(slot, column, load_floats(row(pending_ + slot) + column));
      }
    }
  }

  // Rows only move towards the start, so this works in place. Unused ones keep what they held.
  __device__ void move_pending(int start, int left) const {
    const int vectors = width() * sizeof(T) / kVectorBytes, row_items = vectors << p.gated;
    for (int done = 0; done < p.pending.rows * row_items; done += Team::kThreads) {
      const int item = done + threadIdx.x, number = item / row_items, vector = item % vectors;
      const bool gates = item % row_items >= vectors;
      const bool moves = number < p.pending.rows && (number < left || number < p.pending.past_rows);
      uint4 bits;
      if (moves)
        bits = reinterpret_cast<const uint4*>(number < left ? row(start + number, gates)
                                                            : pending_row(number, gates))[vector];
      __syncthreads();
      uint4* const to = static_cast<uint4*>(gates ? p.pending.gates : p.pending.keys);
      if (moves) to[(int64_t{index_} * p.pending.rows + number) * vectors + vector] = bits;
    }
  }

  const Indexer& p;
  const IndexerWork& work_;
  int index_, first_, tokens_;
  int past_ = 0, entries_ = 0, pending_;  // before the step
  int overlap_;                           // pending rows that belong to the last entry
  int closed_ = 0;                        // new entries
  SelectionStatus status_ = SelectionStatus::ok;
  int culprit_ = 0;
};

// Stores a query as the sum of two in type H, where the lanes that score with it will look.
template <class H>
__device__ void store_terms(uint4* quad, int head, int column, Floats x) {
  uint4* const to = quad + column / 32 * kWarp + head * 8 + column / kChunk % 4;
  to[0] = pack_floats<H>(x);
  for (float& each : x.at) each -= float(H(each));
  to[4] = pack_floats<H>(x);
}

// `item` counts the round's heads, of which each token has whole quads. Without a team, the head is padding.
__device__ __forceinline__ void store_head(const Indexer& p, const IndexerWork& work, const Team* team,
                                           int item, float weight) {
  uint4* const quad = work.queries + int64_t{item / kQuad} * work.dim;
  for (int column = Team::lane() * kChunk; column < work.dim; column += Team::kLanes * kChunk) {
    const Floats x = team && column < p.head_size ? team->chunk(column) : Floats{};
    p.entry_type == DType::f16 ? store_terms<__half>(quad, item % kQuad, column, x)
                               : store_terms<__nv_bfloat16>(quad, item % kQuad, column, x);
  }
  if (Team::lane() == 0) work.weights[item] = team ? p.scale * weight : 0;
}

template <class T>
__device__ void prepare_query(const Indexer& p, const IndexerWork& work, void* shared, int item) {
  const int heads = round_up(p.heads, kQuad), token = work.first + item / heads, head = item % heads;
  if (item >= work.count * heads) return;
  Team team(shared, p.head_size);
  if (head < p.heads) {
    const int request = p.starts ? request_of(p.starts, p.batch, token) : token / (p.tokens / p.batch);
    const int64_t position =
        p.gated    ? p.positions[token]
        : p.starts ? int64_t{p.pasts[request]} + token - p.starts[request]
                   : int64_t{p.held_on_device ? *p.held_on_device : p.held} + token % (p.tokens / p.batch);
    const T* const query =
        static_cast<const T*>(p.query) + int64_t{token} * p.query_stride + head * p.head_size;
    team.prepare([&](int column) { return load_floats(query + column); }, static_cast<const T*>(p.query_norm),
                 p.epsilon, angles_at<T>(p, request, position));
  }
  const T* const weights = static_cast<const T*>(p.head_weights);
  const bool exists = head < p.heads;
  const float weight = exists && weights ? float(weights[int64_t{token} * p.heads + head]) : 1;
  store_head(p, work, exists ? &team : nullptr, item, weight);
}

// What a launch does for each request.
struct Duties {
  int workers;  // blocks
  bool pools, commits;
};

// The requests' blocks come first, and then those of the round's queries.
template <class T>
__global__ void __launch_bounds__(Team::kThreads)
    pool_kernel(const __grid_constant__ Indexer p, const __grid_constant__ IndexerWork work,
                const Duties duties) {
  extern __shared__ uint4 shared[];
  await_previous();
  if (const int block = blockIdx.x - duties.workers * p.batch; block >= 0)
    return prepare_query<T>(p, work, shared, block * Team::kPerBlock + Team::index());
  const Request<T> request(p, work, blockIdx.x / duties.workers);
  if (duties.pools) request.pool(shared, blockIdx.x % duties.workers, duties.workers);
  if (duties.commits) request.commit();
}

}  // namespace spillway::cuda
