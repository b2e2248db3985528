// Divides the projections of a list of experts among threads. The arithmetic is in kernels.h.
#include "cpu/experts.h"

#include <vector>

#include "base/variants.h"
#include "cpu/kernels.h"
#include "cpu/split.h"

namespace spillway::cpu {
namespace {

constexpr int kBlockSums = kBlockTokens * kTileRows;  // of one kernel call

// Kept by each calling thread, so that the steady state allocates nothing.
struct Workspace {
  std::vector<int> slot_of_row, row_of_slot;  // the input rows in use each have a slot in `chunks`
  std::vector<Int16Chunk> chunks;

  struct Band {
    const ExpertTask* task;
    int first_route;
  };
  std::vector<Band> bands;
  std::vector<int64_t> first_band;  // by task
  std::vector<BandGroup> band_groups;
};

// For each route r, output[r * bank.rows + j] = activation(first(x), up(x)) for j in [0, count), where x is
// input row r / routes_per_row.
struct Job {
  const ExpertLayer& layer;
  std::span<const ExpertTask> tasks;
  Projection first;
  bool gated;
  Activation activation;
  const float* input;
  int routes_per_row, count;
  float* output;
  Precision precision;

  const Kernels& isa = kernels();
  const int columns = layer.banks[first].columns;
  const int64_t row_chunks = ceil_div(columns, kChunk);

  bool approximates(Projection projection) const {
    return precision.quantize_activations && precision.round_weights == DType::f32 &&
           code_bits(layer.banks[projection].format) > 0;
  }

  // Where a projection approximates, a task's activations are either bands or int16.
  bool takes_bands(const ExpertTask& task) const {
    return isa.multiply_bands && std::ssize(task.routes) >= kLeastBandTokens;
  }

  const float* input_of(int route) const { return input + int64_t{route / routes_per_row} * columns; }

  void pack_bands(Workspace& space, Parallel& parallel) const {
    space.bands.clear();
    space.first_band.clear();
    for (const ExpertTask& task : tasks) {
      space.first_band.push_back(std::ssize(space.bands));
      if (!takes_bands(task)) continue;
      for (int r = 0; r < std::ssize(task.routes); r += kBandTokens) space.bands.push_back({&task, r});
    }
    const int64_t bands = std::ssize(space.bands), groups = columns / kGroup;
    if (std::ssize(space.band_groups) < bands * groups) space.band_groups.resize(bands * groups);
    for_each_row(parallel, bands, int64_t{kBandTokens} * columns, [&](int64_t band) {
      const auto routes = space.bands[band].task->routes.subspan(space.bands[band].first_route);
      const float* tokens[kBandTokens];
      for (size_t t = 0; t < kBandTokens; ++t) tokens[t] = input_of(routes[std::min(t, routes.size() - 1)]);
      isa.pack_band(tokens, columns, &space.band_groups[band * groups]);
    });
  }

  void quantize(int rows, Workspace& space, Parallel& parallel) const {
    space.slot_of_row.assign(rows, -1);
    space.row_of_slot.clear();
    for (const ExpertTask& task : tasks) {
      if (takes_bands(task)) continue;
      for (int route : task.routes) {
        const int row = route / routes_per_row;
        if (space.slot_of_row[row] >= 0) continue;
        space.slot_of_row[row] = static_cast<int>(space.row_of_slot.size());
        space.row_of_slot.push_back(row);
      }
    }
    const int64_t slots = std::ssize(space.row_of_slot);
    if (std::ssize(space.chunks) < slots * row_chunks) space.chunks.resize(slots * row_chunks);
    for_each_row(parallel, slots, 2 * columns, [&](int64_t slot) {
      isa.quantize(input + int64_t{space.row_of_slot[slot]} * columns, columns,
                   &space.chunks[slot * row_chunks]);
    });
  }

  // Weight rows [begin, begin + rows) of one projection against `routes`, with the factor and the bias.
  void multiply(const ExpertTask& task, Projection projection, int begin, int rows, const int* routes,
                const Workspace& space, Products out) const {
    const Bank& bank = layer.banks[projection];
    Matrix weights = layer.matrix(projection, task.weights);
    weights.first = bank.tensor_row(begin), weights.rows = rows;
    if (!approximates(projection)) {
      const float* tokens[kBlockTokens];
      for (int t = 0; t < out.tokens; ++t) tokens[t] = input_of(routes[t]);
      isa.multiply_float(weights, precision.round_weights, tokens, out);
    } else if (takes_bands(task)) {
      const int64_t band =
          space.first_band[&task - tasks.data()] + (routes - task.routes.data()) / kBandTokens;
      isa.multiply_bands(weights, &space.band_groups[band * (columns / kGroup)], out);
    } else {
      const Int16Chunk* tokens[kBlockTokens];
      for (int t = 0; t < out.tokens; ++t)
        tokens[t] = &space.chunks[space.slot_of_row[routes[t] / routes_per_row] * row_chunks];
      isa.multiply_int16(weights, tokens, out);
    }
    if (!bank.bias.data && !bank.factor.data) return;
    const float factor = bank.factor_of(task.expert);
    for (int j = 0; j < rows; ++j) {
      const float bias = bank.bias_of(task.expert, begin + j);
      for (int t = 0; t < out.tokens; ++t)
        out.sums[t * out.stride + j] = factor * out.sums[t * out.stride + j] + bias;
    }
  }

