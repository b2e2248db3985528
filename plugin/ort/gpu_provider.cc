// The GPU device. A session has one stream; its runs take turns, and each ends with that stream idle.
#include <chrono>
#include <condition_variable>
#include <thread>

#include "cuda/runtime/card.h"
#include "cuda/runtime/graph.h"
#include "cuda/runtime/memory.h"
#include "ort/control_flow.h"
#include "ort/gpu_transfer.h"
#include "ort/loader.h"
#include "ort/profiler.h"
#include "ort/provider.h"
#include "ort/run_inputs.h"

namespace spillway::ort {
namespace {

constexpr uint32_t kFirstVersionWithGraphs = 26;
constexpr int kNoGraph = -1;
// A standstill is counted in short waits, so that the time for which the process is stopped counts as one.
constexpr std::chrono::milliseconds kShortWait(500);
constexpr int kStandstill = 10;
constexpr int kLongestCapturePause = 1024;  // runs
const std::string kGraphLabel = "CUDA graph";
constexpr Text kRunClosed = "the run stood still for so long that another thread's replay ended it";

// The runtime repeats a run until its graph exists, unless graphs are off. So they seem to be off to a thread
// whose last run had to do without.
thread_local const OrtEp* ran_without_graph = nullptr;

class GpuContext final : public KernelContext {
 public:
  GpuContext(const Call& call, Memory& memory, cuda::Stream stream, cuda::Fault* fault)
      : KernelContext(call, memory), stream_(stream), fault_(fault) {}

  cuda::Stream stream() override { return stream_; }
  cuda::Fault* fault() override { return fault_; }

 private:
  cuda::Stream stream_;
  cuda::Fault* fault_;
};

std::shared_ptr<CUstream_st> open_stream(uintptr_t users) {
  if (!users) return cuda::create_stream();
  return {reinterpret_cast<cuda::Stream>(users), [](cuda::Stream) {}};
}

class GpuProvider final : public Provider {
 public:
  GpuProvider(const Api& runtime, int ordinal, const Settings& settings)
      : Provider(runtime, ops::Device::gpu, settings),
        ordinal_(ordinal),
        stream_(open_stream(settings.options.user_compute_stream)),
        memory_(std::make_shared<cuda::SessionMemory>(
            ordinal, settings.budget, settings.options.gpu_mem_limit, settings.options.exact_arena)),
        fault_memory_(cuda::allocate_pinned(sizeof(cuda::Fault), "the fault word")),
        fault_(new (fault_memory_.get()) cuda::Fault{}) {
    session_->trim = [this] { memory_->trim(); };
    connect<&GpuProvider::create_session_allocator>(CreateAllocator);
    connect<&GpuProvider::create_stream>(CreateSyncStreamForDevice);
    connect<&GpuProvider::allow_concurrent_runs>(IsConcurrentRunSupported);
    connect<&GpuProvider::finish_initialization>(OnSessionInitializationEnd);
    connect<&GpuProvider::start_run>(OnRunStart);
    connect<&GpuProvider::end_run>(OnRunEnd);
    connect<&GpuProvider::synchronize>(Sync);
    connect<&GpuProvider::replay>(ReplayGraph);
    connect<&GpuProvider::release_graph>(ReleaseCapturedGraph);
    connect<&GpuProvider::open_profiler>(CreateProfiler);
    connect<&GpuProvider::get_available_memory>(GetAvailableResource);
    IsGraphCaptureEnabled = [](const OrtEp* self) {
      return of(self).session_->options().enable_cuda_graph && ran_without_graph != self;
    };
    ran_without_graph = nullptr;  // it may name an earlier provider at this address
    IsGraphCaptured = [](const OrtEp* self, int id) { return of(self).find_graph(id) != nullptr; };
    GetGraphCaptureNodeAssignmentPolicy = [](const OrtEp*) { return CapturePolicy::allow_cpu_for_shapes; };
  }

  ~GpuProvider() override {
    std::optional<cuda::DeviceScope> scope;
    try {
      scope.emplace(ordinal_);
      if (run_) close_run();
    } catch (...) {  // the device is lost, or the process is ending
    }
    loader_.reset();
    graphs_.clear();
    session_.reset();
    memory_->trim();
  }

 private:
  struct CapturedGraph {
    std::shared_ptr<Arena> memory;  // the graph's addresses are in here
    cuda::Graph graph;
  };

  // From `start_run` to `end_run`.
  struct Run {
    std::thread::id thread;
    int graph_id = kNoGraph;
    std::shared_ptr<Arena> graph_memory;
    std::optional<cuda::Capture> capture;
    int kernels_done = 0;
  };

  static const GpuProvider& of(const OrtEp* self) { return *static_cast<const GpuProvider*>(self); }

  std::shared_ptr<void> enter() const override { return std::make_shared<cuda::DeviceScope>(ordinal_); }

  void after_partitioning(double weight_bytes) override {
    const Options::Loader& wanted = session_->options().loader;
    if (!loader_ && wanted.threads != 0 && weight_bytes >= wanted.min_size_bytes)
      loader_ = Loader::open(ordinal_, wanted, session_->log());
  }

