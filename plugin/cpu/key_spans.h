// Flash-Decoding on the CPU. A few queries take as long as reading the cache does, so threads divide the keys
// into spans, and the results over those are joined.
#pragma once

#include <algorithm>
#include <cmath>
#include <memory>

#include "cpu/kernels.h"

namespace spillway::cpu {

// The spans of one entry of a batch, with room for each query's result over each.
class KeySpans {
 public:
  // Spans are whole pages. Their number does not depend on the threads, so neither do the results.
  KeySpans(int begin, int end, int most, int64_t queries, int value_size)
      : first_page_(begin / kPageTokens),
        pages_(ceil_div(end, kPageTokens) - first_page_),
        count_(std::clamp(pages_ / kLeastPages, 1, most)),
        value_size_(value_size) {
    if (count_ > 1) results_ = std::make_unique_for_overwrite<float[]>(queries * count_ * pitch());
  }

  int count() const { return count_; }

  // Makes the query of this number see only one span, and leave its result here.
  void confine(Query& query, int64_t number, int span) const {
    if (count_ == 1) return;
    query.begin = std::clamp(query.begin, first_key(span), first_key(span + 1));
    query.end = std::clamp(query.end, first_key(span), first_key(span + 1));
    if (span > 0) query.sink = -INFINITY;
    query.output = result(number, span);
    query.log_sum = query.output + value_size_;
  }

  void join(int64_t number, float* output, const Kernels& isa) const {
    float peak = -INFINITY, total = 0;
    for (int span = 0; span < count_; ++span) peak = std::max(peak, result(number, span)[value_size_]);
    const auto weight = [&](int span) { return std::exp(result(number, span)[value_size_] - peak); };
    for (int span = 0; span < count_; ++span) total += weight(span);
    std::fill_n(output, value_size_, 0.f);
    for (int span = 0; span < count_; ++span) {
      // A span of which the query sees nothing has no result.
      if (weight(span) != 0) isa.add_scaled(result(number, span), weight(span) / total, value_size_, output);
    }
  }

 private:
  static constexpr int kLeastPages = 2;

  int first_key(int span) const { return (first_page_ + pages_ * span / count_) * kPageTokens; }
  int pitch() const { return value_size_ + 16; }  // the logarithm of the softmax's sum follows the values
  float* result(int64_t number, int span) const { return &results_[(number * count_ + span) * pitch()]; }

  int first_page_, pages_, count_, value_size_;
  std::unique_ptr<float[]> results_;
};

}  // namespace spillway::cpu
