#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <exception>

namespace spillway {

// A fork-join loop, on ONNX Runtime's threads or on our own.
class Parallel {
 public:
  using Task = void (*)(const void* state, int64_t index);

  // How many threads share a loop, the caller included.
  virtual int threads() const = 0;

  // The fewest values whose reading is worth handing to another thread.
  virtual int64_t least_work() const { return 1 << 16; }

  // Calls `body(i)` for each i in [0, count) and returns when all have finished. `body` must not throw.
  template <class Body>
  void for_each(int64_t count, const Body& body) {
    run(count, [](const void* state, int64_t i) { (*static_cast<const Body*>(state))(i); }, &body);
  }

  // The same for a body that may throw: the first exception is rethrown here.
  template <class Body>
  void for_each_throwing(int64_t count, const Body& body) {
    std::atomic_flag failed;
    std::exception_ptr error;
    for_each(count, [&](int64_t i) {
      try {
        body(i);
      } catch (...) {
        if (!failed.test_and_set()) error = std::current_exception();
      }
    });
    if (error) std::rethrow_exception(error);
  }

  // Calls `body(begin, end)` for pieces of so many bytes, each worth a thread's while to copy.
  template <class Body>
  void for_each_piece(int64_t bytes, const Body& body) {
    constexpr int64_t kPiece = 256 << 10;
    for_each((bytes + kPiece - 1) / kPiece,
             [&](int64_t i) { body(i * kPiece, std::min((i + 1) * kPiece, bytes)); });
  }

 protected:
  ~Parallel() = default;

 private:
  virtual void run(int64_t count, Task task, const void* state) = 0;
};

}  // namespace spillway
