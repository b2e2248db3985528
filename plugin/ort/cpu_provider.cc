// The CPU device. Kernels run on the runtime's threads, or with `cpu_threads` on ours. Several runs may
// overlap.
#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <thread>

#include "cpu/shared_pool.h"
#include "ort/provider.h"

namespace spillway::ort {
namespace {

// The runtime does not tell the size of its pool. This holds each thread that joins a loop until no more
// arrive. A thread that comes late goes uncounted, which only makes the kernels' tasks larger.
int count_threads(Parallel& pool) {
  constexpr int kMostThreads = 1024;
  constexpr std::chrono::milliseconds kPatience(10);
  std::mutex mutex;
  std::condition_variable arrival;
  std::set<std::thread::id> seen;
  pool.for_each(kMostThreads, [&](int64_t) {
    std::unique_lock lock(mutex);
    if (!seen.insert(std::this_thread::get_id()).second) return;
    arrival.notify_all();
    while (arrival.wait_for(lock, kPatience) == std::cv_status::no_timeout) {
    }
  });
  return static_cast<int>(seen.size());
}

class CpuContext final : public KernelContext, private Parallel {
 public:
  CpuContext(const Call& call, Memory& memory, std::atomic<int>& threads, Parallel* own_pool)
      : KernelContext(call, memory), threads_(threads), own_pool_(own_pool) {}

  Parallel& parallel() override {
    if (own_pool_) return *own_pool_;
    if (threads_ == 0) threads_ = count_threads(*this);
    return *this;
  }

 private:
  int threads() const override { return threads_; }

  void run(int64_t count, Task task, const void* state) override {
    if (count <= 0) return;
    if (count == 1) return task(state, 0);
    auto body = [&](size_t index) { task(state, static_cast<int64_t>(index)); };
    const auto invoke = [](void* self, size_t index) { (*static_cast<decltype(body)*>(self))(index); };
    call_.api(fn::KernelContext_ParallelFor, call_.context, +invoke, count, 0, &body);
  }

  std::atomic<int>& threads_;
  Parallel* const own_pool_;
};

class CpuProvider final : public Provider {
 public:
  CpuProvider(const Api& runtime, ops::Device device, const Settings& settings)
      : Provider(runtime, device, settings) {
    connect<&CpuProvider::finish_initialization>(OnSessionInitializationEnd);
    connect<&CpuProvider::start_run>(OnRunStart);
    if (device == ops::Device::cpu && settings.options.cpu_threads > 0)
      own_pool_ = cpu::SharedPool::of(settings.options.cpu_threads);
  }

 private:
  void finish_initialization() {
    const std::lock_guard lock(mutex_);
    session_->finish_initialization();
  }

  void start_run(const OrtRunOptions* options) {
    take_run_entries(options);
    session_->require_unchanged_files();
    finish_initialization();
  }

  void execute(ops::Kernel& kernel, const Call& call) override {
    CpuContext context(call, scratch_, threads_, own_pool_.get());
    kernel.run(context);
  }

  std::mutex mutex_;
  Arena scratch_{allocate_host_chunk};
  std::atomic<int> threads_ = 0;  // the runtime's; 0 until counted
  std::shared_ptr<cpu::SharedPool> own_pool_;
};

// Programs set the mode whichever device they get, and `async_max_tokens` also decides what counts as a hit.
bool needs_gpu(const std::string& key) {
  const bool is_provider_option = key.find('.') == key.npos;
  const bool ours = is_provider_option || key == "ep.spillway.device_expert_share" ||
                    key == "ep.spillway.host_source" || key == "ep.spillway.doorbell_deadline_ms" ||
                    key == "ep.spillway.partition_bytes" ||
                    key == "session.resource_cuda_partitioning_settings" ||
                    key.starts_with("session.external_data_loader.") ||
                    (key.starts_with("ep.cuda.") && !key.ends_with("_unrounded_gemv"));
  return ours || (key.starts_with("session.moe.offload.") && !key.ends_with(".mode") &&
                  !key.ends_with(".async_max_tokens") && !key.ends_with(".cpu_threads"));
}

}  // namespace

std::shared_ptr<Provider> make_cpu_provider(const Api& api, Settings settings) {
  // Whatever the device, a plan is for a GPU. No kernel is made for it.
  if (!settings.options.partition.plan_file.empty())
    return std::make_shared<CpuProvider>(api, ops::Device::gpu, settings);
  if (settings.options.mode == Options::Mode::required) {
    settings.refusal = "session.moe.offload.mode is required, but the CPU device has no GPU to offload from";
  }
  const auto inert = [&](Text key) {
    if (!settings.refusal.empty()) return;
    settings.log(Severity::warning, concat("option ", key, " has no effect on the CPU device"));
  };
  for (const auto& [entry, value] : settings.entries) {
    const bool provider_option = entry.starts_with(kOptionPrefix);
    const std::string key = entry.substr(provider_option ? kOptionPrefix.size() : 0);
    const auto row = std::ranges::find(option_table(), key, &OptionInfo::key);
    if (row != option_table().end() && needs_gpu(key) && value != row->default_value) inert(key.c_str());
  }
  return std::make_shared<CpuProvider>(api, ops::Device::cpu, settings);
}

}  // namespace spillway::ort
