#pragma once

#include <list>

#include "share/offers.hpp"
#include "share/socket.hpp"

namespace millpond::core {

/// This process as the source of shared arrays: a socket, and a thread that answers on it. It
/// starts with the first share and lasts as long as the process.
class Sender {
 public:
  static Sender& get();
  /// Null if nothing was ever shared.
  static Sender* existing();
  /// What is held on a device for other processes.
  static Bytes shared_bytes(int device);
  /// From now on, no write of this process counts as finished for a receiver.
  static void abandon_writes();

  Handle share(Array& array, std::uint32_t opens) { return offers_.add(array, opens, name_); }
  [[nodiscard]] bool made(const Handle& handle) const { return handle.sender == name_; }
  Offers& offers() { return offers_; }

 private:
  struct Receiver {
    Socket socket;
    Descriptor process;
    std::unordered_map<std::uint64_t, OfferRef> loans;
  };

  Sender() = default;

  [[noreturn]] void serve();
  void admit();
  /// False if the receiver has gone.
  bool answer(Receiver& receiver);
  void fill_reply(Receiver& receiver, Request kind, std::uint64_t sequence, Message& request,
                  Message& reply);
  void dismiss(Receiver& receiver);

  const Secret name_ = make_secret();
  const Socket listener_ = Socket::listen(name_);
  Offers offers_;
  std::list<Receiver> receivers_;  ///< Only the serving thread uses them.
};

}  // namespace millpond::core
