// Tells the thread that opens a session how far its experts have been loaded.
#pragma once

#include <cstdint>

namespace spillway {

using ProgressCallback = void (*)(int64_t done_bytes, int64_t all_bytes);

inline thread_local ProgressCallback on_progress = nullptr;

}  // namespace spillway
