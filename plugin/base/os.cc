#include "base/os.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <sched.h>
#include <sys/auxv.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <random>
#include <system_error>
#include <thread>

#include "base/common.h"
#include "base/control_groups.h"
#include "base/error.h"

namespace spillway::os {
namespace {

std::string last_error() { return std::generic_category().message(errno); }

int64_t modification_time(const struct stat& status) {
  return status.st_mtim.tv_sec * int64_t{1'000'000'000} + status.st_mtim.tv_nsec;
}

}  // namespace

int usable_cores() {
  cpu_set_t mask;
  const int64_t cores = sched_getaffinity(0, sizeof mask, &mask) == 0
                            ? CPU_COUNT(&mask)
                            : int(std::thread::hardware_concurrency());
  return static_cast<int>(std::max<int64_t>(std::min(cores, control_group_limits().cores), 1));
}

int installed_cores() { return static_cast<int>(sysconf(_SC_NPROCESSORS_ONLN)); }

int64_t available_memory() {
  int64_t bytes = std::min(total_memory(), control_group_limits().unused_memory);
  std::ifstream info("/proc/meminfo");
  for (std::string word; info >> word;) {
    if (int64_t kib; word == "MemAvailable:" && info >> kib) bytes = std::min(bytes, kib << 10);
  }
  return bytes;
}

int64_t total_memory() {
  return std::min(sysconf(_SC_PHYS_PAGES) * page_size(), control_group_limits().memory);
}

int64_t page_size() { return sysconf(_SC_PAGESIZE); }

bool is_under_windows() {
  static const bool found = access("/dev/dxg", F_OK) == 0;
  return found;
}

std::shared_ptr<uint8_t> allocate_pages(int64_t bytes) {
  void* pages = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (pages == MAP_FAILED) fail("out of host memory: ", bytes, " bytes are needed");
  madvise(pages, bytes, MADV_HUGEPAGE);
  return {static_cast<uint8_t*>(pages), [bytes](uint8_t* start) { munmap(start, bytes); }};
}

bool request_amx() {
#ifdef __x86_64__
  constexpr long kRequestPermission = 0x1023, kTileData = 18;  // older kernel headers lack these
  return syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
#else
  return false;
#endif
}

ArmFeatures arm_features() {
#ifdef __aarch64__
  constexpr unsigned long kDotProduct = 1 << 20, kInt8Matrices = 1 << 13;  // older headers lack these
  return {(getauxval(AT_HWCAP) & kDotProduct) != 0, (getauxval(AT_HWCAP2) & kInt8Matrices) != 0};
#else
  return {};
#endif
}

static bool is_cached(const uint8_t* mapped) {
  const uintptr_t page = reinterpret_cast<uintptr_t>(mapped) / page_size() * page_size();
  unsigned char state = 0;
  return mincore(reinterpret_cast<void*>(page), 1, &state) == 0 && state & 1;
}

double cached_fraction(const uint8_t* start, int64_t bytes) {
  constexpr int kSamples = 64;
  int cached = 0;
  for (int i = 0; i < kSamples; ++i) cached += is_cached(start + bytes * (2 * i + 1) / (2 * kSamples));
  return double(cached) / kSamples;
}

std::map<std::string, std::string> environment(std::string_view prefix) {
  std::map<std::string, std::string> variables;
  for (char** entry = environ; entry && *entry; ++entry) {
    const std::string_view text = *entry;
    if (const size_t sign = text.find('='); text.starts_with(prefix) && sign != text.npos)
      variables.emplace(text.substr(0, sign), text.substr(sign + 1));
  }
  return variables;
}

void replace_file(const std::string& path, std::string_view content) {
  const auto target = std::filesystem::weakly_canonical(std::filesystem::absolute(path));
  create_directories(target.parent_path());
  const std::string draft = concat(target.string(), ".", std::random_device{}(), ".part");
  const int file = open(draft.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
  if (file < 0) fail("cannot create ", draft, ": ", last_error());
  errno = ENOSPC;  // a short write sets none
  const bool done = write(file, content.data(), content.size()) == std::ssize(content) && fsync(file) == 0 &&
                    rename(draft.c_str(), target.c_str()) == 0;
  const std::string cause = last_error();
  close(file);
  if (done) return;
  unlink(draft.c_str());
  fail("cannot write ", path, ": ", cause);
}

void* open_library(const char* name) {
  void* library = dlopen(name, RTLD_NOW | RTLD_LOCAL);
  if (!library) fail(dlerror());
  return library;
}

void* find_symbol(void* library, const char* name) {
  void* address = dlsym(library, name);
  if (!address) fail("a shared library lacks the function ", name);
  return address;
}

File::File(std::string path)
    : path_(std::move(path)), descriptor_(open(path_.c_str(), O_RDONLY | O_CLOEXEC)) {
  if (descriptor_ < 0) fail("cannot open ", path_, ": ", last_error());
  if (struct stat status; fstat(descriptor_, &status) == 0) {
    size_ = status.st_size;
    modified_ = modification_time(status);
  }
  direct_ = open(concat("/proc/self/fd/", descriptor_).c_str(), O_RDONLY | O_CLOEXEC | O_DIRECT);
}

bool File::has_changed() const {
  struct stat status;
  return fstat(descriptor_, &status) != 0 || status.st_size != size_ ||
         modification_time(status) != modified_;
}

File::~File() {
  if (mapping_) munmap(mapping_, size_);
  close(descriptor_);
  if (direct_ >= 0) close(direct_);
}

void File::read(int64_t offset, int64_t bytes, void* to) const {
  for (int64_t done = 0; done < bytes;) {
    const ssize_t got = pread(descriptor_, static_cast<char*>(to) + done, bytes - done, offset + done);
    if (got < 0 && errno == EINTR) continue;
    if (got <= 0) {
      fail("cannot read ", path_, " at byte ", offset + done, ": ",
           got ? last_error() : "the file ends there");
    }
    done += got;
  }
}

// A direct read takes whole blocks, so it goes through a buffer that stays in the core's cache.
void File::read_past_cache(int64_t offset, int64_t bytes, void* to) const {
  constexpr int64_t kBlock = 4096, kBuffer = 1 << 20;
  if (direct_ < 0 || is_cached(static_cast<const uint8_t*>(mapping_) + offset + bytes / 2))
    return read(offset, bytes, to);
  thread_local const std::shared_ptr<uint8_t> buffer = allocate_pages(kBuffer);
  for (int64_t done = 0; done < bytes;) {
    const int64_t skipped = (offset + done) % kBlock, wanted = std::min(bytes - done, kBuffer - skipped);
    const ssize_t got =
        pread(direct_, buffer.get(), round_up(skipped + wanted, kBlock), offset + done - skipped);
    uint8_t* const next = static_cast<uint8_t*>(to) + done;
    if (got < skipped + wanted)
      return read(offset + done, bytes - done, next);  // which names any lasting cause
    std::memcpy(next, buffer.get() + skipped, wanted);
    done += wanted;
  }
}

void File::prefetch(int64_t offset, int64_t bytes) const {
  constexpr int64_t kMost = 128 << 10;  // that Linux is sure to take from one call
  for (int64_t done = 0; done < bytes; done += kMost)
    posix_fadvise(descriptor_, offset + done, std::min(kMost, bytes - done), POSIX_FADV_WILLNEED);
}

void File::forget(int64_t offset, int64_t bytes) const {
  posix_fadvise(descriptor_, offset, bytes, POSIX_FADV_DONTNEED);
}

const uint8_t* File::map() {
  if (!mapping_) {
    void* mapping = mmap(nullptr, size_, PROT_READ, MAP_SHARED, descriptor_, 0);
    if (mapping == MAP_FAILED) fail("cannot map ", path_, ": ", last_error());
    mapping_ = mapping;
  }
  return static_cast<const uint8_t*>(mapping_);
}

}  // namespace spillway::os
