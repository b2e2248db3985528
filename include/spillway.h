/* The C API of libonnxruntime_ep_spillway.so. It is safe from several threads.
 *
 * A function returns null on success, or else a message that lasts until the thread's next call.
 * Structs only ever grow at the end. Pass their `sizeof`: the library writes that many bytes, with zeros for
 * the members that it does not know. */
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
} SpillwayStatistics;

/* Asking about a GPU creates its CUDA context. */
SPILLWAY_EXPORT const char* spillway_get_memory(int32_t device, SpillwayMemory* memory, size_t size);

SPILLWAY_EXPORT const char* spillway_count_options(size_t* count);
SPILLWAY_EXPORT const char* spillway_get_option(size_t index, SpillwayOption* option, size_t size);

/* Fails unless the packed operators take this GGUF type. The message starts with `what`. */
SPILLWAY_EXPORT const char* spillway_check_weight_format(int64_t id, const char* what);

/* Fails unless a live session has this `ep.spillway.session_id`. */
SPILLWAY_EXPORT const char* spillway_get_statistics(const char* session_id, SpillwayStatistics* statistics,
                                                    size_t size);

#ifdef __cplusplus
}
#endif

#endif
