// The limits that Linux's control groups put on this process, as containers and systemd set them.
#pragma once

#include <cstdint>
#include <filesystem>

namespace spillway::os {

// Each is the tightest among the process's groups and all their ancestors, in versions 1 and 2.
struct Limits {
  int64_t cores = INT64_MAX;
  int64_t memory = INT64_MAX;
  int64_t unused_memory = INT64_MAX;  // cached files count as unused, since they give way
};

// `root` is where /proc and /sys are.
Limits control_group_limits(const std::filesystem::path& root = "/");

}  // namespace spillway::os
