#include "formats/integer_layout.h"

#include <algorithm>

namespace spillway {
namespace {

constexpr double kCertain = 4.5;  // standard deviations
constexpr int kRunRows = 16;      // neighbours, so that a file that is still on disk is read in few places
constexpr int64_t kFirstBlocks = 1024;  // of each bank; each further look takes four times as many
constexpr int64_t kMostBlocks = 1 << 16, kMostWeights = 1 << 24;

// Pearson's correlation, from running sums.
class Correlation {
 public:
  void add(double x, double y) {
    count_ += 1, x_ += x, y_ += y;
    xx_ += x * x, yy_ += y * y, xy_ += x * y;
  }

  double count() const { return count_; }

  // Fisher's transform, whose error is normal with a variance of 1 / (count - 3).
  double fisher() const {
    const double x_spread = xx_ - x_ * x_ / count_, y_spread = yy_ - y_ * y_ / count_;
    const double rounding = 1e-9 * count_;
    if (x_spread < rounding || y_spread < rounding) return 0;
    return std::atanh(std::clamp((xy_ - x_ * y_ / count_) / std::sqrt(x_spread * y_spread), -0.999, 0.999));
  }

 private:
  double count_ = 0, x_ = 0, y_ = 0, xx_ = 0, yy_ = 0, xy_ = 0;
};

int block_columns(const Packing& packing) {
  return std::min(16 << packing.scaling.block_shift, packing.columns);
}

// Adds each block of a row: the logarithms of its scale and of its codes' root mean square.
template <class F>
void add_row(const Matrix& matrix, int row, Correlation& correlation) {
  const int halves = block_columns(matrix) / 16;
  double squares = 0;
  for (int half = 0; half < matrix.columns / 16; ++half) {
    const CodeGroup group = matrix.group<F>(row, half / 2);
    const float scale = group.scale[half % 2];
    for (int i = half % 2 * 16; i < half % 2 * 16 + 16; ++i) squares += double{group[i]} * group[i];
    if ((half + 1) % halves > 0) continue;
    const double size = std::log(std::abs(scale)), weights = std::log(squares) / 2;
    if (std::isfinite(size + weights)) correlation.add(size, weights - size);
    squares = 0;
  }
}

// Over about `blocks` blocks, in runs of rows that are spread over the experts.
Correlation sample(const ExpertLayer& layer, Projection projection, int64_t blocks) {
  const Bank& bank = layer.banks[projection];
  const int64_t runs_an_expert = ceil_div(bank.rows, kRunRows), all_runs = layer.experts * runs_an_expert;
  const int64_t weights = std::min(blocks * block_columns(bank), kMostWeights);
  const int64_t runs = std::min(all_runs, ceil_div(weights, int64_t{kRunRows} * bank.columns));
  Correlation correlation;
  visit(bank.format, [&]<class F>(F) {
    if constexpr (kIsPlanar<F> && F::kCodeBits > 0) {
      for (int64_t index = 0; index < runs; ++index) {
        const int64_t run = index * all_runs / runs;
        const Matrix matrix = layer.matrix(projection, layer.weights_of(int(run / runs_an_expert)));
        const int first = int(run % runs_an_expert) * kRunRows;
        for (int row = first; row < std::min(first + kRunRows, bank.rows); ++row)
          add_row<F>(matrix, row, correlation);
      }
    }
  });
  return correlation;
}

// By how many standard deviations the first reading's correlation is the more negative one, over all banks.
double lead(const ExpertLayer& first, const ExpertLayer& second, int64_t blocks) {
  double sum = 0, variance = 0;
  for (const Projection projection : {kGate, kUp, kDown}) {
    if (first.banks[projection].rows == 0) continue;
    const Correlation ours = sample(first, projection, blocks), theirs = sample(second, projection, blocks);
    const double weight = std::min(ours.count(), theirs.count()) - 3;
    if (weight <= 0) continue;
    // A positive correlation speaks for neither: it comes from weights that were not quantized so.
    sum += weight * (std::min(theirs.fisher(), 0.0) - std::min(ours.fisher(), 0.0));
    variance += 2 * weight;
  }
  return variance > 0 ? sum / std::sqrt(variance) : 0;
}

}  // namespace

std::optional<ExpertLayer> as_prepacked(ExpertLayer layer) {
  for (Bank& bank : layer.banks) {
    if (bank.rows == 0) continue;
    using enum Format;
    if (bank.format == INT3) return std::nullopt;
    bank.format = bank.format == INT2 ? INT2_SM80 : bank.format == INT4 ? INT4_SM80 : INT8_SM80;
    const int64_t tensor_rows = bank.planes[kCodes].expert_bytes * 8 / code_bits(bank.format) / bank.columns;
    if (bank.columns % block_elements(bank.format) > 0 || tensor_rows % bundle_rows(bank.format) > 0)
      return std::nullopt;
  }
  return layer;
}

std::optional<bool> fits_better(const ExpertLayer& first, const ExpertLayer& second) {
  for (int64_t blocks = kFirstBlocks; blocks <= kMostBlocks; blocks *= 4) {
    if (const double found = lead(first, second, blocks); std::abs(found) > kCertain) return found > 0;
  }
  return std::nullopt;
}

}  // namespace spillway
