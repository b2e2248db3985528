#include "cuda/runtime/graph.h"

#include <cuda_runtime_api.h>

#include <algorithm>
#include <cmath>
#include <utility>

#include "base/error.h"

namespace spillway::cuda {

void Graph::launch(Stream stream) const {
  check(cudaGraphLaunch(executable_.get(), stream), "launching a CUDA graph");
}

Capture::Capture(Stream stream) : stream_(stream) {
  check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeRelaxed), "starting to capture a CUDA graph");
}

Capture::~Capture() {
  if (!stream_) return;
  cudaGraph_t graph = nullptr;
  if (cudaStreamEndCapture(stream_, &graph) == cudaSuccess) cudaGraphDestroy(graph);
  cudaGetLastError();
}

bool Capture::is_broken() const {
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusInvalidated;
  check(cudaStreamIsCapturing(stream_, &status), "cudaStreamIsCapturing");
  return status == cudaStreamCaptureStatusInvalidated;
}

std::optional<Graph> Capture::finish() {
  cudaGraph_t graph = nullptr;
  check(cudaStreamEndCapture(std::exchange(stream_, nullptr), &graph), "capturing a CUDA graph");
  if (!graph) return std::nullopt;
  cudaGraphExec_t executable = nullptr;
  const cudaError_t status = cudaGraphInstantiate(&executable, graph);
  cudaGraphDestroy(graph);
  check(status, "instantiating a CUDA graph");
  return Graph(own(executable, cudaGraphExecDestroy));
}

double least_seconds(const std::function<void()>& launch, int rounds, Stream stream) {
  Capture capture(stream);
  try {
    launch();
  } catch (const Error&) {
    if (!capture.is_broken()) throw;
  }
  const std::optional<Graph> graph = capture.finish();
  Event start(true), end(true);
  double least = INFINITY;
  for (int round = 0; round < rounds; ++round) {
    start.record(stream);
    graph ? graph->launch(stream) : launch();
    end.record(stream);
    end.wait();
    least = std::min(least, end.seconds_since(start));
  }
  return least;
}

}  // namespace spillway::cuda
