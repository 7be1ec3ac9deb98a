#include "inspect/checker.hpp"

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
  if (reader_) device_.destroy_stream(*reader_);
}

void Checker::guard(Block& block, Bytes requested, const StreamRef& stream) {
  const Range padded = block;
  const Address end = padded.begin + kGuard + requested;
  order_.fences().catch_up(*stream);
  device_.fill(stream->handle(), {padded.begin, kGuard}, kGuardByte);
  device_.fill(stream->handle(), {end, padded.end() - end}, kGuardByte);
  order_.streams().cover(stream);
  static_cast<Range&>(block) = {padded.begin + kGuard, padded.size - kPadding};
  block.is_guarded = true;
}

void Checker::hold(Block* block) {
  quarantine_.push(block->freed = order_.fences().stamp(), block);
  bytes_ += block->size + kPadding;
  // The pool protects a block that left its library for longer than that library would.
  if (block->reuse == Block::kAtOnce) unpoisoned_.push_back(block);
}

void Checker::poison(const StreamRef& stream, Library library) {
  const auto is_spared = [&](const Block* block) {
    return block->lane->stream() != stream || block->lane->library() != library;
  };
  const std::size_t spared =
      std::partition(unpoisoned_.begin(), unpoisoned_.end(), is_spared) - unpoisoned_.begin();
  for (; unpoisoned_.size() > spared; unpoisoned_.pop_back()) {
    Block* block = unpoisoned_.back();
    order_.fences().catch_up(*stream);
    device_.fill(stream->handle(), {block->begin, block->requested}, kPoison);
    block->freed = order_.fences().stamp();
    order_.streams().cover(stream);
  }
}

Checker::Scope Checker::due(Bytes live, bool host_may_wait) const {
  if (host_may_wait && bytes_ > std::max(kMostBytes, live)) return kFreed;
  return bytes_ > kBatchBytes || quarantine_.entries().size() >= inspect_at_ ? kFreedAndIdle
                                                                             : kNone;
}

std::vector<Block*> Checker::begin_inspection() {
  std::vector<Block*> idle;
  const auto is_idle = [&](const Block* block) { return block->freed <= order_.fences().done(); };
  quarantine_.retire_while([&](const auto& entry) { return is_idle(entry.item); },
                           [&](Block* block) { idle.push_back(block); });
  const std::set<const Block*> leaving(idle.begin(), idle.end());
  std::erase_if(unpoisoned_, [&](const Block* block) { return leaving.contains(block); });
  return idle;
}

void Checker::end_inspection(std::span<Block* const> blocks, bool were_looked_at) {
  for (Block* block : blocks) {
    if (!were_looked_at) {
      quarantine_.push(block->freed, block);
      continue;
    }
    reported_.erase(block->begin);
    bytes_ -= block->size + kPadding;
    block->is_guarded = false;
  }
  inspect_at_ = quarantine_.entries().size() + kBatch;
}

void Checker::look_at(std::span<const Suspect> suspects) {
  if (!reader_) reader_ = device_.create_stream();
  std::array<std::uint8_t, kGuard + kHostPage> bytes{};
  const auto first_change = [&](Range guard) -> std::optional<Address> {
    const auto copy = std::span(bytes).first(guard.size);
    device_.read(*reader_, guard.begin, copy);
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
  std::string text = concat("overrun on ", label_, ": byte ", offset, " of a ", suspect.requested,
                            "-byte block of ", name_of_(suspect.library), " was written.");
  if (suspect.site != nullptr) {
    text += " The block was allocated in:";
    std::istringstream frames(*suspect.site);
    for (std::string frame; std::getline(frames, frame);) text += "\n  " + frame;
  }
  on_overrun_(text);
}

}  // namespace millpond::core
