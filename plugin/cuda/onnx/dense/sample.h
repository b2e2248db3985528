// Reading images of a float type at positions that a tensor gives.
#pragma once

#include "cuda/onnx/dense/pool.h"

namespace spillway::cuda {

struct Images {
  const void* data;  // [batch, channels, depth, height, width]; a plane has under 2^31 elements
  DType type;
  int64_t batch, channels;
  int extents[3];

  SPILLWAY_SHARED int plane() const { return extents[0] * extents[1] * extents[2]; }
};

struct GridSample {
  enum class Filter { nearest, linear, cubic };
  enum class Outside { zeros, border, reflection };

  Images images;
  const void* grid;  // [batch, positions, rank], from -1 to 1 and with the width's first
  DType grid_type;
  void* output;  // [batch, channels, positions]
  int64_t positions;
  int rank;
  Filter filter;
  Outside outside;
  bool align_corners;
};

void sample_grid(const GridSample& problem, Stream stream);

// An image that does not exist is a fault, and so is a bin far larger than the image.
struct RoiAlign {
  Images images;
  const void* boxes;      // [count, 4]: left, top, right, bottom
  const int64_t* owners;  // [count]: each box's image
  void* output;           // [count, channels, rows, columns]
  int64_t count;
  int rows, columns;
  int samples;  // along each side of a bin; 0 for one a pixel
  float scale;
  bool half_pixel, maximum;
  Fault* fault;
};

void align_regions(const RoiAlign& problem, Stream stream);

// The patches of a two-dimensional deformable convolution.
struct Patches {
  Images images;
  Window window;
  const void* offsets;  // [batch, groups, taps, 2, positions]
  const void* mask;     // [batch, groups, taps, positions], or null
  void* output;         // [batch, channels, taps, positions]
  int groups;
};

void gather_patches(const Patches& problem, Stream stream);

}  // namespace spillway::cuda
