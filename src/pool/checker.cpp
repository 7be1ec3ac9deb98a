#include "pool/checker.hpp"

#include <algorithm>
#include <thread>

#include "base/blocking.hpp"

namespace millpond::core {
namespace {

constexpr Bytes kGuard = Checker::kPadding / 2;
constexpr std::uint8_t kGuardByte = 0xa5;
/// A NaN in every floating-point type that has one, but for the fnuz ones.
constexpr std::uint8_t kPoison = 0xff;
/// An inspection fences every stream, so it waits for this many more blocks, or this many bytes.
constexpr std::size_t kBatch = 64;
constexpr Bytes kBatchBytes = 64 * kMiB;
/// Past this, and past the live bytes, the host waits for the quarantine rather than run ahead.
constexpr Bytes kMostBytes = kGiB;

}  // namespace

Checker::~Checker() {
  if (reader_) store_.device.destroy_stream(*reader_);
}

void Checker::before_allocating(const StreamRef& stream, Library library) {
  store_.unpark();
  poison(stream, library);
  const Bytes bytes = store_.quarantined_bytes;
  const auto may_stall = [](const auto& entry) { return entry.second->may_stall; };
  if (bytes > std::max(kMostBytes, store_.ledger.live()) &&
      !store_.surroundings.all_streams_may_stall() &&
      std::ranges::none_of(store_.streams.kept(), may_stall)) {
    drain();
  } else if (bytes > kBatchBytes || store_.quarantine.size() + poisoned_.size() >= inspect_at_) {
    inspect(kFreedAndIdle);
  }
}

void Checker::poison(const StreamRef& stream, Library library) {
  // The pool protects a block that left its library for longer than that library would.
  const auto is_spared = [&](const Block* block) {
    const Lane& lane = *block->lane;
    return lane.stream != stream || lane.library != library || block->left_its_library ||
           (block->may_be_busy && lane.needs_idle_memory);
  };
  std::vector<Block*>& blocks = store_.quarantine;
  const std::size_t spared =
      std::partition(blocks.begin(), blocks.end(), is_spared) - blocks.begin();
  if (spared == blocks.size()) return;
  store_.grace.catch_up(*stream);
  for (; blocks.size() > spared; blocks.pop_back()) {
    Block* block = blocks.back();
    store_.device.fill(stream->handle, {block->begin, block->requested}, kPoison);
    if (stream->kind == Stream::kBorrowed) store_.streams.mark_named(stream);
    block->freed = store_.grace.stamp();
    poisoned_.push_back(block);
  }
}

void Checker::guard(Block& block, Bytes requested, const StreamRef& stream) {
  const Range padded = block;
  const Address end = padded.begin + kGuard + requested;
  try {
    store_.grace.catch_up(*stream);
    store_.device.fill(stream->handle, {padded.begin, kGuard}, kGuardByte);
    store_.device.fill(stream->handle, {end, padded.end() - end}, kGuardByte);
    if (stream->kind == Stream::kBorrowed) store_.streams.mark_named(stream);
  } catch (const Error&) {
    if (stream->kind == Stream::kBorrowed) store_.streams.note_unkept_work();
    block.left_its_library = true;
    block.freed = store_.grace.stamp();
    store_.dissolve(&block);
    throw;
  }
  static_cast<Range&>(block) = {padded.begin + kGuard, padded.size - kPadding};
  block.is_guarded = true;
}

void Checker::inspect(Scope scope) {
  while (inspectors_ > 0) {
    if (scope == kFreedAndIdle) return;
    const Unlocked unlocked(store_.lock);
    const BlockingScope blocking;
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  const Counted alone(inspectors_);
  std::vector<Suspect> suspects;
  const auto add = [&](const Block& block) {
    suspects.push_back({block, block.requested, block.lane->library, block.site});
  };
  if (scope == kAll) {
    store_.live.for_each([&](const Block& block) {
      if (block.is_guarded) add(block);
    });
    store_.streams.note_unkept_work();
  }
  const Epoch now = store_.grace.stamp();
  if (scope != kFreedAndIdle) {
    store_.wait_on_host();  // Parked blocks enter the quarantine,
    store_.wait_on_host();  // and pass its fence.
  }
  store_.grace.advance();
  // A copy to the host would ruin a capture.
  if (!store_.streams.no_capture_is_known()) return;
  const Epoch done = store_.grace.done();
  if (done < now) suspects.clear();

  std::vector<Block*> idle;
  for (std::vector<Block*>* blocks : {&store_.quarantine, &poisoned_}) {
    std::erase_if(*blocks, [&](Block* block) {
      if (block->freed <= done) idle.push_back(block);
      return block->freed <= done;
    });
  }
  for (const Block* block : idle) add(*block);
  try {
    look_at(suspects);
  } catch (const Error&) {
    poisoned_.insert(poisoned_.end(), idle.begin(), idle.end());
    throw;
  }
  for (Block* block : idle) {
    reported_.erase(block->begin);
    store_.quarantined_bytes -= block->size;
    block->is_guarded = false;
    store_.dissolve(block);
  }
  inspect_at_ = store_.quarantine.size() + poisoned_.size() + kBatch;
}

void Checker::look_at(std::span<const Suspect> suspects) {
  if (suspects.empty()) return;
  const Counted capture_waits(store_.releases_in_flight);
  const Unlocked unlocked(store_.lock);
  const BlockingScope blocking;
  Device& device = store_.device;
  if (!reader_) reader_ = device.create_stream();
  std::array<std::uint8_t, kGuard + kAlignment> bytes{};
  const auto first_change = [&](Range guard) -> std::optional<Address> {
    const auto copy = std::span(bytes).first(guard.size);
    device.read(*reader_, guard.begin, copy);
    const auto changed = std::ranges::find_if(copy, [](auto byte) { return byte != kGuardByte; });
    if (changed == copy.end()) return {};
    return guard.begin + (changed - copy.begin());
  };
  for (const Suspect& suspect : suspects) {
    const Address end = suspect.begin + suspect.requested;
    std::optional<Address> changed = first_change({end, suspect.end() + kGuard - end});
    if (!changed) changed = first_change({suspect.begin - kGuard, kGuard});
    if (changed && reported_.insert(suspect.begin).second) {
      report(suspect, static_cast<std::int64_t>(*changed - suspect.begin));
    }
  }
}

void Checker::report(const Suspect& suspect, std::int64_t offset) {
  const Surroundings& around = store_.surroundings;
  std::string text = concat("overrun on ", device_label(around.device), ": byte ", offset, " of a ",
                            suspect.requested, "-byte block of ", around.name_of(suspect.library),
                            " was written.");
  if (suspect.site != nullptr) {
    text += " The block was allocated in:";
    std::istringstream frames(*suspect.site);
    for (std::string frame; std::getline(frames, frame);) text += "\n  " + frame;
  }
  around.on_overrun(text);
}

}  // namespace millpond::core
