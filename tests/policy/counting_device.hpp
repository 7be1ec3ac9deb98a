#pragma once

#include <functional>

#include "device/dry/dry_device.hpp"

namespace millpond::core {

/// The machine that a scenario runs on.
struct Card {
  Bytes capacity = 80 * kGiB;
  Time lag{};             ///< How far the host may run ahead of a stream.
  Time extra_map_time{};  ///< For each page, on a driver that is slower than an H100's.
  Bytes largest_reservation = kUnlimited;
};

struct Calls {
  std::uint64_t clock_readings = 0;
  std::uint64_t reservations = 0;
  Bytes addresses = 0;  ///< Reserved now.
  std::uint64_t pages_made = 0;
  std::uint64_t events = 0;
  std::uint64_t queries = 0;
};

/// The dry device as a card of any size, which counts the calls that take time on a GPU. It is for
/// one thread.
class CountingDevice final : public Device {
 public:
  explicit CountingDevice(const Card& card) : card_(card), dry_(make_dry_device(card.lag)) {}
  ~CountingDevice() override { dry_->destroy_event(marker_); }

  [[nodiscard]] const Calls& calls() const { return calls_; }
  /// The pool is unlocked during a wait, so `action` can stand for another thread.
  void after_each_wait(std::function<void()> action) { after_wait_ = std::move(action); }
  /// The host does something else.
  void pass(Time time) {
    dry_->sleep(host_, time.count());
    dry_->record(marker_, host_);
    dry_->synchronize(marker_);
  }

  [[nodiscard]] const DeviceTraits& traits() const override { return traits_; }
  Time now() override {
    ++calls_.clock_readings;
    return dry_->now();
  }
  Bytes free_memory() override { return card_.capacity - used_; }
  Address reserve(Bytes size, Bytes alignment) override {
    if (size > card_.largest_reservation) fail(MILLPOND_OUT_OF_MEMORY, "addresses are scarce");
    ++calls_.reservations;
    calls_.addresses += size;
    return dry_->reserve(size, alignment);
  }
  void unreserve(Range range) noexcept override {
    calls_.addresses -= range.size;
    dry_->unreserve(range);
  }
  std::optional<PageHandle> create_page(Bytes size) override {
    if (size > free_memory()) return {};
    ++calls_.pages_made;
    used_ += size;
    return dry_->create_page(size);
  }
  void destroy_page(PageHandle page, Bytes size) noexcept override {
    used_ -= size;
    dry_->destroy_page(page, size);
  }
  void map(Address at, std::span<const PageHandle> pages, Bytes size) override {
    dry_->map(at, pages, size);
    if (card_.extra_map_time > Time{}) pass(card_.extra_map_time * std::ssize(pages));
  }
  void record(EventHandle event, StreamHandle stream) override {
    ++calls_.events;
    dry_->record(event, stream);
  }
  bool is_done(EventHandle event) override {
    ++calls_.queries;
    return dry_->is_done(event);
  }
  bool is_idle(StreamHandle stream) override {
    dry_->record(marker_, stream);
    return is_done(marker_);
  }
  void synchronize(EventHandle event) override {
    dry_->synchronize(event);
    after_wait_();
  }

  // ---- The rest is the dry device's, or has no use here.

  StreamHandle create_stream() override { return dry_->create_stream(); }
  std::uint64_t stream_id(StreamHandle stream) override { return dry_->stream_id(stream); }
  void sleep(StreamHandle stream, std::uint64_t time) override { dry_->sleep(stream, time); }
  EventHandle create_event() override { return dry_->create_event(); }
  void destroy_event(EventHandle event) noexcept override { dry_->destroy_event(event); }
  void record_context(EventHandle event, const CapturePass& pass) override {
    dry_->record_context(event, pass);
  }
  void wait(StreamHandle stream, EventHandle event) override { dry_->wait(stream, event); }
  Port& port() override { return dry_->port(); }
  Capture capture_of(StreamHandle) override { return {}; }
  std::optional<Address> allocate_segment(Bytes) override { return {}; }
  void free_segment(Range) noexcept override {}
  void unmap(Range) noexcept override {}
  void allow_access_from(int) override {}
  void destroy_stream(StreamHandle) noexcept override {}
  void on_graph_death(StreamHandle, const std::function<void()>&) override {}
  void enqueue(StreamHandle, HostFunction, void*) override {}
  void gather(StreamHandle, Address, const Gather&) override {}
  void fill(StreamHandle, Range, std::uint8_t) override {}
  void read(StreamHandle, Address, std::span<std::uint8_t>) override {}

 private:
  const Card card_;
  const std::unique_ptr<Device> dry_;
  const StreamHandle host_ = dry_->create_stream();
  const EventHandle marker_ = dry_->create_event();
  const DeviceTraits traits_{.name = "counting", .capacity = card_.capacity};
  Bytes used_ = 0;
  Calls calls_;
  std::function<void()> after_wait_ = [] {};
};

}  // namespace millpond::core
