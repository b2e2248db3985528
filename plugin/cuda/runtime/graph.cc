#include "cuda/runtime/graph.h"

#include <cuda_runtime_api.h>

#include <algorithm>
#include <chrono>
#include <cmath>
#include <condition_variable>
#include <mutex>
#include <thread>
#include <utility>

#include "base/error.h"

namespace spillway::cuda {
namespace {

// Our captures and our waits for the whole device take turns. A wait that meets a capture breaks it, and one
// that meets its end can crash inside NVIDIA's driver.
struct {
  std::mutex mutex;
  std::condition_variable ended;
  int open = 0;
} captures;

Owned<void> count_capture() {
  const std::lock_guard lock(captures.mutex);
  ++captures.open;
  return {&captures, [](void*) {
            const std::lock_guard ending(captures.mutex);
            --captures.open;
            captures.ended.notify_all();
          }};
}

}  // namespace

void synchronize_device() {
  using Clock = std::chrono::steady_clock;
  constexpr const char* kEndless = "a capture of a CUDA graph does not end";
  const auto deadline = Clock::now() + std::chrono::seconds(10);
  std::unique_lock lock(captures.mutex);
  require(captures.ended.wait_until(lock, deadline, [] { return captures.open == 0; }), kEndless);
  // CUDA also refuses while the program captures a stream of its own, which is soon over.
  cudaError_t status = cudaDeviceSynchronize();
  while (status == cudaErrorStreamCaptureUnsupported || status == cudaErrorStreamCaptureInvalidated) {
    cudaGetLastError();
    require(Clock::now() < deadline, kEndless);
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
    status = cudaDeviceSynchronize();
  }
  check(status, "work on the GPU");
}

void Graph::launch(Stream stream) const {
  check(cudaGraphLaunch(executable_.get(), stream), "launching a CUDA graph");
}

Capture::Capture(Stream stream) : counted_(count_capture()), stream_(stream) {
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
  counted_.reset();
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
