// Draws a token: the candidates race, each at the speed of its probability, after a wait that luck decides.
#pragma once

#include <cstdint>

namespace spillway::cpu {

// Independent and exponential, and fixed by the stream and the token.
double waiting_time(uint64_t stream, int64_t token);

struct Race {
  const float* logits;    // at least one is finite, and the others are -inf
  const int64_t* tokens;  // in any order
  int64_t count;
  double temperature, top_p, min_p;  // applied in this order
  uint64_t stream;
};

int64_t winner_of(const Race& race);

}  // namespace spillway::cpu
