// Many tokens against quantized weights in AMX; everything else is AVX-512's. Weights are decoded to bfloat16
// in their own row-major order, so a product tile has a row for each weight row and a column for each token.
#define SPILLWAY_TARGET "avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl,avx512vnni,avx512bf16"

#include "cpu/vector/avx512.h"

#include "cpu/vector/row_reader.h"
#include "cpu/vector/traversal.h"

namespace spillway::cpu {
namespace {

// GCC's tile intrinsics do not tell the compiler which memory they read, so these stand in for them.
// Every tile register is 16 rows of 64 bytes.
SPILLWAY_INLINE void configure_tiles() {
  static constexpr struct alignas(64) {
    uint8_t palette = 1, reserved[15] = {};
    uint16_t row_bytes[16] = {64, 64, 64, 64, 64, 64, 64, 64};
    uint8_t rows[16] = {16, 16, 16, 16, 16, 16, 16, 16};
  } kShapes;
  asm volatile("ldtilecfg %0" ::"m"(kShapes));
}

SPILLWAY_INLINE void release_tiles() { asm volatile("tilerelease"); }

template <int kTile>
SPILLWAY_INLINE void zero_tile() {
  asm volatile("tilezero %%tmm%c0" ::"i"(kTile));
}

template <int kTile>
SPILLWAY_INLINE void load_tile(const void* from) {
  asm volatile("tileloadd (%0,%1), %%tmm%c2" ::"r"(from), "r"(int64_t{64}), "i"(kTile) : "memory");
}

// For what should not displace the rest of the first cache.
template <int kTile>
SPILLWAY_INLINE void stream_tile(const void* from) {
  asm volatile("tileloaddt1 (%0,%1), %%tmm%c2" ::"r"(from), "r"(int64_t{64}), "i"(kTile) : "memory");
}

template <int kTile>
SPILLWAY_INLINE void store_tile(void* to) {
  asm volatile("tilestored %%tmm%c2, (%0,%1)" ::"r"(to), "r"(int64_t{64}), "i"(kTile) : "memory");
}

template <int kSums, int kWeights, int kTokens>
SPILLWAY_INLINE void add_product() {
  asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(kSums), "i"(kWeights), "i"(kTokens));
}

SPILLWAY_INLINE Words to_bf16(Floats first, Floats second) {
  return Words(_mm512_cvtne2ps_pbh(second, first));
}

void pack_band(const float* const* tokens, int columns, BandGroup* to) {
  for (int k = 0; k < columns; k += kGroup, ++to) {
    Floats square[kBandTokens];
    SPILLWAY_UNROLL
    for (int t = 0; t < kBandTokens; ++t) {
      square[t] = Floats(to_bf16(load<Floats>(tokens[t] + k), load<Floats>(tokens[t] + k + kLanes)));
    }
    transpose(square);
    SPILLWAY_UNROLL
    for (int i = 0; i < kLanes; ++i) store(to->values[i], square[i]);
  }
}

// One chunk of kTileRows weight rows in bfloat16.
using Slab = Words[kChunk / kGroup][kTileRows];

template <class F>
SPILLWAY_INLINE void decode_row(RowReader<F>& reader, int column, Slab& slab, int row) {
  constexpr int kSpan = Decoder<F>::kSpan;
  const uint8_t* chunk = reader.chunk(column);
  auto scales = reader.scales(chunk, column);
  asm("" : "+m"(scales));  // broadcasts from memory need no shuffle
  const auto weights_of = [&](Floats codes, int span) {
    return codes * scales.scale[span / 8][span % 8] + scales.offset[span / 8][span % 8];
  };
  if constexpr (F::kCodeBits == 4 && kSpan == kGroup) {
    // Codes select from a table of the 16 possible weights of each of two groups.
    const Floats all = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    const Words second_table = (span_of_lanes<16>(0) & 1) * 0x10101010;
    const __m512i zero = {};
    __m512i paired[kChunkVectors];
    SPILLWAY_UNROLL
    for (int v = 0; v < kChunkVectors; ++v) paired[v] = __m512i(Decoder<F>::codes(chunk, v) | second_table);
    SPILLWAY_UNROLL
    for (int i = 0; i < 4; ++i) {
      const int v = i / 2 * 2, group = first_paired_group(v) + i % 2 * 4;
      const __m512i codes =
          _mm512_permutex2var_epi64(paired[v], __m512i{0, 2, 1, 3, 8, 10, 9, 11} + i % 2 * 4, paired[v + 1]);
      const auto table = __m512i(to_bf16(weights_of(all, group), weights_of(all, group + 2)));
      slab[group][row] = Words(_mm512_permutexvar_epi16(_mm512_unpacklo_epi8(codes, zero), table));
      slab[group + 2][row] = Words(_mm512_permutexvar_epi16(_mm512_unpackhi_epi8(codes, zero), table));
    }
  } else {
    alignas(64) uint8_t codes[kChunk];
    SPILLWAY_UNROLL
    for (int v = 0; v < kChunkVectors; ++v) store(codes + v * kVectorBytes, Decoder<F>::codes(chunk, v));
    asm("" : "+m"(codes));
    const auto half_of = [&](int half) {
      const int span = half * 16 / kSpan;
      return weights_of(_mm512_cvtepi32_ps(__m512i(widen_u8(codes + place_of<kSpan>(span, half % 2)))), span);
    };
    SPILLWAY_UNROLL
    for (int group = 0; group < kChunk / kGroup; ++group) {
      slab[group][row] = to_bf16(half_of(2 * group), half_of(2 * group + 1));
    }
  }
}

// Decodes a matrix slab by slab: along each panel of kTileRows rows, then down. It does so a few rows at a
// time, so that the vector units, the tile unit and memory all work at once.
class SlabReader {
 public:
  explicit SlabReader(const Matrix& weights) : weights_(weights), rows_(weights) {
    visit(weights.format, [&]<class F>(F) {
      if constexpr (F::kCodeBits > 0) decode_ = &SlabReader::decode<F>;
    });
  }

