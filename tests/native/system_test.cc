// What the plugin reads of the system: control groups, from made-up folders, and its own mappings.
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <fstream>
#include <map>
#include <vector>

#include "base/control_groups.h"
#include "base/mappings.h"
#include "base/os.h"
#include "run.h"

namespace spillway::os {
namespace {

Limits limits_with(const std::map<std::string, std::string>& files) {
  const std::filesystem::path root = "system_test.root";
  for (const auto& [name, content] : files) {
    create_directories((root / name).parent_path());
    std::ofstream(root / name) << content << "\n";
  }
  const Limits limits = control_group_limits(root);
  remove_all(root);
  return limits;
}

void expect(const Limits& limits, int64_t cores, int64_t memory, int64_t unused) {
  require(limits.cores == cores && limits.memory == memory && limits.unused_memory == unused, "found ",
          limits.cores, " cores, ", limits.memory, " bytes and ", limits.unused_memory, " unused");
}

void the_tightest_ancestor_holds_in_version_2() {
  expect(
      limits_with({{"proc/self/cgroup", "0::/user.slice/job"},
                   {"proc/self/mountinfo", "30 24 0:26 / /sys/fs/cgroup rw shared:4 - cgroup2 cgroup2 rw"},
                   {"sys/fs/cgroup/user.slice/cpu.max", "250000 100000"},
                   {"sys/fs/cgroup/user.slice/memory.max", "9000"},
                   {"sys/fs/cgroup/user.slice/memory.current", "8000"},
                   {"sys/fs/cgroup/user.slice/memory.stat", "anon 6500\ninactive_file 1000\nactive_file 500"},
                   {"sys/fs/cgroup/user.slice/job/cpu.max", "max 100000"},
                   {"sys/fs/cgroup/user.slice/job/memory.max", "max"},
                   {"sys/fs/cgroup/user.slice/job/memory.high", "4000"},
                   {"sys/fs/cgroup/user.slice/job/memory.current", "100"}}),
      3, 4000, 2500);
}

void a_container_sees_part_of_version_1() {
  expect(
      limits_with({{"proc/self/cgroup", "5:cpuset:/other\n4:cpu,cpuacct:/docker/a\n3:memory:/docker/a/job"},
                   {"proc/self/mountinfo",
                    "31 30 0:27 /docker/a /sys/fs/cgroup/cpu,cpuacct ro - cgroup cgroup rw,cpu,cpuacct\n"
                    "32 30 0:28 /docker/a /sys/fs/cgroup/memory ro - cgroup cgroup rw,memory"},
                   {"sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us", "200000"},
                   {"sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us", "100000"},
                   {"sys/fs/cgroup/memory/memory.limit_in_bytes", "9223372036854771712"},
                   {"sys/fs/cgroup/memory/job/memory.limit_in_bytes", "5000"},
                   {"sys/fs/cgroup/memory/job/memory.usage_in_bytes", "3000"},
                   {"sys/fs/cgroup/memory/job/memory.stat", "inactive_file 7\ntotal_inactive_file 1000"}}),
      2, 5000, 3000);
}

void without_groups_there_is_no_limit() { expect(limits_with({}), INT64_MAX, INT64_MAX, INT64_MAX); }

void only_an_untouched_mapping_shows_its_file() {
  const std::string path = "system_test.bin";
  const int64_t page = page_size();
  std::ofstream(path) << std::string(4 * page, 'x');
  File file(path);
  const int descriptor = open(path.c_str(), O_RDONLY);
  auto* theirs =
      static_cast<uint8_t*>(mmap(nullptr, 2 * page, PROT_READ | PROT_WRITE, MAP_PRIVATE, descriptor, page));
  close(descriptor);
  std::filesystem::remove(path);
  const uint8_t* ours = file.map() + page;
  const std::vector<uint8_t> copy(ours, ours + page);

  require(Mappings().show_the_same(ours + 5, theirs + 5, 2 * page - 5),
          "a private mapping was not recognized");
  require(!Mappings().show_the_same(ours, theirs + 1, page), "another offset passed");
  require(!Mappings().show_the_same(ours, copy.data(), page), "a copy passed");
  theirs[page] = 'y';
  require(!Mappings().show_the_same(ours, theirs, 2 * page), "a changed page passed");
  munmap(theirs, 2 * page);
}

void reads_past_the_cache_start_and_end_at_any_byte() {
  const std::string path = "system_test.direct.bin";
  std::string content((3 << 20) + 77, 0);
  for (size_t i = 0; i < content.size(); ++i) content[i] = static_cast<char>(i % 251);
  replace_file(path, content);
  File file(path);
  file.map();
  std::filesystem::remove(path);
  file.forget(0, file.size());
  for (const auto& [offset, bytes] : {std::pair(0, 4096), {4095, 2}, {33, 2 << 20}, {(3 << 20) - 5, 82}}) {
    std::string found(bytes, 0);
    file.read_past_cache(offset, bytes, found.data());
    require(found == content.substr(offset, bytes), "the bytes from ", offset, " differ");
  }
  require_error("the file ends there", [&] { file.read_past_cache(3 << 20, 78, content.data()); });
}

}  // namespace
}  // namespace spillway::os

int main() {
  using namespace spillway::os;
  return spillway::run_tests({the_tightest_ancestor_holds_in_version_2, a_container_sees_part_of_version_1,
                              without_groups_there_is_no_limit, only_an_untouched_mapping_shows_its_file,
                              reads_past_the_cache_start_and_end_at_any_byte});
}
