#pragma once

#include <fcntl.h>

#include <memory>

#include "base/interruption.hpp"
#include "device/host/host_pages.hpp"

namespace millpond::core {

/// The host device between processes. Its pool is always paged, so it has no segments.
class HostPort final : public Port {
 public:
  using RunOn = std::function<void(StreamHandle, std::function<void()>)>;

  HostPort(HostPages& pages, RunOn run_on) : pages_(pages), run_on_(std::move(run_on)) {}

  std::optional<PageHandle> create_lone_page(Bytes size) override {
    return pages_.create(size, true);
  }

  Ticket export_page(PageHandle page) override {
    const HostPages::Place place = pages_.place_of(page);
    Descriptor copy([&] { return fcntl(place.file, F_DUPFD_CLOEXEC, 0); });
    if (!copy) fail_from_errno("dup");
    return {std::make_shared<Descriptor>(std::move(copy)), {place.offset}};
  }
  void map_tickets(Address at, std::span<const Ticket> tickets, Bytes page_size) override {
    // What a failure leaves mapped is replaced later, or goes with the reservation.
    for (const Ticket& ticket : tickets) {
      map_file({at, page_size}, ticket.descriptor->get(), ticket.words[0]);
      at += page_size;
    }
  }

  Ticket export_segment(Address /*segment*/) override { refuse_segments(); }
  Address open_segment(const Ticket& /*ticket*/) override { refuse_segments(); }
  void close_segment(Address /*segment*/) noexcept override {}

  std::optional<SharedEvent> create_shared_event() override { return {}; }

  Address reach(std::span<Counter> /*counters*/) override { return 0; }
  void signal(StreamHandle stream, ReachedCounter counter, std::uint64_t value) override {
    run_on_(stream, [=] { *counter.on_host = value; });
  }
  void await(StreamHandle stream, ReachedCounter counter, std::uint64_t value) override {
    run_on_(stream, [=] { poll_until([=] { return *counter.on_host >= value; }); });
  }

  [[noreturn]] static void refuse_segments() {
    fail(MILLPOND_UNSUPPORTED, "the host device has no segments");
  }

 private:
  HostPages& pages_;
  RunOn run_on_;
};

}  // namespace millpond::core
