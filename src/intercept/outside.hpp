#pragma once

#include <functional>
#include <list>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "base/lock.hpp"
#include "base/units.hpp"
#include "device/cuda/driver_api.hpp"

namespace millpond::intercept {

/// Who holds the memory that the driver has given to others than the pool. Thread-safe.
class OutsideMemory {
 public:
  /// The ways in which a library refers to memory from cuMemCreate, which counts while any is left.
  enum Kind { kHandle, kMapping };

  struct Allocation {
    int gpu;
    core::Bytes size;
    std::string_view owner;
    cu::Context context = nullptr;  ///< If the memory ends with one.
  };
  struct Holder {
    const char* name;  ///< Valid for good.
    core::Bytes bytes;
  };

  void add_pointer(cu::Pointer pointer, const Allocation& allocation);
  void add_created(cu::Allocation handle, const Allocation& allocation);
  /// These two do nothing if the memory is not known.
  void add_mapping(core::Address address, cu::Allocation handle);
  void add_handle(cu::Allocation handle, core::Address inside_mapping);

  /// Drops one reference for each key in `keys`, if `release` succeeds. They are out of the books
  /// meanwhile, since the driver may give the same keys to another thread at once.
  template <class Release>
  cu::Result remove(Kind kind, core::Range keys, const Release& release) {
    References taken = take(kind, keys);
    const cu::Result result = release();
    if (result != cu::kSuccess) put_back(kind, taken);
    taken.clear();
    record_changes();
    return result;
  }
  /// The same for a pointer.
  cu::Result remove_pointer(cu::Pointer pointer, const std::function<cu::Result()>& release);
  void remove_all_of(cu::Context context);

  /// The largest first, and none that holds nothing.
  std::vector<Holder> holders(int gpu);
  /// Writes every holder to a recording that has just begun. Changes follow by themselves.
  void record_all();

 private:
  struct Total {
    int gpu;
    std::string owner;
    core::Bytes bytes = 0;
    core::Bytes recorded = 0;
  };
  /// One allocation's part in a total.
  struct Counted {
    Total* total;
    core::Bytes size;
    cu::Context context;
  };
  using References = std::multimap<std::uint64_t, std::shared_ptr<const Counted>>;

  /// Needs the lock.
  Counted count(const Allocation& allocation);
  void record_changes() noexcept;
  References take(Kind kind, core::Range keys);
  void put_back(Kind kind, References& taken);

  core::SpinLock lock_;
  std::list<Total> totals_;  ///< The one that was added to last comes first.
  std::unordered_map<cu::Pointer, Counted> pointers_;
  std::array<References, 2> references_;
};

/// One line for a report, or nothing if there are no holders.
std::string describe(const std::vector<OutsideMemory::Holder>& holders);

}  // namespace millpond::intercept
