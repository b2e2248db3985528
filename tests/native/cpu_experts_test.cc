// The division of expert work among more threads than a test machine has.
#include <cstdio>
#include <random>
#include <vector>

#include "base/error.h"
#include "cpu/experts.h"
#include "cpu/kernels.h"

namespace spillway::cpu {
namespace {

// Runs the parts of a loop one after another, last first.
struct FakePool final : Parallel {
  explicit FakePool(int size) : size_(size) {}
  int threads() const override { return size_; }

  void run(int64_t count, Task task, const void* state) override {
    loops.push_back(count);
    while (count > 0) task(state, --count);
  }

  std::vector<int64_t> loops;

 private:
  int size_;
};

constexpr int kExperts = 3, kWidth = 2080, kInner = 736, kRows = 40, kRoutes = kRows * kExperts;
constexpr float kUntouched = -12345;

struct Fixture {
  Fixture() : input(kRows * kWidth) {
    std::mt19937 random(0);
    for (float& value : input) value = std::normal_distribution<float>()(random);
    for (Projection projection : {kGate, kUp, kDown}) {
      const int rows = projection == kDown ? kWidth : kInner, columns = kWidth + kInner - rows;
      const int64_t stride = row_bytes(Format::Q4_0, columns);
      std::vector<uint8_t>& bytes = codes[projection];
      bytes.resize(kExperts * rows * stride);
      // The second byte of a block keeps its scale near 0.005.
      for (size_t i = 0; i < bytes.size(); ++i) bytes[i] = i % blocks::Q4_0::kBytes == 1 ? 0x1d : random();
      layer.banks[projection] = {{Format::Q4_0, rows, columns}, {{bytes.data(), rows * stride}}};
    }
  }

  // Expert e takes its route of each of the first `tokens[e]` rows. Gives the inner, then the outer values.
  std::vector<float> run(const std::vector<int>& tokens, int inner_count, int outer_count, FakePool& pool,
                         Precision precision = {}) const {
    std::vector<int> routes[kExperts];
    std::vector<ExpertTask> tasks;
    for (int expert = 0; expert < std::ssize(tokens); ++expert) {
      for (int row = 0; row < tokens[expert]; ++row) routes[expert].push_back(row * kExperts + expert);
      tasks.push_back({expert, layer.weights_of(expert), routes[expert]});
    }
    std::vector<float> values(kRoutes * (kInner + kWidth), kUntouched);
    expand(layer, tasks, input.data(), kRows, inner_count, values.data(), precision, pool);
    contract(layer, tasks, values.data(), outer_count, &values[kRoutes * kInner], precision, pool);
    return values;
  }

  ExpertLayer layer{kExperts, {kExperts}, {Activation::Kind::silu}};
  std::vector<uint8_t> codes[kProjections];
  std::vector<float> input;
};

void threads_do_not_change_results(const Fixture& fixture) {
  for (const std::vector<int>& tokens : {std::vector{1}, {1, 1, 1}, {2, 0, 3}, {kRows, 1, 5}}) {
    FakePool alone(1);
    const std::vector<float> expected = fixture.run(tokens, kInner, kWidth, alone);
    for (int threads : {2, 3, 14, 200}) {
      FakePool pool(threads);
      require(fixture.run(tokens, kInner, kWidth, pool) == expected, threads, " threads change the result");
    }
  }
}

void a_miss_is_one_even_loop_for_each_projection(const Fixture& fixture) {
  FakePool pool(14);
  fixture.run({1, 1}, kInner, kWidth, pool);
  require(pool.loops.size() == 2, "there were ", pool.loops.size(), " loops");
  for (int64_t parts : pool.loops) require(parts % 14 == 0, "14 threads got ", parts, " parts");
}

void only_the_first_outputs_of_the_given_routes_are_written(const Fixture& fixture) {
  FakePool pool(14);
  const std::vector<int> tokens = {1, 0, 9};
  const std::vector<float> whole = fixture.run(tokens, kInner, kWidth, pool);
  for (int count : {0, 16, 400}) {
    const std::vector<float> inner = fixture.run(tokens, count, 0, pool);
    const std::vector<float> outer = fixture.run(tokens, kInner, count, pool);
    for (int route = 0; route < kRoutes; ++route) {
      const int written = route / kExperts < tokens[route % kExperts] ? count : 0;
      const auto check = [&](const std::vector<float>& values, int first, int size) {
        for (int j = 0; j < size; ++j) {
          require(values[first + j] == (j < written ? whole[first + j] : kUntouched), "route ", route,
                  ", output ", j);
          require(j >= written || values[first + j] != kUntouched, "route ", route, " lacks output ", j);
        }
      };
      check(inner, route * kInner, kInner);
      check(outer, kRoutes * kInner + route * kWidth, kWidth);
    }
  }
}

double relative_error(const Fixture& fixture, int tokens) {
  FakePool pool(3);
  const std::vector<float> exact =
      fixture.run({tokens}, kInner, kWidth, pool, {.quantize_activations = false});
  const std::vector<float> values = fixture.run({tokens}, kInner, kWidth, pool);
  double error = 0, whole = 0;
  for (size_t i = kRoutes * kInner; i < exact.size(); ++i) {
    error += std::pow(values[i] - exact[i], 2);
    if (exact[i] != kUntouched) whole += std::pow(exact[i], 2);
  }
  return std::sqrt(error / whole);
}

void quantization_survives_outliers(Fixture fixture) {
  for (size_t i = 0; i < fixture.input.size(); i += 80) fixture.input[i] *= 30;
  for (int tokens : {1, 2, 3, 4, kRows}) {
    const double error = relative_error(fixture, tokens);
    require(error < (tokens >= kLeastBandTokens && kernels().multiply_bands ? 8e-3 : 2e-4), tokens,
            " tokens are off by ", error);
  }
}

}  // namespace
}  // namespace spillway::cpu

int main() try {
  using namespace spillway::cpu;
  const Fixture fixture;
  threads_do_not_change_results(fixture);
  a_miss_is_one_even_loop_for_each_projection(fixture);
  only_the_first_outputs_of_the_given_routes_are_written(fixture);
  quantization_survives_outliers(fixture);
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
