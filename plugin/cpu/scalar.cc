// The reference kernels, which read every format through its shared definition.
#include <algorithm>
#include <bit>
#include <cfloat>
#include <numeric>
#include <span>

#include "cpu/kernels.h"

namespace spillway::cpu {
namespace {

// Rounds to nearest, ties to even.
uint16_t to_half(float value, DType type) {
  const auto bits = std::bit_cast<uint32_t>(value);
  if (type == DType::bf16) return std::isnan(value) ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  const uint32_t sign = bits >> 16 & 0x8000;
  const float magnitude = std::abs(value);
  if (!(magnitude < 65520)) return sign | (std::isnan(value) ? 0x7e00 : 0x7c00);
  const int exponent = std::max(std::ilogb(magnitude), -14);
  // The leading one of a normal number carries into the exponent field.
  return sign | (((exponent + 14) << 10) + std::lrint(std::ldexp(magnitude, 10 - exponent)));
}

float from_half(uint16_t bits, DType type) {
  return type == DType::f16 ? f16_to_float(bits) : bf16_to_float(bits);
}

void widen(const void* from, DType type, int64_t count, float* to) {
  for (int64_t i = 0; i < count; ++i) {
    uint16_t bits;
    memcpy(&bits, static_cast<const uint8_t*>(from) + 2 * i, 2);
    to[i] = from_half(bits, type);
  }
}

void shorten(const float* from, int64_t count, DType type, void* to) {
  for (int64_t i = 0; i < count; ++i) static_cast<uint16_t*>(to)[i] = to_half(from[i], type);
}

void decode_group(const Matrix& weights, int row, int group, float* to) {
  visit(weights.format, [&]<class F>(F) {
    const auto values = weights.group<F>(row, group);
    for (int i = 0; i < kGroup; ++i) to[i] = values[i];
  });
}

void decode(const Matrix& weights, int row, int column, float* to) {
  for (int k = 0; k < std::min(kChunk, weights.columns - column); k += kGroup)
    decode_group(weights, row, (column + k) / kGroup, to + k);
}

void quantize(const float* row, int columns, Int16Chunk* to) {
  std::fill_n(to, ceil_div(columns, kChunk), Int16Chunk{});
  for (int k = 0; k < columns; k += kGroup) {
    Int16Chunk& chunk = to[k / kChunk];
    const int group = k % kChunk / kGroup;
    float largest = 0;
    for (int i = 0; i < kGroup; ++i) {
      largest = std::isfinite(row[k + i]) ? std::max(largest, std::abs(row[k + i])) : NAN;
    }
    int sums[2] = {};
    for (int i = 0; i < kGroup && largest >= kSmallestMagnitude; ++i) {
      const auto code = static_cast<int16_t>(std::lrint(row[k + i] * (kLargestCode / largest)));
      chunk.codes[i % 2][(group * kGroup + i) / 2] = code;
      sums[i / 16] += code;
    }
    const float scale = chunk.scale[group] = largest / kLargestCode;
    chunk.group_sum[group] = scale * static_cast<float>(sums[0] + sums[1]);
    for (int i = 0; i < 2; ++i) chunk.half_sum[2 * group + i] = scale * static_cast<float>(sums[i]);
  }
}

// `activation(t, k)` is column k of token t.
template <class Read>
void multiply(const Matrix& weights, DType round_weights, Products out, Read activation) {
  for (int j = 0; j < weights.rows; ++j) {
    for (int t = 0; t < out.tokens; ++t) out.sums[t * out.stride + j] = 0;
    for (int k = 0; k < weights.columns; k += kGroup) {
      float group[kGroup];
      decode_group(weights, j, k / kGroup, group);
      if (is_half(round_weights)) {
        for (float& weight : group) weight = from_half(to_half(weight, round_weights), round_weights);
      }
      for (int t = 0; t < out.tokens; ++t) {
        float sum = 0;
        for (int i = 0; i < kGroup; ++i) sum += group[i] * activation(t, k + i);
        out.sums[t * out.stride + j] += sum;
      }
    }
  }
}

void multiply_int16(const Matrix& weights, const Int16Chunk* const* tokens, Products out) {
  multiply(weights, DType::f32, out, [&](int t, unsigned k) {
    const Int16Chunk& chunk = tokens[t][k / kChunk];
    return chunk.scale[k % kChunk / kGroup] * chunk.codes[k % 2][k % kChunk / 2];
  });
}

void multiply_float(const Matrix& weights, DType round_weights, const float* const* tokens, Products out) {
  multiply(weights, round_weights, out, [&](int t, int k) { return tokens[t][k]; });
}

void activate(const Activation& activation, const float* gate, const float* up, int count, float* to) {
  for (int i = 0; i < count; ++i) {
    if (activation.kind == Activation::Kind::sigmoid) {
      to[i] = sigmoid(gate[i]) * (up ? up[i] : 1);
    } else {
      to[i] = up ? activation(gate[i], up[i]) : activation(gate[i]);
    }
  }
}

void add_scaled(const float* from, float factor, int count, float* to) {
  for (int i = 0; i < count; ++i) to[i] += factor * from[i];
}

void attend(const Query* queries, int count, const HeadCache& cache, float softcap) {
  for (const Query& query : std::span(queries, count)) {
    const auto score = [&](int64_t key) {
      const double sum = std::inner_product(query.values, query.values + cache.size, cache.row(key).key, 0.0);
      return softcap > 0 ? softcap * std::tanh(sum / softcap) : sum;
    };
    double peak = std::max(query.sink, -FLT_MAX), sums[kMaxHeadSize] = {};
    for (int key = query.begin; key < query.end; ++key) peak = std::max(peak, score(key));
    double total = std::exp(query.sink - peak);
    for (int64_t key = query.begin; key < query.end; ++key) {
      const double weight = std::exp(score(key) - peak);
      total += weight;
      for (int i = 0; i < cache.value_size; ++i) sums[i] += weight * cache.row(key).value[i];
    }
    for (int i = 0; i < cache.value_size; ++i) query.output[i] = static_cast<float>(sums[i] / total);
    if (query.log_sum) *query.log_sum = static_cast<float>(peak + std::log(total));
  }
}

void delta_rule(const DeltaToken& token, int size, float* state) {
  for (int column = 0; column < size; ++column) delta_rule_for_column(token, size, column, state);
}

void multiply_add(const FloatProduct& product) {
  for (int row = 0; row < product.rows; ++row) {
    for (int column = 0; column < product.width; ++column) product.compute_element(row, column);
  }
}

}  // namespace

const Kernels kScalarKernels = {"scalar",       widen,    shorten,    decode, quantize,   multiply_int16,
                                multiply_float, activate, add_scaled, attend, delta_rule, multiply_add};

}  // namespace spillway::cpu
