#include "cpu/layer.h"

#include <numeric>

#include "cpu/kernels.h"
#include "cpu/staging.h"

namespace spillway::cpu {
namespace {

bool outranks(float a, float b) { return a > b || (std::isnan(b) && !std::isnan(a)); }

// The `count` best of the `candidates`, in order. Each has its score as its weight.
void choose_best(const float* scores, std::span<const int> candidates, int count, Route* best) {
  int seen = 0;
  for (const int candidate : candidates) {
    int place = std::min(seen++, count);
    for (; place > 0 && outranks(scores[candidate], best[place - 1].weight); --place) {
      if (place < count) best[place] = best[place - 1];
    }
    if (place < count) best[place] = {candidate, scores[candidate]};
  }
}

// Lists the experts that a row may use, in order.
std::span<const int> open_experts(const ExpertLayer& layer, const float* scores, int (&ids)[kMaxExperts]) {
  const Routing& rule = layer.routing;
  const std::span all(ids, layer.experts);
  std::iota(all.begin(), all.end(), 0);
  if (rule.groups == 1) return all;

  const int size = layer.experts / rule.groups;
  float group_scores[kMaxExpertGroups];
  for (int group = 0; group < rule.groups; ++group) {
    Route two[2];
    choose_best(scores, all.subspan(group * size, size), 2, two);
    group_scores[group] = two[0].weight + two[1].weight;
  }
  Route groups[kMaxExpertGroups];
  choose_best(group_scores, all.first(rule.groups), rule.open_groups, groups);
  const std::span open(groups, rule.open_groups);
  const auto closed = std::ranges::remove_if(
      all, [&](int expert) { return std::ranges::find(open, expert / size, &Route::expert) == open.end(); });
  return all.first(all.size() - closed.size());
}

void mix_sparsely(std::span<const float> scores, std::span<Route> routes) {
  for (Route& route : routes) {
    float total = 1;
    for (int expert = 0; expert < std::ssize(scores); ++expert) {
      if (expert != route.expert && expert != routes[0].expert)
        total += rival_weight(scores[expert], route.weight);
    }
    route.weight = 1 / total;
  }
}

void route_row(const ExpertLayer& layer, const float* scores, const float* mixing, std::span<Route> routes) {
  const Routing& rule = layer.routing;
  int ids[kMaxExperts];
  choose_best(scores, open_experts(layer, scores, ids), rule.top_k, routes.data());
  if (rule.sparse_mixer) return mix_sparsely({scores, size_t(layer.experts)}, routes);
  const float best = routes[0].weight;
  float total = 1;
  // Normalizing with no epsilon cancels the softmax's denominator, and with it the experts left out.
  if (!mixing && !(rule.normalize && rule.epsilon == 0)) {
    total = 0;
    for (int expert = 0; expert < layer.experts; ++expert) total += std::exp(scores[expert] - best);
  }
  float sum = 0;
  for (Route& route : routes) {
    route.weight = mixing ? mixing[route.expert] : std::exp(route.weight - best) / total;
    sum += route.weight;
  }
  sum += rule.epsilon;
  for (Route& route : routes) {
    if (rule.normalize) route.weight = sum == 0 ? 0 : route.weight / sum;
    route.weight *= rule.scale;
  }
}

// The routes of one wave, sorted into a task for each expert that has any.
class Assignment {
 public:
  std::span<const ExpertTask> assign(const ExpertLayer& layer, const Route* routes, int count) {
    starts_.assign(layer.experts + 1, 0);
    for (int r = 0; r < count; ++r) ++starts_[routes[r].expert];
    std::partial_sum(starts_.begin(), starts_.end(), starts_.begin());
    sorted_.resize(count);
    for (int r = count - 1; r >= 0; --r) sorted_[--starts_[routes[r].expert]] = r;
    tasks_.clear();
    for (int expert = 0; expert < layer.experts; ++expert) {
      const std::span own(sorted_.data() + starts_[expert], sorted_.data() + starts_[expert + 1]);
      if (!own.empty()) tasks_.push_back({expert, layer.weights_of(expert), own});
    }
    return tasks_;
  }

 private:
  std::vector<int> starts_, sorted_;
  std::vector<ExpertTask> tasks_;
};

}  // namespace

void route(const ExpertLayer& layer, const ExpertCall& call, Route* routes, Parallel& parallel) {
  const size_t top_k = layer.routing.top_k;
  const Kernels& isa = kernels();
  for_each_row(parallel, call.rows, 32 * layer.experts, [&](int64_t row) {
    float scores[kMaxExperts], mixing[kMaxExperts];
    const auto read_row = [&](const void* matrix, float* to) {
      const int64_t start = row * layer.experts * size_of(call.score_type);
      to_float(static_cast<const uint8_t*>(matrix) + start, call.score_type, layer.experts, to);
    };
    read_row(call.scores, scores);
    if (call.mixing) read_row(call.mixing, mixing);
    if (layer.routing.sigmoid) {
      isa.activate({Activation::Kind::sigmoid}, scores, nullptr, layer.experts, mixing);
      for (int i = 0; i < layer.experts; ++i)
        scores[i] = mixing[i] + (call.choice_bias ? call.choice_bias[i] : 0);
    }
    const bool has_mixing = call.mixing || layer.routing.sigmoid;
    route_row(layer, scores, has_mixing ? mixing : nullptr, {routes + row * top_k, top_k});
  });
}

void run_layer(const ExpertLayer& layer, const Route* routes, const void* input, void* output, DType type,
               int rows, Precision precision, Parallel& parallel) {
  thread_local FloatBuffer inputs, inners, outers;
  thread_local Assignment assignment;
  const Kernels& isa = kernels();
  const int64_t top_k = layer.routing.top_k;
  const int width = layer.width();
  const int64_t waves = ceil_div(int64_t{rows}, wave_rows(width + top_k * (layer.inner() + width)));
  for (int64_t wave = 0; wave < waves; ++wave) {
    const int64_t first = rows * wave / waves;
    const auto count = static_cast<int>(rows * (wave + 1) / waves - first);
    const Route* wave_routes = routes + first * top_k;
    const auto tasks = assignment.assign(layer, wave_routes, static_cast<int>(count * top_k));
    float* inner = inners.take(count * top_k * layer.inner());
    float* outer = outers.take(count * top_k * width);
    expand(layer, tasks, inputs.view(input, type, first, count, width, parallel), count, layer.inner(), inner,
           precision, parallel);
    contract(layer, tasks, inner, width, outer, precision, parallel);
    for_each_row(parallel, count, top_k * width, [&](int64_t row) {
      // The sum builds up in the place of the row's first route.
      const Route* own = wave_routes + row * top_k;
      float* sum = outer + row * top_k * width;
      for (int j = 0; j < width; ++j) sum[j] *= own[0].weight;
      for (int rank = 1; rank < top_k; ++rank)
        isa.add_scaled(sum + rank * width, own[rank].weight, width, sum);
      from_float(sum, width, type, static_cast<uint8_t*>(output) + (first + row) * width * size_of(type));
    });
  }
}

}  // namespace spillway::cpu
