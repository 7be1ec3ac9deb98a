#pragma once

#include <set>

#include "pool/store.hpp"

namespace millpond::core {

/// MILLPOND=check: guards around blocks, and poison in freed ones. A guarded block stays in
/// quarantine after its free, until its work is complete and its guards have been looked at.
/// Call with the store locked. Those that inspect unlock it, and may block.
class Checker {
 public:
  /// What a block needs for its guards.
  static constexpr Bytes kPadding = 2 * kAlignment;

  explicit Checker(Store& store) : store_(store) {}
  ~Checker();
  Checker(const Checker&) = delete;
  Checker& operator=(const Checker&) = delete;

  /// Poisons what the library's own allocator could give this request: its frees on `stream`,
  /// which the call names. Then inspects the quarantine, if that has grown.
  void before_allocating(const StreamRef& stream, Library library);
  /// Takes the padding off both ends of a new block, and fills all but `requested` bytes.
  void guard(Block& block, Bytes requested, const StreamRef& stream);

  /// Waits for the blocks in quarantine, and inspects and releases them.
  void drain() { inspect(kFreedAfterWaiting); }
  /// The same, and inspects the live blocks too.
  void inspect_all() { inspect(kAll); }

 private:
  enum Scope { kFreedAndIdle, kFreedAfterWaiting, kAll };
  /// A block as it was when the inspection began.
  struct Suspect : Range {
    Bytes requested;
    Library library;
    Site site;
  };

  void poison(const StreamRef& stream, Library library);
  void inspect(Scope scope);
  void look_at(std::span<const Suspect> suspects);
  void report(const Suspect& suspect, std::int64_t offset);

  Store& store_;
  std::vector<Block*> poisoned_;  ///< The rest of the quarantine is the store's.
  std::size_t inspect_at_ = 0;
  int inspectors_ = 0;  ///< At most one. It alone releases blocks, and uses the two below.
  std::optional<StreamHandle> reader_;
  std::set<Address> reported_;
};

}  // namespace millpond::core
