// The elementwise part of a step of RNN, GRU or LSTM, for all directions at once.
#pragma once

#include "base/dtype.h"
#include "cuda/runtime/runtime.h"
#include "formats/activation.h"

namespace spillway::cuda {

struct Cells {
  enum class Kind { plain, gru, lstm };
  enum class Phase {
    start,    // takes the initial states
    reset,    // of a GRU that resets before its product: writes `reset_hidden`
    advance,  // one step
    finish,   // gives the final states
  };

  Kind kind;
  DType type;
  int steps, batch, size, directions;
  bool reverse;      // the last direction runs backwards
  bool batch_first;  // in the operator's inputs and outputs
  bool resets_first, couples_gates;
  float clip;
  Activation activations[2][3];  // of each direction

  // The operator's tensors. Any may be null. A length that does not fit is a fault.
  const void *bias, *peepholes, *first_hidden, *first_cell;
  const int32_t* lengths;
  void *outputs, *last_hidden, *last_cell;
  Fault* fault;

  const void* from_input;   // [steps and batch, directions, gates, size]
  const void* from_hidden;  // [directions, batch, gates, size]; two gates if `resets_first`
  const void* from_reset;   // [directions, batch, size], as are the rest
  void *hidden, *reset_hidden;
  float* cell;

  SPILLWAY_SHARED int gates() const { return kind == Kind::lstm ? 4 : kind == Kind::gru ? 3 : 1; }
};

void run_cells(const Cells& problem, Cells::Phase phase, int step, Stream stream);

}  // namespace spillway::cuda
