#include "cpu/recurrent.h"

#include "base/error.h"
#include "cpu/kernels.h"
#include "cpu/rows.h"
#include "cpu/split.h"

namespace spillway::cpu {
namespace {

// The channels [first, first + count) of one sequence.
void convolve(const SlotConv& p, const SlotSequence& sequence, int first, int count, const Kernels& isa) {
  const int history = p.history();
  const auto input_at = [&](int64_t position) {
    if (position >= 0) return floats(p.input.data) + p.input(sequence.start + position, 0) + first;
    return floats(sequence.slot) + (history + sequence.replays + position) * p.channels + first;
  };
  for (int64_t position = 0; position < sequence.length; ++position) {
    float* const output = static_cast<float*>(p.output) + (sequence.start + position) * p.channels + first;
    for (int i = 0; i < count; ++i) output[i] = p.bias ? floats(p.bias)[first + i] : 0;
    for (int tap = 0; tap < p.taps; ++tap) {
      const float* const weights = floats(p.weight) + int64_t{tap} * p.channels + first;
      const float* const input = input_at(position - history + tap * p.dilation);
      for (int i = 0; i < count; ++i) output[i] += weights[i] * input[i];
    }
    if (p.silu) isa.activate({Activation::Kind::silu}, output, nullptr, count, output);
  }
  // Entries only move towards the front.
  const int kept = history + (sequence.tentative ? sequence.length : 0);
  for (int64_t entry = 0; entry < kept; ++entry) {
    std::memmove(sequence.slot + entry * p.channels + first, input_at(sequence.length - kept + entry),
                 count * sizeof(float));
  }
}

// One key head of one sequence, and the value heads that share it.
class DeltaHeads {
 public:
  DeltaHeads(const SlotDeltaNet& problem, const SlotSequence& sequence, int key_head, const Kernels& isa)
      : p_(problem), sequence_(sequence), key_head_(key_head), isa_(isa) {}

  void run() const {
    const int group = p_.value_heads / p_.key_heads;
    const auto head = [&](int i) { return p_.tiled ? i * p_.key_heads + key_head_ : key_head_ * group + i; };
    for (int i = 0; i < group; ++i) replay(head(i));  // all of them, before new keys are recorded
    for (int i = 0; i < group; ++i) advance(head(i));
  }

 private:
  struct Update {
    float *decays, *key, *delta;
  };

  int head_decays() const { return p_.by_key ? p_.size : 1; }
  float* state_of(int head) const { return sequence_.slot + int64_t{head} * p_.size * p_.size; }

  Update update_of(int token, int head) const {
    float* const decays = sequence_.slot + p_.state_floats() + token * p_.update_floats();
    float* const keys = decays + p_.decays();
    return {decays + head * head_decays(), keys + key_head_ * p_.size,
            keys + (p_.key_heads + head) * p_.size};
  }

  void replay(int head) const {
    for (int k = 0; k < p_.size && sequence_.replays > 0; ++k) {
      float* const row = state_of(head) + k * p_.size;
      for (int token = 0; token < sequence_.replays; ++token) {
        const Update update = update_of(token, head);
        const float decay = update.decays[p_.by_key ? k : 0], key = update.key[k];
        for (int i = 0; i < p_.size; ++i) row[i] = row[i] * decay + key * update.delta[i];
      }
    }
  }

  void scale_to_length(const float* from, float length, float* to) const {
    const float factor = length / std::sqrt(sum_of_squares(from, p_.size) + 1e-12f);
    for (int i = 0; i < p_.size; ++i) to[i] = from[i] * factor;
  }

  // One for each row of the state.
  void find_decays(int64_t row, int head, float* to) const {
    const int count = head_decays();
    const float *alpha = floats(p_.alpha.data) + p_.alpha(row, 0) + head * count,
                *bias = p_.bias + head * count;
    const float rate = std::exp(p_.a_log[head]);
    if (p_.bound < 0) {
      for (int i = 0; i < count; ++i) to[i] = rate * (alpha[i] + bias[i]);
      isa_.activate({Activation::Kind::sigmoid}, to, nullptr, count, to);
      for (int i = 0; i < count; ++i) to[i] = std::exp(p_.bound * to[i]);
    } else {
      const Activation softplus{Activation::Kind::softplus};
      for (int i = 0; i < count; ++i) to[i] = std::exp(-rate * softplus.of_any_kind(alpha[i] + bias[i]));
    }
    std::fill(to + count, to + p_.size, to[0]);
  }

