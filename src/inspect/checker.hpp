#pragma once

#include <functional>
#include <set>

#include "heap/lanes.hpp"
#include "order/order.hpp"
#include "order/retire_queue.hpp"

namespace millpond::core {

/// MILLPOND=check: guards around blocks, and poison in freed ones. A guarded block stays in
/// quarantine after its free, until its work is complete and its guards have been looked at.
class Checker {
 public:
  /// What a block needs for its guards.
  static constexpr Bytes kPadding = 2 * kAlignment;
  /// Which blocks an inspection looks at.
  enum Scope : std::uint8_t { kNone, kFreedAndIdle, kFreed, kAll };
  /// A block as it was when the inspection began.
  struct Suspect : Range {
    explicit Suspect(const Block& block)
        : Range(block),
          requested(block.requested),
          library(block.lane->library()),
          site(block.site) {}

    Bytes requested;
    Library library;
    Site site;
  };
  using OnOverrun = std::function<void(const std::string& description)>;

  Checker(Device& device, Order& order, std::string label, NameOf name_of, OnOverrun on_overrun)
      : device_(device),
        order_(order),
        label_(std::move(label)),
        name_of_(std::move(name_of)),
        on_overrun_(std::move(on_overrun)) {}
  ~Checker();
  Checker(const Checker&) = delete;
  Checker& operator=(const Checker&) = delete;

  /// Takes the padding off both ends of a new block, and fills all but `requested` bytes.
  void guard(Block& block, Bytes requested, const StreamRef& stream);
  /// Puts a freed block in quarantine.
  void hold(Block* block);
  /// Poisons what the library's own allocator could give a request: its frees on `stream`, which
  /// the call names.
  void poison(const StreamRef& stream, Library library);
  /// The inspection that the quarantine is due for.
  [[nodiscard]] Scope due(Bytes live, bool host_may_wait) const;
  [[nodiscard]] Bytes bytes() const { return bytes_; }

  // An inspection is begin_inspection, look_at and end_inspection, on one thread at a time.

  /// The blocks in quarantine whose work is complete.
  std::vector<Block*> begin_inspection();
  void look_at(std::span<const Suspect> suspects) WITHOUT_LOCK;
  /// If they were looked at, they are no longer guarded. Else they stay in quarantine.
  void end_inspection(std::span<Block* const> blocks, bool were_looked_at);

 private:
  void report(const Suspect& suspect, std::int64_t offset);

  Device& device_;
  Order& order_;
  const std::string label_;
  const NameOf name_of_;
  const OnOverrun on_overrun_;
  RetireQueue<Block*> quarantine_;
  std::vector<Block*> unpoisoned_;  ///< Of those, the ones that their lanes would reuse at once.
  Bytes bytes_ = 0;
  std::size_t inspect_at_ = 0;
  std::optional<StreamHandle> reader_;
  std::set<Address> reported_;
};

}  // namespace millpond::core
