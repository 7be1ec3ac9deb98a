#pragma once

#include "share/exports.hpp"
#include "share/offers.hpp"
#include "share/server.hpp"

namespace millpond::core {

/// This process as the source of shared memory: a socket, and a thread that answers on it. It
/// starts with the first share and lasts as long as the process.
class Sender final : Server {
 public:
  static Sender& get();
  /// Null if nothing was ever shared.
  static Sender* existing();
  /// Null unless this process's own has that name. The driver cannot open its own segments.
  static Sender* named(const Secret& name) {
    Sender* own = existing();
    return own != nullptr && own->name_ == name ? own : nullptr;
  }
  /// What is held on a device for other processes.
  static Bytes shared_bytes(int device);
  /// An address in each block that they have open, or may yet open.
  static std::vector<Address> shared_blocks(int device);
  /// From now on, no write of this process counts as finished for a receiver.
  static void abandon_writes();

  [[nodiscard]] const Secret& name() const { return name_; }
  Offers& offers() { return offers_; }
  Exports& exports() { return exports_; }
  Counters& counters() { return counters_; }
  /// Frees what receivers have given back, and waits a moment for that.
  void collect();

 private:
  /// Keeps an offer or an export alive.
  struct Leased {
    template <class Shared>
    static Leased of(const std::shared_ptr<const Shared>& shared) {
      return {shared->device, {shared, shared->pages.get()}};
    }

    int device;
    std::shared_ptr<const SharedPages::Pin> pages;  ///< Owns the whole; null for an empty array.
  };
  struct Receiver {
    std::shared_ptr<const Descriptor> process;
    Claims::Receiver number;
    std::shared_ptr<SharedPages::Holder> holder;
    std::unordered_map<std::uint64_t, Leased> leases;
  };

  Sender() = default;
  static void end_page(Port& port, PageHandle page) noexcept;

  Door check_door() override;
  void admit(const Socket& socket) override;
  /// False if the receiver has gone.
  bool answer(const Socket& socket, Receiver& receiver);
  /// False if the request has no reply.
  bool fill_reply(Receiver& receiver, Request kind, std::uint64_t sequence, Message& request,
                  Message& reply);
  Leased leased_by(const Receiver& receiver, const Permit& permit);
  void put_tickets(Receiver& receiver, Message& request, Message& reply);
  void dismiss(const std::shared_ptr<Receiver>& receiver);

  const Secret name_ = make_secret();
  const Socket listener_ = Socket::listen(name_);
  const std::shared_ptr<const Descriptor> file_ =
      std::make_shared<Descriptor>(make_memory_file(Claims::kFileBytes));
  Counters counters_{*file_};
  Claims claims_{*file_};
  SharedPages pages_{end_page};
  const std::shared_ptr<Worker> dropper_ = Worker::start();
  Offers offers_{counters_, pages_, *dropper_};
  Exports exports_{counters_, claims_, pages_, *dropper_};
  Claims::Receiver last_receiver_ = 0;  ///< Only the serving thread uses it.
};

}  // namespace millpond::core
