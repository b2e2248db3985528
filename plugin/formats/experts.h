// The one description to which every Mixture-of-Experts operator lowers. Kernels and offload know only this.
#pragma once

#include <cmath>

#include "formats/formats.h"

namespace spillway {

inline constexpr int kMaxExperts = 1024;
inline constexpr int kMaxTopK = 32;

struct Activation {
  enum class Kind { identity, relu, relu2, gelu, silu };  // gelu in its tanh form

  Kind kind = Kind::identity;
  float alpha = 1, beta = 0, limit = INFINITY;

  SPILLWAY_SHARED float operator()(float x) const {
    switch (kind) {
      case Kind::relu:
        return x < 0 ? 0 : x;
      case Kind::relu2:
        return x < 0 ? 0 : x * x;
      case Kind::gelu:
        return x / (1 + expf(-1.5957691216f * (x + 0.044715f * x * x * x)));
      case Kind::silu:
        return x / (1 + expf(-alpha * x));
      default:
        return x;
    }
  }

  // The gated form. Comparisons stand where fminf would turn a NaN into the limit.
  SPILLWAY_SHARED float operator()(float gate, float up) const {
    const float clamped = up > limit ? limit : up < -limit ? -limit : up;
    return (*this)(gate > limit ? limit : gate) * (clamped + beta);
  }
};

// A row takes the `top_k` experts with the highest scores: ties go to the lower id, and NaN ranks last.
// Their weights are the entries of a separate mixing input where there is one, else the scores' softmax.
// With `normalize` these are divided by (their sum + epsilon), giving 0 where that is 0; then times `scale`.
struct Routing {
  int top_k = 1;
  bool normalize = false;
  float epsilon = 0, scale = 1;
};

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

// A row of every expert's matrix is at data + expert * expert_stride + row * row_stride, in bytes.
struct Plane {
  const uint8_t* data = nullptr;
  int64_t expert_stride = 0, row_stride = 0;
};

// One projection of all the experts of a layer. Fused gate and up are two views of one tensor.
struct Bank {
  Format format = Format::F32;
  int rows = 0, columns = 0;  // no rows: the projection is absent
  Plane codes;
  Plane bias;  // one float32 a row; no data: none

  Matrix matrix(const uint8_t* data) const { return {data, format, rows, columns, codes.row_stride}; }
  SPILLWAY_SHARED const uint8_t* codes_of(int expert) const {
    return codes.data + expert * codes.expert_stride;
  }

  SPILLWAY_SHARED float bias_of(int expert, int row) const {
    if (!bias.data) return 0;
    return *reinterpret_cast<const float*>(bias.data + expert * bias.expert_stride + row * bias.row_stride);
  }
};

enum Projection { kGate, kUp, kDown, kProjections };

// Where the first row of each of one expert's matrices is: in its bank, or in a copy with the same row
// strides.
struct ExpertWeights {
  const uint8_t* codes[kProjections];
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

  SPILLWAY_SHARED ExpertWeights weights_of(int expert) const {
    return {{banks[kGate].codes_of(expert), banks[kUp].codes_of(expert), banks[kDown].codes_of(expert)}};
  }

  // The packed size of one expert.
  int64_t expert_bytes() const {
    int64_t bytes = 0;
    for (const Bank& bank : banks) bytes += bank.rows * row_bytes(bank.format, bank.columns);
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
};

}  // namespace spillway
