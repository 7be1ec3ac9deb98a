#pragma once

#include <sys/mman.h>

#include <algorithm>
#include <cstdlib>
#include <memory>
#include <new>
#include <vector>

#include "base/units.hpp"

namespace millpond::core {

/// Makes objects that last as long as it does. Once they are many, they lie on huge pages: with
/// tens of thousands of blocks, most of a call's time would go to misses in the host's TLB.
template <class T>
class Slabs {
 public:
  Slabs() = default;
  ~Slabs() {
    for (const Slab& slab : slabs_) {
      std::destroy_n(slab.objects, slab.made);
      ::operator delete(slab.objects, alignment_for(slab.bytes));
    }
  }
  Slabs(const Slabs&) = delete;
  Slabs& operator=(const Slabs&) = delete;

  T* make() {
    if (slabs_.empty() || slabs_.back().made == slabs_.back().bytes / sizeof(T)) add_slab();
    Slab& slab = slabs_.back();
    return std::construct_at(slab.objects + slab.made++);
  }

 private:
  static constexpr Bytes kFirstSlab = 256 * kKiB;
  static constexpr Bytes kHugePage = 2 * kMiB;
  static_assert(sizeof(T) <= kFirstSlab);

  struct Slab {
    T* objects;
    Bytes bytes;
    std::size_t made = 0;
  };

  static std::align_val_t alignment_for(Bytes bytes) {
    return std::align_val_t{bytes == kHugePage ? kHugePage : alignof(T)};
  }

  void add_slab() {
    const Bytes bytes = slabs_.empty() ? kFirstSlab : kHugePage;
    void* memory = ::operator new(bytes, alignment_for(bytes));
    if (bytes == kHugePage) madvise(memory, bytes, MADV_HUGEPAGE);  // Only a hint, so it may fail.
    slabs_.push_back({static_cast<T*>(memory), bytes});
  }

  std::vector<Slab> slabs_;
};

}  // namespace millpond::core
