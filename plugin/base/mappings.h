// What the addresses of this process stand for.
#pragma once

#include <cstdint>
#include <map>
#include <string>

namespace spillway::os {

// The file mappings at the time of its creation. It is empty where the system does not list them.
class Mappings {
 public:
  Mappings();

  // Whether both ranges map the same bytes of one file, with no page changed in private. None is read.
  bool show_the_same(const void* first, const void* second, int64_t bytes) const;

 private:
  struct Mapping {
    uintptr_t start;
    std::string file;  // its device and inode
    uint64_t offset;
  };

  const Mapping* find(uintptr_t start, int64_t bytes) const;

  std::map<uintptr_t, Mapping> by_end_;
};

}  // namespace spillway::os
