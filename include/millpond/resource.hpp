// The pool as a memory resource of libcu++, for RMM, cuDF, Thrust and CUB. Needs CCCL 3 and C++17.
// CCCL 3.0 also needs LIBCUDACXX_ENABLE_EXPERIMENTAL_MEMORY_RESOURCE to be defined.
#pragma once

#include <cuda/memory_resource>
#include <cuda/stream_ref>
#include <type_traits>

#include "millpond/millpond.hpp"

namespace millpond {

/// A stream-ordered resource of one GPU. It throws `Exhausted` when out of memory: for RMM, whose
/// callers catch their own type, use BasicResource<rmm::out_of_memory>.
template <class Exhausted = OutOfMemory>
class BasicResource {
 public:
  static constexpr std::size_t kAlignment = 512;

  explicit BasicResource(int device, const char* library = "cuda::mr")
      : device_(device), library_(library_named(library)) {}

  void* allocate(cuda::stream_ref stream, std::size_t size, std::size_t alignment = kAlignment) {
    if (alignment == 0 || kAlignment % alignment != 0) {
      throw std::invalid_argument("millpond's blocks are aligned to 512 bytes");
    }
    void* block = nullptr;
    const millpond_status status =
        millpond_allocate(device_, size, millpond_callers_stream(stream.get()), library_, &block);
    if constexpr (!std::is_same_v<Exhausted, OutOfMemory>) {
      if (status == MILLPOND_OUT_OF_MEMORY) throw Exhausted(millpond_last_error());
    }
    check(status);
    return block;
  }
  void deallocate(cuda::stream_ref stream, void* block, std::size_t /*size*/,
                  std::size_t /*alignment*/ = kAlignment) noexcept {
    millpond_free_on(block, millpond_callers_stream(stream.get()));
  }

  /// The block can be used at once, on any stream.
  void* allocate_sync(std::size_t size, std::size_t alignment = kAlignment) {
    void* block = allocate(legacy(), size, alignment);
    const millpond_status status = millpond_stream_synchronize(device_, MILLPOND_STREAM_LEGACY);
    if (status != MILLPOND_OK) millpond_free(block);
    check(status);
    return block;
  }
  /// No work may be left on the block.
  void deallocate_sync(void* block, std::size_t /*size*/,
                       std::size_t /*alignment*/ = kAlignment) noexcept {
    millpond_free(block);
  }

#if CCCL_VERSION < 3001000  // The same four, by their older names.
  void* allocate_async(std::size_t size, std::size_t alignment, cuda::stream_ref stream) {
    return allocate(stream, size, alignment);
  }
  void deallocate_async(void* block, std::size_t size, std::size_t /*alignment*/,
                        cuda::stream_ref stream) noexcept {
    deallocate(stream, block, size);
  }
  void* allocate(std::size_t size, std::size_t alignment) { return allocate_sync(size, alignment); }
  void deallocate(void* block, std::size_t size, std::size_t /*alignment*/) noexcept {
    deallocate_sync(block, size);
  }
#endif

  bool operator==(const BasicResource& other) const noexcept { return device_ == other.device_; }
  bool operator!=(const BasicResource& other) const noexcept { return device_ != other.device_; }
  friend constexpr void get_property(const BasicResource& /*resource*/,
                                     cuda::mr::device_accessible /*property*/) noexcept {}

 private:
  static cuda::stream_ref legacy() { return {static_cast<cudaStream_t>(MILLPOND_STREAM_LEGACY)}; }

  int device_;
  millpond_library library_;
};

using Resource = BasicResource<>;

/// Temporary storage for Thrust: `thrust::cuda::par_nosync(scratch).on(stream)`.
class Scratch {
 public:
  using value_type = char;

  Scratch(Resource resource, cuda::stream_ref stream) : resource_(resource), stream_(stream) {}

  char* allocate(std::size_t size) { return static_cast<char*>(resource_.allocate(stream_, size)); }
  void deallocate(char* block, std::size_t size) noexcept {
    resource_.deallocate(stream_, block, size);
  }

 private:
  Resource resource_;
  cuda::stream_ref stream_;
};

}  // namespace millpond
