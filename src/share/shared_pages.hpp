#pragma once

#include <map>
#include <mutex>
#include <unordered_map>
#include <unordered_set>

#include "device/port.hpp"
#include "share/socket.hpp"

namespace millpond::core {

/// The pages and segments of this process that were ever shared, with their tickets and the
/// receivers that have mapped them. A page is exported once, and its receivers keep it mapped until
/// it ends. Thread-safe.
class SharedPages {
 public:
  /// Says that something shared lies on these pages. It does not keep them alive.
  class Pin {
   public:
    Pin(SharedPages& pages, std::vector<std::uint64_t> serials)
        : pages_(pages), serials_(std::move(serials)) {}
    ~Pin() { pages_.unpin(serials_); }
    Pin(const Pin&) = delete;
    Pin& operator=(const Pin&) = delete;

    [[nodiscard]] const std::vector<std::uint64_t>& serials() const { return serials_; }

   private:
    SharedPages& pages_;
    std::vector<std::uint64_t> serials_;
  };

  /// A receiver that maps pages. A recall is a number and the serials to unmap. The receiver
  /// answers with that number.
  class Holder {
   public:
    explicit Holder(Socket socket) : socket_(std::move(socket)) {}

   private:
    friend class SharedPages;

    /// Whether every recall is answered in time.
    bool await_answers(std::chrono::steady_clock::time_point deadline);

    const Socket socket_;
    std::unordered_set<std::uint64_t> serials_;  ///< Under the pages' mutex.
    std::uint64_t asked_ = 0;                    ///< These two are under the recalls' mutex.
    std::uint64_t answered_ = 0;
  };

  /// `hook` must call `end_page`.
  explicit SharedPages(Port::PageEndHook hook) : hook_(hook) {}

  std::unique_ptr<Pin> pin(int device, const Backing& backing);
  /// Tickets that stay open while the pages are pinned, for receivers that take descriptors out of
  /// this process by their numbers. Those for which the process has no room are empty.
  std::vector<Ticket> lasting_tickets(const Pin& pin);

  std::shared_ptr<Holder> add_holder(Socket socket);
  /// Tickets for the first of these pages, at least one.
  std::vector<Ticket> hand_out(std::span<const std::uint64_t> serials, Holder& holder);

  /// Forgets the page, and waits a moment for its receivers to unmap it.
  void end_page(Port& port, PageHandle handle);

 private:
  struct Page {
    Port* port;
    PageHandle handle;
    bool is_segment;
    bool is_on_host;
    std::size_t pins = 0;
    std::optional<Ticket> ticket;
  };

  void unpin(const std::vector<std::uint64_t>& serials);
  Page& page_of(std::uint64_t serial);
  /// Exports the page unless that was done, and keeps the ticket if there is room.
  Ticket ticket_of(Page& page);
  bool close_unpinned_tickets();
  /// What a holder is asked to unmap when `ended` ends: a trim ends many pages in a row, so it is
  /// all that nothing shared lies on. Empty if the holder does not have that page.
  std::vector<std::uint64_t> take_recalled(Holder& holder, std::uint64_t ended);

  const Port::PageEndHook hook_;
  std::mutex recalls_mutex_;  ///< Taken before the other.
  std::mutex mutex_;
  std::unordered_map<std::uint64_t, Page> pages_;
  std::map<std::pair<Port*, PageHandle>, std::uint64_t> serials_;
  std::vector<std::weak_ptr<Holder>> holders_;
  bool has_unpinned_since_closing_ = false;
};

}  // namespace millpond::core
