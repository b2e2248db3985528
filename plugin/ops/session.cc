#include "ops/session.h"

#include "experts/engine/gpu_experts.h"
#include "ops/quantized/tactic_cache.h"

namespace spillway::ops {
namespace {

// Only a GPU session with expert layers has them.
template <class Body>
void with_experts(const std::shared_ptr<offload::GpuExperts>& experts, [[maybe_unused]] Body body) {
  if (!experts) return;
  if constexpr (kWithCuda) body(*experts);
}

}  // namespace

Session::Session(Device device, Options options, Log log, std::shared_ptr<Budget> budget)
    : integers_are_prepacked(device == Device::gpu),
      device_(device),
      options_(std::move(options)),
      log_(std::move(log)),
      budget_(std::move(budget)),
      statistics_(open_statistics(options_.session_id)) {}

Session::~Session() = default;

cpu::Precision Session::cpu_precision(DType activations) const {
  return {options_.quantize_activations, options_.unrounded_weights ? DType::f32 : activations};
}

// A program may give the data of a file that does not exist.
void Session::watch(const std::string& path) {
  if (std::filesystem::exists(path)) watched_.try_emplace(path, path);
}

void Session::require_unchanged_files() const {
  for (const auto& [path, file] : watched_)
    require(!file.has_changed(), "cannot read ", path,
            " any more: it has changed since the model was opened");
}

Tactics Session::tactics_of(const Bank& weights, DType type) {
  if constexpr (kWithCuda) {
    if (!tactics_ && device_ == Device::gpu) tactics_ = std::make_shared<TacticCache>(*this);
    if (tactics_) return tactics_->of(weights, type);
  }
  return {};
}

int Session::add_experts(offload::ExpertSource source) {
  if constexpr (kWithCuda) {
    if (!experts_)
      experts_ = std::make_shared<offload::GpuExperts>(
          offload::SessionParts{options_, log_, *statistics_, budget_, trim});
    return experts_->add(std::move(source));
  }
  fail("this build has no GPU support");
}

int Session::expert_layers() const { return experts_ ? experts_->layer_count() : 0; }

void Session::run_experts(int layer, const ExpertCall& call, Context& context) {
  with_experts(experts_, [&](auto& experts) {
    experts.run(layer, call, scratch_of(context), context.stream(), context.fault());
  });
}

cuda::SideStream* Session::side_stream() {
  cuda::SideStream* stream = nullptr;
  with_experts(experts_, [&](auto& experts) { stream = experts.side_stream(); });
  return stream;
}

void Session::finish_initialization() {
  if constexpr (kWithCuda) {
    if (tactics_) tactics_->save();
  }
  with_experts(experts_, [&](auto& experts) { experts.place(source_root, kv_cache_bytes); });
}

void Session::begin_run(cuda::Stream stream, RunEntries entries) {
  require_unchanged_files();
  with_experts(experts_, [&](auto& experts) { experts.begin_run(stream, entries); });
}

void Session::after_launch() {
  with_experts(experts_, [](auto& experts) { experts.after_launch(); });
}

void Session::await(cuda::Stream stream) {
  with_experts(experts_, [&](auto& experts) { experts.await(stream); });
}

void Session::end_run() {
  with_experts(experts_, [](auto& experts) { experts.end_run(); });
}

}  // namespace spillway::ops
