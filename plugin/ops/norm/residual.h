// ai.spillway's ResidualNorm, on which Router builds.
#pragma once

#include "ops/contract/ragged.h"
#include "problems/rows.h"

namespace spillway::ops {

// A row's streams lie side by side. The outputs are the norm, of the type `to`, and the sum in float32.
class ResidualNorm : public Kernel {
 public:
  enum Input { kResidual, kWeight, kBranch, kSecond, kSecondGate, kBranchWeight, kShares, kInputs };

  ResidualNorm(const Node& node, const Session& session);
  void run(Context& context) override { compute(bind(context), context); }

  static std::vector<bool> optional_inputs() { return {false, false, true, true, true, true, true}; }
  static Value infer_norm(const Node& node);
  static Value infer_sum(const Node& node);

 protected:
  problems::ResidualNorm bind(Context& context) const;
  void compute(const problems::ResidualNorm& problem, Context& context) const;

 private:
  Device device_;
  problems::ResidualNorm fixed_{};  // what the attributes settle
};

}  // namespace spillway::ops
