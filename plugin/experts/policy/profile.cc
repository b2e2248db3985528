#include "experts/policy/profile.h"

#include <algorithm>
#include <bit>

#include "base/error.h"
#include "base/os.h"

namespace spillway::offload {
namespace {

static_assert(std::endian::native == std::endian::little);

constexpr uint32_t kMagic = 0x50525453, kVersion = 1;

struct Header {
  uint32_t magic, version, layers, experts, total_pairs, ranked_pairs;
};

struct Pair {
  uint16_t layer, expert;
};

std::vector<ExpertId> read_ranking(const os::File& file, std::span<const LayerSize> layers) {
  Header header;
  require(file.size() >= int64_t{sizeof header}, "it has only ", file.size(), " bytes");
  file.read(0, sizeof header, &header);
  require(header.magic == kMagic, "it is not an expert profile");
  require(header.version == kVersion, "its version is ", header.version, ", and only ", kVersion,
          " is known");
  const size_t experts = std::ranges::max(layers, {}, &LayerSize::experts).experts;
  require(header.layers == layers.size() && header.experts == experts, "it is for ", header.layers,
          " layers of ", header.experts, " experts, but the model has ", layers.size(), " of ", experts);
  require(header.ranked_pairs <= header.total_pairs && header.total_pairs <= layers.size() * experts,
          "it ranks ", header.ranked_pairs, " of ", header.total_pairs, " experts, but the model has ",
          layers.size() * experts);

  std::vector<Pair> pairs(header.ranked_pairs);
  const int64_t bytes = std::span(pairs).size_bytes();
  require(file.size() == int64_t{sizeof header} + bytes, "it has ", file.size(),
          " bytes, but its header implies ", sizeof header + bytes);
  file.read(sizeof header, bytes, pairs.data());

  std::vector<bool> seen(layers.size() * experts);
  std::vector<ExpertId> ranking;
  for (const auto [layer, expert] : pairs) {
    require(layer < layers.size() && expert < layers[layer].experts, "it ranks expert ", expert, " of layer ",
            layer, ", which the model lacks");
    require(!seen[layer * experts + expert], "it ranks expert ", expert, " of layer ", layer, " twice");
    seen[layer * experts + expert] = true;
    ranking.push_back({layer, expert});
  }
  return ranking;
}

}  // namespace

std::vector<ExpertId> read_profile(const std::string& path, std::span<const LayerSize> layers) {
  try {
    return read_ranking(os::File(path), layers);
  } catch (const Error& error) {
    fail("session.moe.offload.popularity_file ", path, " cannot be used: ", error.what());
  }
}

}  // namespace spillway::offload
