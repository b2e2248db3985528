// Capture and replay of CUDA graphs.
#pragma once

#include "cuda/runtime.h"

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

  Graph finish();

 private:
  Stream stream_;  // null once finished
};

}  // namespace spillway::cuda
