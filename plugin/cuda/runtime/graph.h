// Capture and replay of CUDA graphs.
#pragma once

#include <optional>

#include "cuda/runtime/runtime.h"

struct CUgraphExec_st;

namespace spillway::cuda {

class Graph {
 public:
  explicit Graph(Owned<CUgraphExec_st> executable) : executable_(std::move(executable)) {}
  void launch(Stream stream) const;

 private:
  Owned<CUgraphExec_st> executable_;
};

// While this lives, work on the stream is recorded instead of run. Any thread may still allocate memory and
// use other streams. An unfinished capture is dropped, which leaves the stream usable.
class Capture {
 public:
  explicit Capture(Stream stream);
  ~Capture();
  Capture(const Capture&) = delete;
  Capture& operator=(const Capture&) = delete;

  // CUDA breaks a capture when any thread waits for the whole device. It then gives no graph.
  bool is_broken() const;
  std::optional<Graph> finish();

 private:
  Owned<void> counted_;  // holds `synchronize_device` back
  Stream stream_;        // null once finished
};

// Waits for every stream of the current device, once no capture is open.
void synchronize_device();

// Times the work that `launch` puts on an idle stream, and gives the best of some rounds. It is replayed as
// a graph where it can be, which leaves the host's time out.
double least_seconds(const std::function<void()>& launch, int rounds, Stream stream);

}  // namespace spillway::cuda
