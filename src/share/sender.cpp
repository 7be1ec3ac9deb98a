#include "share/sender.hpp"

#include <poll.h>

#include "base/blocking.hpp"
#include "base/interruption.hpp"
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
    auto* sender = new Sender;
    if (started.has_abandoned_writes) sender->counters_.release_all();
    std::thread([sender] { sender->serve(); }).detach();
    started.sender = sender;
    Process::get().set_shared_bytes_source(shared_bytes);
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
    receivers_.push_back({*std::move(socket), std::move(process), ++last_receiver_});
  } else {
    std::this_thread::sleep_for(std::chrono::milliseconds(1));  // There may be no descriptor left.
  }
}

bool Sender::answer(Receiver& receiver) {
  std::optional<Message> request = receiver.socket.receive();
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
    if (receiver.socket.send(reply)) return true;
    fail_from_errno("the sender's reply");
  } catch (const Error& error) {
    refuse(error.status(), error.what());
  } catch (const std::exception& error) {
    refuse(MILLPOND_INTERNAL_ERROR, error.what());
  }
  // Hanging up would tell a live receiver that we are dead, and free what it still uses.
  std::ignore = receiver.socket.send(reply);
  return true;
}

bool Sender::fill_reply(Receiver& receiver, Request kind, std::uint64_t sequence, Message& request,
                        Message& reply) {
  switch (kind) {
    case Request::kOpen:
    case Request::kOpenRange: {
      const OfferRef offer = kind == Request::kOpen ? offers_.open(request.take<Handle>())
                                                    : offers_.open(request.take<RangeHandle>());
      receiver.loans.emplace(sequence, Lent::of(offer));
      offer->parcel.put_into(reply);
      return true;
    }
    case Request::kCancel:
      offers_.cancel(request.take<Handle>());
      return true;
    case Request::kWatch: {
      lent_by(receiver, request.take<Permit>());
      const auto [ours, theirs] = Socket::pair();
      receiver.holder = pages_.add_holder(ours);
      reply.put(receiver.number).descriptors = {file_, theirs.descriptor()};
      return true;
    }
    case Request::kPages:
      put_tickets(receiver, request, reply);
      return true;
    case Request::kRelease:
      for (const auto loan : request.take<std::vector<std::uint64_t>>()) receiver.loans.erase(loan);
      exports_.sweep();
      return false;
    case Request::kBorrow: {
      const auto handle = request.take<Handle>();
      receiver.loans.emplace(sequence,
                             Lent::of(exports_.borrow(handle, request.take<std::uint64_t>())));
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

Sender::Lent Sender::lent_by(const Receiver& receiver, const Permit& permit) {
  if (permit.loan == 0) return Lent::of(exports_.borrow(permit.handle));
  const auto loan = receiver.loans.find(permit.loan);
  if (loan == receiver.loans.end()) fail(MILLPOND_INVALID_ARGUMENT, "no such array was opened");
  return loan->second;
}

void Sender::put_tickets(Receiver& receiver, Message& request, Message& reply) {
  const Lent lent = lent_by(receiver, request.take<Permit>());
  const auto first = request.take<std::uint64_t>();
  const auto serials = request.take<std::vector<std::uint64_t>>();
  const auto all = lent.pages ? std::span(lent.pages->serials()) : std::span<const std::uint64_t>();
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

void Sender::dismiss(Receiver& receiver) {
  const auto is_on_gpu = [](const auto& loan) { return loan.second.device != MILLPOND_HOST; };
  if (std::ranges::none_of(receiver.loans, is_on_gpu) && !exports_.has_claims(receiver.number)) {
    return;
  }
  std::thread([this, number = receiver.number, process = std::move(receiver.process),
               loans = std::move(receiver.loans)] {
    wait_for_events(process.get(), POLLIN, process ? kLongestDeath : kUsualDeath);
    exports_.sweep(number);
  }).detach();
}

}  // namespace millpond::core
