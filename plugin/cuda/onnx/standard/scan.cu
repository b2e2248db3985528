// A team scans one tile of a line. Where a line has several, their totals are taken and scanned first.
#include "cuda/onnx/standard/elements.cuh"
#include "cuda/onnx/standard/scan.h"

namespace spillway::cuda {
namespace {

constexpr int kRun = 8;

struct Tiles {
  const void* input;
  void* output;
  DType type, output_type;
  int bytes;  // of an element of the input
  bool exclusive;
  Team team;
  Divisor tiles;      // of a line
  const void* bases;  // [lines, tiles]: the sums before each tile; or null
  void* totals;       // [lines, tiles], to be written instead of the output; or null
  Walk lines, along;
};

template <class C>
__global__ void __launch_bounds__(Team::kThreads) scan_kernel(const __grid_constant__ Tiles p) {
  __shared__ C sums[Team::kThreads];
  const int member = p.team.member();
  const int64_t line = p.team.line(p.tiles.quotient(blockIdx.x)), tile = p.tiles.remainder(blockIdx.x);
  const int64_t start = p.lines.locate(line).a, slot = line * p.tiles.value + tile;
  const Run<kRun> run(p.along, (tile * p.team.size() + member) * kRun);
  const int count = line < p.lines.count && run.position < p.along.count ? run.count : 0;
  await_previous();

  C values[kRun] = {}, total = 0;
  if (count > 0)
    fetch<C, kSummedIn<C>>(static_cast<const char*>(p.input) + start * p.bytes, p.type, p.bytes, run, values);
  C before = count > 0 && p.bases ? static_cast<const C*>(p.bases)[slot] : 0;
#pragma unroll
  for (int i = 0; i < kRun; ++i) {
    const C earlier = total;
    if (i < count) total += values[i];
    values[i] = p.exclusive ? earlier : total;
  }
  sums[threadIdx.x] = total;
  __syncthreads();
  for (int back = 1; back < p.team.size(); back *= 2) {
    if (member >= back) total += sums[threadIdx.x - back * p.team.spacing()];
    __syncthreads();
    sums[threadIdx.x] = total;
    __syncthreads();
  }

  if (p.totals) {
    if (line < p.lines.count && member == p.team.size() - 1) static_cast<C*>(p.totals)[slot] = total;
  } else if (count > 0) {
    if (member > 0) before += sums[threadIdx.x - p.team.spacing()];
    for (C& value : values) value += before;
    put<kSummedIn<C>>(p.output, p.output_type, start + run.first, p.along.axes[0].stride.a, count, values);
  }
}

__global__ void list_kernel(const int64_t* sums, int64_t count, int64_t* positions) {
  const int64_t item = thread_item();
  await_previous();
  if (item >= count) return;
  const int64_t earlier = item > 0 ? sums[item - 1] : 0;
  if (sums[item] != earlier) positions[earlier] = item;
}

__global__ void coordinate_kernel(const int64_t* positions, int64_t count, Divisor stride, Divisor extent,
                                  int64_t* coordinates) {
  const int64_t item = thread_item();
  await_previous();
  if (item < count) coordinates[item] = extent.remainder(stride.quotient(positions[item]));
}

}  // namespace

void scan(const Scan& p, const Scratch& scratch, Stream stream) {
  if (p.outer == 0 || p.length == 0 || p.inner == 0) return;
  const int64_t start = p.reverse ? (p.length - 1) * p.inner : 0, runs = ceil_div(p.length, kRun);
  const Team team = p.inner == 1 ? Team::adjacent(runs, Team::kThreads)
                                 : Team::interleaved(runs, Team::kThreads >> Team::log_of(p.inner, kWarp));
  Tiles tiles{static_cast<const char*>(p.input) + start * size_of(p.type),
              static_cast<char*>(p.output) + start * size_of(p.output_type),
              p.type,
              p.output_type,
              size_of(p.type),
              p.exclusive,
              team,
              ceil_div(runs, team.size())};
  tiles.lines.wrap(p.inner, {1, 0});
  tiles.lines.wrap(p.outer, {p.length * p.inner, 0});
  tiles.along.wrap(p.length, {p.reverse ? -p.inner : p.inner, 0});
  const int64_t lines = tiles.lines.count, count = tiles.tiles.value;
  const Grid grid{narrow<int>(team.blocks(lines) * count, "the number of thread blocks"), Team::kThreads};
  visit_sum_type(p.type, [&]<class C>(C) {
    if (count > 1) {
      const DType type = sum_type(p.type);
      tiles.totals = scratch(lines * count * sizeof(C));
      launch(scan_kernel<C>, grid, stream, tiles);
      scan({tiles.totals, tiles.totals, type, type, lines, count, 1, true, false}, scratch, stream);
      tiles.bases = std::exchange(tiles.totals, nullptr);
    }
    launch(scan_kernel<C>, grid, stream, tiles);
  });
}

void list_ones(const int64_t* sums, int64_t count, int64_t* positions, Stream stream) {
  launch(list_kernel, thread_per_item(count), stream, sums, count, positions);
}

void find_coordinates(const int64_t* positions, int64_t count, int64_t stride, int64_t extent,
                      int64_t* coordinates, Stream stream) {
  launch(coordinate_kernel, thread_per_item(count), stream, positions, count, Divisor(stride),
         Divisor(extent), coordinates);
}

}  // namespace spillway::cuda
