#include "intercept/outside.hpp"

#include "base/text.hpp"
#include "intercept/call.hpp"
#include "pool/process.hpp"

namespace millpond::intercept {

using core::Bytes;

namespace {

/// A file's name may be any bytes.
std::string printable(std::string name) {
  std::ranges::replace_if(
      name, [](char byte) { return byte < ' ' || byte > '~'; }, '?');
  return name;
}

}  // namespace

/// Counts towards its owner's total while it lives.
class OutsideMemory::Holding {
 public:
  Holding(std::atomic<Bytes>& total, Bytes size, cu::Context context)
      : total_(total), size_(size), context_(context) {
    total_ += size_;
  }
  ~Holding() { total_ -= size_; }
  Holding(const Holding&) = delete;
  Holding& operator=(const Holding&) = delete;

  [[nodiscard]] Bytes size() const { return size_; }
  [[nodiscard]] cu::Context context() const { return context_; }

 private:
  std::atomic<Bytes>& total_;
  Bytes size_;
  cu::Context context_;
};

void OutsideMemory::add(Kind kind, std::uint64_t key, const Allocation& allocation) {
  std::unique_lock guard(mutex_);
  auto& totals = totals_[allocation.gpu];
  const auto known = totals.find(allocation.owner);
  std::atomic<Bytes>& total =
      (known != totals.end() ? known->second : totals[std::string(allocation.owner)]).bytes;
  references_.at(kind).erase(key);  // The key's last memory may have been freed past the tap.
  references_.at(kind).emplace(
      key, std::make_shared<Holding>(total, allocation.size, allocation.context));
  guard.unlock();
  record_changes();
}

void OutsideMemory::add_mapping(core::Address address, cu::Allocation handle) {
  const std::lock_guard guard(mutex_);
  const auto found = references_[kHandle].find(handle);
  if (found != references_[kHandle].end()) references_[kMapping].emplace(address, found->second);
}

void OutsideMemory::add_handle(cu::Allocation handle, core::Address inside_mapping) {
  const std::lock_guard guard(mutex_);
  const auto above = references_[kMapping].upper_bound(inside_mapping);
  if (above == references_[kMapping].begin()) return;
  const auto& [begin, holding] = *std::prev(above);
  if (inside_mapping - begin < holding->size()) references_[kHandle].emplace(handle, holding);
}

OutsideMemory::References OutsideMemory::take(Kind kind, core::Range keys) {
  const std::lock_guard guard(mutex_);
  References& all = references_.at(kind);
  References taken;
  for (auto next = all.lower_bound(keys.begin); next != all.end() && keys.contains(next->first);) {
    const auto reference = std::exchange(next, all.upper_bound(next->first));
    taken.insert(all.extract(reference));
  }
  return taken;
}

void OutsideMemory::put_back(Kind kind, References& taken) {
  const std::lock_guard guard(mutex_);
  references_.at(kind).merge(taken);
}

void OutsideMemory::remove_all_of(cu::Context context) {
  std::unique_lock guard(mutex_);
  std::erase_if(references_[kPointer],
                [&](const auto& reference) { return reference.second->context() == context; });
  guard.unlock();
  record_changes();
}

void OutsideMemory::record_all() {
  std::unique_lock guard(mutex_);
  for (auto& [gpu, totals] : totals_) {
    for (auto& [name, total] : totals) total.recorded = 0;
  }
  guard.unlock();
  record_changes();
}

void OutsideMemory::record_changes() noexcept {
  attempt([&] {
    core::Process& process = core::Process::get();
    if (!process.is_recording()) return;
    const std::lock_guard guard(mutex_);
    for (auto& [gpu, totals] : totals_) {
      for (auto& [name, total] : totals) {
        const Bytes bytes = total.bytes;
        if (std::exchange(total.recorded, bytes) == bytes) continue;
        process.record(
            {.op = core::Recording::kOutside, .bytes = bytes, .library = printable(name).c_str()},
            gpu);
      }
    }
  });
}

std::vector<OutsideMemory::Holder> OutsideMemory::holders(int gpu) {
  const std::lock_guard guard(mutex_);
  std::vector<Holder> holders;
  for (const auto& [name, total] : totals_[gpu]) {
    if (const Bytes bytes = total.bytes; bytes > 0) holders.push_back({name.c_str(), bytes});
  }
  std::ranges::stable_sort(holders, std::greater{}, &Holder::bytes);
  return holders;
}

std::string describe(const std::vector<OutsideMemory::Holder>& holders) {
  constexpr std::size_t kMostNamed = 3;
  constexpr std::size_t kLongestName = 32;
  std::string line;
  Bytes rest = 0;
  for (std::size_t index = 0; index < holders.size(); ++index) {
    if (index >= kMostNamed) {
      rest += holders[index].bytes;
      continue;
    }
    const std::string name = printable(holders[index].name).substr(0, kLongestName);
    line += core::concat(index == 0 ? "Outside, in this process: " : ", ", name, " ",
                         core::format_size(holders[index].bytes));
  }
  return rest == 0 ? line : core::concat(line, ", others ", core::format_size(rest));
}

}  // namespace millpond::intercept
