/* The C API of libonnxruntime_ep_spillway.so. It is safe from several threads.
 *
 * A function returns null on success, or else a message that lasts until the thread's next call.
 * Structs only ever grow at the end. Pass their `sizeof`: the library reads or writes that many bytes, and
 * members that either side does not know are zero. */
#ifndef SPILLWAY_H
#define SPILLWAY_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define SPILLWAY_EXPORT __attribute__((visibility("default")))

/* Stands for the CPU device where a GPU's CUDA ordinal is expected. */
#define SPILLWAY_DEVICE_CPU (-1)

typedef struct SpillwayMemory {
  uint64_t total_bytes;
  uint64_t free_bytes;
} SpillwayMemory;

/* The strings last as long as the library. */
typedef struct SpillwayOption {
  const char* key;
  const char* values;
  const char* default_value;
  const char* description;
} SpillwayOption;

/* A range of versions of an operator, and the devices that have a kernel for it. */
typedef struct SpillwayOperator {
  const char* domain;
  const char* name;
  int32_t first_version;
  int32_t last_version; /* 0 leaves it open */
  int32_t on_cpu;
  int32_t on_gpu;
} SpillwayOperator;

/* docs/options.md defines the counters. */
typedef struct SpillwayStatistics {
  uint64_t hits;
  uint64_t misses;
  uint64_t promotions;
  uint64_t uploaded_bytes;
  uint64_t routed_bytes;
  uint64_t distinct_bytes;
  uint64_t expert_bytes;
  uint64_t resident_bytes;
  uint64_t read_bytes;
  uint64_t read_microseconds;
} SpillwayStatistics;

/* A GPU session that need not exist: its options, its expert layers, and optionally its decode steps.
 */
typedef struct SpillwayScenario {
  const char* const* entries; /* key, value, key, value, ..., null */
  int64_t free_bytes;         /* on the GPU before the session */
  int64_t dense_bytes;        /* what its other weights take of that */
  int64_t layers;
  int64_t experts;
  int64_t top_k;
  int64_t width;
  int64_t inner;
  const char* const* names; /* [layers], of the nodes */
  const int32_t* formats;   /* [layers][3]: the GGUF types of gate, up (-1 for none) and down */
  int64_t tokens;
  const uint16_t* routes; /* [tokens][layers][top_k] */
} SpillwayScenario;

typedef struct SpillwayForecast {
  uint64_t available_bytes; /* what the plan divides */
  uint64_t expert_bytes;    /* of all experts, as they lie in the cache */
  uint64_t cache_bytes;
  uint64_t working_bytes;
  uint64_t reserved_bytes;
  uint64_t cached_experts;
  uint64_t hits;
  uint64_t misses;
  uint64_t promotions;
  uint64_t lends; /* 1 if the working memory is borrowed from the cache */
} SpillwayForecast;

/* In bytes a second. docs/tools.md defines them. */
typedef struct SpillwayCeilings {
  double device_memory;
  double upload;
  double host_read;
  double combined;
} SpillwayCeilings;

/* Asking about a GPU creates its CUDA context. */
SPILLWAY_EXPORT const char* spillway_get_memory(int32_t device, SpillwayMemory* memory, size_t size);

SPILLWAY_EXPORT const char* spillway_count_options(size_t* count);
SPILLWAY_EXPORT const char* spillway_get_option(size_t index, SpillwayOption* option, size_t size);

SPILLWAY_EXPORT const char* spillway_count_operators(size_t* count);
SPILLWAY_EXPORT const char* spillway_get_operator(size_t index, SpillwayOperator* op, size_t size);

/* Fails unless the packed operators take this GGUF type. The message starts with `what`. */
SPILLWAY_EXPORT const char* spillway_check_weight_format(int64_t id, const char* what);

/* Fails unless a live session has this `ep.spillway.session_id`. */
SPILLWAY_EXPORT const char* spillway_get_statistics(const char* session_id, SpillwayStatistics* statistics,
                                                    size_t size);

/* Runs a session's own planner and cache policy, and fails where they would. It needs no GPU. */
SPILLWAY_EXPORT const char* spillway_simulate(const SpillwayScenario* scenario, size_t scenario_size,
                                              SpillwayForecast* forecast, size_t size);

/* Takes about a second. The CPU device has only `host_read`. */
SPILLWAY_EXPORT const char* spillway_measure_ceilings(int32_t device, SpillwayCeilings* ceilings,
                                                      size_t size);

#ifdef __cplusplus
}
#endif

#endif
