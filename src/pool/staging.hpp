#pragma once

#include <list>

#include "order/event_pool.hpp"
#include "policy/forecast.hpp"
#include "pool/parts.hpp"

namespace millpond::core {

/// Gives matrix products copies on the device of operands that lie on the host, fetched ahead where
/// the order repeats. Each stream's copies lie on a *stage*, a block that the pool supplies.
///
/// A copy may serve a later product only if nothing can have written its source meanwhile. So the
/// caller reports each *hazard*: a submission that may write memory on the host. Its copies are
/// dropped, and no other stream keeps new ones until that submission is complete.
class Staging : Parts {
  struct Copy;
  struct Stage;

 public:
  /// One product, from `begin_product` to `end_product`.
  class Product {
    friend class Staging;
    Stage* stage_ = nullptr;
    std::vector<Copy*> copies_;
  };
  struct Traffic {
    Bytes ahead = 0;
    Bytes on_demand = 0;
  };

  explicit Staging(const Parts& parts) : Parts(parts) {}
  ~Staging();
  Staging(const Staging&) = delete;
  Staging& operator=(const Staging&) = delete;

  // ---- Stages

  /// The size of the stage that the stream needs anew for these operands, or 0. `room` is the most
  /// that the pool can hold.
  Bytes wanted_for(const StreamRef& stream, std::span<const Range> operands, Bytes room) NEEDS_LOCK;
  /// Returns the block that the caller must free: the stream's last stage, this one, or 0.
  Address add_stage(const StreamRef& stream, Range block) NEEDS_LOCK;
  enum Which : std::uint8_t {
    /// Those that fetch nothing ahead, and have had no product while the job freed as much as the
    /// pool holds. Each time, the next must go unused for longer.
    kUnused,
    kTooLarge,  ///< Those that have been far too large since the last such call.
    kAll,
  };
  /// Gives up stages that no product is using now, for the caller to free.
  std::vector<Address> take_stages(Which which) NEEDS_LOCK;
  [[nodiscard]] Bytes bytes() const NEEDS_LOCK;

  // ---- Products. Hold a passage of the submission gate.

  void begin_product() NEEDS_LOCK { ++open_submissions_; }
  /// Changes the address of each operand that gets a copy, and makes the stream wait for that.
  void stage(Product& product, const StreamRef& stream, std::span<Range> operands) NEEDS_LOCK;
  void end_product(Product& product) noexcept NEEDS_LOCK;

  // ---- Hazards

  /// These two enclose the submission. Without `written`, it may write anything.
  void begin_hazard(const std::optional<std::vector<Range>>& written) NEEDS_LOCK;
  /// Without `stream`, it is on none of this device's.
  void end_hazard(std::optional<StreamHandle> stream) NEEDS_LOCK;
  void drop_copies_of(Range source) NEEDS_LOCK;
  /// The device has no work, and its pages are about to move.
  void note_standstill() NEEDS_LOCK;
  /// There may be hazards that are not reported.
  void lose_track() NEEDS_LOCK;

  [[nodiscard]] bool has_lost_track() const NEEDS_LOCK {
    return !knows_hazards_ && !stages_.empty();
  }

  [[nodiscard]] const Traffic& traffic() const NEEDS_LOCK { return traffic_; }

 private:
  struct Copy : Range {
    [[nodiscard]] Address address_for(Address original) const {
      return begin + source.begin % kAlignment + (original - source.begin);
    }

    Range source;
    EventHandle filled{};
    std::vector<Range>
        near;  ///< The parts of the source that lie on the device, until they are copied.
    bool is_valid = false;
    bool is_expected = false;
    int products = 0;  ///< Those that have its address, and are not submitted yet.
  };
  struct Stage : Range {
    StreamRef stream;
    std::list<Copy> copies;
    Address next = 0;
    Forecast forecast;
    bool follows_opaque = false;
    bool could_fetch_ahead = false;  ///< Until then, it needs room for one product only.
    bool is_position_last = true;    ///< No product has come after it.
    int products = 0;
    Bytes most_wanted = 0;
    Bytes freed_by_last_use = 0;  ///< By the job.
    StreamHandle copier{};
    EventHandle position{};  ///< In the stream's work: that which may use the stage comes before.
  };

  Stage* stage_of(const StreamRef& stream) NEEDS_LOCK;
  void close(Stage& stage) NEEDS_LOCK;
  bool may_keep_copies(const Stage& stage) NEEDS_LOCK;
  static Copy* find_copy(Stage& stage, Range source);
  static std::optional<Address> find_place(const Stage& stage, Bytes size, bool spares_expected);
  Copy* fetch(Stage& stage, Range source, bool spares_expected, Bytes& traffic) NEEDS_LOCK;
  void await(Copy& copy, StreamHandle stream) NEEDS_LOCK;
  std::vector<Range> expect(Stage& stage) NEEDS_LOCK;

  std::list<Stage> stages_;
  EventPool events_{device_};
  /// An event after each stream's last hazard.
  std::map<StreamRef, EventHandle> hazards_;
  bool knows_hazards_ = false;
  int open_submissions_ = 0;
  Bytes unused_backoff_ = 1;
  bool has_followed_stream_ = false;  ///< The copier has, for the present product.
  Traffic traffic_;
};

}  // namespace millpond::core
