#include "ops/session.h"

namespace spillway::ops {

Session::Session(Device device, Options options, Log log)
    : device_(device),
      options_(std::move(options)),
      log_(std::move(log)),
      statistics_(open_statistics(options_.session_id)) {}

Session::~Session() = default;

cpu::Precision Session::cpu_precision(DType activations) const {
  return {options_.quantize_activations, options_.unrounded_weights ? DType::f32 : activations};
}

int Session::add_experts(ExpertSource source) { fail(source.name, ": expert layers do not run on the GPU"); }
void Session::run_experts(int, const ExpertCall&, Context&) {}
void Session::finish_initialization() {}
void Session::begin_run(cuda::Stream) {}
void Session::after_launch() {}
void Session::end_run() {}

}  // namespace spillway::ops
