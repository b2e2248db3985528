#include "base/control_groups.h"

#include <algorithm>
#include <fstream>
#include <optional>
#include <sstream>
#include <vector>

#include "base/common.h"

namespace spillway::os {
namespace {

using Path = std::filesystem::path;

bool lists(const std::string& names, const std::string& name) {
  return ("," + names + ",").find("," + name + ",") != std::string::npos;
}

// Empty where the file is missing, or says "max" or -1 for no limit.
std::optional<int64_t> read_number(const Path& file) {
  int64_t number;
  if (std::ifstream(file) >> number && number >= 0) return number;
  return std::nullopt;
}

// The process's group in the hierarchy of a controller, or with an empty name, in that of version 2.
std::optional<Path> own_group(const Path& root, const std::string& controller) {
  std::ifstream groups(root / "proc/self/cgroup");
  std::string number, controllers, group;
  while (getline(groups, number, ':') && getline(groups, controllers, ':') && getline(groups, group)) {
    if (lists(controllers, controller)) return group;
  }
  return std::nullopt;
}

// The folders of the groups that limit the process, from the top of each mount down to its own.
std::vector<Path> group_folders(const Path& root, const std::string& controller) {
  std::vector<Path> folders;
  std::ifstream mounts(root / "proc/self/mountinfo");
  for (std::string line; getline(mounts, line);) {
    // id parent device top place options [tags] - type source options
    std::string skipped, top, place, type, options;
    std::istringstream fields(line);
    fields >> skipped >> skipped >> skipped >> top >> place;
    while (fields >> skipped && skipped != "-") {
    }
    fields >> type >> skipped >> options;
    if (type != "cgroup2" && !(type == "cgroup" && lists(options, controller))) continue;
    const std::optional<Path> group = own_group(root, type == "cgroup2" ? "" : controller);
    if (!group) continue;

    // A container's mount shows only what is below `top`.
    folders.push_back(root / Path(place).relative_path());
    for (const Path& name : group->lexically_relative(top)) {
      if (name == "." || name == "..") break;
      folders.push_back(folders.back() / name);
    }
  }
  return folders;
}

std::optional<int64_t> cores_of(const Path& folder) {
  int64_t quota = 0, period = 0;
  if (!(std::ifstream(folder / "cpu.max") >> quota >> period)) {
    quota = read_number(folder / "cpu.cfs_quota_us").value_or(0);
    period = read_number(folder / "cpu.cfs_period_us").value_or(0);
  }
  if (quota > 0 && period > 0) return ceil_div(quota, period);
  return std::nullopt;
}

// What a group and its descendants hold, other than cached files.
int64_t memory_in_use(const Path& folder) {
  const std::optional<int64_t> current = read_number(folder / "memory.current");
  int64_t bytes = current ? *current : read_number(folder / "memory.usage_in_bytes").value_or(0);
  const std::string prefix = current ? "" : "total_";
  std::ifstream statistics(folder / "memory.stat");
  std::string name;
  for (int64_t value; statistics >> name >> value;) {
    if (name == prefix + "active_file" || name == prefix + "inactive_file") bytes -= value;
  }
  return std::max<int64_t>(bytes, 0);
}

}  // namespace

Limits control_group_limits(const Path& root) {
  Limits limits;
  for (const Path& folder : group_folders(root, "cpu"))
    limits.cores = std::min(limits.cores, cores_of(folder).value_or(INT64_MAX));
  for (const Path& folder : group_folders(root, "memory")) {
    // Past memory.high a process is not killed, but slowed to a crawl.
    for (const char* name : {"memory.max", "memory.high", "memory.limit_in_bytes"}) {
      const std::optional<int64_t> limit = read_number(folder / name);
      if (!limit) continue;
      limits.memory = std::min(limits.memory, *limit);
      limits.unused_memory = std::clamp<int64_t>(*limit - memory_in_use(folder), 0, limits.unused_memory);
    }
  }
  return limits;
}

}  // namespace spillway::os
