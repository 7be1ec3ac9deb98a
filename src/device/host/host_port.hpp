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
    return {std::move(copy), {place.offset}};
  }
  void map_ticket(Range at, const Ticket& ticket) override {
    map_file(at, ticket.descriptor.get(), ticket.words[0]);
  }

  Ticket export_segment(Address /*segment*/) override { refuse_segments(); }
  Address open_segment(const Ticket& /*ticket*/) override { refuse_segments(); }
  void close_segment(Address /*segment*/) noexcept override {}

  Address reach(std::span<Counter> counters) override {
    return reinterpret_cast<Address>(counters.data());
  }
  void leave(std::span<Counter> /*counters*/) noexcept override {}
  void signal(StreamHandle stream, Address counter, std::uint64_t value) override {
    run_on_(stream, [=] { *reinterpret_cast<Counter*>(counter) = value; });
  }
  void await(StreamHandle stream, Address counter, std::uint64_t value) override {
    run_on_(stream,
            [=] { poll_until([=] { return *reinterpret_cast<Counter*>(counter) >= value; }); });
  }

  [[noreturn]] static void refuse_segments() {
    fail(MILLPOND_UNSUPPORTED, "the host device has no segments");
  }

 private:
  HostPages& pages_;
  RunOn run_on_;
};

}  // namespace millpond::core
