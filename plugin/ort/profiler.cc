#include "ort/profiler.h"

#include <algorithm>
#include <chrono>
#include <cmath>
#include <deque>
#include <mutex>

#include "cuda/runtime/devices.h"

namespace spillway::ort {
namespace {

using Clock = std::chrono::steady_clock;

struct Span {
  std::string name;
  cuda::Event begin{true}, end{true};
};

// The spans of one profile. Those that have finished are turned into events at once, which frees CUDA's.
class Timeline {
 public:
  Timeline(const Api& api, const OrtEp* owner, int ordinal, int64_t nanoseconds)
      : provider(owner), api_(api), ordinal_(ordinal) {
    const auto started = Clock::now() - std::chrono::nanoseconds(nanoseconds);
    origin_.record(cuda::thread_stream());
    origin_.wait();
    origin_seconds_ = std::chrono::duration<double>(Clock::now() - started).count();
  }

  void add(Span span) {
    const std::lock_guard lock(mutex_);
    pending_.push_back(std::move(span));
    while (!pending_.empty() && pending_.front().end.done()) finish_oldest();
  }

  void deliver(OrtProfilingEventsContainer* container) {
    const std::lock_guard lock(mutex_);
    while (!pending_.empty()) finish_oldest();
    for (const auto& event : events_) {
      const OrtProfilingEvent* one = event.get();
      api_(fn::ProfilingEventsContainer_AddEvents, container, &one, 1);
    }
  }

  const OrtEp* const provider;

 private:
  void finish_oldest() {
    const Span& span = pending_.front();
    span.end.wait();
    constexpr int kNoProcess = -1;  // so that a viewer gives each GPU a row of its own
    const Text key = "provider", value = api_.provider_name();
    events_.push_back(api_.make(fn::CreateProfilingEvent, fn::ReleaseProfilingEvent, EventCategory::kernel,
                                kNoProcess, ordinal_, span.name.c_str(),
                                std::llround((origin_seconds_ + span.begin.seconds_since(origin_)) * 1e6),
                                std::llround(span.end.seconds_since(span.begin) * 1e6), &key, &value, 1));
    pending_.pop_front();
  }

  const Api api_;
  const int ordinal_;
  cuda::Event origin_{true};
  double origin_seconds_;  // since the profile began
  std::mutex mutex_;
  std::deque<Span> pending_;
  std::vector<Handle<OrtProfilingEvent>> events_;
};

// The runtime opens an event around each run and each node, on the thread that executes it.
thread_local std::vector<std::weak_ptr<Timeline>> open_events;

struct Profiler : OrtEpProfilerImpl {
  Profiler(const Api& runtime, const OrtEp* owner, int device)
      : OrtEpProfilerImpl{kNewestVersion}, api(runtime), provider(owner), ordinal(device) {
    Release = [](OrtEpProfilerImpl* self) { delete static_cast<Profiler*>(self); };
    connect<&Profiler::start>(StartProfiling);
    connect<&Profiler::open>(StartEvent);
    connect<&Profiler::close>(StopEvent);
    connect<&Profiler::end>(EndProfiling);
  }

  void start(int64_t nanoseconds) {
    const cuda::DeviceScope scope(ordinal);
    const std::lock_guard lock(mutex);
    timeline = std::make_shared<Timeline>(api, provider, ordinal, nanoseconds);
  }

  void open(uint64_t) {
    const std::lock_guard lock(mutex);
    open_events.push_back(timeline);
  }

  void close(uint64_t, const OrtProfilingEvent*) {
    if (!open_events.empty()) open_events.pop_back();
  }

  void end(OrtProfilingEventsContainer* container) {
    const cuda::DeviceScope scope(ordinal);
    const std::lock_guard lock(mutex);
    if (const auto ended = std::move(timeline)) ended->deliver(container);
  }

  const Api api;
  const OrtEp* const provider;
  const int ordinal;
  std::mutex mutex;
  std::shared_ptr<Timeline> timeline;  // null unless profiling
};

}  // namespace

OrtEpProfilerImpl* create_profiler(const Api& api, const OrtEp* provider, int ordinal) {
  return new Profiler(api, provider, ordinal);
}

void profile(const OrtEp* provider, const std::string& name, cuda::Stream stream,
             const std::function<void()>& work) {
  const auto timeline = open_events.empty() ? nullptr : open_events.back().lock();
  if (!timeline || timeline->provider != provider || cuda::is_capturing(stream)) return work();
  Span span{name};
  span.begin.record(stream);
  work();
  span.end.record(stream);
  timeline->add(std::move(span));
}

}  // namespace spillway::ort
