#include "ops/quantized/tactic_cache.h"

#include <utility>

#include "cuda/product/tuner.h"
#include "cuda/runtime/devices.h"

namespace spillway::ops {
namespace {

// Empty where nothing is to be cached.
std::string file_prefix(const Session& session) {
  const Options::TacticCache& given = session.options().tactic_cache;
  if (given.beside_model) {
    if (!session.model_path.empty()) return session.model_path;
    session.log()(Severity::warning,
                  "ep.cuda.gemm_tactic_cache_to_model has no effect on a model given as bytes");
  }
  return given.prefix.empty() && !given.folder.empty() ? given.folder + "/gemm" : given.prefix;
}

std::string gpu_word() {
  const cuda::Properties& gpu = cuda::properties();
  std::string word = concat(cuda::current_device_name(), "-", gpu.multiprocessors, "-sm", gpu.architecture);
  for (char& c : word) c = std::isalnum(static_cast<unsigned char>(c)) ? c : '-';
  return word;
}

}  // namespace

TacticCache::TacticCache(const Session& session) : session_(session) {
  const Options::TacticCache& given = session.options().tactic_cache;
  if (const std::string prefix = file_prefix(session); !prefix.empty())
    file_.emplace(prefix, gpu_word(), given.saves, session.log());
  if (file_ && given.loads) known_ = file_->read();
}

Tactics TacticCache::of(const Bank& weights, DType type) {
  if (!file_) return {};
  const bool rounds = !session_.options().unrounded_weights;
  const Scaling& scaling = weights.scaling;
  std::string key = concat(weights.format, ",", weights.rows, "x", weights.columns, ",", type);
  if (scaling.count) key += concat(",block", 16 << scaling.block_shift, ",zeros", int(scaling.zeros));
  if (rounds) key += ",rounded";
  std::erase(key, ' ');
  const auto [entry, fresh] = known_.try_emplace(key);
  if (!fresh) return entry->second;
  try {
    unsaved_[key] = entry->second =
        cuda::tune({.weights = weights, .type = type, .round_weights = rounds, .constant_weights = true},
                   session_.budget());
    session_.log()(Severity::info, concat("measured the tactics of ", key, " for ", file_->path()));
  } catch (const Error& error) {
    session_.log()(Severity::warning, concat(key, " keeps its default tactics: ", error.what()));
  }
  return entry->second;
}

void TacticCache::save() {
  if (!unsaved_.empty() && session_.options().tactic_cache.saves) file_->add(std::exchange(unsaved_, {}));
}

}  // namespace spillway::ops
