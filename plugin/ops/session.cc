#include "ops/session.h"

#include "ops/experts/gpu_experts.h"

namespace spillway::ops {
namespace {

// Only a GPU session with expert layers has them.
template <class Body>
void with_experts(const std::shared_ptr<GpuExperts>& experts, [[maybe_unused]] Body body) {
  if (!experts) return;
  if constexpr (kWithCuda) body(*experts);
}

}  // namespace

Session::Session(Device device, Options options, Log log)
    : device_(device),
      options_(std::move(options)),
      log_(std::move(log)),
      statistics_(open_statistics(options_.session_id)) {
  const bool budgeted = options_.device_expert_bytes || options_.device_expert_share;
  if (budgeted && device_ == Device::cpu) {
    log_(Severity::warning, "the budget for experts on the GPU has no effect on the CPU device");
  } else if (budgeted && options_.mode == Options::Mode::disabled) {
    log_(Severity::warning,
         "the budget for experts on the GPU has no effect while session.moe.offload.mode is disabled");
  }
}

Session::~Session() = default;

cpu::Precision Session::cpu_precision(DType activations) const {
  return {options_.quantize_activations, options_.unrounded_weights ? DType::f32 : activations};
}

int Session::add_experts(ExpertSource source) {
  if constexpr (kWithCuda) {
    if (!experts_) experts_ = std::make_shared<GpuExperts>(*this);
    return experts_->add(std::move(source));
  }
  fail("this build has no GPU support");
}

void Session::run_experts(int layer, const ExpertCall& call, Context& context) {
  with_experts(experts_, [&](auto& experts) { experts.run(layer, call, context); });
}

void Session::finish_initialization() {
  with_experts(experts_, [](auto& experts) { experts.place(); });
}

void Session::begin_run(cuda::Stream stream) {
  with_experts(experts_, [&](auto& experts) { experts.begin_run(stream); });
}

void Session::after_launch() {
  with_experts(experts_, [](auto& experts) { experts.after_launch(); });
}

void Session::end_run() {
  with_experts(experts_, [](auto& experts) { experts.end_run(); });
}

}  // namespace spillway::ops
