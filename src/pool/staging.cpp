#include "pool/staging.hpp"

namespace millpond::core {
namespace {

constexpr std::size_t kMostStages = 4;
/// Stages take at most one part in this many of the pool's room, or the second to hold one product
/// and the next operand.
constexpr Bytes kPartsForFetchingAhead = 8;
constexpr Bytes kPartsForOneProduct = 3;
/// A larger copy would hold up the program's own copies for longer.
constexpr Bytes kLargestPiece = 32 * kMiB;
constexpr std::size_t kFurthestAhead = 64;
constexpr std::size_t kMostStreamsWithHazards = 256;

/// A copy keeps its source's alignment, by which cuBLAS chooses its kernel.
Bytes space_for(Range source) {
  return round_up(source.begin % kAlignment + source.size, kAlignment);
}

}  // namespace

Staging::~Staging() {
  for (const Stage& stage : stages_) {
    for (const Copy& copy : stage.copies) device_.destroy_event(copy.filled);
    device_.destroy_event(stage.position);
    device_.destroy_stream(stage.copier);
  }
  for (const auto& [stream, event] : hazards_) device_.destroy_event(event);
}

/// A stream without one takes over a stage that is idle.
Staging::Stage* Staging::stage_of(const StreamRef& stream) {
  const auto own = std::ranges::find(stages_, stream, &Stage::stream);
  if (own != stages_.end()) return &*own;
  for (Stage& stage : stages_) {
    if (stage.products > 0 || !stage.is_position_last || !device_.is_done(stage.position)) continue;
    for (Copy& copy : stage.copies) copy.is_valid = false;
    stage.stream = stream;
    return &stage;
  }
  return nullptr;
}

Bytes Staging::bytes() const {
  Bytes sum = 0;
  for (const Stage& stage : stages_) sum += stage.size;
  return sum;
}

Bytes Staging::wanted_for(const StreamRef& stream, std::span<const Range> operands, Bytes room) {
  Bytes needed = 0;
  Bytes largest = 0;
  for (const Range& operand : operands) {
    needed += space_for(operand);
    largest = std::max(largest, space_for(operand));
  }
  Stage* stage = stage_of(stream);
  const Bytes present = stage != nullptr ? stage->size : 0;
  const Bytes of_others = bytes() - present;
  if (needed + of_others > room / kPartsForOneProduct) return 0;
  const Bytes usual = std::min(tuning_.spill.stage_operands * largest, tuning_.spill.stage_bytes);
  const Bytes two = 2 * (stage != nullptr ? stage->forecast.largest_in_a_run() + kAlignment : 0);
  const Bytes one_ahead =
      needed + largest + of_others <= room / kPartsForOneProduct ? needed + largest : 0;
  const Bytes most = std::max(excess(room / kPartsForFetchingAhead, of_others), one_ahead);
  const Bytes ahead = stage != nullptr && stage->could_fetch_ahead ? std::max(usual, two) : 0;
  const Bytes wanted = round_up(std::max(needed, std::min(ahead, most)), kSmallPage);
  if (stage == nullptr) return stages_.size() < kMostStages ? wanted : 0;
  stage->most_wanted = std::max(stage->most_wanted, wanted);
  const bool will_do = needed <= present && wanted <= present + present / 2;
  return will_do || stage->products > 0 ? 0 : wanted;
}

Address Staging::add_stage(const StreamRef& stream, Range block) {
  const auto last = std::ranges::find(stages_, stream, &Stage::stream);
  if (last != stages_.end() && last->products > 0) return block.begin;
  Stage stage{block, stream};
  stage.next = block.begin;
  stage.most_wanted = block.size;
  stage.freed_by_last_use = observer_.ledger().bytes_freed();
  stage.position = device_.create_event();
  stage.copier = device_.create_stream();
  // Fences then cover the copies, so that no page is unmapped under one that nobody has awaited.
  order_.streams().add(order_.identify(stage.copier));
  Address replaced = 0;
  if (last != stages_.end()) {
    stage.forecast = std::move(last->forecast);
    stage.could_fetch_ahead = last->could_fetch_ahead;
    replaced = last->begin;
    close(*last);
    stages_.erase(last);
  }
  stages_.push_back(std::move(stage));
  return replaced;
}

void Staging::close(Stage& stage) {
  for (const Copy& copy : stage.copies) events_.give_back(copy.filled);
  order_.streams().note_unregistered_work();
  order_.streams().remove(stage.copier);
  device_.destroy_stream(stage.copier);
  device_.destroy_event(stage.position);
}

/// A stage that is kept through the job's peak sends as much more to the host.
std::vector<Address> Staging::take_stages(Which which) {
  std::vector<Address> blocks;
  stages_.remove_if([&](Stage& stage) NOT_ANALYSED {
    bool goes = true;
    if (which == kUnused) {
      const Bytes freed = observer_.ledger().bytes_freed() - stage.freed_by_last_use;
      goes = !stage.could_fetch_ahead && freed / unused_backoff_ > pages_.held();
    } else if (which == kTooLarge) {
      goes = std::exchange(stage.most_wanted, 0) < stage.size - stage.size / 3;
      stage.could_fetch_ahead = false;
    }
    if (stage.products > 0 || !goes) return false;
    if (which == kUnused) unused_backoff_ *= tuning_.spill.backoff_factor;
    close(stage);
    blocks.push_back(stage.begin);
    return true;
  });
  return blocks;
}

/// The copier follows the stage's stream, and so that stream's own hazards.
bool Staging::may_keep_copies(const Stage& stage) {
  std::erase_if(hazards_, [&](const auto& hazard) NOT_ANALYSED {
    if (hazard.first == stage.stream || !device_.is_done(hazard.second)) return false;
    events_.give_back(hazard.second);
    return true;
  });
  return knows_hazards_ && open_submissions_ == 1 &&
         hazards_.size() == hazards_.count(stage.stream);
}

Staging::Copy* Staging::find_copy(Stage& stage, Range source) {
  const auto found = std::ranges::find_if(stage.copies, [&](const Copy& copy) {
    return copy.is_valid && copy.source.begin == source.begin && copy.source.size == source.size;
  });
  return found != stage.copies.end() ? &*found : nullptr;
}

/// It goes round the stage, so that the oldest copies are overwritten first.
std::optional<Address> Staging::find_place(const Stage& stage, Bytes size, bool spares_expected) {
  for (Address begin : {stage.next, stage.begin}) {
    for (const Copy& copy : stage.copies) {
      const bool stays =
          copy.products > 0 || (spares_expected && copy.is_valid && copy.is_expected);
      if (stays && overlap(copy, {begin, size}) > 0) begin = copy.end();
    }
    if (begin + size <= stage.end()) return begin;
  }
  return {};
}

/// Null if the stage has no place for it. `traffic` gets the bytes that cross the link.
Staging::Copy* Staging::fetch(Stage& stage, Range source, bool spares_expected, Bytes& traffic) {
  const std::optional<Address> begin = find_place(stage, space_for(source), spares_expected);
  if (!begin) return nullptr;
  if (!has_followed_stream_) {
    // The copy comes after the stream's writes to the source, and its reads of the stage.
    device_.record(stage.position, stage.stream->handle());
    device_.wait(stage.copier, stage.position);
    has_followed_stream_ = true;
  }
  const Range place{*begin, space_for(source)};
  stage.copies.remove_if([&](const Copy& old) {
    if (overlap(old, place) > 0) events_.give_back(old.filled);
    return overlap(old, place) > 0;
  });
  const auto above = std::ranges::upper_bound(stage.copies, place.begin, {}, &Copy::begin);
  Copy& copy = *stage.copies.insert(above, {place, source, events_.take()});
  stage.next = place.end();

  std::vector<Range> far;
  const View* view = heaps_.block_at(source.begin)->view;
  pages_.for_each_seen(source, view, [&](const Page& page, Range seen) {
    const Range part{std::max(seen.begin, source.begin), overlap(seen, source)};
    const bool is_far = is_on_host(page.residence);
    std::vector<Range>& pieces = is_far ? far : copy.near;
    const bool joins = !pieces.empty() && pieces.back().end() == part.begin &&
                       (!is_far || pieces.back().size + part.size <= kLargestPiece);
    joins ? void(pieces.back().size += part.size) : pieces.push_back(part);
  });
  for (const Range& piece : far) {
    device_.gather(stage.copier, copy.address_for(piece.begin),
                   {.from = piece.begin, .item = piece.size});
    traffic += piece.size;
  }
  device_.record(copy.filled, stage.copier);
  copy.is_valid = true;
  return &copy;
}

/// A copy within the device is a kernel, which cannot run beside a product. On the copier it would
/// hold up all that comes after it.
void Staging::await(Copy& copy, StreamHandle stream) {
  device_.wait(stream, copy.filled);
  for (; !copy.near.empty(); copy.near.pop_back()) {
    const Range piece = copy.near.back();
    device_.gather(stream, copy.address_for(piece.begin),
                   {.from = piece.begin, .item = piece.size});
  }
}

/// The next operands, as far as they fit beside the present ones. Only a block that a product has
/// read before is worth fetching: any other is still to be written.
std::vector<Range> Staging::expect(Stage& stage) {
  Bytes room = stage.size;
  for (Copy& copy : stage.copies) {
    copy.is_expected = false;
    if (copy.products > 0) room -= copy.size;
  }
  std::vector<Range> expected;
  const std::span<const Forecast::Operand> next = stage.forecast.next();
  for (const Forecast::Operand& operand : next.first(std::min(next.size(), kFurthestAhead))) {
    if (operand.follows_opaque) break;
    const Block* block = heaps_.block_at(operand.begin);
    if (block == nullptr || block->seen != Block::kAsOperand || operand.end() > block->end() ||
        block->lane->heap().lies_on_frozen_pages(*block) ||
        pages_.bytes_on_host(operand, block->view) == 0) {
      continue;
    }
    Copy* copy = find_copy(stage, operand);
    stage.could_fetch_ahead |= copy == nullptr;
    const bool has_room = copy != nullptr && (copy->is_expected || copy->products > 0);
    if (!has_room && space_for(operand) > room) break;
    if (!has_room) room -= space_for(operand);
    if (copy != nullptr) copy->is_expected = true;
    expected.push_back(operand);
  }
  return expected;
}

void Staging::stage(Product& product, const StreamRef& stream, std::span<Range> operands) {
  if ((product.stage_ = stage_of(stream)) == nullptr) return;
  Stage& stage = *product.stage_;
  ++stage.products;
  stage.freed_by_last_use = observer_.ledger().bytes_freed();
  has_followed_stream_ = false;
  const bool keeps = may_keep_copies(stage);
  for (Range& operand : operands) {
    stage.forecast.note({operand, std::exchange(stage.follows_opaque, false)});
    Copy* copy = find_copy(stage, operand);
    for (const bool spares_expected : {true, false}) {
      if (copy != nullptr) break;
      copy = fetch(stage, operand, spares_expected, traffic_.on_demand);
      if (copy != nullptr) copy->is_valid = keeps;
    }
    if (copy == nullptr) continue;
    ++copy->products;
    product.copies_.push_back(copy);
    await(*copy, stream->handle());
    operand.begin = copy->address_for(operand.begin);
  }
  if (!keeps) return;
  for (const Range& operand : expect(stage)) {
    Copy* copy = find_copy(stage, operand);
    if (copy == nullptr && (copy = fetch(stage, operand, true, traffic_.ahead)) == nullptr) return;
    copy->is_expected = true;
  }
}

void Staging::end_product(Product& product) noexcept {
  --open_submissions_;
  for (Copy* copy : std::exchange(product.copies_, {})) --copy->products;
  Stage* stage = std::exchange(product.stage_, nullptr);
  if (stage == nullptr) return;
  --stage->products;
  try {
    device_.record(stage->position, stage->stream->handle());
    stage->is_position_last = true;
  } catch (const Error&) {
    stage->is_position_last = false;
  }
}

void Staging::drop_copies_of(Range source) {
  for (Stage& stage : stages_) {
    for (Copy& copy : stage.copies) copy.is_valid &= overlap(copy.source, source) == 0;
  }
}

void Staging::begin_hazard(const std::optional<std::vector<Range>>& written) {
  ++open_submissions_;
  for (const Range& range : written.value_or(std::vector{Range{0, kUnlimited}})) {
    drop_copies_of(range);
  }
  for (Stage& stage : stages_) stage.follows_opaque |= !written;
}

void Staging::end_hazard(std::optional<StreamHandle> stream) {
  --open_submissions_;
  if (!std::exchange(knows_hazards_, false) || !stream || stages_.empty()) return;
  // What is captured runs only with its graph, whose launch is a hazard.
  if (device_.may_touch(*stream)) {
    const StreamRef user = order_.identify(*stream);
    if (!hazards_.contains(user)) hazards_.emplace(user, events_.take());
    device_.record(hazards_.at(user), *stream);
  }
  knows_hazards_ = hazards_.size() < kMostStreamsWithHazards;
}

void Staging::note_standstill() {
  lose_track();
  knows_hazards_ = true;
}

void Staging::lose_track() {
  drop_copies_of({0, kUnlimited});
  for (const auto& [stream, event] : std::exchange(hazards_, {})) events_.give_back(event);
  knows_hazards_ = false;
}

}  // namespace millpond::core