  void advance(int head) const {
    thread_local std::vector<float> copy;
    float* state = state_of(head);
    if (sequence_.tentative) {
      copy.assign(state, state + p_.size * p_.size);
      state = copy.data();
    }
    float query[kMaxRecurrentKeySize], key[kMaxRecurrentKeySize], delta[kMaxRecurrentKeySize];
    float decays[kMaxRecurrentKeySize], decayed_key[kMaxRecurrentKeySize];
    for (int token = 0; token < sequence_.length; ++token) {
      const int64_t row = sequence_.start + token;
      const float* const input = floats(p_.input) + row * p_.width();
      scale_to_length(input + key_head_ * p_.size, 1 / std::sqrt(static_cast<float>(p_.size)), query);
      scale_to_length(input + (p_.key_heads + key_head_) * p_.size, 1, key);
      find_decays(row, head, decays);
      for (int k = 0; k < p_.size; ++k) decayed_key[k] = key[k] * decays[k];
      const float beta = sigmoid(floats(p_.beta.data)[p_.beta(row, 0) + head]);
      const float* const value = input + (2 * p_.key_heads + head) * p_.size;
      float* const output = static_cast<float*>(p_.output) + (row * p_.value_heads + head) * p_.size;
      isa_.delta_rule({query, key, value, decays, decayed_key, beta, delta, output}, p_.size, state);
      if (!sequence_.tentative) continue;
      const Update update = update_of(token, head);
      std::copy_n(decays, head_decays(), update.decays);
      std::copy_n(key, p_.size, update.key);
      std::copy_n(delta, p_.size, update.delta);
    }
  }

  const SlotDeltaNet& p_;
  const SlotSequence& sequence_;
  const int key_head_;
  const Kernels& isa_;
};

}  // namespace

float* slot_of(const Slots& slots, int sequence) {
  const int slot = slots.of_sequence[sequence];
  require(slot >= 0 && slot < slots.count, "slot ", slot, " is not among the ", slots.count);
  return slots.data + slot * slots.stride;
}

std::vector<SlotSequence> read_sequences(const RaggedBatch& batch, const Slots& slots) {
  std::vector<SlotSequence> sequences;
  for (int i = 0; i < batch.sequences; ++i) {
    const int start = batch.starts[i], end = batch.starts[i + 1];
    require(start >= 0 && start <= end && end <= batch.tokens, "a sequence has the tokens from ", start,
            " to ", end, " of ", batch.tokens);
    if (slots.of_sequence[i] == -1 && start == end) continue;
    float* const slot = slot_of(slots, i);
    const bool tentative = slots.tentative && slots.tentative[i] > 0;
    const int replays = slots.tentative ? slots.replays[i] : 0;
    require(replays >= 0 && replays <= kMaxSpeculation && (!tentative || end - start <= kMaxSpeculation),
            "a slot records at most ", kMaxSpeculation, " updates");
    sequences.push_back({slot, start, end - start, replays, tentative});
  }
  return sequences;
}

void run(const SlotConv& p, Parallel& parallel) {
  constexpr int kStrip = 256;  // channels
  const std::vector<SlotSequence> sequences = read_sequences(p.batch, p.slots);
  const int64_t count = std::ssize(sequences), strips = ceil_div(p.channels, kStrip);
  if (count == 0) return;
  const Kernels& isa = kernels();
  for_each_row(parallel, strips * count, int64_t{2} * kStrip * p.taps * p.batch.tokens / count,
               [&](int64_t i) {
                 const auto first = static_cast<int>(i / count * kStrip);
                 convolve(p, sequences[i % count], first, std::min(kStrip, p.channels - first), isa);
               });
}

void run(const SlotDeltaNet& p, Parallel& parallel) {
  const std::vector<SlotSequence> sequences = read_sequences(p.batch, p.slots);
  const int64_t count = std::ssize(sequences);
  if (count == 0) return;
  const Kernels& isa = kernels();
  for_each_row(
      parallel, p.key_heads * count, 2 * p.state_floats() / p.key_heads * p.batch.tokens / count,
      [&](int64_t i) { DeltaHeads(p, sequences[i % count], static_cast<int>(i / count), isa).run(); });
}

}  // namespace spillway::cpu
