#pragma once

#include <limits>
#include <memory>
#include <optional>
#include <vector>

#include "device/device.hpp"
#include "paging/vacancy.hpp"

namespace millpond::core {

constexpr PageIndex kNoPage = std::numeric_limits<PageIndex>::max();

/// More addresses for pages that also stay mapped at home. A view owns no memory: whoever holds a
/// page's bytes at home may use them through it.
struct View {
  View(Device& device, Range addresses, std::vector<PageIndex> pages)
      : device(device), addresses(addresses), pages(std::move(pages)) {}
  /// Makes a driver call, so the last reference must go while the pool is unlocked.
  ~View() { device.unreserve(addresses); }
  View(const View&) = delete;
  View& operator=(const View&) = delete;

  Device& device;
  Range addresses;
  std::vector<PageIndex> pages;  ///< kNoPage where a page was given back.
  int blocks = 0;
  Epoch freed = 0;  ///< When its last block was let go.
  std::uint64_t last_use = 0;
};

/// Mappings that the pool has forgotten, to be undone once it is unlocked.
struct Unmapping {
  std::vector<Range> pages;
  std::vector<std::shared_ptr<View>> views;

  void carry_out(Device& device) noexcept;
};

/// The views of one arena. They outlive their blocks, so a repeating job stops calling the driver.
class Views {
 public:
  explicit Views(Bytes page_size) : page_size_(page_size) {}

  void add(std::shared_ptr<View> view);

  /// A kTake plan over the tightest free window of any view.
  std::optional<Plan> find(const Vacancy& vacancy, Bytes size);

  /// Drops unused views, least recently used first, until they have fewer than `slots`.
  void evict(std::size_t slots, Epoch done, Unmapping& unmapping);
  /// Takes the pages marked in `leaving` out of every view.
  void forget(const std::vector<bool>& leaving, Unmapping& unmapping);

  /// The views' addresses, in pages. A slot outlives a page that was given back.
  [[nodiscard]] std::size_t slots() const { return slots_; }
  [[nodiscard]] std::size_t mapped_pages() const { return mapped_pages_; }

 private:
  void unmap_slot(View& view, std::size_t slot, Unmapping& unmapping);

  Bytes page_size_;
  std::vector<std::shared_ptr<View>> views_;
  std::size_t slots_ = 0;
  std::size_t mapped_pages_ = 0;
  std::uint64_t uses_ = 0;
};

}  // namespace millpond::core
