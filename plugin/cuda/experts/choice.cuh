// How a warp chooses the experts of one row.
#pragma once

#include "cuda/experts/experts.h"
#include "cuda/runtime/activation.cuh"

namespace spillway::cuda {

inline constexpr int kNoExpert = kMaxExperts;  // of a dropped route; it sorts last

struct Choice {
  int expert;
  float value;
};

// A lane keeps the scores of kKeys neighbouring experts in registers, as unsigned keys that order as they do.
// NaN comes last, and 0 marks an expert as taken.
template <int kKeys>
class Chooser {
 public:
  // Lane i < top_k gets the expert and the weight of the row's i-th route.
  __device__ Choice choose(const ExpertLayer& layer, const ExpertCall& call, int row) {
    return weigh(layer, call, row, rank(layer, call, row));
  }

  // The first half of that, with each route's score in place of its weight.
  __device__ Choice rank(const ExpertLayer& layer, const ExpertCall& call, int row) {
    const Routing& routing = layer.routing;
    load(call, int64_t{row} * layer.experts, layer.experts, routing.sigmoid);
    if (routing.groups > 1) close_groups(routing, layer.experts / routing.groups);
    Leader leader{};
#pragma unroll 4
    for (int place = 0; place < routing.top_k; ++place) {
      const Leader best = take_best();
      if (lane_ == place) leader = best;
    }
    return choice_of(leader);
  }

  __device__ Choice weigh(const ExpertLayer& layer, const ExpertCall& call, int row, Choice mine) const {
    const Routing& routing = layer.routing;
    if (routing.sparse_mixer) return mix_sparsely(mine);
    const float highest = __shfl_sync(kAllLanes, mine.value, 0);
    float weight = lane_ < routing.top_k ? expf(mine.value - highest) : 0;
    const void* const mixing = routing.sigmoid ? call.scores : call.mixing;
    if (mixing && lane_ < routing.top_k) {
      weight = load_float(mixing, call.score_type, int64_t{row} * layer.experts + mine.expert);
      if (routing.sigmoid) weight = precise_sigmoid(weight);
    }
    float total = weight;
    if (!routing.normalize) {
      if (mixing) return {mine.expert, weight * routing.scale};
      for (const uint32_t key : keys_) total += key ? expf(score_of(key) - highest) : 0;
    }
    total = warp_sum(total) + (routing.normalize ? routing.epsilon : 0);
    return {mine.expert, total == 0 ? 0 : weight / total * routing.scale};
  }

  // Applies the shortcuts to the routes that `choose` gave.
  __device__ Choice take_shortcuts(const PlacedLayer& placed, Choice route, const int* slots) {
    const Shortcuts& rule = placed.shortcuts;
#pragma unroll
    for (int i = 0; i < kKeys; ++i) keys_[i] = keys_[i] && slots[expert(i)] >= 0 ? keys_[i] : 0;
    const bool wants_other = lane_ < placed.layer.routing.top_k && lane_ >= rule.substitution_rank &&
                             rule.substitution_weight > 0 && route.value < rule.substitution_weight &&
                             slots[route.expert] < 0;
    for (unsigned lanes = __ballot_sync(kAllLanes, wants_other); lanes != 0; lanes &= lanes - 1) {
      const int other = choice_of(take_best()).expert;
      if (other >= 0 && lane_ == __ffs(lanes) - 1) route.expert = other;
    }
    const bool weak = lane_ > 0 && rule.pruning_weight > 0 && route.value < rule.pruning_weight;
    return weak && (rule.prune_resident || slots[route.expert] < 0) ? Choice{kNoExpert, 0} : route;
  }

 private:
  // The highest key, the lanes that have it, and where the first of those does.
  struct Leader {
    uint32_t key, lanes;
    int index;
  };

  __device__ static uint32_t key_of(float score) {
    const uint32_t bits = __float_as_uint(score + 0.f);  // the sum turns -0 into 0
    return isnan(score) ? 1 : bits >> 31 ? ~bits : bits | 0x80000000;
  }
  __device__ static float score_of(uint32_t key) {
    return __uint_as_float(key >> 31 ? key & 0x7fffffff : ~key);
  }

  __device__ Choice mix_sparsely(Choice mine) const {
    const float first = __shfl_sync(kAllLanes, mine.value, 0), second = __shfl_sync(kAllLanes, mine.value, 1);
    float of_first = 0, of_second = 0;
    for (const uint32_t key : keys_) {
      if (key)
        of_first += rival_weight(score_of(key), first), of_second += rival_weight(score_of(key), second);
    }
    of_first = warp_sum(of_first) + rival_weight(second, first), of_second = warp_sum(of_second);
    return {mine.expert, lane_ < 2 ? 1 / (1 + (lane_ == 0 ? of_first : of_second)) : 0};
  }

