#include "device/cuda/cuda_device.hpp"

#include <algorithm>
#include <array>
#include <atomic>
#include <map>
#include <mutex>
#include <vector>

#include "base/error.hpp"
#include "device/cuda/cuda_port.hpp"
#include "device/cuda/driver_reserve.hpp"
#include "device/cuda/kernels.hpp"
#include "device/cuda/paging_trial.hpp"
#include "device/cuda/scopes.hpp"

/// For the calls of a move, which take a little of the card's memory.
#define CHECKED_WITH_RESERVE(name, ...) \
  driver_.check(reserve_.call(driver_.name, __VA_ARGS__), #name)

namespace millpond::core {
namespace {

cu::Event raw(EventHandle event) { return reinterpret_cast<cu::Event>(event); }
using core::raw;

std::vector<GraphNode> graph_nodes(std::span<const cu::Node> nodes) {
  std::vector<GraphNode> converted;
  for (const cu::Node node : nodes) converted.push_back(GraphNode{node});
  return converted;
}

class CudaDevice final : public Device {
 public:
  CudaDevice(const cu::Driver& driver, int ordinal) : driver_(driver) {
    if (ordinal >= driver.device_count()) {
      fail(MILLPOND_NO_DEVICE, "there is no cuda:", ordinal, ": this process sees ",
           driver.device_count(), " GPU(s)");
    }
    CHECKED(cuDeviceGet, &device_, ordinal);
    std::array<char, 256> name{};
    CHECKED(cuDeviceGetName, name.data(), static_cast<int>(name.size()), device_);
    traits_.name = name.data();
    CHECKED(cuDeviceTotalMem_v2, &traits_.capacity, device_);
    properties_.location.id = ordinal;
    access_.push_back({properties_.location});
    // NCCL and other processes can take only pages that were created with these.
    properties_.handle_types = has(cu::kDescriptorExport) ? cu::kDescriptorHandle : 0;
    properties_.rdma_capable = has(cu::kRdmaWithVirtualMemory) ? 1 : 0;
    traits_.has_context_event =
        driver.cuCtxRecordEvent != nullptr && driver.version() >= cu::kContextEventsSince;
    traits_.knows_free_memory = !has(cu::kIntegrated);
    can_map_ = has(cu::kVirtualMemory) && kSmallPage % granularity() == 0;
  }

  ~CudaDevice() override {
    if (legacy_follower_ != nullptr) driver_.cuStreamDestroy_v2(legacy_follower_);
  }

  [[nodiscard]] const DeviceTraits& traits() const override { return traits_; }
  Port& port() override { return *port_; }
  void enter() override {
    cu::Context current = nullptr;
    int device = -1;
    CHECKED(cuCtxGetCurrent, &current);
    if (current != nullptr) CHECKED(cuCtxGetDevice, &device);
    if (device != device_) CHECKED(cuCtxSetCurrent, context());
  }
  bool has_context() override { return context_ != nullptr || driver_.is_active(device_); }
  Bytes free_memory() override {
    const Relaxed scope(driver_, context());
    std::size_t free = 0;
    std::size_t total = 0;
    CHECKED(cuMemGetInfo_v2, &free, &total);
    return excess(free, reserve_.owed());
  }
  void keep_reserve_for_driver(Bytes size) override { reserve_.set_size(size); }

  void trim_drivers_pool(const CapturePass& /*pass*/) noexcept override {
    if (context_ == nullptr || driver_.cuMemPoolTrimTo == nullptr) return;
    const Relaxed scope(driver_, context_);
    cu::MemoryPool pool = nullptr;
    std::uint64_t reserved = 0;
    std::uint64_t used = 0;
    if (driver_.cuDeviceGetDefaultMemPool(&pool, device_) != cu::kSuccess) return;
    driver_.cuMemPoolGetAttribute(pool, cu::kPoolReserved, &reserved);
    driver_.cuMemPoolGetAttribute(pool, cu::kPoolUsed, &used);
    if (reserved <= used) return;
    driver_.cuCtxSynchronize();  // Frees that the host has not seen complete are not trimmed.
    driver_.cuMemPoolTrimTo(pool, 0);
  }

  bool try_paging() override {
    const std::lock_guard guard(trial_mutex_);
    if (has_tried_paging_) return true;
    context();
    const Trial trial = driver_.has_tool_blind_to_pages()
                            ? Trial{true, false,
                                    "another tool manages what cuMemAlloc gives, so the pool uses "
                                    "that, and may hold more"}
                            : find_way_to_page(*this, properties_);
    if (!trial.is_conclusive) return false;
    fallback_ = trial.fallback;
    can_map_ = trial.can_map;
    return has_tried_paging_ = true;
  }
  [[nodiscard]] bool can_map() const override { return can_map_; }
  [[nodiscard]] std::string fallback() const override { return has_tried_paging_ ? fallback_ : ""; }

  Address reserve(Bytes size, Bytes alignment) override {
    const Relaxed scope(driver_, context());
    Address address = 0;
    CHECKED(cuMemAddressReserve, &address, size, alignment, 0, 0);
    return address;
  }
  void unreserve(Range range) noexcept override {
    const Relaxed scope(driver_, context_);
    driver_.cuMemAddressFree(range.begin, range.size);
  }
  std::optional<PageHandle> create_page(Bytes size) override {
    const Relaxed scope(driver_, context());
    if (has_tried_paging_ && !reserve_.restore(context(), properties_)) return {};
    cu::Allocation page = 0;
    const cu::Result result = driver_.cuMemCreate(&page, size, &properties_, 0);
    if (result != cu::kSuccess) give_up_needless_reserve();
    if (result == cu::kOutOfMemory) return {};
    driver_.check(result, "cuMemCreate");
    return PageHandle{page};
  }
  std::optional<PageHandle> create_host_page(Bytes size) override {
    const Relaxed scope(driver_, context());
    int node = -1;  // The driver names no node on a machine without NUMA.
    driver_.cuDeviceGetAttribute(&node, cu::kHostNumaId, device_);
    const cu::AllocationProperties properties{
        .location = {cu::kHostNumaLocation, std::max(node, 0)}};
    cu::Allocation page = 0;
    if (driver_.cuMemCreate(&page, size, &properties, 0) != cu::kSuccess) return {};
    return PageHandle{page};
  }
  void destroy_page(PageHandle page, Bytes /*size*/) noexcept override {
    port_->before_page_end(page);
    const Relaxed scope(driver_, context_);
    driver_.cuMemRelease(static_cast<cu::Allocation>(page));
    give_up_needless_reserve();
  }
  void map(Address at, std::span<const PageHandle> pages, Bytes page_size) override {
    const Relaxed scope(driver_, context());
    Address end = at;
    try {
      for (const PageHandle page : pages) {
        CHECKED_WITH_RESERVE(cuMemMap, end, page_size, 0, static_cast<cu::Allocation>(page), 0);
        end += page_size;
      }
      std::unique_lock guard(mappings_mutex_);
      for (Address page = at; page < end; page += page_size) mappings_[page] = page_size;
      const std::vector<cu::Access> access = access_;
      guard.unlock();
      CHECKED_WITH_RESERVE(cuMemSetAccess, at, end - at, access.data(), access.size());
    } catch (const Error&) {
      if (end > at) unmap({at, end - at});
      throw;
    }
  }
  void unmap(Range mappings) noexcept override {
    const Relaxed scope(driver_, context_);
    std::unique_lock guard(mappings_mutex_);
    const std::map<Address, Bytes> each(mappings_.lower_bound(mappings.begin),
                                        mappings_.lower_bound(mappings.end()));
    for (const auto& [at, size] : each) mappings_.erase(at);
    guard.unlock();
    give_up_needless_reserve();
    if (driver_.cuMemUnmap(mappings.begin, mappings.size) == cu::kSuccess) return;
    // cuda.h does not say that one call may span two reservations.
    for (const auto& [at, size] : each) driver_.cuMemUnmap(at, size);
  }
  void offer_access_to(int peer) noexcept override {
    int peers_device = 0;
    int is_possible = 0;
    driver_.cuDeviceGet(&peers_device, peer);
    driver_.cuDeviceCanAccessPeer(&is_possible, peers_device, device_);
    try {
      if (is_possible != 0) allow_access_from(peer);
    } catch (const Error&) {
      // Without a switch a GPU has at most eight peers. The program may never need this one.
    }
  }
  void allow_access_from(int peer) override {
    const Relaxed scope(driver_, context());
    const std::lock_guard guard(mappings_mutex_);
    const auto is_peers = [&](const cu::Access& access) { return access.location.id == peer; };
    if (std::ranges::any_of(access_, is_peers)) return;
    const cu::Access access{{.id = peer}};
    for (const auto& [at, size] : mappings_) CHECKED(cuMemSetAccess, at, size, &access, 1);
    access_.push_back(access);
  }

  std::optional<Address> allocate_segment(Bytes size) override {
    const Relaxed scope(driver_, context());
    Address address = 0;
    const cu::Result result = driver_.cuMemAlloc_v2(&address, size);
    if (result == cu::kOutOfMemory) return {};
    driver_.check(result, "cuMemAlloc");
    return address;
  }
  void free_segment(Range segment) noexcept override {
    port_->before_page_end(PageHandle{segment.begin});
    const Relaxed scope(driver_, context_);
    driver_.cuMemFree_v2(segment.begin);
  }

  bool pin_host_memory(Range memory) noexcept override {
    try {
      context();
    } catch (const Error&) {
      return false;
    }
    const Relaxed scope(driver_, context_);
    return driver_.cuMemHostRegister_v2 != nullptr &&
           driver_.cuMemHostRegister_v2(reinterpret_cast<void*>(memory.begin), memory.size,
                                        cu::kPortable) == cu::kSuccess;
  }
  bool can_pin_buffers() override {
    for (int ordinal = 0; ordinal < driver_.device_count(); ++ordinal) {
      int gpu = 0;
      CHECKED(cuDeviceGet, &gpu, ordinal);
      if (!has(cu::kHostPointerForRegistered, gpu) || has(cu::kUsesHostPageTables, gpu))
        return false;
    }
    return true;
  }
  void unpin_host_memory(Range memory, const CapturePass& /*pass*/) noexcept override {
    const Relaxed scope(driver_, context_);
    driver_.cuMemHostUnregister(reinterpret_cast<void*>(memory.begin));
  }

  StreamHandle create_stream() override {
    const Relaxed scope(driver_, context());
    cu::Stream stream = nullptr;
    CHECKED_WITH_RESERVE(cuStreamCreate, &stream, cu::kStreamNonBlocking);
    return StreamHandle{reinterpret_cast<std::uintptr_t>(stream)};
  }
  void destroy_stream(StreamHandle stream) noexcept override {
    const Relaxed scope(driver_, context_);
    driver_.cuStreamDestroy_v2(raw(stream));
  }
  std::uint64_t stream_id(StreamHandle stream) override {
    std::uint64_t id = 0;
    driver_.check(ask(driver_.cuStreamGetId, stream, &id), "cuStreamGetId");
    return id;
  }
  Capture::State capture_state(StreamHandle stream) override {
    if (stream == StreamHandle::kLegacy && !has_context()) return Capture::kNone;
    cu::CaptureStatus status = cu::kNotCapturing;
    const cu::Result result = ask(driver_.cuStreamIsCapturing, stream, &status);
    if (result == cu::kCaptureImplicit || status == cu::kCaptureRuined) return Capture::kForbidden;
    driver_.check(result, "cuStreamIsCapturing");
    return status == cu::kNotCapturing ? Capture::kNone : Capture::kActive;
  }
  Capture capture_of(StreamHandle stream) override {
    Capture capture{capture_state(stream)};
    if (capture.state != Capture::kActive) return capture;
    cu::CaptureStatus status = cu::kNotCapturing;
    const InContext scope(driver_, context());
    CHECKED(cuStreamGetCaptureInfo_v2, raw(stream), &status, &capture.id, nullptr, nullptr,
            nullptr);
    return capture;
  }
  std::vector<GraphNode> last_nodes(StreamHandle capturing) override {
    if (driver_.cuStreamGetCaptureInfo_v3 == nullptr)
      fail(MILLPOND_UNSUPPORTED, "this needs CUDA 12.3");
    const InContext scope(driver_, context());
    cu::CaptureStatus status = cu::kNotCapturing;
    const cu::Node* nodes = nullptr;
    const cu::EdgeData* edges = nullptr;  // The driver refuses to leave these out.
    std::size_t count = 0;
    CHECKED(cuStreamGetCaptureInfo_v3, raw(capturing), &status, nullptr, nullptr, &nodes, &edges,
            &count);
    return graph_nodes({nodes, count});
  }
  std::vector<GraphNode> dependencies_of(GraphNode node) override {
    const Relaxed scope(driver_, context());
    std::size_t count = 0;
    CHECKED(cuGraphNodeGetDependencies_v2, static_cast<cu::Node>(node), nullptr, nullptr, &count);
    if (count == 0) return {};
    std::vector<cu::Node> nodes(count);
    std::vector<cu::EdgeData> edges(count);
    CHECKED(cuGraphNodeGetDependencies_v2, static_cast<cu::Node>(node), nodes.data(), edges.data(),
            &count);
    return graph_nodes(nodes);
  }
  void on_graph_death(StreamHandle capturing, const std::function<void()>& function) override {
    using Boxed = std::unique_ptr<std::function<void()>>;
    const auto call = [](void* boxed) { (*Boxed(static_cast<Boxed::pointer>(boxed)))(); };
    Boxed boxed = std::make_unique<std::function<void()>>(function);
    const Relaxed scope(driver_, context());
    cu::CaptureStatus status = cu::kNotCapturing;
    cu::Graph graph = nullptr;
    CHECKED(cuStreamGetCaptureInfo_v2, raw(capturing), &status, nullptr, &graph, nullptr, nullptr);
    cu::UserObject object = nullptr;
    CHECKED(cuUserObjectCreate, &object, boxed.get(), call, 1, cu::kNoDestructorSync);
    CHECKED(cuGraphRetainUserObject, graph, object, 1, cu::kMoveUserObject);
    std::ignore = boxed.release();
  }
  void enqueue(StreamHandle stream, HostFunction function, void* argument) override {
    const InContext scope(driver_, context());
    CHECKED(cuLaunchHostFunc, raw(stream), function, argument);
  }
  void sleep(StreamHandle stream, std::uint64_t nanoseconds) override {
    std::array<void*, 1> arguments{&nanoseconds};
    launch("sleep", 1, 1, stream, arguments.data());
  }
  void gather(StreamHandle stream, Address to, const Gather& elements) override {
    if (elements.rank == 0) {
      const InContext scope(driver_, context());
      CHECKED_WITH_RESERVE(cuMemcpyAsync, to, elements.from, elements.item, raw(stream));
      return;
    }
    constexpr unsigned kThreads = 256;
    constexpr std::uint64_t kMostBlocks = 4096;
    static_assert(sizeof(Gather) == 1056, "the kernel's parameter");
    Gather plan = elements;
    std::array<void*, 2> arguments{&to, &plan};
    const auto blocks = static_cast<unsigned>(std::min(plan.count / kThreads + 1, kMostBlocks));
    launch("gather", blocks, kThreads, stream, arguments.data());
  }
  void fill(StreamHandle stream, Range range, std::uint8_t byte) override {
    const InContext scope(driver_, context());
    CHECKED(cuMemsetD8Async, range.begin, byte, range.size, raw(stream));
  }
  void read(StreamHandle stream, Address from, std::span<std::uint8_t> to) override {
    const Relaxed scope(driver_, context());
    CHECKED(cuMemcpyDtoHAsync_v2, to.data(), from, to.size(), raw(stream));
    CHECKED(cuStreamSynchronize, raw(stream));
  }

  EventHandle create_event() override {
    const Relaxed scope(driver_, context());
    cu::Event event = nullptr;
    CHECKED_WITH_RESERVE(cuEventCreate, &event, cu::kEventDisableTiming);
    return EventHandle{reinterpret_cast<std::uintptr_t>(event)};
  }
  void destroy_event(EventHandle event) noexcept override {
    const Relaxed scope(driver_, context_);
    driver_.cuEventDestroy_v2(raw(event));
  }
  void record(EventHandle event, StreamHandle stream) override {
    const InContext scope(driver_, context());
    CHECKED(cuEventRecord, raw(event), raw(stream));
  }
  void record_apart(EventHandle event, StreamHandle stream) override {
    const InContext scope(driver_, context());
    CHECKED(cuEventRecord, raw(event),
            stream == StreamHandle::kLegacy ? legacy_follower() : raw(stream));
  }
  void prepare_to_record_apart() override { legacy_follower(); }
  void record_context(EventHandle event, const CapturePass& /*pass*/) override {
    const Relaxed scope(driver_, context());
    CHECKED(cuCtxRecordEvent, context(), raw(event));
  }
  void synchronize_context(const CapturePass& /*pass*/) override {
    const Relaxed scope(driver_, context());
    driver_.check(driver_.cuCtxSynchronize(), "cuCtxSynchronize");
  }
  bool is_done(EventHandle event) override {
    const Relaxed scope(driver_, context());
    return is_ready(driver_.cuEventQuery(raw(event)), "cuEventQuery");
  }
  bool is_idle(StreamHandle stream) override {
    const Relaxed scope(driver_, context());
    return is_ready(driver_.cuStreamQuery(raw(stream)), "cuStreamQuery");
  }
  void wait(StreamHandle stream, EventHandle event) override {
    const InContext scope(driver_, context());
    CHECKED(cuStreamWaitEvent, raw(stream), raw(event), 0);
  }
  void wait_in_context(EventHandle event, const CapturePass& /*pass*/) override {
    const Relaxed scope(driver_, context());
    CHECKED(cuCtxWaitEvent, context(), raw(event));
  }
  void synchronize(EventHandle event) override {
    const Relaxed scope(driver_, context());
    CHECKED(cuEventSynchronize, raw(event));
  }

 private:
  void give_up_needless_reserve() noexcept {
    const std::lock_guard guard(mappings_mutex_);
    if (mappings_.empty()) reserve_.give_up();
  }

  bool is_ready(cu::Result result, const char* query) const {
    if (result != cu::kNotReady) driver_.check(result, query);
    return result == cu::kSuccess;
  }

  /// A real stream knows its context, and checking ours would take half as long as the query.
  template <class Query, class Answer>
  cu::Result ask(Query query, StreamHandle stream, Answer* answer) {
    if (stream > StreamHandle::kPerThread) {
      const cu::Result result = query(raw(stream), answer);
      if (result != cu::kInvalidContext) return result;
    }
    const InContext scope(driver_, context());
    return query(raw(stream), answer);
  }

  cu::Context context() {
    cu::Context context = context_.load(std::memory_order_acquire);
    if (context == nullptr) {
      // Threads that race here retain the same context, which is never released.
      CHECKED(cuDevicePrimaryCtxRetain, &context, device_);
      context_ = context;
    }
    return context;
  }

  /// A blocking stream with no work of its own. Its events come after the legacy stream's work, and
  /// after no other stream's. On a card that has no room for one, the legacy stream stands in.
  cu::Stream legacy_follower() {
    cu::Stream known = legacy_follower_;
    if (known != nullptr) return known;
    const Relaxed scope(driver_, context());
    cu::Stream made = nullptr;
    const cu::Result result = driver_.cuStreamCreate(&made, 0);
    if (result == cu::kOutOfMemory) return raw(StreamHandle::kLegacy);
    driver_.check(result, "cuStreamCreate");
    if (legacy_follower_.compare_exchange_strong(known, made)) return made;
    driver_.cuStreamDestroy_v2(made);
    return known;
  }

  void launch(const char* name, unsigned blocks, unsigned threads, StreamHandle stream,
              void** arguments) {
    const Relaxed scope(driver_, context());
    std::unique_lock guard(kernels_mutex_);
    if (kernels_ == nullptr) CHECKED(cuModuleLoadData, &kernels_, cu::kKernels);
    guard.unlock();
    cu::Function kernel = nullptr;
    CHECKED(cuModuleGetFunction, &kernel, kernels_, name);
    CHECKED(cuLaunchKernel, kernel, blocks, 1, 1, threads, 1, 1, 0, raw(stream), arguments,
            nullptr);
  }

  [[nodiscard]] bool has(cu::Attribute attribute) const { return has(attribute, device_); }
  [[nodiscard]] bool has(cu::Attribute attribute, int gpu) const {
    int value = 0;
    CHECKED(cuDeviceGetAttribute, &value, attribute, gpu);
    return value != 0;
  }

  [[nodiscard]] Bytes granularity() const {
    std::size_t minimum = 0;
    CHECKED(cuMemGetAllocationGranularity, &minimum, &properties_, 0);
    return minimum;
  }

  const cu::Driver& driver_;
  int device_ = 0;
  std::atomic<cu::Context> context_ = nullptr;
  std::atomic<cu::Stream> legacy_follower_ = nullptr;
  DeviceTraits traits_;
  cu::AllocationProperties properties_;
  DriverReserve reserve_{driver_};
  std::atomic<bool> can_map_ = true;
  std::mutex trial_mutex_;
  std::atomic<bool> has_tried_paging_ = false;
  std::string fallback_;
  std::mutex mappings_mutex_;
  std::map<Address, Bytes> mappings_;
  std::vector<cu::Access> access_;
  std::mutex kernels_mutex_;
  cu::Module kernels_ = nullptr;
  std::unique_ptr<Port> port_ = make_cuda_port(driver_, *this, [this] { return context(); });
};

}  // namespace

std::unique_ptr<Device> make_cuda_device(const cu::Driver& driver, int ordinal) {
  return std::make_unique<CudaDevice>(driver, ordinal);
}

}  // namespace millpond::core
