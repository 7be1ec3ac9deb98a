#include "device/dry/dry_device.hpp"

#include <atomic>
#include <mutex>
#include <unordered_map>

#include "base/error.hpp"
#include "placement/extents.hpp"

namespace millpond::core {
namespace {

/// Above every real address, so that no pointer of another pool is taken for one of these.
constexpr Range kAddresses{Address{1} << 49, Bytes{1} << 48};
/// Every reservation is a multiple of this, which aligns them all for any page size.
constexpr Bytes kReservationStep = 64 * kMiB;

/// On an H100 a page takes 33 us to make and map, and 31 us to unmap and destroy.
constexpr std::chrono::microseconds kCreateTime{13};
constexpr std::chrono::microseconds kMapTime{20};
constexpr std::chrono::microseconds kDestroyTime{31};

class DryDevice final : public Device {
 public:
  explicit DryDevice(Time lag) : lag_(lag) {
    extents_.release(extents_.open(kAddresses), unreserved_, 0);
  }

  [[nodiscard]] const DeviceTraits& traits() const override { return traits_; }
  Port& port() override { fail(MILLPOND_UNSUPPORTED, "the dry device has no memory to share"); }
  Time now() override { return Time{now_}; }
  Bytes free_memory() override { return excess(traits_.capacity, used_); }

  Address reserve(Bytes size, Bytes /*alignment*/) override {
    const std::lock_guard guard(mutex_);
    size = round_up(size, kReservationStep);
    Extent* hole = unreserved_.best_fit(size);
    if (hole == nullptr) fail(MILLPOND_OUT_OF_MEMORY, "no addresses are left");
    reserved_[hole->begin] = extents_.take(hole, {hole->begin, size});
    return hole->begin;
  }
  void unreserve(Range range) noexcept override {
    const std::lock_guard guard(mutex_);
    extents_.release(reserved_.extract(range.begin).mapped(), unreserved_, 0);
  }
  std::optional<PageHandle> create_page(Bytes size) override {
    if (size > free_memory()) return {};
    used_ += size;
    spend(kCreateTime);
    return PageHandle{};
  }
  void destroy_page(PageHandle /*page*/, Bytes size) noexcept override {
    used_ -= size;
    spend(kDestroyTime);
  }
  void map(Address /*at*/, std::span<const PageHandle> pages, Bytes /*size*/) override {
    spend(kMapTime * std::ssize(pages));
  }
  void unmap(Range /*mappings*/) noexcept override {}
  void allow_access_from(int /*peer*/) override {}
  std::optional<Address> allocate_segment(Bytes size) override {
    return create_page(size) ? std::optional(reserve(size, 0)) : std::nullopt;
  }
  void free_segment(Range segment) noexcept override {
    unreserve(segment);
    destroy_page({}, segment.size);
  }

  StreamHandle create_stream() override { return StreamHandle{++last_stream_}; }
  void destroy_stream(StreamHandle /*stream*/) noexcept override {}
  std::uint64_t stream_id(StreamHandle stream) override {
    return static_cast<std::uint64_t>(stream);
  }
  Capture capture_of(StreamHandle /*stream*/) override { return {}; }
  void enqueue(StreamHandle /*stream*/, HostFunction function, void* argument) override {
    function(argument);
  }
  void sleep(StreamHandle stream, std::uint64_t nanoseconds) override {
    const std::lock_guard guard(mutex_);
    Time& end = ends_[stream];
    end = std::max(end, now()) + Time(nanoseconds);
    pass(end - lag_);
  }
  void gather(StreamHandle /*stream*/, Address /*to*/, const Gather& /*elements*/) override {}
  void fill(StreamHandle /*stream*/, Range /*range*/, std::uint8_t /*byte*/) override {}
  void read(StreamHandle /*stream*/, Address /*from*/, std::span<std::uint8_t> /*to*/) override {
    fail(MILLPOND_UNSUPPORTED, "the dry device has no memory to read");
  }

  EventHandle create_event() override {
    return EventHandle{reinterpret_cast<std::uintptr_t>(new Moment)};
  }
  void destroy_event(EventHandle event) noexcept override { delete &moment_of(event); }
  void record(EventHandle event, StreamHandle stream) override {
    if (lag_ == Time{}) return;
    const std::lock_guard guard(mutex_);
    moment_of(event) = ends_[stream];
  }
  void record_context(EventHandle event, const CapturePass& /*pass*/) override {
    const std::lock_guard guard(mutex_);
    for (const auto& [stream, end] : ends_)
      moment_of(event) = std::max<Time>(moment_of(event), end);
  }
  bool is_done(EventHandle event) override { return moment_of(event).load() <= now(); }
  void wait(StreamHandle stream, EventHandle event) override {
    const std::lock_guard guard(mutex_);
    ends_[stream] = std::max<Time>(ends_[stream], moment_of(event));
  }
  void synchronize(EventHandle event) override { pass(moment_of(event)); }

 private:
  using Moment = std::atomic<Time>;

  static Moment& moment_of(EventHandle event) { return *reinterpret_cast<Moment*>(event); }
  void spend(Time time) { now_ += time.count(); }
  void pass(Time moment) { spend(std::max(moment - now(), Time{})); }

  const Time lag_;
  std::atomic<Time::rep> now_ = 0;
  std::atomic<Bytes> used_ = 0;
  std::unordered_map<StreamHandle, Time> ends_;  ///< When each stream's work so far is over.
  const DeviceTraits traits_{.name = "dry", .capacity = 1024 * kGiB};
  std::atomic<std::uintptr_t> last_stream_ = static_cast<std::uintptr_t>(StreamHandle::kPerThread);
  std::mutex mutex_;
  Extents extents_;
  HoleSet unreserved_;
  std::unordered_map<Address, Extent*> reserved_;
};

}  // namespace

std::unique_ptr<Device> make_dry_device(Time lag) { return std::make_unique<DryDevice>(lag); }

}  // namespace millpond::core
