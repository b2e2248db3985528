// The kernels of vector/ in what every 64-bit Arm processor has.
#define SPILLWAY_TARGET "+simd"

#include "cpu/vector/neon.h"

namespace spillway::cpu {
namespace {

constexpr int kPanels = 4, kStripVectors = 4, kInt16Tokens = 2, kFloatTokens = 5, kRowTokens = 3;

// A lane for each 16-bit number, since no instruction multiplies and adds neighbours.
struct DotSums {
  Ints low, high;
};

SPILLWAY_INLINE DotSums dot(DotSums sums, Words a, Words b) {
  return {vmlal_s16(sums.low, vget_low_s16(int16x8_t(a)), vget_low_s16(int16x8_t(b))),
          vmlal_high_s16(sums.high, int16x8_t(a), int16x8_t(b))};
}

SPILLWAY_INLINE Ints by_word(DotSums sums) { return vpaddq_s32(sums.low, sums.high); }

SPILLWAY_INLINE const SplitCodes& paired_codes(const Int16Chunk& chunk) { return chunk.codes; }

void quantize_group(const float* from, Int16Chunk& chunk, int group) {
  Words most = {};
  for (int i = 0; i < kGroup; i += kLanes) most = vmaxq_u32(most, load<Words>(from + i) & 0x7fffffff);
  const auto [scale, reciprocal] = group_step(vmaxvq_u32(most));

  chunk.scale[group] = scale;
  float* const sums = chunk.half_sum + 2 * group;
  for (int half = 0; half < 2; ++half) {
    const auto eight = [&](int first) {
      const auto four = [&](int i) {
        return vcvtnq_s32_f32(load<Floats>(from + 16 * half + i) * reciprocal);
      };
      return vqmovn_high_s32(vqmovn_s32(four(first)), four(first + 4));
    };
    const int16x8_t low = eight(0), high = eight(8);
    const int at = (group * kGroup + 16 * half) / 2;
    store(chunk.codes[0] + at, vuzp1q_s16(low, high));
    store(chunk.codes[1] + at, vuzp2q_s16(low, high));
    sums[half] = scale * static_cast<float>(vaddvq_s32(vpadalq_s16(vpaddlq_s16(low), high)));
  }
  chunk.group_sum[group] = sums[0] + sums[1];
}

}  // namespace
}  // namespace spillway::cpu

#include "cpu/vector/table.h"

constinit const spillway::cpu::Kernels spillway::cpu::kNeonKernels = vector_kernels("neon");

SPILLWAY_END_TARGET
