#include "share/sender.hpp"

#include <sys/resource.h>

#include "base/blocking.hpp"
#include "base/interruption.hpp"
#include "base/signals.hpp"
#include "share/lifecycle.hpp"

namespace millpond::core {
namespace {

/// A dying process may close its socket before the driver has stopped its kernels. Its arrays are
/// held until it has exited. That wait has an end, since an exec closes the socket too.
constexpr std::chrono::seconds kLongestDeath{30};
/// For where its exit cannot be seen, as in another PID namespace.
constexpr std::chrono::seconds kUsualDeath{2};
/// Letting go of memory may block, or may be what the collecting thread is doing.
constexpr std::chrono::seconds kLongestCollection{1};

struct Started {
  std::mutex mutex;
  std::atomic<Sender*> sender = nullptr;
  bool has_abandoned_writes = false;
};

}  // namespace

Sender& Sender::get() {
  auto& started = of_this_process<Started>();
  const std::lock_guard guard(started.mutex);
  if (started.sender == nullptr) {
    const SignalsBlocked scope;
    auto* sender = new Sender;
    if (started.has_abandoned_writes) sender->counters_.release_all();
    sender->start("millpond share");
    started.sender = sender;
  }
  return *started.sender;
}

Sender* Sender::existing() { return of_this_process<Started>().sender; }

Bytes Sender::shared_bytes(int device) {
  Sender* sender = existing();
  return sender != nullptr ? sender->offers_.bytes(device) + sender->exports_.bytes(device) : 0;
}

std::vector<Address> Sender::shared_blocks(int device) {
  std::vector<Address> blocks;
  if (Sender* sender = existing()) {
    sender->offers_.list_blocks(device, blocks);
    sender->exports_.list_blocks(device, blocks);
  }
  return blocks;
}

void Sender::abandon_writes() {
  auto& started = of_this_process<Started>();
  const std::lock_guard guard(started.mutex);
  if (std::exchange(started.has_abandoned_writes, true)) return;
  if (Sender* sender = started.sender) sender->counters_.release_all();
}

void Sender::collect() {
  exports_.collect();
  const std::uint64_t tasks = dropper_->pushed();
  if (dropper_->has_finished(tasks)) return;
  const BlockingScope blocking;
  const auto deadline = std::chrono::steady_clock::now() + kLongestCollection;
  poll_until(
      [&] { return dropper_->has_finished(tasks) || std::chrono::steady_clock::now() > deadline; });
}

void Sender::end_page(Port& port, PageHandle page) noexcept {
  try {
    if (Sender* sender = existing()) sender->pages_.end_page(port, page);
  } catch (...) {
    return;  // The page then lives until its receivers unmap it themselves.
  }
}

/// A receiver takes three descriptors, so this leaves the program a quarter of its own. Silence
/// ends no connection, since a receiver would take that for the sender's death.
Server::Door Sender::check_door() {
  rlimit descriptors{};
  getrlimit(RLIMIT_NOFILE, &descriptors);
  return {listener_, descriptors.rlim_cur / 4};
}

void Sender::admit(const Socket& socket) {
  const auto receiver = std::make_shared<Receiver>(
      Receiver{std::make_shared<Descriptor>(socket.watch_process()), ++last_receiver_});
  add({socket.descriptor(), [this, socket, receiver] {
         if (answer(socket, *receiver)) return true;
         dismiss(receiver);
         return false;
       }});
}

bool Sender::answer(const Socket& socket, Receiver& receiver) {
  std::optional<Message> request = socket.receive();
  if (!request) return false;
  std::uint64_t sequence = 0;
  Message reply;
  const auto refuse = [&](millpond_status status, const std::string& text) {
    reply = {};
    reply.put(sequence, status, text);
  };
  try {
    const auto kind = request->take<Request>();
    sequence = request->take<std::uint64_t>();
    if (!fill_reply(receiver, kind, sequence, *request, reply.put(sequence, MILLPOND_OK))) {
      return true;
    }
    if (socket.send(reply)) return true;
    fail_from_errno("the sender's reply");
  } catch (const Error& error) {
    refuse(error.status(), error.what());
  } catch (const std::exception& error) {
    refuse(MILLPOND_INTERNAL_ERROR, error.what());
  }
  // Hanging up would tell a live receiver that we are dead, and free what it still uses.
  std::ignore = socket.send(reply);
  return true;
}

bool Sender::fill_reply(Receiver& receiver, Request kind, std::uint64_t sequence, Message& request,
                        Message& reply) {
  switch (kind) {
    case Request::kOpen:
    case Request::kOpenRange: {
      const OfferRef offer = kind == Request::kOpen ? offers_.open(request.take<Handle>())
                                                    : offers_.open(request.take<RangeHandle>());
      receiver.leases.emplace(sequence, Leased::of(offer));
      offer->parcel.put_into(reply);
      return true;
    }
    case Request::kCancel:
      offers_.cancel(request.take<Handle>());
      return true;
    case Request::kWatch: {
      leased_by(receiver, request.take<Permit>());
      const auto [ours, theirs] = Socket::pair();
      receiver.holder = pages_.add_holder(ours);
      reply.put(receiver.number).descriptors = {file_, theirs.descriptor()};
      return true;
    }
    case Request::kPages:
      put_tickets(receiver, request, reply);
      return true;
    case Request::kRelease:
      for (const auto lease : request.take<std::vector<std::uint64_t>>())
        receiver.leases.erase(lease);
      exports_.sweep();
      return false;
    case Request::kLease: {
      const auto handle = request.take<Handle>();
      receiver.leases.emplace(sequence,
                              Leased::of(exports_.lease(handle, request.take<std::uint64_t>())));
      return true;
    }
    case Request::kDecline: {
      const auto handle = request.take<Handle>();
      exports_.decline(handle, request.take<std::uint64_t>());
      return false;
    }
  }
  fail(MILLPOND_INVALID_ARGUMENT, "an unknown request");
}

Sender::Leased Sender::leased_by(const Receiver& receiver, const Permit& permit) {
  if (permit.lease == 0) return Leased::of(exports_.lease(permit.handle));
  const auto lease = receiver.leases.find(permit.lease);
  if (lease == receiver.leases.end()) fail(MILLPOND_INVALID_ARGUMENT, "no such array was opened");
  return lease->second;
}

void Sender::put_tickets(Receiver& receiver, Message& request, Message& reply) {
  const Leased leased = leased_by(receiver, request.take<Permit>());
  const auto first = request.take<std::uint64_t>();
  const auto serials = request.take<std::vector<std::uint64_t>>();
  const auto all =
      leased.pages ? std::span(leased.pages->serials()) : std::span<const std::uint64_t>();
  if (!receiver.holder || first > all.size() || serials.size() > all.size() - first ||
      !std::ranges::equal(serials, all.subspan(first, serials.size()))) {
    fail(MILLPOND_INVALID_ARGUMENT, "those are not the pages of the array");
  }
  const BeforeExit scope;
  std::vector<decltype(Ticket::words)> words;
  for (Ticket& ticket : pages_.hand_out(serials, *receiver.holder)) {
    words.push_back(ticket.words);
    if (ticket.descriptor) reply.descriptors.push_back(std::move(ticket.descriptor));
  }
  reply.put(words);
}

void Sender::dismiss(const std::shared_ptr<Receiver>& receiver) {
  receiver->holder.reset();
  const auto is_on_gpu = [](const auto& lease) { return lease.second.device != MILLPOND_HOST; };
  if (std::ranges::none_of(receiver->leases, is_on_gpu) && !exports_.has_claims(receiver->number)) {
    return;
  }
  if (!receiver->process->is_intact()) receiver->process = std::make_shared<Descriptor>();
  const auto after_exit = [this, receiver] {
    exports_.sweep(receiver->number);
    return false;
  };
  add({receiver->process, after_exit,
       Clock::now() + (*receiver->process ? kLongestDeath : kUsualDeath)});
}

}  // namespace millpond::core
