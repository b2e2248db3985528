// Every Reduce operator, ArgMax and ArgMin. A *team* is the threads that share some results. It reads in the
// direction in which memory is contiguous:
//
//     along:   terms are neighbours        across:   results are neighbours
//              result 0 | t0 t1 t2 t0 ...            term 0 | t0 u0 v0 ...     t, u and v are teams; each
//              result 1 | u0 u1 u2 u0 ...            term 1 | t1 u1 v1 ...     letter is one vector load
//
// A long reduction with few results is split among blocks, and a second launch combines their parts.
#include <climits>
#include <utility>

#include "cuda/onnx/reduce.h"
#include "cuda/onnx/standard/elements.cuh"

namespace spillway::cuda {
namespace {

constexpr int kMaxTeam = 1024;
constexpr int kStepsPerThread = 4;  // more than this are worth a larger team, or a split
constexpr int kMaxSplits = 1024;
constexpr int64_t kMaxSpan = 1 << 30;

// The elements of one load.
constexpr int run_length(int bytes, bool across) { return (across ? 2 : 4) * kVectorBytes / bytes; }

struct Pass : Reduction {
  DType output_type;  // `output` is [kept.count, gridDim.y], or null
  int bytes;          // of an element of the input
  Team team;
  int64_t span;         // the terms of a split
  int64_t terms;        // of a mean
  int64_t flip, least;  // integers are ordered, or negated, by xor with `flip`, and are then at least `least`
  int64_t* indices;     // laid out like `output`
  const int64_t* input_indices;  // of the parts that a second pass reads
};

template <class C>
__device__ C lowest(const Pass& p) {
  if constexpr (std::is_integral_v<C>) {
    return p.least;
  } else {
    return -INFINITY;
  }
}

template <class C>
__device__ C negated(C value, const Pass& p) {
  if constexpr (std::is_integral_v<C>) {
    return value ^ p.flip;
  } else {
    return -value;
  }
}

// The three kinds of partial result. Each can be `none`, be made `of` one term, and `merge` with another.
// C is the type that is computed in.

// A sum, a product or a maximum. A minimum is the maximum of the negated terms.
template <class C>
struct Fold {
  C value;

  __device__ static Fold none(const Pass& p) {
    return {p.reducer.combine == Reducer::maximum ? lowest<C>(p) : C(p.reducer.combine == Reducer::multiply)};
  }
  __device__ static Fold of(C value, int, Reducer::Combine) { return {value}; }
  __device__ void merge(Fold other, Reducer::Combine how) {
    value = how == Reducer::add        ? value + other.value
            : how == Reducer::multiply ? value * other.value
                                       : larger(value, other.value);
  }
  __device__ C result() const { return value; }
};

// For log-sum-exp, as in an online softmax.
template <class C>
struct Exponentials {
  C largest, sum;  // of exp(term - largest)

  __device__ static Exponentials none(const Pass& p) { return {lowest<C>(p), 0}; }
  __device__ static Exponentials of(C value, int, Reducer::Combine) { return {value, 1}; }
  __device__ void merge(Exponentials other, Reducer::Combine) {
    const C ratio = other.largest == largest ? 1 : exp(-fabs(other.largest - largest));
    sum = other.largest > largest ? sum * ratio + other.sum : other.sum * ratio + sum;
    largest = fmax(largest, other.largest);
  }
  __device__ C result() const { return largest + log(sum); }
};

// For ArgMax and ArgMin. NaN counts as the largest.
template <class C>
struct Best {
  C value;
  int order;  // the term's number within its split, inverted if the first is to win a tie

