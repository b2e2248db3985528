#include "cuda/onnx/dense/cells.h"
#include "cuda/runtime/activation.cuh"
#include "cuda/runtime/vector.cuh"

namespace spillway::cuda {
namespace {

using Kind = Cells::Kind;
using Phase = Cells::Phase;

// A thread takes one unit of one entry in one direction.
template <class T>
__global__ void cells_kernel(const __grid_constant__ Cells p, Phase phase, int step) {
  const int64_t item = thread_item(), row = item / p.size, size = p.size;
  const int unit = item - row * size, entry = row % p.batch, direction = row / p.batch, gates = p.gates();
  const auto read = [](const void* data, int64_t at) {
    return data ? float(static_cast<const T*>(data)[at]) : 0;
  };
  const auto write = [](void* data, int64_t at, float value) {
    if (data) static_cast<T*>(data)[at] = value;
  };
  await_previous();
  if (direction >= p.directions) return;
  int length = p.lengths ? p.lengths[entry] : p.steps;
  if (length < 0 || length > p.steps) report(p.fault, Fault::sequence_length, length), length = 0;

  if (phase == Phase::start || phase == Phase::finish) {
    const int64_t at = p.batch_first ? (int64_t{entry} * p.directions + direction) * size + unit : item;
    if (phase == Phase::finish) {
      write(p.last_hidden, at, read(p.hidden, item)), write(p.last_cell, at, p.cell[item]);
    } else {
      write(p.hidden, item, length ? read(p.first_hidden, at) : 0);
      p.cell[item] = length ? read(p.first_cell, at) : 0;
    }
    return;
  }

  const int64_t time = p.reverse && direction == p.directions - 1 && step < length ? length - 1 - step : step;
  const int64_t token = p.batch_first ? int64_t{entry} * p.steps + time : time * p.batch + entry;
  const int64_t place =
      p.batch_first ? token * p.directions + direction : time * p.directions * p.batch + row;
  if (step >= length) return write(p.outputs, place * size + unit, 0);

  // The two halves of a gate's sum, each with its bias.
  const auto forward = [&](int gate) {
    return read(p.from_input, ((token * p.directions + direction) * gates + gate) * size + unit) +
           read(p.bias, (2 * direction * gates + gate) * size + unit);
  };
  const auto recurrent = [&](int gate) {
    return (p.resets_first && gate == 2
                ? read(p.from_reset, item)
                : read(p.from_hidden, (row * (gates - p.resets_first) + gate) * size + unit)) +
           read(p.bias, ((2 * direction + 1) * gates + gate) * size + unit);
  };
  const auto squash = [&](int which, float x) {
    return activate(p.activations[direction][which], x < -p.clip ? -p.clip : x > p.clip ? p.clip : x);
  };
  const auto sum = [&](int gate) { return forward(gate) + recurrent(gate); };

  float hidden = read(p.hidden, item);
  if (p.kind == Kind::plain) {
    hidden = squash(0, sum(0));
  } else if (p.kind == Kind::gru) {
    const float reset = squash(0, sum(1));
    if (phase == Phase::reset) return write(p.reset_hidden, item, reset * hidden);
    const float update = squash(0, sum(0));
    hidden =
        (1 - update) * squash(1, forward(2) + (p.resets_first ? 1 : reset) * recurrent(2)) + update * hidden;
  } else {
    float cell = p.cell[item];
    const auto gate = [&](int which) {
      return squash(0, sum(which) + read(p.peepholes, (3 * direction + which) * size + unit) * cell);
    };
    const float input = gate(0), forget = p.couples_gates ? 1 - input : gate(2);
    p.cell[item] = cell = forget * cell + input * squash(1, sum(3));
    hidden = gate(1) * activate(p.activations[direction][2], cell);
  }
  write(p.hidden, item, hidden), write(p.outputs, place * size + unit, hidden);
}

}  // namespace

void run_cells(const Cells& p, Phase phase, int step, Stream stream) {
  visit_float(p.type, [&]<class T>(T) {
    launch(cells_kernel<T>, thread_per_item(int64_t{p.directions} * p.batch * p.size), stream, p, phase,
           step);
  });
}

}  // namespace spillway::cuda