  void before_kernel() override {
    if (!loader_) return;
    const cuda::DeviceScope scope(ordinal_);
    std::exchange(loader_, nullptr)->finish();
  }

  OrtKernelImpl* create_control_flow(const ops::Operator& op, const OrtKernelInfo* info) override {
    return ort::create_control_flow(op, info, {shared_from_this(), api, *session_, ordinal_, stream_.get()});
  }

  void open_profiler(OrtEpProfilerImpl** profiler) { *profiler = create_profiler(api, this, ordinal_); }

  void get_available_memory(OrtResourceCount* count) {
    *count = {.kind = 1, .value = static_cast<uint64_t>(session_->options().partition.bytes)};
  }

  void create_session_allocator(const OrtMemoryInfo* info, OrtAllocator** allocator) {
    *allocator = create_allocator(api, info, memory_);
  }

  void create_stream(const OrtMemoryDevice*, OrtSyncStreamImpl** stream) {
    *stream = wrap_stream(api, ordinal_, stream_, true);
  }

  void allow_concurrent_runs(bool* allowed) { *allowed = false; }

  // Our own stream is idle between runs. The application may have written bound inputs on any other.
  void synchronize() {
    const cuda::DeviceScope scope(ordinal_);
    cuda::synchronize_device();
  }

  void finish_initialization() {
    const cuda::DeviceScope scope(ordinal_);
    before_kernel();
    session_->finish_initialization();
  }

  // The runtime keeps ordinary runs apart, but not replays. It may also skip `end_run` when it throws, so a
  // run that is still open here has been abandoned.
  void start_run(const OrtRunOptions* options) {
    const RunEntries entries = take_run_entries(options);
    const Text entry = api(fn::GetRunConfigEntry, options, "gpu_graph_id");
    const int id = !session_->options().enable_cuda_graph ? kNoGraph : entry && *entry ? std::stoi(entry) : 0;
    const cuda::DeviceScope scope(ordinal_);
    const std::lock_guard lock(turn_);
    if (run_) close_run();
    ++progress_;
    take_copy_failure();
    finish_initialization();
    send_run_inputs(stream_.get());
    session_->begin_run(stream_.get(), entries);
    run_ = std::make_unique<Run>(std::this_thread::get_id(), id);
    try {
      ran_without_graph = nullptr;
      if (id != kNoGraph && runs_until_capture_ > 0) {
        --runs_until_capture_;
        ran_without_graph = this;
      } else if (id != kNoGraph && !find_graph(id)) {
        run_->graph_memory = memory_->create_graph_arena();
        run_->capture.emplace(stream_.get());
      }
      memory_->begin_run(run_->graph_memory);
    } catch (...) {
      close_run();
      throw;
    }
  }

  void execute(ops::Kernel& kernel, const Call& call) override {
    const cuda::DeviceScope scope(ordinal_);
    const std::lock_guard lock(turn_);
    require(run_ != nullptr, kRunClosed);
    ++progress_;
    memory_->adopt_thread();
    // The runtime orders this node on another stream if the run options or another provider brought one.
    const auto theirs =
        static_cast<cuda::Stream>(api.get(fn::KernelContext_GetGPUComputeStream, call.context));
    const bool foreign = theirs && theirs != stream_.get();
    if (foreign) {
      require(!run_->capture,
              "a CUDA graph is captured on the session's stream; set it with user_compute_stream");
      order(theirs, stream_.get());
    }
    GpuContext context(call, *memory_, stream_.get(), fault_);
    try {
      profile(this, call.label, stream_.get(), [&] { kernel.run(context); });
    } catch (const Error&) {  // NVIDIA's libraries have errors of their own for a broken capture
      if (!run_->capture || !run_->capture->is_broken()) throw;
    }
    if (foreign) order(stream_.get(), theirs);
    ++run_->kernels_done;
  }

  static void order(cuda::Stream first, cuda::Stream then) {
    cuda::Event event;
    event.record(first);
    event.hold(then);
  }

  // Capturing runs nothing, so the new graph's first launch is the run itself. The runtime does not say
  // whether the run failed: it did if a kernel is missing or an output was not copied.
  void end_run(const OrtRunOptions*, bool) {
    const cuda::DeviceScope scope(ordinal_);
    const std::lock_guard lock(turn_);
    require(run_ != nullptr, kRunClosed);
    try {
      if (run_->capture && run_->kernels_done == kernel_count() && !take_copy_failure()) finish_capture();
    } catch (...) {
      close_run();
      throw;
    }
    report(close_run());
  }

  // After a broken capture the runtime repeats the run. That one, and ever more of the next, go without.
  void finish_capture() {
    std::optional<cuda::Graph> graph = run_->capture->finish();
    if (!graph) {
      runs_until_capture_ = capture_pause_;
      capture_pause_ = std::min(2 * capture_pause_, kLongestCapturePause);
      session_->log()(Severity::info,
                      "another thread broke the capture of a CUDA graph; it is tried again later");
      return;
    }
    capture_pause_ = 1;
    const auto captured = std::make_shared<CapturedGraph>(run_->graph_memory, std::move(*graph));
    launch(*captured);
    const std::lock_guard graphs_lock(graphs_mutex_);
    graphs_[run_->graph_id] = captured;
  }

