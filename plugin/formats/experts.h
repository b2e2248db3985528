// The one description to which every Mixture-of-Experts operator lowers. Kernels and offload know only this.
#pragma once

#include <cmath>

#include "formats/activation.h"
#include "formats/matrix.h"

namespace spillway {

inline constexpr int kMaxExperts = 1024;
inline constexpr int kMaxTopK = 32;
inline constexpr int kMaxExpertGroups = 32;

// A row takes the `top_k` experts with the highest scores: ties go to the lower id, and NaN ranks last.
// Their weights are the entries of a separate mixing input where there is one, else the scores' softmax.
// With `normalize` these are divided by (their sum + epsilon), giving 0 where that is 0; then times `scale`.
struct Routing {
  int top_k = 1;
  bool normalize = false;
  float epsilon = 0, scale = 1;
  // The scores are logits. An expert weighs the sigmoid of its own, and ranks by that plus the call's bias.
  bool sigmoid = false;
  // With `sigmoid`, the experts may form equal groups. A row then uses only the `open_groups` whose two best
  // experts rank highest together.
  int groups = 1, open_groups = 1;
  // Phi-3.5-MoE's rule, in place of all the above but `top_k`, which is 2. A route's weight is its share of a
  // softmax over itself and its rivals: the experts that rank after it and come close to its score.
  bool sparse_mixer = false;
};

// What a later expert adds to the denominator of the sparse mixer's softmax.
SPILLWAY_SHARED float rival_weight(float score, float chosen) {
  constexpr float kCloseness = 0.02f;  // twice the jitter of training
  return chosen - score > kCloseness * fmaxf(fabsf(score), chosen) ? 0 : expf(score - chosen);
}

// Changes to the routing of an offloaded decode step that trade quality for fewer misses. First, a route of
// `substitution_rank` or later whose expert is absent and whose weight is under `substitution_weight` goes,
// with that weight, to the best resident expert that the row has not chosen. Then a route other than the
// first is dropped if its weight is under `pruning_weight` and its expert is absent, or `prune_resident` is
// set.
struct Shortcuts {
  float substitution_weight = 0, pruning_weight = 0;  // 0: off
  int substitution_rank = 0;
  bool prune_resident = false;

  SPILLWAY_SHARED bool any() const { return substitution_weight > 0 || pruning_weight > 0; }
};

// A tensor [experts, ...], or none.
struct Plane {
  const uint8_t* data = nullptr;
  int64_t expert_bytes = 0;

  SPILLWAY_SHARED const uint8_t* of(int expert) const { return data + expert * expert_bytes; }
};

// One projection of all the experts of a layer. One without rows is absent. Fused gate and up have the same
// planes. An output is factor * sum + bias.
struct Bank : Packing {
  Plane planes[kParts];
  Plane bias;  // one number a tensor row
  DType bias_type = DType::f32;
  Plane factor;  // one float32 an expert

  SPILLWAY_SHARED float bias_of(int expert, int row) const {
    return bias.data ? load_number(bias.of(expert), bias_type, tensor_row(row)) : 0;
  }

  SPILLWAY_SHARED float factor_of(int expert) const {
    return factor.data ? load_bits<float>(factor.of(expert)) : 1;
  }
};

enum Projection { kGate, kUp, kDown, kProjections };

// Where one expert's part of each plane is: in its bank, or in a copy.
struct ExpertWeights {
  const uint8_t* parts[kProjections][kParts];

  template <class Find>
  static ExpertWeights from(Find find) {
    ExpertWeights weights;
    for (Projection projection : {kGate, kUp, kDown}) {
      for (Part part : {kCodes, kScales, kZeros}) weights.parts[projection][part] = find(projection, part);
    }
    return weights;
  }
};

// output = sum over the chosen experts of weight * down(activation(gate(x), up(x))), or of
// weight * down(activation(gate(x))) where there is no up.
struct ExpertLayer {
  int experts = 0;
  Routing routing;
  Activation activation;
  Bank banks[kProjections];

  SPILLWAY_SHARED int width() const { return banks[kGate].columns; }  // of the input and the output
  SPILLWAY_SHARED int inner() const { return banks[kGate].rows; }
  SPILLWAY_SHARED bool gated() const { return banks[kUp].rows > 0; }

  ExpertWeights weights_of(int expert) const {
    return ExpertWeights::from(
        [&](Projection projection, Part part) { return banks[projection].planes[part].of(expert); });
  }

  Matrix matrix(Projection projection, const ExpertWeights& weights) const {
    const auto& parts = weights.parts[projection];
    return {banks[projection], {parts[kCodes], parts[kScales], parts[kZeros]}};
  }

  // The packed size of one expert.
  int64_t expert_bytes() const {
    int64_t bytes = 0;
    for (const Bank& bank : banks) {
      for (const Plane& plane : bank.planes) bytes += bank.first == 0 ? plane.expert_bytes : 0;
    }
    return bytes;
  }
};

// One execution of an expert layer, with shapes already checked.
struct ExpertCall {
  const void* input;  // [rows, width]
  void* output;       // [rows, width]
  DType type;
  const void* scores;  // [rows, experts]
  const void* mixing;  // [rows, experts] of the scores' type, or null
  DType score_type;
  int rows;
  const float* choice_bias;  // [experts], for sigmoid routing; or null
};

}  // namespace spillway
