#include "share/shared_pages.hpp"

#include <poll.h>

#include "pool/process.hpp"
#include "share/spare_descriptors.hpp"

namespace millpond::core {
namespace {

using Clock = std::chrono::steady_clock;

/// A receiver may be stopped. It is waited for once, and not again until it has answered.
constexpr std::chrono::seconds kLongestRecall{1};
constexpr std::size_t kMostInOneRecall = 8192;

}  // namespace

bool SharedPages::Holder::await_answers(Clock::time_point deadline) {
  while (answered_ < asked_) {
    const auto left = std::chrono::ceil<std::chrono::milliseconds>(deadline - Clock::now());
    if (!wait_for_events(socket_.number(), POLLIN, std::max(left, {}))) return false;
    std::optional<Message> answer = socket_.receive();
    if (!answer) return false;
    answered_ = answer->take<std::uint64_t>();
  }
  return true;
}

std::unique_ptr<SharedPages::Pin> SharedPages::pin(int device, const Backing& backing) {
  Port& port = Process::get().pool(device).device().port();
  port.set_page_end_hook(hook_);
  std::vector<std::uint64_t> serials;
  const std::lock_guard guard(mutex_);
  for (const auto& [serial, handle] : backing.pages) {
    const auto [entry, is_new] = pages_.try_emplace(
        serial, Page{&port, handle, backing.is_segment, device == MILLPOND_HOST});
    if (is_new) serials_[{&port, handle}] = serial;
    ++entry->second.pins;
    serials.push_back(serial);
  }
  return std::make_unique<Pin>(*this, std::move(serials));
}

void SharedPages::unpin(const std::vector<std::uint64_t>& serials) {
  const std::lock_guard guard(mutex_);
  for (const std::uint64_t serial : serials) {
    if (const auto found = pages_.find(serial); found != pages_.end()) --found->second.pins;
  }
  has_unpinned_since_closing_ = true;
}

SharedPages::Page& SharedPages::page_of(std::uint64_t serial) {
  const auto found = pages_.find(serial);
  if (found == pages_.end()) fail(MILLPOND_INVALID_ARGUMENT, "the sender has freed that memory");
  return found->second;
}

Ticket SharedPages::ticket_of(Page& page) {
  if (page.ticket) return *page.ticket;
  if (page.is_segment) {
    return page.ticket.emplace(page.port->export_segment(static_cast<Address>(page.handle)));
  }
  Ticket ticket = page.port->export_page(page.handle);
  if (page.is_on_host) return ticket;  // A host ticket is only a dup, too cheap to store.
  auto copy = copy_to_spare_number(*ticket.descriptor);
  if (!copy && close_unpinned_tickets()) copy = copy_to_spare_number(*ticket.descriptor);
  if (!copy) return ticket;
  ticket.descriptor = std::move(copy);
  return page.ticket.emplace(std::move(ticket));
}

bool SharedPages::close_unpinned_tickets() {
  if (!std::exchange(has_unpinned_since_closing_, false)) return false;
  for (auto& [serial, page] : pages_) {
    if (page.pins == 0) page.ticket.reset();
  }
  return true;
}

std::vector<Ticket> SharedPages::lasting_tickets(const Pin& pin) {
  std::vector<Ticket> tickets(pin.serials().size());
  const std::lock_guard guard(mutex_);
  for (std::size_t index = 0; index < tickets.size(); ++index) {
    Page& page = page_of(pin.serials()[index]);
    ticket_of(page);
    if (!page.ticket) break;
    tickets[index] = *page.ticket;
  }
  return tickets;
}

std::shared_ptr<SharedPages::Holder> SharedPages::add_holder(Socket socket) {
  auto holder = std::make_shared<Holder>(std::move(socket));
  const std::lock_guard guard(mutex_);
  std::erase_if(holders_, std::mem_fn(&std::weak_ptr<Holder>::expired));
  holders_.push_back(holder);
  return holder;
}

std::vector<Ticket> SharedPages::hand_out(std::span<const std::uint64_t> serials, Holder& holder) {
  std::vector<Ticket> tickets;
  const std::lock_guard guard(mutex_);
  try {
    for (const std::uint64_t serial :
         serials.first(std::min(serials.size(), Message::kMostDescriptors))) {
      tickets.push_back(ticket_of(page_of(serial)));
      holder.serials_.insert(serial);
    }
  } catch (const Error&) {
    if (tickets.empty()) throw;  // Sending a part frees descriptors for the rest.
  }
  return tickets;
}

std::vector<std::uint64_t> SharedPages::take_recalled(Holder& holder, std::uint64_t ended) {
  const std::lock_guard guard(mutex_);
  if (holder.serials_.erase(ended) == 0) return {};
  std::vector<std::uint64_t> recalled{ended};
  std::erase_if(holder.serials_, [&](std::uint64_t serial) {
    const auto page = pages_.find(serial);
    if (recalled.size() == kMostInOneRecall || (page != pages_.end() && page->second.pins > 0)) {
      return false;
    }
    recalled.push_back(serial);
    return true;
  });
  return recalled;
}

void SharedPages::end_page(Port& port, PageHandle handle) {
  std::unique_lock guard(mutex_);
  const auto ended = serials_.extract({&port, handle});
  if (!ended) return;
  pages_.erase(ended.mapped());
  const std::vector<std::weak_ptr<Holder>> holders = holders_;
  guard.unlock();

  const std::lock_guard turn(recalls_mutex_);
  std::vector<std::shared_ptr<Holder>> awaited;
  for (const std::weak_ptr<Holder>& known : holders) {
    const std::shared_ptr<Holder> holder = known.lock();
    if (!holder) continue;
    const std::vector<std::uint64_t> recalled = take_recalled(*holder, ended.mapped());
    if (recalled.empty()) continue;
    const bool is_responsive = holder->await_answers(Clock::now());
    if (holder->socket_.send(Message().put(holder->asked_ + 1, recalled))) {
      ++holder->asked_;
      if (is_responsive) awaited.push_back(holder);
    } else {
      const std::lock_guard again(mutex_);
      holder->serials_.insert(recalled.begin(), recalled.end());  // For the next recall.
    }
  }
  const auto deadline = Clock::now() + kLongestRecall;
  for (const std::shared_ptr<Holder>& holder : awaited) holder->await_answers(deadline);
}

}  // namespace millpond::core
