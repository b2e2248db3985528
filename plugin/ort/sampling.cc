// The draw of a token for the Python package's engine, which does it between two steps, while the GPU waits.
// These functions are private to that package, and so are not in spillway.h.
#include "cpu/race.h"
#include "ort/entry_point.h"
#include "spillway.h"

using namespace spillway;

extern "C" {

// Negative if memory is lacking.
SPILLWAY_EXPORT int64_t spillway_private_race(const float* logits, const int64_t* tokens, int64_t count,
                                              double temperature, double top_p, double min_p,
                                              uint64_t stream) {
  int64_t winner = -1;
  ort::message_on_failure(
      [&] { winner = cpu::winner_of({logits, tokens, count, temperature, top_p, min_p, stream}); });
  return winner;
}

SPILLWAY_EXPORT void spillway_private_waiting_times(const int64_t* tokens, int64_t count, uint64_t stream,
                                                    double* times) {
  for (int64_t i = 0; i < count; ++i) times[i] = cpu::waiting_time(stream, tokens[i]);
}

}  // extern "C"
