// Owners of CUDA's handles. This header is plain C++, so host code needs no CUDA header to launch kernels.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>

struct CUstream_st;
struct CUevent_st;
struct CUctx_st;

namespace spillway::cuda {

using Stream = CUstream_st*;

// Gives so many bytes of device memory, which last until the work queued on them is done.
using Scratch = std::function<void*(int64_t bytes)>;

// Throws an Error naming `what` unless `status`, a cudaError_t, is success. Work for a stream whose capture
// is broken is dropped without an error: the capture's end tells of that.
void check(int status, const char* what);

struct Properties {
  int multiprocessors;
  int architecture;     // what its kernels were compiled for: 90 for sm_90
  int shared_bytes;     // the most that a block may ask for
  bool has_warpgroups;  // Hopper's instructions, which later GPUs lack, and so does a build from PTX
};

// Of the current device.
const Properties& properties();

// Lets a kernel be launched with this much dynamic shared memory on the current device. Its limit belongs to
// the process, and only rises: another thread may be about to launch it with more.
void allow_shared_bytes(const void* kernel, int bytes);

// Makes a device current until the end of the scope. The thread then has the context that it had, or none.
class DeviceScope {
 public:
  explicit DeviceScope(int device);
  ~DeviceScope();
  DeviceScope(const DeviceScope&) = delete;
  DeviceScope& operator=(const DeviceScope&) = delete;

 private:
  CUctx_st* previous_ = nullptr;
  bool switched_ = false;
};

int current_device();

template <class T>
using Owned = std::unique_ptr<T, std::function<void(T*)>>;

// Owns a handle of the current device, and releases it there. On a thread without a context, CUDA would
// create one on device 0.
template <class T, class Release>
Owned<T> own(T* handle, Release release) {
  return {handle, [release, device = current_device()](T* old) {
            try {
              const DeviceScope scope(device);
              release(old);
            } catch (...) {  // the device is lost, or the process is ending
            }
          }};
}

// These throw an Error that names `purpose` and the size when memory runs out.
// Pinned memory has the same address on the host and on every device.
Owned<uint8_t> allocate_device(int64_t bytes, const char* purpose);
Owned<uint8_t> allocate_pinned(int64_t bytes, const char* purpose);

Owned<CUstream_st> create_stream();  // does not synchronize with the default stream
void synchronize(Stream stream);
bool is_capturing(Stream stream);

// Between any two kinds of memory, in stream order.
void copy(void* to, const void* from, int64_t bytes, Stream stream);
// A pitch is the distance from row to row.
void copy_rows(void* to, int64_t to_pitch, const void* from, int64_t from_pitch, int64_t row_bytes,
               int64_t rows, Stream stream);
void clear(void* device_memory, int64_t bytes, Stream stream);

class Event {
 public:
  explicit Event(bool timed = false, bool sleeps = false);  // else `wait` spins
  void record(Stream stream);
  void hold(Stream stream) const;  // later work on `stream` waits for the last record
  void wait() const;
  bool done() const;
  double seconds_since(const Event& start) const;  // both are timed and done

 private:
  Owned<CUevent_st> event_;
};

// A second stream, for work that may run beside that of a first. Both can be part of one capture.
class SideStream {
 public:
  // `aside` queues work, on the stream that it is given, which follows all that `main` has so far. Then
  // `beside` queues work on `main`. What comes later on `main` waits for both.
  void run(Stream main, const std::function<void(Stream)>& aside, const std::function<void()>& beside);

 private:
  Owned<CUstream_st> stream_ = create_stream();
  Event forked_, finished_;
};

// What a kernel found wrong with data that only the device sees. It lives in pinned memory, and the
// session turns it into an error when the run ends. The kernel carries on without reading out of bounds.
struct Fault {
  enum Code : int32_t {
    none,
    doorbell_deadline,
    index_out_of_range,
    sequence_length,
    position,
    division_by_zero
  };

  Code code;
  int64_t value;  // the offending one
};

std::string describe(const Fault& fault);

}  // namespace spillway::cuda
