// Mamba-2 in chunks of tokens, as matrix products: its "state space dual" form. With the rows X, B and C of a
// chunk, and the state S before it:
//   output = diag(fade) C S + Mix X;   S = fade[last] S + B' diag(share[last]) X.
// fade[t] is the product of the decays up to token t, and share[t][s] is what is left at token t of step s.
// Mix is share times C B', element by element, plus the skip on its diagonal.
#include "cpu/kernels.h"
#include "cpu/recurrent.h"
#include "cpu/split.h"
#include "cpu/staging.h"

namespace spillway::cpu {
namespace {

constexpr int kSpan = 32;  // tokens in a chunk
static_assert(kSpan >= kMaxSpeculation);

// A factor too small to matter is zero, which keeps its products from being subnormal and slow.
float flushed(float factor) { return std::abs(factor) < 0x1p-80f ? 0 : factor; }

// The inputs of one token, and its place among the recorded updates.
class Token {
 public:
  Token(const SlotMamba2& p, const SlotSequence& sequence, int index)
      : p_(p), sequence_(sequence), index_(index), row_(sequence.start + index) {}

  const float* x(int head) const { return input() + head * p_.head_size; }
  const float* b(int group) const { return input() + p_.inner() + group * p_.state_size; }
  const float* c(int group) const { return b(p_.groups + group); }
  float* output(int head) const {
    return static_cast<float*>(p_.output) + row_ * p_.inner() + head * p_.head_size;
  }

  float step(int head) const {
    const float raw = static_cast<const float*>(p_.steps.data)[p_.steps(row_, 0) + head];
    return Activation{Activation::Kind::softplus}.of_any_kind(raw + p_.bias[head]);
  }
  float decay(int head, float step) const { return flushed(std::exp(p_.rate[head] * step)); }

  float* recorded_decays() const { return sequence_.slot + p_.state_floats() + index_ * p_.update_floats(); }
  float* recorded_b(int group) const { return recorded_decays() + p_.heads + group * p_.state_size; }
  float* recorded_x(int head) const { return recorded_b(p_.groups) + head * p_.head_size; }  // times the step

 private:
  const float* input() const { return static_cast<const float*>(p_.input) + row_ * p_.width(); }

  const SlotMamba2& p_;
  const SlotSequence& sequence_;
  int index_;
  int64_t row_;
};

// Some heads of one group, for one sequence.
class Heads {
 public:
  Heads(const SlotMamba2& p, const SlotSequence& sequence, int first, int count, const Kernels& isa)
      : p_(p),
        sequence_(sequence),
        isa_(isa),
        first_(first),
        end_(first + count),
        group_(first / (p.heads / p.groups)) {
    thread_local FloatBuffer buffer;
    weighted_x_ = buffer.take(kSpan * p.head_size);
  }

  void run() {
    if (sequence_.replays > 0) replay();
    for (int first = 0; first < sequence_.length; first += kSpan) {
      const int count = std::min(kSpan, sequence_.length - first);
      const Token start = token(first);
      transpose_b(start.b(group_), p_.width(), count);
      isa_.multiply_add({{start.c(group_), p_.width()},
                         {b_by_column_[0], kSpan},
                         c_times_b_[0],
                         kSpan,
                         count,
                         p_.state_size,
                         count});
      for (int head = first_; head < end_; ++head) advance(head, first, count);
    }
  }

 private:
  Token token(int index) const { return {p_, sequence_, index}; }
  float* state_of(int head) const { return sequence_.slot + int64_t{head} * p_.state_size * p_.head_size; }

  void transpose_b(const float* rows, int64_t pitch, int count) {
    for (int t = 0; t < count; ++t) {
      for (int n = 0; n < p_.state_size; ++n) b_by_column_[n][t] = rows[t * pitch + n];
    }
  }

