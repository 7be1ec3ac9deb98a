#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "base/units.hpp"
#include "device/cuda/driver_api.hpp"

namespace millpond::intercept {

/// Who holds the memory that the driver has given to others than the pool. Thread-safe.
class OutsideMemory {
 public:
  /// The ways in which a library refers to memory. It counts while any reference is left.
  enum Kind { kPointer, kHandle, kMapping };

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

  void add(Kind kind, std::uint64_t key, const Allocation& allocation);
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
  void remove_all_of(cu::Context context);

  /// The largest first, and none that holds nothing.
  std::vector<Holder> holders(int gpu);
  /// Writes every holder to a recording that has just begun. Changes follow by themselves.
  void record_all();

 private:
  class Holding;
  using References = std::multimap<std::uint64_t, std::shared_ptr<Holding>>;

  struct Total {
    std::atomic<core::Bytes> bytes = 0;
    core::Bytes recorded = 0;
  };

  void record_changes() noexcept;
  References take(Kind kind, core::Range keys);
  void put_back(Kind kind, References& taken);

  std::mutex mutex_;
  std::map<int, std::map<std::string, Total, std::less<>>> totals_;
  std::array<References, 3> references_;
};

/// One line for a report, or nothing if there are no holders.
std::string describe(const std::vector<OutsideMemory::Holder>& holders);

}  // namespace millpond::intercept
