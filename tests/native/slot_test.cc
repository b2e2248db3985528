// A slot filled by its strips, less what the CPU's rows spare, must hold all the other rows.
#include "formats/slot.h"

#include <cstdio>
#include <random>
#include <vector>

#include "base/error.h"

namespace spillway {
namespace {

using Int4 = blocks::INT4_SM80;
constexpr int kExperts = 2, kSide = 128, kBlocks = kSide / kGroup;

struct Fixture {
  // `up_first` and `step` are those of the up projection.
  Fixture(int up_first, int step) {
    for (Projection projection : {kGate, kUp, kDown}) {
      Bank& bank = layer.banks[projection];
      const bool fused = up_first > 0 && projection != kDown;
      if (fused && projection == kUp) {
        (bank = layer.banks[kGate]).first = up_first;
        continue;
      }
      const int rows = fused ? 2 * kSide : kSide;
      bank = {{Format::INT4_SM80,
               kSide,
               kSide,
               0,
               fused ? step : 1,
               {DType::e8m0, Scaling::Zeros::packed, kSide / 16, 1, 0, kBlocks, 4 * kBlocks}},
              {plane(rows * kSide / 2), plane(rows * kBlocks), plane(rows * kBlocks / 2)}};
    }
  }

  Plane plane(int64_t expert_bytes) {
    std::vector<uint8_t>& bytes = tensors.emplace_back(kExperts * expert_bytes);
    for (uint8_t& byte : bytes) byte = 1 + random() % 200;
    return {bytes.data(), expert_bytes};
  }

  ExpertLayer layer{kExperts};
  std::vector<std::vector<uint8_t>> tensors;
  std::mt19937 random{0};
};

void rows_after_the_cpus_are_whole(const ExpertLayer& layer, int done) {
  const SlotLayout layout(layer);
  std::vector<uint8_t> slot(layout.bytes);
  int64_t total = 0;
  for (const Strip& strip : layout) {
    const uint8_t* from = layer.banks[strip.projection].planes[strip.part].of(1) + strip.start;
    const int64_t spared = strip.spared(done, kSide);
    require(strip.offset % 16 == 0 && strip.offset + strip.bytes <= layout.bytes, "a strip is out of place");
    require(strip.part != kCodes || spared * kSide == strip.bytes * done,
            "codes are not spared in proportion");
    std::copy(from + spared, from + strip.bytes, slot.data() + strip.offset + spared);
    total += strip.bytes;
  }
  require(total == layer.expert_bytes(), "the strips have ", total, " of ", layer.expert_bytes(), " bytes");
  for (Projection projection : {kGate, kUp, kDown}) {
    const Matrix original = layer.matrix(projection, layer.weights_of(1));
    const Matrix copy = layer.matrix(projection, layout.weights_in(slot.data()));
    for (int at = done * kSide; at < kSide * kSide; ++at) {
      const auto weight = [&](const Matrix& matrix) {
        return matrix.group<Int4>(at / kSide, at % kSide / kGroup)[at % kGroup];
      };
      require(weight(copy) == weight(original), "row ", at / kSide, " differs after ", done, " were spared");
    }
  }
}

}  // namespace
}  // namespace spillway

int main() try {
  using namespace spillway;
  for (const auto& [up_first, step] : {std::pair{0, 1}, {1, 2}, {kSide, 1}}) {
    for (int done : {0, 48, kSide}) rows_after_the_cpus_are_whole(Fixture(up_first, step).layer, done);
  }
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
