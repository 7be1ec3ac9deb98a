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

OutsideMemory::Counted OutsideMemory::count(const Allocation& allocation) {
  const auto& [gpu, size, owner, context] = allocation;
  const auto known = std::ranges::find_if(totals_, [&](const Total& total) {
    return total.gpu == allocation.gpu && total.owner == allocation.owner;
  });
  if (known == totals_.end()) {
    totals_.push_front({gpu, std::string(owner)});
  } else {
    totals_.splice(totals_.begin(), totals_, known);
  }
  totals_.front().bytes += size;
  return {&totals_.front(), size, context};
}

void OutsideMemory::add_pointer(cu::Pointer pointer, const Allocation& allocation) {
  std::unique_lock guard(lock_);
  Counted& counted = pointers_[pointer];
  // The last memory at this address may have been freed past the tap.
  if (counted.total != nullptr) counted.total->bytes -= counted.size;
  counted = count(allocation);
  guard.unlock();
  record_changes();
}

cu::Result OutsideMemory::remove_pointer(cu::Pointer pointer,
                                         const std::function<cu::Result()>& release) {
  std::unique_lock guard(lock_);
  const auto taken = pointers_.extract(pointer);
  if (taken) taken.mapped().total->bytes -= taken.mapped().size;
  guard.unlock();
  const cu::Result result = release();
  if (result != cu::kSuccess && taken) {
    const std::lock_guard again(lock_);
    const Counted& counted = taken.mapped();
    if (pointers_.emplace(pointer, counted).second) counted.total->bytes += counted.size;
  }
  record_changes();
  return result;
}

void OutsideMemory::add_created(cu::Allocation handle, const Allocation& allocation) {
  const auto uncount = [this](const Counted* counted) {
    const std::lock_guard guard(lock_);
    counted->total->bytes -= counted->size;
    delete counted;
  };
  take(kHandle, {handle, 1});  // The handle's last memory may have been freed past the tap.
  std::unique_lock guard(lock_);
  const Counted counted = count(allocation);
  guard.unlock();
  References added{{handle, {new Counted(counted), uncount}}};
  put_back(kHandle, added);
  record_changes();
}

void OutsideMemory::add_mapping(core::Address address, cu::Allocation handle) {
  const std::lock_guard guard(lock_);
  const auto found = references_[kHandle].find(handle);
  if (found != references_[kHandle].end()) references_[kMapping].emplace(address, found->second);
}

void OutsideMemory::add_handle(cu::Allocation handle, core::Address inside_mapping) {
  const std::lock_guard guard(lock_);
  const auto above = references_[kMapping].upper_bound(inside_mapping);
  if (above == references_[kMapping].begin()) return;
  const auto& [begin, holding] = *std::prev(above);
  if (inside_mapping - begin < holding->size) references_[kHandle].emplace(handle, holding);
}

OutsideMemory::References OutsideMemory::take(Kind kind, core::Range keys) {
  const std::lock_guard guard(lock_);
  References& all = references_.at(kind);
  References taken;
  for (auto next = all.lower_bound(keys.begin); next != all.end() && keys.contains(next->first);) {
    const auto reference = std::exchange(next, all.upper_bound(next->first));
    taken.insert(all.extract(reference));
  }
  return taken;
}

void OutsideMemory::put_back(Kind kind, References& taken) {
  const std::lock_guard guard(lock_);
  references_.at(kind).merge(taken);
}

void OutsideMemory::remove_all_of(cu::Context context) {
  std::unique_lock guard(lock_);
  std::erase_if(pointers_, [&](const auto& entry) {
    const Counted& counted = entry.second;
    if (counted.context == context) counted.total->bytes -= counted.size;
    return counted.context == context;
  });
  guard.unlock();
  record_changes();
}

void OutsideMemory::record_all() {
  std::unique_lock guard(lock_);
  for (Total& total : totals_) total.recorded = 0;
  guard.unlock();
  record_changes();
}

void OutsideMemory::record_changes() noexcept {
  attempt([&] {
    core::Process& process = core::Process::get();
    if (!process.is_recording()) return;
    const std::lock_guard guard(lock_);
    for (auto& [gpu, owner, bytes, recorded] : totals_) {
      if (std::exchange(recorded, bytes) == bytes) continue;
      process.record(
          {.op = core::Recording::kOutside, .bytes = bytes, .library = printable(owner).c_str()},
          gpu);
    }
  });
}

std::vector<OutsideMemory::Holder> OutsideMemory::holders(int gpu) {
  const std::lock_guard guard(lock_);
  std::vector<Holder> holders;
  for (const Total& total : totals_) {
    if (total.gpu == gpu && total.bytes > 0) holders.push_back({total.owner.c_str(), total.bytes});
  }
  std::ranges::sort(holders, {}, [](const Holder& holder) {
    return std::pair(core::kUnlimited - holder.bytes, std::string_view(holder.name));
  });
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