  void decode_rows(int count) {
    if (row_ < kTileRows && panel_ < weights_.rows) (this->*decode_)(std::min(row_ + count, kTileRows));
  }

  // Completes a slab, which lasts until the next call.
  const Slab& take() {
    decode_rows(kTileRows);
    row_ = 0;
    if ((column_ += kChunk) >= weights_.columns) {
      column_ = 0, panel_ += kTileRows;
      ahead_row_ = panel_ + kTileRows, ahead_byte_ = 0;
    }
    filling_ ^= 1;
    return slabs_[filling_ ^ 1];
  }

 private:
  template <class F>
  void decode(int end) {
    for (int row = std::exchange(row_, end); row < end; ++row) {
      // The next panel is fetched at the same pace, but in the order of its addresses.
      prefetch<Cache::second>(rows_[ahead_row_] + ahead_byte_, kChunkBytes<F>);
      if ((ahead_byte_ += kChunkBytes<F>) >= rows_.bytes) ahead_byte_ = 0, ++ahead_row_;
      // Rows past the last repeat it.
      RowReader<F> reader(weights_, std::min(panel_ + row, weights_.rows - 1));
      decode_row<F>(reader, column_, slabs_[filling_], row);
    }
  }

  Slab slabs_[2];
  const Matrix weights_;
  const RowAddresses rows_;
  void (SlabReader::*decode_)(int end) = nullptr;
  int filling_ = 0, panel_ = 0, column_ = 0, row_ = 0;
  int64_t ahead_row_ = kTileRows, ahead_byte_ = 0;
};

// The products of a panel and a band: [weight row / 16][weight row % 16], with a lane for each token.
using BandSums = Floats[2][kLanes];

// Tiles 0 to 3 hold the sums of two bands, 4 and 5 the weights, and 6 and 7 the tokens.
void multiply_panel(SlabReader& reader, int columns, const BandGroup* tokens, int bands, BandSums* sums) {
  const int64_t band_groups = columns / kGroup;
  const bool in_turns = bands > 2;  // otherwise the sums stay in their tiles
  for (int column = 0; column < columns; column += kChunk) {
    const Slab& slab = reader.take();
    const int groups = std::min(kChunk, columns - column) / kGroup;
    const int pace = ceil_div(kTileRows, groups * ceil_div(bands, 2));
    for (int band = 0; band < bands; band += 2) {
      if (column == 0) {
        zero_tile<0>(), zero_tile<1>(), zero_tile<2>(), zero_tile<3>();
      } else if (in_turns) {
        load_tile<0>(sums[band][0]), load_tile<1>(sums[band][1]);
        load_tile<2>(sums[band + 1][0]), load_tile<3>(sums[band + 1][1]);
      }
      const BandGroup* x = tokens + band * band_groups + column / kGroup;
      for (int group = 0; group < groups; ++group) {
        stream_tile<6>(x + group);
        load_tile<4>(slab[group]), add_product<0, 4, 6>();
        load_tile<5>(slab[group] + kLanes), add_product<1, 5, 6>();
        if (band + 1 < bands) {
          stream_tile<7>(x + band_groups + group);
          add_product<2, 4, 7>(), add_product<3, 5, 7>();
        }
        reader.decode_rows(pace);
      }
      if (in_turns || column + kChunk >= columns) {
        store_tile<0>(sums[band][0]), store_tile<1>(sums[band][1]);
        store_tile<2>(sums[band + 1][0]), store_tile<3>(sums[band + 1][1]);
      }
    }
  }
}

void multiply_bands(const Matrix& weights, const BandGroup* tokens, Products out) {
  SlabReader reader(weights);
  BandSums sums[kBlockTokens / kBandTokens];
  const int bands = ceil_div(out.tokens, kBandTokens);
  configure_tiles();
  for (int first = 0; first < weights.rows; first += kTileRows) {
    multiply_panel(reader, weights.columns, tokens, bands, sums);
    for (int i = 0; i < 2 * bands; ++i) {
      auto& square = sums[i / 2][i % 2];
      transpose(square);
      for (int t = i / 2 * kBandTokens; t < std::min(out.tokens, (i / 2 + 1) * kBandTokens); ++t) {
        store(out.sums + t * out.stride + first + i % 2 * kLanes, square[t % kBandTokens]);
      }
    }
  }
  release_tiles();
}

}  // namespace
}  // namespace spillway::cpu

SPILLWAY_END_TARGET

spillway::cpu::Kernels spillway::cpu::amx_kernels() {
  Kernels set = kAvx512Kernels;
  set.name = "amx";
  set.pack_band = pack_band;
  set.multiply_bands = multiply_bands;
  return set;
}
