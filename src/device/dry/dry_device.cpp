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

class DryDevice final : public Device {
 public:
  DryDevice() { extents_.release(extents_.open(kAddresses), unreserved_, 0); }

  [[nodiscard]] const DeviceTraits& traits() const override { return traits_; }
  Port& port() override { fail(MILLPOND_UNSUPPORTED, "the dry device has no memory to share"); }
  Bytes free_memory() override { return traits_.capacity; }

  Address reserve(Bytes size, Bytes /*alignment*/) override {
    const std::lock_guard guard(mutex_);
    size = round_up(size, kReservationStep);
    Extent* hole = unreserved_.best_fit(size);
    if (hole == nullptr) fail(MILLPOND_OUT_OF_MEMORY, "no addresses are left");
    reserved_[hole->begin] = extents_.take(hole, size);
    return hole->begin;
  }
  void unreserve(Range range) noexcept override {
    const std::lock_guard guard(mutex_);
    extents_.release(reserved_.extract(range.begin).mapped(), unreserved_, 0);
  }
  std::optional<PageHandle> create_page(Bytes /*size*/) override { return PageHandle{}; }
  void destroy_page(PageHandle /*page*/, Bytes /*size*/) noexcept override {}
  void map(Address /*at*/, std::span<const PageHandle> /*pages*/, Bytes /*size*/) override {}
  void unmap(Range /*page*/) noexcept override {}
  void allow_access_from(int /*peer*/) override {}
  std::optional<Address> allocate_segment(Bytes size) override { return reserve(size, 0); }
  void free_segment(Range segment) noexcept override { unreserve(segment); }

  StreamHandle create_stream() override { return StreamHandle{++last_stream_}; }
  void destroy_stream(StreamHandle /*stream*/) noexcept override {}
  std::uint64_t stream_id(StreamHandle stream) override {
    return static_cast<std::uint64_t>(stream);
  }
  Capture capture_of(StreamHandle /*stream*/) override { return {}; }
  void on_graph_death(StreamHandle /*stream*/, HostFunction function, void* argument) override {
    function(argument);
  }
  void enqueue(StreamHandle /*stream*/, HostFunction function, void* argument) override {
    function(argument);
  }
  void sleep(StreamHandle /*stream*/, std::uint64_t /*nanoseconds*/) override {}
  void gather(StreamHandle /*stream*/, Address /*to*/, const Gather& /*elements*/) override {}
  void fill(StreamHandle /*stream*/, Range /*range*/, std::uint8_t /*byte*/) override {}
  void read(StreamHandle /*stream*/, Address /*from*/, std::span<std::uint8_t> /*to*/) override {
    fail(MILLPOND_UNSUPPORTED, "the dry device has no memory to read");
  }

  EventHandle create_event() override { return {}; }
  void destroy_event(EventHandle /*event*/) noexcept override {}
  void record(EventHandle /*event*/, StreamHandle /*stream*/) override {}
  void record_context(EventHandle /*event*/) override {}
  bool is_done(EventHandle /*event*/) override { return true; }
  void wait(StreamHandle /*stream*/, EventHandle /*event*/) override {}
  void synchronize(EventHandle /*event*/) override {}

 private:
  const DeviceTraits traits_{.name = "dry", .capacity = 1024 * kGiB};
  std::atomic<std::uintptr_t> last_stream_ = static_cast<std::uintptr_t>(StreamHandle::kPerThread);
  std::mutex mutex_;
  Extents extents_;
  HoleSet unreserved_;
  std::unordered_map<Address, Extent*> reserved_;
};

}  // namespace

std::unique_ptr<Device> make_dry_device() { return std::make_unique<DryDevice>(); }

}  // namespace millpond::core
