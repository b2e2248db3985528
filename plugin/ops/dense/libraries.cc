#include "ops/dense/libraries.h"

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
                                        options.conv1d_as_row});
  return *session.libraries;
}

}  // namespace spillway::ops
