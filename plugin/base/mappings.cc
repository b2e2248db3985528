#include "base/mappings.h"

#include <fstream>
#include <sstream>

namespace spillway::os {

// Each mapping has a line "start-end access offset device inode path", and then lines of "Name: value".
Mappings::Mappings() {
  std::ifstream list("/proc/self/smaps");
  uintptr_t end = 0;
  for (std::string line; getline(list, line);) {
    std::istringstream fields(line);
    if (line.starts_with("Anonymous:") || line.starts_with("Swap:")) {  // pages that were copied on a write
      std::string name;
      if (int64_t size; fields >> name >> size && size > 0) by_end_.erase(end);
    } else if (line.find(':') > line.find(' ')) {
      Mapping mapping;
      std::string access, device, inode;
      char dash;
      fields >> std::hex >> mapping.start >> dash >> end >> access >> mapping.offset >> device >> inode;
      mapping.file = device + " " + inode;
      if (fields && inode != "0") by_end_[end] = mapping;
    }
  }
}

const Mappings::Mapping* Mappings::find(uintptr_t start, int64_t bytes) const {
  const auto found = by_end_.lower_bound(start + bytes);
  return found != by_end_.end() && found->second.start <= start ? &found->second : nullptr;
}

bool Mappings::show_the_same(const void* first, const void* second, int64_t bytes) const {
  const auto a = reinterpret_cast<uintptr_t>(first), b = reinterpret_cast<uintptr_t>(second);
  const Mapping *of_a = find(a, bytes), *of_b = find(b, bytes);
  return of_a && of_b && of_a->file == of_b->file &&
         of_a->offset + (a - of_a->start) == of_b->offset + (b - of_b->start);
}

}  // namespace spillway::os