  __device__ int expert(int i) const { return lane_ * kKeys + i; }

  __device__ void load(const ExpertCall& call, int64_t first, int experts, bool sigmoid) {
    float scores[kKeys];
    const auto load_as = [&]<class T>(T) {
      const T* const row = static_cast<const T*>(call.scores) + first;
#pragma unroll
      for (int i = 0; i < kKeys; ++i) scores[i] = row[min(expert(i), experts - 1)];
    };
    call.score_type == DType::f32   ? load_as(float{})
    : call.score_type == DType::f16 ? load_as(__half{})
                                    : load_as(__nv_bfloat16{});
    if (sigmoid) {
#pragma unroll
      for (int i = 0; i < kKeys; ++i) {
        const float bias = call.choice_bias ? call.choice_bias[min(expert(i), experts - 1)] : 0;
        scores[i] = precise_sigmoid(scores[i]) + bias;
      }
    }
#pragma unroll
    for (int i = 0; i < kKeys; ++i) keys_[i] = expert(i) < experts ? key_of(scores[i]) : 0;
  }

  // The key by which the experts [first, first + size) rank as a group.
  __device__ uint32_t key_of_group(int first, int size) const {
    uint32_t best = 0, second = 0;  // of this lane
#pragma unroll
    for (int i = 0; i < kKeys; ++i) {
      const uint32_t key = unsigned(expert(i) - first) < unsigned(size) ? keys_[i] : 0;
      second = max(second, min(best, key));
      best = max(best, key);
    }
    const uint32_t top = __reduce_max_sync(kAllLanes, best);
    const bool holds_top = lane_ == __ffs(__ballot_sync(kAllLanes, best == top)) - 1;
    const uint32_t next = __reduce_max_sync(kAllLanes, holds_top ? second : best);
    return key_of(score_of(top) + score_of(next));
  }

  // Marks the experts of all but the best groups as taken. Lane g stands for group g.
  __device__ void close_groups(const Routing& routing, int size) {
    uint32_t own = 0;
#pragma unroll 1
    for (int group = 0; group < routing.groups; ++group) {
      const uint32_t key = key_of_group(group * size, size);
      if (lane_ == group) own = key;
    }
    int rank = 0;
#pragma unroll 1
    for (int group = 0; group < routing.groups; ++group) {
      const uint32_t other = __shfl_sync(kAllLanes, own, group);
      rank += other > own || (other == own && group < lane_);
    }
    const unsigned open = __ballot_sync(kAllLanes, rank < routing.open_groups);
#pragma unroll
    for (int i = 0; i < kKeys; ++i) keys_[i] = open >> (expert(i) / size % kWarp) & 1 ? keys_[i] : 0;
  }

  // Takes the expert with the highest key. Only the first reduction and the vote hold up the next call.
  __device__ Leader take_best() {
    uint32_t best = 0;
    int index = 0;
#pragma unroll
    for (int i = 0; i < kKeys; ++i) best = max(best, keys_[i]);
    const uint32_t top = __reduce_max_sync(kAllLanes, best);
#pragma unroll
    for (int i = kKeys - 1; i >= 0; --i) index = keys_[i] == best ? i : index;
    const unsigned lanes = __ballot_sync(kAllLanes, best == top);
    const bool wins = best == top && (lanes & ((1u << lane_) - 1)) == 0;
#pragma unroll
    for (int i = 0; i < kKeys; ++i) keys_[i] = wins && i == index ? 0 : keys_[i];
    return {top, lanes, int(__reduce_or_sync(kAllLanes, wins ? index : 0))};
  }

  // With the score as its value. The expert is -1 if none was left.
  __device__ static Choice choice_of(Leader leader) {
    return {leader.key ? (__ffs(leader.lanes) - 1) * kKeys + leader.index : -1, score_of(leader.key)};
  }

  const int lane_ = threadIdx.x % kWarp;
  uint32_t keys_[kKeys];
};

// Calls `body` with the smallest chooser for a layer: visit_chooser(layer, []<int kKeys>() { ... }).
template <int kKeys = 4, class Body>
void visit_chooser(const ExpertLayer& layer, Body&& body) {
  if constexpr (kKeys * kWarp < kMaxExperts) {
    if (layer.experts > kKeys * kWarp) return visit_chooser<2 * kKeys>(layer, body);
  }
  body.template operator()<kKeys>();
}

}  // namespace spillway::cuda
