// C++ over the C ABI: exceptions, and streams and buffers that clean up. Needs C++17.
#pragma once

#include <cstddef>
#include <stdexcept>
#include <utility>

#include "millpond/millpond.h"

namespace millpond {

class Error : public std::runtime_error {
 public:
  explicit Error(millpond_status status)
      : std::runtime_error(millpond_last_error()), status_(status) {}

  [[nodiscard]] millpond_status status() const noexcept { return status_; }

 private:
  millpond_status status_;
};

class OutOfMemory : public Error {
 public:
  OutOfMemory() : Error(MILLPOND_OUT_OF_MEMORY) {}
};

/// Throws unless `status` is MILLPOND_OK.
inline void check(millpond_status status) {
  if (status == MILLPOND_OK) return;
  if (status == MILLPOND_OUT_OF_MEMORY) throw OutOfMemory();
  throw Error(status);
}

inline millpond_library library_named(const char* name) {
  millpond_library library = 0;
  check(millpond_library_named(name, &library));
  return library;
}

inline millpond_stats stats(int device) {
  millpond_stats result{};
  result.struct_size = sizeof(result);
  check(millpond_get_stats(device, &result));
  return result;
}

inline millpond_library_stats stats(int device, millpond_library library) {
  millpond_library_stats result{};
  result.struct_size = sizeof(result);
  check(millpond_get_library_stats(device, library, &result));
  return result;
}

inline void trim(int device) { check(millpond_trim(device)); }
inline void set_limit(int device, uint64_t bytes) { check(millpond_set_limit(device, bytes)); }

/// Names a stream of a device, and owns nothing.
class StreamView {
 public:
  explicit StreamView(int device, millpond_stream handle = nullptr)
      : device_(device), handle_(millpond_callers_stream(handle)) {}

  [[nodiscard]] int device() const noexcept { return device_; }
  [[nodiscard]] millpond_stream handle() const noexcept { return handle_; }

  /// Orders this stream's later work after the target's work so far.
  void wait(StreamView target) const {
    check(millpond_stream_wait(device_, handle_, target.device_, target.handle_));
  }
  void synchronize() const { check(millpond_stream_synchronize(device_, handle_)); }

 protected:
  int device_;
  millpond_stream handle_;
};

/// A kept stream. Its work and its memory may outlive it.
class Stream : public StreamView {
 public:
  explicit Stream(int device) : StreamView(device) {
    check(millpond_stream_create(device, &handle_));
  }
  Stream(Stream&& other) noexcept : StreamView(other) { other.handle_ = nullptr; }
  Stream& operator=(Stream&& other) noexcept {
    std::swap(device_, other.device_);
    std::swap(handle_, other.handle_);
    return *this;
  }
  Stream(const Stream&) = delete;
  Stream& operator=(const Stream&) = delete;
  ~Stream() {
    if (handle_ != nullptr) millpond_stream_destroy(device_, handle_);
  }
};

/// Uninitialised bytes, freed in the order of the stream that they were allocated on.
class Buffer {
 public:
  Buffer() = default;
  Buffer(std::size_t size, StreamView stream, millpond_library library = 0) : size_(size) {
    check(millpond_allocate(stream.device(), size, stream.handle(), library, &data_));
  }
  Buffer(Buffer&& other) noexcept
      : data_(std::exchange(other.data_, nullptr)), size_(std::exchange(other.size_, 0)) {}
  Buffer& operator=(Buffer&& other) noexcept {
    Buffer last(std::move(other));
    std::swap(data_, last.data_);
    std::swap(size_, last.size_);
    return *this;
  }
  Buffer(const Buffer&) = delete;
  Buffer& operator=(const Buffer&) = delete;
  ~Buffer() {
    if (data_ != nullptr) millpond_free(data_);
  }

  [[nodiscard]] void* data() const noexcept { return data_; }
  [[nodiscard]] std::size_t size() const noexcept { return size_; }

  /// The buffer is also used by the work on `stream`, up to its free.
  void record(StreamView stream) const {
    check(millpond_record_stream_of(data_, stream.device(), stream.handle()));
  }
  /// Frees it now, after the work on `stream`. On a borrowed stream, this lets it be reused sooner.
  void free_on(StreamView stream) {
    check(millpond_free_on(data_, stream.handle()));
    data_ = nullptr;
    size_ = 0;
  }

 private:
  void* data_ = nullptr;
  std::size_t size_ = 0;
};

}  // namespace millpond
