#pragma once

#include "device/host/host_memory.hpp"
#include "device/host/host_pages.hpp"
#include "share/counters.hpp"

namespace millpond::core {

/// Which receiver has each send of an export, in memory that the sender and its receivers map, so
/// that taking a send and giving it back need no message. A send whose place is occupied by an
/// older one is not posted here, and is leased by a request instead. Thread-safe.
class Claims {
 public:
  /// Never 0.
  using Receiver = std::uint32_t;
  static constexpr std::size_t kSlots = std::size_t{1} << 15;
  /// The shared file holds the counters, and then the claims.
  static constexpr Bytes kFileBytes = Counters::kBytes + kSlots * sizeof(Counter);

  struct State {
    Receiver receiver = 0;  ///< 0 if nobody has claimed it.
    bool is_returned = false;
  };

  explicit Claims(const Descriptor& file)
      : words_(reinterpret_cast<Counter*>(
                   map_file({0, kSlots * sizeof(Counter)}, file.get(), Counters::kBytes)),
               kSlots) {}
  ~Claims() {
    host_memory::release({reinterpret_cast<Address>(words_.data()), words_.size_bytes()});
  }
  Claims(const Claims&) = delete;
  Claims& operator=(const Claims&) = delete;

  // The sender's side.

  void post(std::uint64_t send) {
    std::uint64_t vacant = 0;
    word_of(send).compare_exchange_strong(vacant, tag_of(send));
  }
  void mark_dropped(std::uint64_t send) {
    if (is_about(send, word_of(send))) word_of(send) |= kDropped;
  }
  [[nodiscard]] State state_of(std::uint64_t send) const {
    const std::uint64_t word = word_of(send);
    if (!is_about(send, word)) return {};
    return {static_cast<Receiver>(word), (word & kReturned) != 0};
  }
  /// Ends the posting. False if a receiver has claimed the send meanwhile.
  bool withdraw(std::uint64_t send) {
    std::uint64_t word = word_of(send);
    return !is_about(send, word) ||
           (static_cast<Receiver>(word) == 0 && word_of(send).compare_exchange_strong(word, 0));
  }
  /// Ends a claim whose receiver is done or dead.
  void clear(std::uint64_t send) { word_of(send) = 0; }

  // A receiver's side.

  /// True for one caller at most, and only while the sender holds the memory for this send.
  bool claim(std::uint64_t send, Receiver receiver) {
    for (std::uint64_t word = word_of(send);
         is_about(send, word) && static_cast<Receiver>(word) == 0;) {
      if (word_of(send).compare_exchange_weak(word, word | receiver)) return true;
    }
    return false;
  }
  /// Whether the sender has let go of the memory of a claimed send, and so cannot write to it.
  [[nodiscard]] bool is_dropped(std::uint64_t send) const {
    return (word_of(send) & kDropped) != 0;
  }
  /// Returns whether the sender has let go, and so must be told.
  bool give_back(std::uint64_t send) { return (word_of(send).fetch_or(kReturned) & kDropped) != 0; }

 private:
  // From the lowest bit: the receiver, two flags, and which of the sends with this place it is.
  static constexpr std::uint64_t kReturned = std::uint64_t{1} << 32;
  static constexpr std::uint64_t kDropped = std::uint64_t{1} << 33;
  static constexpr int kTagShift = 34;

  static std::uint64_t tag_of(std::uint64_t send) { return (send / kSlots + 1) << kTagShift; }
  static bool is_about(std::uint64_t send, std::uint64_t word) {
    return word >> kTagShift << kTagShift == tag_of(send);
  }
  [[nodiscard]] Counter& word_of(std::uint64_t send) const { return words_[send % kSlots]; }

  std::span<Counter> words_;
};

}  // namespace millpond::core