  __device__ static Best none(const Pass& p) { return {lowest<C>(p), INT_MIN}; }
  __device__ static Best of(C value, int term, Reducer::Combine how) {
    return {value, how == Reducer::last_largest ? term : ~term};
  }
  __device__ void merge(Best other, Reducer::Combine) {
    const bool above = !(other.value <= value) && value == value;
    const bool level = other.value >= value || other.value != other.value;
    if (above || (level && other.order > order)) *this = other;
  }
  __device__ C result() const { return value; }
};

// Afterwards every member holds the whole team's.
template <class State>
__device__ void merge_team(State& state, Team team, Reducer::Combine how) {
  constexpr int kWords = sizeof(State) / sizeof(int);
  extern __shared__ int exchanged[];
#pragma unroll 1
  for (int apart = team.spacing(); apart < team.spacing() << team.size_log; apart *= 2) {
    int words[kWords];
    memcpy(words, &state, sizeof state);
    if (apart < kWarp) {
      for (int& word : words) word = __shfl_xor_sync(kAllLanes, word, apart);
    } else {
      __syncthreads();
      for (int i = 0; i < kWords; ++i) exchanged[i * blockDim.x + threadIdx.x] = words[i];
      __syncthreads();
      for (int i = 0; i < kWords; ++i) words[i] = exchanged[i * blockDim.x + (threadIdx.x ^ apart)];
    }
    State other;
    memcpy(&other, words, sizeof other);
    state.merge(other, how);
  }
}

template <class C, int N, class Function>
__device__ __forceinline__ void transform(C (&values)[N], Function function) {
#pragma unroll
  for (C& value : values) value = function(value);
}

template <class C, int N>
__device__ __forceinline__ void finish(C (&values)[N], const Pass& p) {
  const Reducer::Finish how = p.reducer.finish;
  if (how == Reducer::negate) transform(values, [&](C x) { return negated(x, p); });
  if constexpr (std::is_integral_v<C>) {
    const int64_t terms = max(p.terms, int64_t{1});
    const bool is_unsigned = p.output_type == DType::u64;
    if (how == Reducer::mean)
      transform(values, [&](C x) { return is_unsigned ? C(uint64_t(x) / terms) : x / terms; });
    if (how == Reducer::root) transform(values, [](C x) { return C(sqrt(double(uint64_t(x)))); });
  } else {
    if (how == Reducer::mean) transform(values, [&](C x) { return x / C(p.terms); });
    if (how == Reducer::root) transform(values, [](C x) { return sqrt(x); });
    if (how == Reducer::logarithm) transform(values, [](C x) { return log(x); });
  }
}

template <class C, template <class> class Combiner, bool kAcross>
__global__ void __launch_bounds__(kAcross ? Team::kThreads : kMaxTeam)
    reduce_kernel(const __grid_constant__ Pass p) {
  using State = Combiner<C>;
  constexpr int N = run_length(sizeof(C), kAcross), kResults = kAcross ? N : 1, kTerms = kAcross ? 1 : N;
  const int64_t first = p.team.line(blockIdx.x) * kResults, begin = blockIdx.y * p.span;
  const int span = first < p.kept.count ? min(p.span, p.reduced.count - begin) : 0;
  const Run<kResults> results(p.kept, first);
  State states[kResults];
  for (State& state : states) state = State::none(p);
  await_previous();

  // 1. Each member folds its own terms.
#pragma unroll 1
  for (int term = p.team.member() * kTerms; term < span; term += p.team.size() * kTerms) {
    const auto* input = static_cast<const char*>(p.input);
    C values[N];
    if constexpr (kAcross) {
      fetch<C, kSummedIn<C>>(input + p.reduced.locate(begin + term).a * p.bytes, p.type, p.bytes, results,
                             values);
    } else {
      fetch<C, kSummedIn<C>>(input + results.first * p.bytes, p.type, p.bytes,
                             Run<N>(p.reduced, begin + term), values);
    }
    if (p.reducer.term == Reducer::negated) transform(values, [&](C x) { return negated(x, p); });
    const auto absorb = [&](Reducer::Combine how) {
#pragma unroll
      for (int i = 0; i < N; ++i) {
        if (kAcross || i < span - term)
          states[i % kResults].merge(State::of(values[i], term + i % kTerms, how), how);
      }
    };
    if constexpr (!std::is_same_v<State, Fold<C>>) {
      absorb(p.reducer.combine);
    } else if (p.reducer.combine == Reducer::add) {
      if (p.reducer.term == Reducer::magnitude) transform(values, [](C x) { return magnitude(x); });
      if (p.reducer.term == Reducer::square) transform(values, [](C x) { return x * x; });
      absorb(Reducer::add);
    } else {
      p.reducer.combine == Reducer::multiply ? absorb(Reducer::multiply) : absorb(Reducer::maximum);
    }
  }

  // 2. The team merges those, and its first member writes.
  C values[kResults];
#pragma unroll
  for (int i = 0; i < kResults; ++i) {
    merge_team(states[i], p.team, p.reducer.combine);
    values[i] = states[i].result();
  }
  if (p.team.member() != 0 || first >= p.kept.count) return;
  const int64_t at = first * gridDim.y + blockIdx.y;
  if constexpr (std::is_same_v<State, Best<C>>) {
#pragma unroll
    for (int i = 0; i < kResults; ++i) {
      if (i >= results.count) continue;
      const int64_t term = begin + max(states[i].order, ~states[i].order);
      p.indices[at + i * gridDim.y] =
          p.input_indices ? p.input_indices[(first + i) * p.reduced.count + term] : term;
      if (p.output) static_cast<C*>(p.output)[at + i * gridDim.y] = values[i];
    }
  } else {
    if constexpr (std::is_same_v<State, Fold<C>>) finish(values, p);
    put<kSummedIn<C>>(p.output, p.output_type, at, gridDim.y, results.count, values);
  }
}

struct Layout {
  bool across;
  Team team;
  int64_t lines;  // one for each team: a result, or a vector of them
  int64_t span;   // as in Pass
  int splits;
};

Layout lay_out(const Reduction& p) {
  const int bytes = size_of(sum_type(p.type));
  const bool short_rows = p.reduced.count < run_length(bytes, true);
  Layout layout{.across = p.kept.count > 1 && (p.reduced.axes[0].stride.a != 1 || short_rows)};
  const int results = layout.across ? run_length(bytes, true) : 1,
            terms = layout.across ? 1 : run_length(bytes, false);
  const int64_t lines = layout.lines = ceil_div(p.kept.count, results),
                steps = ceil_div(p.reduced.count, terms);
  const int64_t resident = int64_t{properties().multiprocessors} * 2 * kMaxTeam;
  const int64_t wanted = ceil_div(steps, kStepsPerThread);
  if (layout.across) {
    constexpr int kLeastNeighbours = 8;  // which together read a whole cache line
    layout.team = Team::interleaved(std::min(wanted, ceil_div(resident, lines)),
                                    Team::kThreads >> Team::log_of(lines, kLeastNeighbours));
  } else {
    layout.team = lines * steps <= resident / 2 ? Team::adjacent(steps, kMaxTeam)
                                                : Team::adjacent(wanted, Team::kThreads);
  }
  const int64_t room = resident / (lines * layout.team.size());
  const int64_t splits =
      std::clamp<int64_t>(std::min(room, ceil_div(wanted, layout.team.size())), 1, kMaxSplits);
  layout.span = std::clamp<int64_t>(ceil_div(steps, splits) * terms, 1, kMaxSpan);
  layout.splits = std::max<int64_t>(ceil_div(p.reduced.count, layout.span), 1);
  return layout;
}

template <class C, template <class> class Combiner>
void launch_with(const Pass& p, const Layout& layout, Stream stream) {
  const dim3 blocks(narrow<int>(p.team.blocks(layout.lines), "the number of thread blocks"), layout.splits);
  launch(layout.across ? reduce_kernel<C, Combiner, true> : reduce_kernel<C, Combiner, false>,
         {blocks, p.team.threads(), int(p.team.threads() * sizeof(Combiner<C>))}, stream, p);
}

void launch_pass(Pass p, const Layout& layout, Stream stream) {
  p.bytes = size_of(p.type), p.team = layout.team, p.span = layout.span;
  visit_sum_type(p.type, [&]<class C>(C) {
    if (p.indices) return launch_with<C, Best>(p, layout, stream);
    if constexpr (!std::is_integral_v<C>) {
      if (p.reducer.combine == Reducer::log_sum_exp) return launch_with<C, Exponentials>(p, layout, stream);
    }
    launch_with<C, Fold>(p, layout, stream);
  });
}

// Has the extremes of every integer type found by one comparison of int64.
void order_integers(Pass& p) {
  const int bits = p.type == DType::boolean ? 1 : 8 * size_of(p.type);
  const bool is_signed = has(kSigned, p.type), negating = p.reducer.term == Reducer::negated;
  const int64_t highest = ~uint64_t{0} >> (64 - bits + is_signed), lowest = is_signed ? ~highest : 0;
  p.flip = (negating ? -1 : 0) ^ (p.type == DType::u64 ? INT64_MIN : 0);
  p.least = (negating ? highest : lowest) ^ p.flip;
  if (p.reducer.combine >= Reducer::maximum)
    p.reducer.term = Reducer::negated, p.reducer.finish = Reducer::negate;
  if (p.reducer.term == Reducer::magnitude && !is_signed) p.reducer.term = Reducer::same;
}

}  // namespace

void reduce(const Reduction& problem, const Scratch& scratch, Stream stream) {
  if (problem.kept.count == 0) return;
  Pass whole{problem, problem.type};
  whole.terms = problem.reduced.count;
  if (!has(kReals, problem.type)) order_integers(whole);
  if (problem.reducer.combine >= Reducer::first_largest)
    whole.indices = static_cast<int64_t*>(std::exchange(whole.output, nullptr));
  const Layout layout = lay_out(whole);
  if (layout.splits == 1) return launch_pass(whole, layout, stream);

  // The first pass leaves [results, splits] unfinished parts, which are the terms of the second.
  const int64_t parts = problem.kept.count * layout.splits;
  Pass first = whole, second = whole;
  second.type = first.output_type = sum_type(problem.type);
  second.input = first.output = scratch(parts * size_of(second.type));
  if (whole.indices)
    second.input_indices = first.indices = static_cast<int64_t*>(scratch(parts * sizeof(int64_t)));
  first.reducer.finish = Reducer::nothing;
  second.reducer.term = Reducer::same;
  second.kept = second.reduced = {};
  second.kept.wrap(problem.kept.count, {layout.splits, 0});
  second.reduced.wrap(layout.splits, {1, 0});
  const int steps = ceil_div(layout.splits, run_length(size_of(second.type), false));
  launch_pass(first, layout, stream);
  launch_pass(second, {false, Team::adjacent(steps, kMaxTeam), problem.kept.count, layout.splits, 1}, stream);
}

}  // namespace spillway::cuda
