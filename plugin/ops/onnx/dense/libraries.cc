#include "ops/onnx/dense/libraries.h"

#include "ops/session.h"

namespace spillway::ops {

Libraries& Libraries::of(Session& session) {
  if (session.libraries) return *session.libraries;
  const Options& options = session.options();
  const bool timed = options.conv_search == Options::ConvSearch::exhaustive;
  if (options.deterministic && (timed || options.gemm_auto_tune))
    session.log()(Severity::warning, "no kernel is chosen by timing with ep.spillway.deterministic");
  const bool tune_products = options.gemm_auto_tune && !options.deterministic;
  const cuda::Cudnn::Settings convolutions{
      .tf32 = options.use_tf32,
      .deterministic = options.deterministic,
      .tune = timed && !options.deterministic,
      .fallback_only = options.conv_search == Options::ConvSearch::fallback,
      .small_workspace = !options.conv_max_workspace};
  session.libraries.reset(new Libraries{cuda::Cublas({options.use_tf32, tune_products}),
                                        cuda::Cudnn(convolutions), options.use_tf32, tune_products,
                                        options.conv1d_as_row, !options.partition.plan_file.empty()});
  return *session.libraries;
}

void Libraries::check_product(const Node& node, bool plain) const {
  if (!assumed && (!plain || !is_half(node.input(0).type))) cuda::Cublas::open();
}

void Libraries::check_convolution() const {
  if (!assumed) cuda::Cudnn::open();
}

}  // namespace spillway::ops