  void replay(int id) {
    const cuda::DeviceScope scope(ordinal_);
    std::unique_lock lock(turn_);
    await_turn(lock);
    const auto captured = find_graph(id);
    require(captured != nullptr, "CUDA graph ", id, " was released");
    send_run_inputs(stream_.get());
    session_->begin_run(stream_.get(), take_run_entries(nullptr));
    try {
      launch(*captured);
    } catch (...) {
      settle();
      throw;
    }
    report(settle());
  }

  // A session with graphs has no long node on the CPU, so a run that stands still, with nothing left on
  // the stream, has been abandoned.
  void await_turn(std::unique_lock<std::mutex>& lock) {
    if (run_ && run_->thread == std::this_thread::get_id()) close_run();
    for (int still = 0; run_;) {
      const uint64_t seen = progress_;
      if (!run_->capture) cuda::synchronize(stream_.get());
      if (run_closed_.wait_for(lock, kShortWait, [&] { return !run_; })) return;
      still = progress_ == seen ? still + 1 : 0;
      if (still == kStandstill) close_run();
    }
  }

  void launch(const CapturedGraph& captured) {
    profile(this, kGraphLabel, stream_.get(), [&] { captured.graph.launch(stream_.get()); });
    session_->after_launch();
  }

  // Drops the capture if it is unfinished. Its memory stays until the stream is idle.
  cuda::Fault close_run() {
    const auto graph_memory = run_->graph_memory;
    run_.reset();
    memory_->end_run();
    run_closed_.notify_all();
    return settle();
  }

  // Waits for the stream, ends the session's run, and takes the fault word.
  cuda::Fault settle() {
    try {
      session_->await(stream_.get());
      cuda::synchronize(stream_.get());
    } catch (...) {
      session_->end_run();
      throw;
    }
    const cuda::Fault fault = std::exchange(*fault_, {});
    session_->end_run();
    return fault;
  }

  static void report(const cuda::Fault& fault) {
    if (fault.code != cuda::Fault::none) fail(cuda::describe(fault));
  }

  std::shared_ptr<const CapturedGraph> find_graph(int id) const {
    const std::lock_guard lock(graphs_mutex_);
    const auto found = graphs_.find(id);
    return found == graphs_.end() ? nullptr : found->second;
  }

  void release_graph(int id) {
    const cuda::DeviceScope scope(ordinal_);
    const std::lock_guard lock(graphs_mutex_);
    graphs_.erase(id);
  }

  const int ordinal_;
  const std::shared_ptr<CUstream_st> stream_;
  const std::shared_ptr<cuda::SessionMemory> memory_;
  const cuda::Owned<uint8_t> fault_memory_;
  cuda::Fault* const fault_;
  std::shared_ptr<Loader> loader_;  // while the weights arrive

  std::mutex turn_;  // guards what follows, and is held throughout a kernel or a replay
  std::condition_variable run_closed_;
  std::unique_ptr<Run> run_;
  uint64_t progress_ = 0;  // counts runs and kernels
  int runs_until_capture_ = 0, capture_pause_ = 1;

  mutable std::mutex graphs_mutex_;
  std::map<int, std::shared_ptr<const CapturedGraph>> graphs_;
};

}  // namespace

std::shared_ptr<Provider> make_gpu_provider(const Api& api, int ordinal, Settings settings) {
  bool& graphs = settings.options.enable_cuda_graph;
  if (graphs && api.version() < kFirstVersionWithGraphs) {
    settings.log(Severity::warning, concat("option enable_cuda_graph has no effect before ONNX Runtime 1.",
                                           kFirstVersionWithGraphs));
    graphs = false;
  }
  const bool limited = settings.options.gpu_device_mem_limit > 0 || settings.options.gpu_mem_limit > 0 ||
                       !settings.options.budget_group.empty();
  if ((graphs || limited) && settings.entry("session.use_env_allocators") == "1") {
    settings.refusal =
        "enable_cuda_graph, gpu_mem_limit and gpu_device_mem_limit need the session's own arena; unset "
        "session.use_env_allocators";
  }
  try {
    settings.budget =
        Budget::open(ordinal, settings.options.budget_group, settings.options.gpu_device_mem_limit);
  } catch (const Error& error) {
    settings.budget = std::make_shared<Budget>();
    settings.refusal = error.what();
  }
  if (const auto wanted = settings.options.device_id; wanted && *wanted != ordinal)
    settings.refusal = concat("device_id is ", *wanted, ", but the session was given GPU ", ordinal);
  const cuda::DeviceScope scope(ordinal);
  if (Options::Partition& partition = settings.options.partition; partition.within_free) {
    const int64_t arena = settings.options.gpu_mem_limit;
    partition.bytes = std::min({partition.bytes, cuda::memory_capacity().free, arena > 0 ? arena : INT64_MAX,
                                settings.budget->remaining().value_or(INT64_MAX)});
  }
  return std::make_shared<GpuProvider>(api, ordinal, settings);
}

}  // namespace spillway::ort
