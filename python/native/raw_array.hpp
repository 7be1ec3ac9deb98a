#pragma once

#include <utility>

#include "bindings.hpp"

namespace millpond::python {

/// One reference to a millpond_array.
class RawArray {
 public:
  explicit RawArray(millpond_array* array) : array_(array) {}
  RawArray(const RawArray& other) : array_(other.array_) { millpond_array_retain(array_); }
  RawArray(RawArray&& other) noexcept : array_(std::exchange(other.array_, nullptr)) {}
  RawArray& operator=(const RawArray&) = delete;
  ~RawArray() { millpond_array_release(array_); }

  [[nodiscard]] millpond_array* get() const { return array_; }
  [[nodiscard]] const millpond_dl_tensor& tensor() const { return *millpond_array_tensor(array_); }
  [[nodiscard]] bool is_read_only() const {
    return (millpond_array_flags(array_) & MILLPOND_DL_READ_ONLY) != 0;
  }

 private:
  millpond_array* array_;
};

/// The buffer protocol of RawArray, for host memory.
int get_buffer(PyObject* exporter, Py_buffer* view, int flags);
void release_buffer(PyObject* exporter, Py_buffer* view);

}  // namespace millpond::python