  // S = fade S + B' diag(shares) X
  void update_state(int head, float fade, const float* shares, const float* x, int64_t pitch, int count) {
    const int size = p_.head_size;
    for (int t = 0; t < count; ++t) {
      for (int i = 0; i < size; ++i) weighted_x_[t * size + i] = shares[t] * x[t * pitch + i];
    }
    float keep[kMaxRecurrentKeySize];
    std::fill_n(keep, p_.state_size, fade);
    isa_.multiply_add({{b_by_column_[0], kSpan},
                       {weighted_x_, size},
                       state_of(head),
                       size,
                       p_.state_size,
                       count,
                       size,
                       keep});
  }

  void replay() {
    const int count = sequence_.replays;
    transpose_b(token(0).recorded_b(group_), p_.update_floats(), count);
    for (int head = first_; head < end_; ++head) {
      float shares[kMaxSpeculation], fade = 1;
      for (int t = count - 1; t >= 0; --t) {
        shares[t] = fade;
        fade = flushed(fade * token(t).recorded_decays()[head]);
      }
      update_state(head, fade, shares, token(0).recorded_x(head), p_.update_floats(), count);
    }
  }

  // One head through the tokens [first, first + count).
  void advance(int head, int first, int count) {
    float mix[kSpan][kSpan], shares[kSpan] = {}, fades[kSpan];
    for (int t = 0; t < count; ++t) {
      const float step = token(first + t).step(head), decay = token(first + t).decay(head, step);
      fades[t] = t == 0 ? decay : flushed(fades[t - 1] * decay);
      for (float& share : shares) share = flushed(share * decay);
      shares[t] = flushed(step);
      for (int s = 0; s < count; ++s) mix[t][s] = shares[s] * c_times_b_[t][s];
      mix[t][t] += p_.skip[head];
    }
    const Token start = token(first);
    const int size = p_.head_size;
    isa_.multiply_add({{start.c(group_), p_.width()},
                       {state_of(head), size},
                       start.output(head),
                       p_.inner(),
                       count,
                       p_.state_size,
                       size});
    isa_.multiply_add({{mix[0], kSpan},
                       {start.x(head), p_.width()},
                       start.output(head),
                       p_.inner(),
                       count,
                       count,
                       size,
                       fades});
    if (!sequence_.tentative) update_state(head, fades[count - 1], shares, start.x(head), p_.width(), count);
  }

  const SlotMamba2& p_;
  const SlotSequence& sequence_;
  const Kernels& isa_;
  const int first_, end_, group_;
  float* weighted_x_;  // [kSpan, head_size]
  alignas(64) float b_by_column_[kMaxRecurrentKeySize][kSpan];
  alignas(64) float c_times_b_[kSpan][kSpan];
};

void record(const SlotMamba2& p, const Token& token) {
  std::copy_n(token.b(0), p.groups * p.state_size, token.recorded_b(0));
  for (int head = 0; head < p.heads; ++head) {
    const float step = token.step(head);
    token.recorded_decays()[head] = token.decay(head, step);
    for (int i = 0; i < p.head_size; ++i) token.recorded_x(head)[i] = step * token.x(head)[i];
  }
}

}  // namespace

void run(const SlotMamba2& p, Parallel& parallel) {
  const std::vector<SlotSequence> sequences = read_sequences(p.batch, p.slots);
  const int64_t count = std::ssize(sequences);
  if (count == 0) return;

  // The heads of a slice share the work on B and C, so slices are as large as still gives every thread one.
  const int group = p.heads / p.groups;
  int slice = std::clamp(p.heads / parallel.threads(), 1, group);
  while (group % slice != 0) --slice;
  const Kernels& isa = kernels();
  const int64_t work = int64_t{slice} * p.head_size * p.state_size * (2 + p.batch.tokens / count);
  for_each_row(parallel, p.heads / slice * count, work, [&](int64_t i) {
    Heads(p, sequences[i % count], static_cast<int>(i / count * slice), slice, isa).run();
  });

  // Only now, as every head has replayed the earlier records.
  for (const SlotSequence& sequence : sequences) {
    for (int t = 0; sequence.tentative && t < sequence.length; ++t) record(p, {p, sequence, t});
  }
}

}  // namespace spillway::cpu
