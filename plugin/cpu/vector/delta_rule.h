// The delta rule. The columns of a state are independent, so each lane has one and no sum crosses lanes.
#pragma once

namespace spillway::cpu {
namespace {

// Takes strips of kVectors from `first` on, and returns where the last whole one ends.
template <int kVectors>
SPILLWAY_INLINE int delta_rule_for_strips(const DeltaToken& token, int size, int first, float* state) {
  for (; first + kVectors * kLanes <= size; first += kVectors * kLanes) {
    Floats deltas[kVectors] = {}, outputs[kVectors] = {};
    for (int k = 0; k < size; ++k) {
      SPILLWAY_UNROLL
      for (int v = 0; v < kVectors; ++v)
        deltas[v] += load<Floats>(state + k * size + first + v * kLanes) * token.decayed_key[k];
    }
    SPILLWAY_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      deltas[v] = token.beta * (load<Floats>(token.value + first + v * kLanes) - deltas[v]);
      store(token.delta + first + v * kLanes, deltas[v]);
    }
    for (int k = 0; k < size; ++k) {
      const float key = token.key[k], query = token.query[k], decay = token.decays[k];
      SPILLWAY_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        float* const at = state + k * size + first + v * kLanes;
        const Floats elements = load<Floats>(at) * decay + deltas[v] * key;
        store(at, elements);
        outputs[v] += elements * query;
      }
    }
    SPILLWAY_UNROLL
    for (int v = 0; v < kVectors; ++v) store(token.output + first + v * kLanes, outputs[v]);
  }
  return first;
}

void delta_rule(const DeltaToken& token, int size, float* state) {
  int column = delta_rule_for_strips<4>(token, size, 0, state);
  column = delta_rule_for_strips<1>(token, size, column, state);
  for (; column < size; ++column) delta_rule_for_column(token, size, column, state);
}

}  // namespace
}  // namespace spillway::cpu
