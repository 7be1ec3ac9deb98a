#include "share/sender.hpp"

#include <fcntl.h>
#include <poll.h>

#include "share/lifecycle.hpp"

namespace millpond::core {
namespace {

/// A dying process may close its socket before the driver has stopped its kernels. Its arrays are
/// held until it has exited. That wait has an end, since an exec closes the socket too.
constexpr std::chrono::seconds kLongestDeath{30};
/// For where its exit cannot be seen, as in another PID namespace.
constexpr std::chrono::seconds kUsualDeath{2};

struct Started {
  std::mutex mutex;
  std::atomic<Sender*> sender = nullptr;
  bool has_abandoned_writes = false;
};

Ticket ticket_for(const Offer& offer, std::uint64_t index) {
  const BeforeExit scope;
  Port& port = Process::get().pool(offer.device).device().port();
  const PageHandle page = offer.backing.pages.at(index).handle;
  return offer.backing.is_segment ? port.export_segment(static_cast<Address>(page))
                                  : port.export_page(page);
}

}  // namespace

Sender& Sender::get() {
  auto& started = of_this_process<Started>();
  const std::lock_guard guard(started.mutex);
  if (started.sender == nullptr) {
    auto* sender = new Sender;
    if (started.has_abandoned_writes) sender->offers().abandon_writes();
    std::thread([sender] { sender->serve(); }).detach();
    started.sender = sender;
    Process::get().set_shared_bytes_source(shared_bytes);
  }
  return *started.sender;
}

Sender* Sender::existing() { return of_this_process<Started>().sender; }

Bytes Sender::shared_bytes(int device) {
  Sender* sender = existing();
  return sender != nullptr ? sender->offers().bytes(device) : 0;
}

void Sender::abandon_writes() {
  auto& started = of_this_process<Started>();
  const std::lock_guard guard(started.mutex);
  if (std::exchange(started.has_abandoned_writes, true)) return;
  if (Sender* sender = started.sender) sender->offers().abandon_writes();
}

void Sender::serve() {
  while (true) {
    std::vector<pollfd> watched{{.fd = listener_.number(), .events = POLLIN}};
    for (const Receiver& receiver : receivers_) {
      watched.push_back({.fd = receiver.socket.number(), .events = POLLIN});
    }
    if (poll(watched.data(), watched.size(), -1) < 0) continue;
    auto event = watched.begin();
    receivers_.remove_if([&](Receiver& receiver) {
      if ((++event)->revents == 0 || answer(receiver)) return false;
      dismiss(receiver);
      return true;
    });
    if (watched.front().revents != 0) admit();
  }
}

void Sender::admit() {
  if (std::optional<Socket> socket = listener_.accept()) {
    Descriptor process = socket->watch_process();
    receivers_.push_back({*std::move(socket), std::move(process)});
  } else {
    std::this_thread::sleep_for(std::chrono::milliseconds(1));  // There may be no descriptor left.
  }
}

bool Sender::answer(Receiver& receiver) {
  std::optional<Message> request = receiver.socket.receive({});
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
    if (kind == Request::kRelease) {
      for (const auto loan : request->take<std::vector<std::uint64_t>>())
        receiver.loans.erase(loan);
      return true;
    }
    fill_reply(receiver, kind, sequence, *request, reply.put(sequence, MILLPOND_OK));
  } catch (const Error& error) {
    refuse(error.status(), error.what());
  } catch (const std::exception& error) {
    refuse(MILLPOND_INTERNAL_ERROR, error.what());
  }
  // Hanging up would tell a live receiver that we are dead, and free what it still uses.
  std::ignore = receiver.socket.send(reply, false);
  return true;
}

void Sender::fill_reply(Receiver& receiver, Request kind, std::uint64_t sequence, Message& request,
                        Message& reply) {
  if (kind == Request::kOpen) {
    const OfferRef offer = offers_.open(request.take<Handle>());
    receiver.loans.emplace(sequence, offer);
    offer->parcel.put_into(reply);
    return;
  }
  if (kind == Request::kCancel) {
    offers_.cancel(request.take<Handle>());
    return;
  }
  const auto loan = receiver.loans.find(request.take<std::uint64_t>());
  if (loan == receiver.loans.end()) fail(MILLPOND_INVALID_ARGUMENT, "no such array was opened");
  if (kind == Request::kCounters) {
    const int file = offers_.counters_file().get();
    reply.descriptor = Descriptor([&] { return fcntl(file, F_DUPFD_CLOEXEC, 0); });
    if (!reply.descriptor) fail_from_errno("the sender's dup");
  } else {
    Ticket ticket = ticket_for(*loan->second, request.take<std::uint64_t>());
    reply.put(ticket.words).descriptor = std::move(ticket.descriptor);
  }
}

void Sender::dismiss(Receiver& receiver) {
  const auto is_on_gpu = [](const auto& loan) { return loan.second->device != MILLPOND_HOST; };
  if (std::ranges::none_of(receiver.loans, is_on_gpu)) return;
  std::thread([process = std::move(receiver.process), loans = std::move(receiver.loans)] {
    wait_for_events(process.get(), POLLIN, process ? kLongestDeath : kUsualDeath);
  }).detach();
}

}  // namespace millpond::core
