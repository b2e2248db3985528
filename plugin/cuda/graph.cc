#include "cuda/graph.h"

#include <cuda_runtime_api.h>

#include <utility>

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

Graph Capture::finish() {
  cudaGraph_t graph = nullptr;
  check(cudaStreamEndCapture(std::exchange(stream_, nullptr), &graph), "capturing a CUDA graph");
  cudaGraphExec_t executable = nullptr;
  const cudaError_t status = cudaGraphInstantiate(&executable, graph);
  cudaGraphDestroy(graph);
  check(status, "instantiating a CUDA graph");
  return Graph({executable, [](cudaGraphExec_t old) { cudaGraphExecDestroy(old); }});
}

}  // namespace spillway::cuda
