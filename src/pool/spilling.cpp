#include "pool/spilling.hpp"

namespace millpond::core {
namespace {

/// The driver often gives a pool addresses of under 40 bits, so two sizes or strides side by side
/// in a kernel's arguments look like one. Few pointers into a block's middle have so small a lower
/// half.
bool is_likely_two_numbers(const Access& access, const Block& block) {
  constexpr std::uint32_t kLargestUsualNumber = 1 << 20;
  return access.size == 0 && access.address != block.begin &&
         static_cast<std::uint32_t>(access.address) <= kLargestUsualNumber;
}

}  // namespace

void Spilling::set_limit(Bytes limit) {
  device_.keep_reserve_for_driver(limit > 0 ? kReserveForMoves : 0);
  const Locked locked(lock_);
  limit_ = limit;
}

std::optional<Bytes> Spilling::room_on_host() const {
  if (limit_ == 0 || !may_spill || !heaps_.main().source()->traits().is_paged) return {};
  return excess(limit_, spilled() + arriving_);
}

void Spilling::set_watching(bool is_watching) {
  if (is_watching_.exchange(is_watching) != is_watching) watchers_ += is_watching ? 1 : -1;
}

/// A split or a resume may leave pages on the host whatever the setting. Launches bring those home.
void Spilling::watch() {
  if (limit_ == 0 && spilled() == 0) return;
  settling_ = {};
  if (is_watching()) return;
  usage_.note_gap();
  staging_.lose_track();
  set_watching(true);
}

void Spilling::note_growth(Range fresh, Bytes room) {
  if (limit_ == 0) return;
  const Bytes step = share_of(excess(room, watched_peak_), tuning_.spill.watch_again_share);
  const Bytes first = share_of(room, tuning_.spill.watch_from_share);
  if (pages_.held() > std::max(watched_peak_ + step, first)) {
    watched_peak_ = pages_.held();
    watch();
  }
  if (is_watching()) usage_.note_growth(fresh);
}

void Spilling::note_spill() {
  watch();
  peak_spilled_ = std::max<Bytes>(peak_spilled_, spilled());
  pressure_.note_spill(device_.now());
  note_look(true);
}

void Spilling::note_standstill() {
  watch();
  if (is_watching()) staging_.note_standstill();
}

void Spilling::note_move(Bytes bytes, Time copying, Time taken) {
  moved_ += bytes;
  copying_ += copying;
  moving_ += taken;
  note_look(true);
}

void Spilling::note_look(bool is_needed) {
  traffic_since_look_ = 0;
  next_look_ = is_needed ? (device_.now() + tuning_.spill.time_between_looks).count() : kNever;
}

void Spilling::note_use(Block& block, const Access& access, bool is_staged) {
  const Bytes on_host = usage_.note(block, access);
  if (on_host == 0) return;
  pressure_.note_use(on_host);
  const Bytes traffic = is_staged ? on_host : share_of(on_host, access.passes);
  if (!is_staged) direct_ += traffic;
  if ((traffic_since_look_ += traffic) >= tuning_.spill.traffic_between_looks) next_look_ = 0;
}

bool Spilling::note(const Submission& submission) {
  const Locked locked(lock_);
  if (!is_watching()) return false;
  const Bytes live = observer_.ledger().live();
  pressure_.note_live(live);
  std::vector<Range> written;
  entered_.clear();
  for (const Access& access : submission.accesses) {
    Block* block = heaps_.block_at(access.address);
    if (block == nullptr) continue;
    const std::pair<const Block*, Bytes> place(block, (access.address - block->begin) / kLargePage);
    const bool is_repeated = access.size == 0 && std::ranges::count(entered_, place) > 0;
    if (is_repeated) continue;
    if (access.may_write && pages_.bytes_on_host(*block, block->view) > 0)
      written.push_back(*block);
    if (is_likely_two_numbers(access, *block)) continue;
    entered_.push_back(place);
    const bool is_counted = access.is_of_product &&
                            (block->seen != Block::kUsed || !block->lane->heap().may_lie_on_host());
    const float passes = access.passes * (access.is_reread ? tuning_.spill.reread_passes : 1);
    note_use(*block, {access.address, access.size, is_counted ? 0 : passes}, false);
  }
  if (pages_.on_host() == 0 && settling_.note(live, tuning_.spill)) set_watching(false);
  if (!submission.is_opaque && written.empty()) return false;
  staging_.begin_hazard(submission.is_opaque ? std::nullopt : std::optional(written));
  return true;
}

Spilling::Submitting::~Submitting() {
  if (!is_hazard_) return;
  const Locked locked(spilling_.lock_);
  try {
    spilling_.staging_.end_hazard(stream_);
  } catch (const Error&) {
    spilling_.staging_.lose_track();
  }
}

/// Null unless a copy would gain something. One of a narrow part of a matrix would take too long.
const Block* Spilling::block_to_stage(const Operand& operand) const {
  constexpr Bytes kMostSparse = 4;
  const Block* block = heaps_.block_at(operand.extent.begin);
  const bool gains = block != nullptr &&
                     operand.extent.size <= block->end() - operand.extent.begin &&
                     operand.reuse > tuning_.spill.rows_per_pass / 2 &&
                     operand.extent.size <= kMostSparse * operand.used;
  return gains && !block->lane->heap().lies_on_frozen_pages(*block) ? block : nullptr;
}

std::vector<Range> Spilling::worth_staging(std::span<const Operand> operands) const {
  std::vector<Range> far;
  for (const Operand& operand : operands) {
    const Block* block = block_to_stage(operand);
    if (block != nullptr && pages_.bytes_on_host(operand.extent, block->view) > 0) {
      far.push_back(operand.extent);
    }
  }
  return far;
}

void Spilling::begin_product(Staging::Product& product, const StreamRef& stream,
                             std::span<const Operand> operands, std::span<Address> addresses) {
  staging_.begin_product();
  std::vector<bool> were_operands;
  for (const Operand& operand : operands) {
    Block* block = heaps_.block_at(operand.extent.begin);
    were_operands.push_back(block != nullptr && block->seen == Block::kAsOperand);
    // Any copies are of earlier blocks.
    if (block != nullptr && !were_operands.back()) staging_.drop_copies_of(*block);
  }
  const std::vector<Range> far = worth_staging(operands);
  std::vector<Range> copies = far;
  if (stream && !far.empty()) staging_.stage(product, stream, copies);

  for (std::size_t index = 0; index < operands.size(); ++index) {
    const Operand& operand = operands[index];
    Block* block = heaps_.block_at(operand.extent.begin);
    if (block == nullptr) continue;
    const auto found = std::ranges::find_if(far, [&](const Range& one) {
      return one.begin == operand.extent.begin && one.size == operand.extent.size;
    });
    if (found != far.end()) addresses[index] = copies[found - far.begin()].begin;
    const bool is_staged = addresses[index] != operand.extent.begin;
    const bool would_be = found == far.end() && block_to_stage(operand) != nullptr;
    const float passes = !is_staged && !would_be
                             ? std::max(1.0F, operand.reuse / tuning_.spill.rows_per_pass)
                         : were_operands[index] ? tuning_.spill.staged_passes
                                                : 1;
    note_use(*block, {operand.extent.begin, operand.extent.size, passes}, is_staged);
    block->seen = Block::kAsOperand;
  }
}

void Spilling::warn() {
  const Bytes lacking = peak_spilled_;
  if (lacking == 0 || has_warned_.exchange(true)) return;
  surroundings_.on_fallback(concat("the job has lacked ", format_size(lacking),
                                   " so far, so that much goes to the host. The report says what "
                                   "that costs"));
}

/// The link's rate is that of the moves' own copies, once they have been long enough to tell.
millpond_spill_stats Spilling::stats(Bytes spare) const {
  using Seconds = std::chrono::duration<double>;
  constexpr double kUsualRate = 25e9;
  const double rate = moved_ >= kGiB / 4 && copying_ > Time{}
                          ? static_cast<double>(moved_) / Seconds(copying_).count()
                          : kUsualRate;
  const Staging::Traffic& staged = staging_.traffic();
  return {.limit = limit_,
          .peak_spilled_bytes = peak_spilled_,
          .offloaded_bytes = pages_.offloaded(),
          .spare_bytes = spare,
          .stage_bytes = staging_.bytes(),
          .moved_bytes = moved_,
          .direct_bytes = direct_,
          .fetched_ahead_bytes = staged.ahead,
          .fetched_on_demand_bytes = staged.on_demand,
          .seconds_moving = Seconds(moving_).count(),
          .seconds_on_link = static_cast<double>(direct_ + staged.on_demand) / rate};
}

}  // namespace millpond::core
