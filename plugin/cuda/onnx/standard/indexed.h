// Copies between a dense tensor and another, in which a mapping finds each entry of the first.
#pragma once

#include <variant>

#include "cuda/onnx/standard/types.h"
#include "cuda/runtime/walk.h"

namespace spillway::cuda {

// Mappings count in entries.
struct Entries {
  void* to;
  const void* from;
  int64_t count, bytes;  // in the dense tensor; of each
  Fault* fault;
  uint64_t filler;  // repeated through a gathered entry that has no source
};

// The offset `a`, plus a step along each axis by the indices from offset `b` on. A negative index counts from
// the end, and one out of range is a fault.
struct Lookup {
  struct Axis {
    int64_t extent, stride;
  };

  const void* indices;
  DType index_type;  // int32 or int64
  int depth;
  Axis axes[Walk::kMaxRank];
  Walk walk;
};

struct Padding {
  enum Mode { constant, edge, reflect, wrap };

  struct Axis {
    Divisor padded;
    int64_t before, extent, stride;
    Divisor period;  // of reflecting or wrapping
  };

  Mode mode;
  int rank;
  Axis axes[Walk::kMaxRank];  // innermost first
};

// Keeps the elements of each matrix whose column less their row is from `least` to `most`.
struct Band {
  Divisor rows, columns;
  int64_t least, most;
};

// Reverses the first lengths[batch] steps of each sequence. A length out of range is a fault.
struct Reversal {
  const int64_t* lengths;
  Divisor inner;  // the extent of the second axis
  int64_t steps;
  bool batch_first;
};

void gather(const Entries& entries, const std::variant<Lookup, Padding, Band, Reversal>& mapping,
            Stream stream);

// Writes [batch, groups, steps] into [batch, groups, capacity], from starts[batch] or else 0 on.
struct CacheWrite {
  const int64_t* starts;
  Divisor groups, steps, capacity;
  bool circular;  // without it, a write past the end is a fault
};

// Where entries meet, one of them stays.
void scatter(const Entries& entries, const std::variant<Lookup, CacheWrite>& mapping, Stream stream);

enum class Update { add, multiply, maximum, minimum };

// Each element updates its place, in any order.
void scatter(const Entries& entries, const Lookup& mapping, Update update, DType type, Stream stream);

}  // namespace spillway::cuda
