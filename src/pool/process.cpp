#include "pool/process.hpp"

#include <pthread.h>

#include <cstdio>
#include <cstdlib>

#include "base/identity.hpp"
#include "base/thread_scope.hpp"
#include "device/cuda/cuda_device.hpp"
#include "device/dry/dry_device.hpp"
#include "device/host/host_device.hpp"
#include "inspect/dumps.hpp"
#include "pool/dma_devices.hpp"

namespace millpond::core {
namespace {

void apply_limit(Pool& pool, std::optional<Limit> limit) {
  const Bytes capacity = pool.device().traits().capacity;
  pool.set_limit(limit ? std::optional(limit->of(capacity)) : std::nullopt);
}

}  // namespace

Process::Process() {
  Gpus::get();
  fork_generation();  // So that a fork takes the descriptors' lock after ours, as a recorder does.
  pthread_atfork([] { get().mutex_.lock(); }, [] { get().mutex_.unlock(); },
                 [] {
                   get().forget_parents_pools();
                   get().mutex_.unlock();
                 });
}

Process& Process::make() {
  static auto* const process = new Process;
  made_ = process;
  return *process;
}

/// A forked child cannot use the pools: threads that it lacks may hold their locks, and their pages
/// are the parent's.
void Process::forget_parents_pools() {
  for (auto& slot : pools_) {
    if (Pool* pool = slot.exchange(nullptr)) {
      pool->handover().abandon();
      parents_objects_.push_back(pool);
      inherited_blocks_ = true;
    }
  }
  in_use_ = 0;
  overruns_ = 0;
  std::ranges::fill(failures_, 0);
  is_recording_ = false;
  const Sites* parents_sites = std::exchange(sites_, new Sites);
  sites_->set_hook(parents_sites->hook());
  parents_objects_.insert(parents_objects_.end(), {parents_sites, std::exchange(recorder_, {})});
  Gpus::get().forget_parents_state();
}

Settings Process::settings() {
  const std::lock_guard guard(mutex_);
  if (!settings_) settings_ = Settings::from_environment();
  return *settings_;
}

void Process::change_settings(const std::function<void(Settings&)>& change) {
  settings();
  const std::lock_guard guard(mutex_);
  Settings changed = settings_.value();
  change(changed);
  changed.check_visibility();
  settings_ = changed;
}

const cu::Driver& Process::driver() { return Gpus::get().start_driver(settings().driver); }

std::unique_ptr<Device> Process::make_device(int device) {
  if (device == MILLPOND_HOST) return make_host_device();
  if (device == MILLPOND_DRY) return make_dry_device();
  if (slot_of(device) >= kSlots) fail(MILLPOND_NO_DEVICE, "there is no device ", device);
  return make_cuda_device(driver(), device);
}

Surroundings Process::surroundings_of(int device) {
  return {.device = device,
          .gpus = device >= 0 ? std::shared_ptr<Gpus>(std::shared_ptr<void>(), &Gpus::get())
                              : std::make_shared<Gpus>(),
          .name_of = [this](Library library) { return name_of(library); },
          .begin_appeal = [device] { return begin_appeal(device); },
          .other_gpus =
              [this, device] {
                std::vector<Device*> others;
                for_each_pool([&](int gpu, Pool& pool) {
                  const bool is_in_use =
                      gpu >= 0 && !pool.has_lost_context() && pool.device().has_context();
                  if (is_in_use && gpu != device && device >= 0) others.push_back(&pool.device());
                });
                return others;
              },
          .ask_for_memory = [this, device] { ask_for_memory(device); },
          .add_to_report =
              [this, device](Inventory& inventory) {
                inventory.stats.shared_bytes = later_.shared_bytes(device);
                if (device >= 0) inventory.outside = later_.describe_outside(device);
                inventory.processes = processes_on(device);
              },
          .transport = [device] { return device >= 0 ? later_.transport() : nullptr; },
          .has_dma_device = has_dma_device_open,
          .current_site = [this] { return ForeignCall::is_active() ? nullptr : sites_->current(); },
          .on_overrun = std::bind_front(&Process::note_overrun, this),
          .on_failure = std::bind_front(&Process::note_failure, this, device),
          .on_start =
              [this, device] {
                identity::read_rank();
                connect_peers(device);
                if (device != MILLPOND_DRY) later_.join_neighbours(device);
              },
          .on_fallback =
              [device](const std::string& text) {
                std::fprintf(stderr, "millpond: on %s, %s.\n", device_label(device).c_str(),
                             text.c_str());
              }};
}

std::vector<nvml::Use> Process::processes_on(int device) {
  if (device < 0 || !nvml::is_available()) return {};
  // Asking takes 3 ms, and a search for a batch size is refused many times in a row.
  using Key = std::tuple<int, Bytes, std::chrono::seconds>;
  thread_local std::pair<Key, std::vector<nvml::Use>> last;
  Device& gpu = pool(device).device();
  const Key key{device, gpu.free_memory(), std::chrono::floor<std::chrono::seconds>(gpu.now())};
  if (key != last.first) last = {key, nvml::processes_on(driver().uuid_of(device))};
  return last.second;
}

/// Enabling peer access between contexts does not cover mapped pages, and most libraries do it
/// where we cannot see. So the GPUs on which this process allocates get access to each other's
/// pools.
void Process::connect_peers(int device) {
  if (device < 0) return;
  const std::lock_guard guard(peers_mutex_);
  for (const int peer : allocating_gpus_) {
    if (peer == device) return;
    pool(device).device().offer_access_to(peer);
    pool(peer).device().offer_access_to(device);
  }
  allocating_gpus_.push_back(device);
}

std::unique_ptr<Pool> Process::new_pool(int device) {
  Settings chosen = settings();
  if (device == MILLPOND_HOST) chosen.segments = false;
  if (device < 0) chosen.spill = Limit(0);
  [[maybe_unused]] static const int warns_at_exit = std::atexit(
      [] { get().for_each_pool([](int /*device*/, Pool& pool) { pool.spilling().warn(); }); });
  if (device == MILLPOND_DRY) chosen.checks = chosen.finds_leaks = false;
  if (chosen.finds_leaks) {
    [[maybe_unused]] static const int prints_at_exit = std::atexit([] { get().print_leaks(); });
  }
  const Tuning tuning{.assumes_backlog = device == MILLPOND_DRY};
  return std::make_unique<Pool>(make_device(device), chosen, surroundings_of(device), tuning);
}

void Process::replace_pool(int device) {
  Pool& old = pool(device);
  std::unique_ptr<Pool> made = new_pool(device);
  made->set_limit(old.stats().limit);
  for (Library library = 0; library < library_count_; ++library) {
    made->set_library_limit(library, old.library_limit(library));
  }
  const std::scoped_lock guard(peers_mutex_, mutex_);
  std::erase(allocating_gpus_, device);
  old.set_recorder(nullptr);
  made->set_recorder(recorder_);
  parents_objects_.push_back(pools_[slot_of(device)].exchange(made.release()));
}

Pool& Process::make_pool(int device) {
  std::unique_ptr<Pool> made = new_pool(device);
  const std::lock_guard guard(mutex_);
  if (Pool* rival = existing(device)) return *rival;
  if (device != MILLPOND_DRY) {
    apply_limit(*made, settings_.value().limit);
    made->set_recorder(recorder_);
  }
  pools_[slot_of(device)] = made.get();
  in_use_ |= std::uint64_t{1} << slot_of(device);
  return *made.release();
}

void Process::reset_dry() {
  in_use_ &= ~(std::uint64_t{1} << slot_of(MILLPOND_DRY));
  delete pools_[slot_of(MILLPOND_DRY)].exchange(nullptr);
}

void Process::set_every_limit(std::optional<Limit> limit) {
  settings();
  {
    const std::lock_guard guard(mutex_);
    settings_.value().limit = limit;
  }
  for_each_pool([&](int device, Pool& pool) {
    if (device != MILLPOND_DRY) apply_limit(pool, limit);
  });
}

void Process::begin_gpu_capture() const {
  for_each_pool([](int device, Pool& pool) {
    if (device >= 0) pool.prepare_for_capture();
  });
  Gpus::get().submissions().note_capture();
  Gpus::get().gate().announce_begin();
}

Library Process::library_named(const std::string& name) {
  if (name.empty()) fail(MILLPOND_INVALID_ARGUMENT, "a library needs a name");
  const std::lock_guard guard(mutex_);
  for (Library library = 0; library < library_count_; ++library) {
    if (library_names_[library] == name) return library;
  }
  if (library_count_ == library_names_.size()) {
    fail(MILLPOND_INVALID_ARGUMENT, "there can be only ", library_names_.size(), " libraries");
  }
  library_names_[library_count_] = name;
  return library_count_++;
}

void Process::add_release_hook(millpond_release_hook hook, void* argument) {
  const std::lock_guard guard(mutex_);
  release_hooks_.emplace_back(hook, argument);
}

void Process::start_recording(const std::string& path, unsigned flags) {
  if (is_recording_.exchange(true))
    fail(MILLPOND_INVALID_ARGUMENT, "a recording is running already");
  try {
    exchange_recorder(new Recorder(path, flags));
    [[maybe_unused]] static const int flushes_at_exit =
        std::atexit([] { get().flush_recording(); });
  } catch (...) {
    is_recording_ = false;
    throw;
  }
}

void Process::stop_recording() {
  if (const std::unique_ptr<Recorder> ended{exchange_recorder(nullptr)}) is_recording_ = false;
}

void Process::record(const Recorder::Row& row, int device) {
  const std::lock_guard guard(mutex_);
  if (recorder_ != nullptr) recorder_->write(row, device, 0);
}

void Process::flush_recording() {
  const std::lock_guard guard(mutex_);
  if (recorder_ != nullptr) recorder_->flush();
}

Recorder* Process::exchange_recorder(Recorder* recorder) {
  const std::lock_guard guard(mutex_);
  for_each_pool([&](int device, Pool& pool) {
    if (device != MILLPOND_DRY) pool.set_recorder(recorder);
  });
  return std::exchange(recorder_, recorder);
}

void Process::note_overrun(const std::string& description) {
  std::fprintf(stderr, "millpond: %s\n", description.c_str());
  if (overruns_++ > 0) return;
  std::atexit([] {
    if (get().overruns_ == 0) return;  // A forked child has the handler, but not the fault.
    get().flush_recording();
    std::fflush(nullptr);
    std::_Exit(MILLPOND_OVERRUN_EXIT_STATUS);
  });
}

void Process::note_failure(int device, const std::string& report) {
  const auto will_retry = will_retry_.load();
  if (device == MILLPOND_DRY || (will_retry != nullptr && will_retry() != 0)) return;
  ++failures_.at(slot_of(device));
  const std::string folder = settings().dump_folder;
  if (folder.empty()) return;
  identity::read_rank();
  of_this_process<Dumps>().write(folder, report);
}

/// In one write, since the ranks of a job end together.
void Process::print_leaks() const {
  constexpr std::size_t kMostLeaks = 10;
  std::string text;
  for_each_pool([&](int device, Pool& pool) {
    const auto allocations = [](const Ledger& ledger) { return ledger.allocations(); };
    if (device == MILLPOND_DRY || pool.with_ledger(allocations) == 0) return;
    const std::string leaks = describe_leaks(pool.leaks(), kMostLeaks);
    const std::string place = concat(" on ", device_label(device));
    text += concat(
        "millpond, in ", identity::name(),
        leaks.empty() ? ": no line's live bytes keep growing" + place + "." : place + ":\n" + leaks,
        '\n');
  });
  std::fputs(text.c_str(), stderr);
}

void Process::ask_for_memory(int device) {
  using Asking = ThreadScope<struct AskingHooks>;
  if (Asking::is_active()) return;  // A hook may allocate.
  std::unique_lock guard(mutex_);
  const auto hooks = release_hooks_;
  guard.unlock();
  const Asking asking;
  for (const auto& [hook, argument] : hooks) hook(device, argument);
}

}  // namespace millpond::core
