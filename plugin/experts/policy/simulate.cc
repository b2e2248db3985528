#include "experts/policy/simulate.h"

#include <filesystem>

#include "base/error.h"
#include "experts/policy/cache.h"
#include "experts/policy/split.h"

namespace spillway::offload {

Traffic simulate(std::span<const LayerSize> layers, const Options& options, const Plan& plan,
                 std::span<const uint16_t> routes) {
  std::vector<ExpertId> ranking;
  if (!options.popularity_file.empty())
    ranking = read_profile(std::filesystem::path(options.source_root) / options.popularity_file, layers);
  ExpertCache cache(layers, plan, ranking);

  // As in Offloader: a swap chosen at the end of a step is copied during the next, and serves the one after.
  std::vector<ExpertCache::Swap> chosen, copied;
  Traffic traffic;
  while (!routes.empty()) {
    for (const ExpertCache::Swap& swap : copied) cache.finish_swap(swap);
    traffic.promotions += copied.size();
    copied = std::exchange(chosen, {});
    for (int layer = 0; layer < std::ssize(layers); ++layer) {
      const LayerSize& size = layers[layer];
      require(std::ssize(routes) >= size.top_k, "the routes end within a token");
      for (const int expert : routes.first(size.top_k)) {
        require(expert < size.experts, "a route names expert ", expert, ", but there are ", size.experts);
        const int entry = cache.entry(layer, expert);
        ++(cache.slot(entry) == ExpertCache::kAbsent ? traffic.misses : traffic.hits);
        cache.use(entry);
      }
      routes = routes.subspan(size.top_k);
    }
    cache.advance(1);
    chosen = cache.begin_swaps(kUsualLinkRate, options.adaptive);
  }
  return traffic;
}

}  // namespace spillway::offload
