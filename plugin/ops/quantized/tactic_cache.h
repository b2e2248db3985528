// The tactics of a GPU session's dense products: stored ones where there are any, else measured ones.
#pragma once

#include "base/tactic_file.h"
#include "ops/session.h"

namespace spillway::ops {

class TacticCache {
 public:
  explicit TacticCache(const Session& session);

  Tactics of(const Bank& weights, DType type);  // `weights` need no data
  void save();                                  // what was measured since the last call

 private:
  const Session& session_;
  std::optional<TacticFile> file_;
  TacticTable known_, unsaved_;
};

}  // namespace spillway::ops