  // Outputs [begin, end) of all the routes of one task.
  void compute(const ExpertTask& task, int begin, int end, const Workspace& space) const {
    alignas(64) float sums[kBlockSums], up[kBlockSums];
    const int64_t total = std::ssize(task.routes), blocks = ceil_div(total, kBlockTokens);
    // Blocks are about equal, and start where bands do.
    const auto start_of = [&](int64_t block) {
      return std::min(total, ceil_div(total, kBandTokens) * block / blocks * kBandTokens);
    };
    for (int64_t block = 0; block < blocks; ++block) {
      const int* routes = &task.routes[start_of(block)];
      const auto tokens = static_cast<int>(start_of(block + 1) - start_of(block));
      const int stride = kBlockTokens / tokens * kTileRows;
      for (int row = begin; row < end; row += stride) {
        const int rows = std::min(stride, end - row);
        multiply(task, first, row, rows, routes, space, {sums, stride, tokens});
        if (gated) multiply(task, kUp, row, rows, routes, space, {up, stride, tokens});
        for (int t = 0; t < tokens; ++t) {
          isa.activate(activation, sums + t * stride, gated ? up + t * stride : nullptr, rows,
                       output + int64_t{routes[t]} * layer.banks[first].rows + row);
        }
      }
    }
  }

  // The time that a weight takes, roughly: fetching and decoding it is worth several tokens.
  int64_t cost(const ExpertTask& task) const {
    const int64_t tokens = std::ssize(task.routes);
    if (approximates(first) && takes_bands(task)) return 12 + tokens / 2;
    return tokens == 0 ? 0 : 8 + tokens;
  }

  void run(int rows, Parallel& parallel) const {
    int64_t total_cost = 0;
    int step = 1;  // weight rows that stay together
    for (const ExpertTask& task : tasks) {
      total_cost += cost(task);
      if (task.routes.size() >= kTileTokens) step = kTileRows;
    }
    if (total_cost == 0 || count == 0) return;
    note_variant(isa.name);
    for (const ExpertTask& task : tasks)
      note_variant(!approximates(first) ? "floats" : takes_bands(task) ? "bands" : "int16");

    thread_local Workspace callers_space;
    Workspace& space = callers_space;
    if (approximates(first) || (gated && approximates(kUp))) {
      pack_bands(space, parallel);
      quantize(rows, space, parallel);
    }

    // The steps of all tasks form one line, each as long as its cost, and a part takes those that start in
    // its share of the line.
    const int64_t steps = ceil_div(count, step), length = steps * total_cost;
    split(parallel, total_cost * count * columns / (gated ? 4 : 8), [&](int64_t part, int64_t parts) {
      int64_t from = length * part / parts, to = length * (part + 1) / parts;
      for (const ExpertTask& task : tasks) {
        const int64_t each = cost(task);
        if (each > 0 && to > 0 && from < steps * each) {
          const auto row_at = [&](int64_t place) {
            return static_cast<int>(std::clamp<int64_t>(ceil_div(place, each) * step, 0, count));
          };
          compute(task, row_at(from), row_at(to), space);
        }
        from -= steps * each, to -= steps * each;
      }
    });
  }
};

}  // namespace

void expand(const ExpertLayer& layer, std::span<const ExpertTask> tasks, const float* input, int rows,
            int count, float* inner, Precision precision, Parallel& parallel) {
  Job{layer, tasks, kGate,    layer.gated(), layer.activation, input, layer.routing.top_k,
      count, inner, precision}
      .run(rows, parallel);
}

void contract(const ExpertLayer& layer, std::span<const ExpertTask> tasks, const float* inner, int count,
              float* outer, Precision precision, Parallel& parallel) {
  int rows = 0;
  for (const ExpertTask& task : tasks) {
    for (int route : task.routes) rows = std::max(rows, route + 1);
  }
  Job{layer, tasks, kDown, false, {}, inner, 1, count, outer, precision}.run(rows, parallel);
}

}  // namespace spillway::cpu
