// Calls into the operating system.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <string>

namespace spillway::os {

// The cores that this process may use: its affinity mask, capped by its control group's quota.
int usable_cores();

// The machine's, whatever this process may use.
int installed_cores();

// Memory that can be taken without swapping, capped by what the control group has left.
int64_t available_memory();

// Physical memory, capped by the control group's limit.
int64_t total_memory();

int64_t page_size();

// Whether this is WSL2, whose GPUs are driven by Windows.
bool is_under_windows();

// Whole pages, huge where the system has them, which are provided when first used.
std::shared_ptr<uint8_t> allocate_pages(int64_t bytes);

// Asks that every thread of this process may use the AMX registers. Returns whether they may.
bool request_amx();

// The optional instructions of Arm that this process may use. None, on other processors.
struct ArmFeatures {
  bool dot_product = false, int8_matrices = false;
};

ArmFeatures arm_features();

// About what fraction of a mapping's bytes can be read without going to the disk.
double cached_fraction(const uint8_t* start, int64_t bytes);

// The variables whose names start with `prefix`.
std::map<std::string, std::string> environment(std::string_view prefix);

// Readers see the old file or the whole new one, also after a crash. Makes missing folders, and follows
// links.
void replace_file(const std::string& path, std::string_view content);

// A shared library stays loaded until the process ends. Both throw with the loader's reason.
void* open_library(const char* name);
void* find_symbol(void* library, const char* name);

// Bytes within a file.
struct FileRegion {
  std::string path;
  int64_t offset = 0;
  int64_t bytes = 0;
};

// A file opened for reading.
class File {
 public:
  explicit File(std::string path);
  ~File();
  File(const File&) = delete;
  File& operator=(const File&) = delete;

  const std::string& path() const { return path_; }
  int64_t size() const { return size_; }

  // Whether it has been written to since it was opened. Renaming, replacing or removing it changes nothing.
  bool has_changed() const;

  // Reads exactly `bytes`, or throws. Safe from several threads.
  void read(int64_t offset, int64_t bytes, void* to) const;

  // The same, but bytes that the page cache lacks do not enter it, which takes half the time and no memory.
  // The file must have been mapped.
  void read_past_cache(int64_t offset, int64_t bytes, void* to) const;

  // Advice about a range: to start reading it into the page cache, and to drop it from there.
  void prefetch(int64_t offset, int64_t bytes) const;
  void forget(int64_t offset, int64_t bytes) const;

  // The whole file as a shared read-only mapping, which lives as long as this object.
  const uint8_t* map();

 private:
  std::string path_;
  int descriptor_, direct_ = -1;  // the second bypasses the page cache, if the file system can
  int64_t size_ = 0, modified_ = 0;
  void* mapping_ = nullptr;
};

}  // namespace spillway::os
