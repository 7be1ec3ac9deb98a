#include "pool/usage.hpp"

#include <numbers>

namespace millpond::core {
namespace {

/// A block has been written at least once.
constexpr float kUnseenPasses = 1;
/// A block with this much of a page counts as the one that lies there.
constexpr float kShareOfTenant = 0.25F;
constexpr float kHottest = 1e6F;
/// Of sliced blocks, and of long ranges.
constexpr std::size_t kMostTracked = 4096;

/// A number from 0 to 1. For any bound, the ordinals that fall below it are evenly spaced.
float spread_of(std::size_t ordinal) {
  return static_cast<float>(std::fmod(static_cast<double>(ordinal) * std::numbers::phi, 1.0));
}

float share_of_page(Bytes part, Range page) {
  return part == page.size ? 1 : static_cast<float>(part) / static_cast<float>(page.size);
}

}  // namespace

void Usage::note_gap() {
  slices_.clear();
  tallies_.clear();
  usual_on_host_ = 0;
  start_ = present();
  const std::vector<Record> earlier = std::exchange(records_, {});
  heaps_.for_each_block([&](const Block& block) NOT_ANALYSED {
    if (block.seen == Block::kNever) {
      heaps_.block_at(block.begin)->seen = Block::kUsed;
      return;
    }
    pages_.for_each_seen(block, block.view, [&](const Page& page, Range /*seen*/) NOT_ANALYSED {
      const PageId id = pages_.id_of(page);
      if (id < earlier.size()) record_of(id) = earlier[id];
    });
  });
}

Usage::Turnover Usage::present() const {
  return {observer_.ledger().bytes_allocated(), observer_.ledger().bytes_freed()};
}

Usage::Turnover Usage::birth_of(PageId page) const {
  return page < records_.size() ? records_[page].birth : start_;
}

Usage::Record& Usage::record_of(PageId page) {
  if (page >= records_.size())
    records_.resize(page + 1, {Heat(kUnseenPasses), Heat(kUnseenPasses), start_});
  return records_[page];
}

/// A graph's kernels are not seen, and its pool has temporaries.
float Usage::heat_of(PageId page) const {
  const Heap* heap = heaps_.find(pages_[page].heap);
  if (heap->traits().keeps_holes) return 2 * tuning_.spill.halving_passes;
  if (page >= records_.size()) return kUnseenPasses;
  const Record& record = records_[page];
  return (has_settled(record) ? record.own : record.heat).at(clock_, tuning_.spill);
}

/// Whether the page's block has stayed so much longer than any before it that those tell nothing.
bool Usage::has_settled(const Record& record) const {
  return record.longest_stay > 0 && excess(clock_, record.began_at) > 2 * record.longest_stay;
}

void Usage::note_eviction(std::span<const PageId> pages) {
  for (const PageId page : pages) record_of(page).heat = record_of(page).own;
}

/// Once its block is written, a new page is as hot as those on the host.
void Usage::note_growth(Range fresh) {
  ++growths_;
  const Heat heat(std::max(usual_on_host_ - kUnseenPasses, 0.0F));
  pages_.for_each_under(fresh, [&](PageId page) NOT_ANALYSED {
    record_of(page) = {.heat = heat, .birth = present(), .growth = growths_};
  });
}

/// A kernel that enters a large block in the middle is taken to use it up to the next such place,
/// or as much as lies before. So a dataset that is read in slices is not hot as a whole.
Range Usage::slice_at(const Block& block, Address address) {
  if (block.size <= 2 * kLargePage) return block;
  const Address start = block.begin + round_down(address - block.begin, kLargePage);
  if (start == block.begin && !slices_.contains(block.begin)) return block;
  if (slices_.size() == kMostTracked) slices_.clear();
  Slices& slices = slices_[block.begin];
  if (slices.block_size != block.size) slices = {block.size, {block.begin}};
  const auto own = slices.starts.insert(start).first;
  if (std::next(own) != slices.starts.end()) return {start, *std::next(own) - start};
  const Bytes rest = block.end() - start;
  return {start,
          start == block.begin ? rest : std::min(rest, start - *std::prev(own) + kLargePage)};
}

/// Kernels may name a table or a cache at every launch, and read little of it. So a long range's
/// pages hear of its uses no more often than the device can read the whole pool, and of all of its
/// first ones. Returns those that count now, with any that were put off.
Usage::Uses Usage::count_use(Range range, float passes) {
  constexpr std::uint64_t kUsesForEachPutOff = 8;
  if (range.size <= PageTable::kLongestWalk) return {1, passes};
  if (tallies_.size() == kMostTracked) tallies_.clear();
  Tally& tally = tallies_[{range.begin / kLargePage, (range.end() - 1) / kLargePage}];
  tally.put_off = {tally.put_off.count + 1, tally.put_off.passes + passes};
  const bool are_few = tally.put_off.count <= ++tally.uses / kUsesForEachPutOff;
  const Time now = device_.now();
  const auto gibs = static_cast<Time::rep>((pages_.held() + pages_.on_host()) / kGiB);
  if (are_few && now - tally.counted_at < gibs * tuning_.spill.time_to_read_a_gib) return {};
  tally.counted_at = now;
  return std::exchange(tally.put_off, {});
}

void Usage::note_first_use(const Block& block) {
  if (block.size > PageTable::kLongestWalk) {
    tallies_.erase(tallies_.lower_bound({block.begin / kLargePage, 0}),
                   tallies_.lower_bound({block.end() / kLargePage, 0}));
  }
  const Turnover now = present();
  pages_.for_each_seen(block, block.view, [&](const Page& page, Range seen) NOT_ANALYSED {
    Record& record = record_of(pages_.id_of(page));
    record.birth = now;
    const float share = share_of_page(overlap(seen, block), seen);
    record.own.forget(share / kShareOfTenant);
    if (share < kShareOfTenant) return;
    const Bytes last = std::exchange(record.began_at, clock_ + 1);
    if (last > 0) record.longest_stay = std::max(record.longest_stay, record.began_at - last);
  });
}

Bytes Usage::note(Block& block, const Access& access) {
  if (block.seen == Block::kNever) {
    block.seen = Block::kUsed;
    note_first_use(block);
  }
  const Range range = access.size > 0
                          ? Range{access.address, overlap({access.address, access.size}, block)}
                          : slice_at(block, access.address);
  if (access.passes == 0) return 0;
  const Uses uses = count_use(range, access.passes);
  if (uses.count == 0) return 0;
  clock_ += range.size;
  Bytes on_host = 0;
  pages_.for_each_seen(range, block.view, [&](const Page& page, Range seen) NOT_ANALYSED {
    const Bytes part = overlap(seen, range);
    if (is_on_host(page.residence)) on_host += part;
    // Every thread of a kernel may read a small block, so that counts as much as its whole page.
    const float passes = uses.passes * (block.size <= kMiB ? 1 : share_of_page(part, seen));
    Record& record = record_of(pages_.id_of(page));
    record.heat.add(passes, clock_, tuning_.spill);
    record.own.add(passes, clock_, tuning_.spill);
  });
  return uses.count * on_host;
}

bool Usage::may_go(const Page& page) const {
  return can_move(page) && heaps_.find(page.heap)->may_lie_on_host();
}

/// The others hold scalars and the like, which free little room and are slow to use on the host. A
/// large block lies on small pages after a split, or where it fitted no other way.
bool Usage::serves_large_blocks(const Page& page) const {
  if (page.size_class == kLarge ||
      heaps_.find(page.heap)->regions().at(page.home.begin)->size_class == kLarge) {
    return true;
  }
  const auto has_one_at = [&](Address begin) NOT_ANALYSED {
    const Block* block = heaps_.block_at(begin + page.home.size / 2);
    return block != nullptr && size_class_of(block->size) == kLarge;
  };
  return has_one_at(page.home.begin) || std::ranges::any_of(page.aliases, [&](Page::Alias alias) {
           return has_one_at(alias.view->addresses.begin + alias.slot * page.home.size);
         });
}

bool Usage::may_come(const Page& page) const {
  return page.residence == Residence::kSpilled && !heaps_.find(page.heap)->is_paused();
}

Bytes Usage::bytes_that_may_come() const {
  Bytes bytes = 0;
  pages_.for_each([&](PageId id)
                      NOT_ANALYSED { bytes += may_come(pages_[id]) ? pages_[id].home.size : 0; });
  return bytes;
}

float Usage::least_for(const Block& block) const {
  return tuning_.spill.least_passes / (block.seen == Block::kAsOperand ? 2.0F : 1.0F);
}

Usage::Elders Usage::count_elders(std::span<const Block* const> blocks) const {
  Elders elders;
  for (const Block* block : blocks) {
    pages_.for_each_seen(*block, block->view, [&](const Page& page, Range seen) NOT_ANALYSED {
      elders[birth_of(pages_.id_of(page)).allocated] += overlap(seen, *block);
    });
  }
  for (Bytes sum = 0; auto& [birth, bytes] : elders) bytes = sum += bytes;
  return elders;
}

/// A page that goes now has its present block to serve, and later ones only as a last resort. A
/// block that has seen little freed may well be a temporary, whose uses are still to come. But
/// temporaries go in about the reverse of their order, so one that outlives older blocks is none.
float Usage::cost_of_evicting(PageId page, const Block& block, Turnover now,
                              const Elders& elders) const {
  const SpillTuning& tuning = tuning_.spill;
  if (block.lane->heap().traits().keeps_holes) return heat_of(page);
  if (block.seen == Block::kNever) return tuning.young_passes + 2 * tuning.least_passes;
  const auto share_of_pool = [&](Bytes bytes) NOT_ANALYSED {
    return static_cast<float>(bytes) / static_cast<float>(pages_.held());
  };
  const Turnover birth = birth_of(page);
  const float outlived = share_of_pool(excess(now.freed, birth.freed));
  const float outlived_older =
      share_of_pool(excess(birth.allocated, birth.freed + elders.at(birth.allocated)));
  const float youth = std::max(1 - outlived_older / tuning.outlived_share, 0.0F) / (1 + outlived);
  const float own = page < records_.size() ? records_[page].own.at(clock_, tuning) : kUnseenPasses;
  return std::max(own, least_for(block)) + youth * tuning.young_passes;
}

/// Blocks of one size are mostly a model's layers, in the order of their addresses. Spreading them
/// keeps the link evenly busy. The pages of the last few growths have had no time to show their
/// use.
std::vector<Usage::Ranked> Usage::rank_going(bool is_for_swap) const {
  constexpr std::uint64_t kRecentGrowths = 4;
  const float least = tuning_.spill.least_passes;
  std::vector<const Block*> blocks;
  heaps_.for_each_block([&](const Block& block) { blocks.push_back(&block); });
  std::ranges::sort(blocks, {}, &Block::begin);
  std::unordered_map<Bytes, std::size_t> ordinals;
  const Turnover now = present();
  const Elders elders = is_for_swap ? Elders() : count_elders(blocks);
  std::map<PageId, float> ranks;
  for (const Block* block : blocks) {
    const float spread = spread_of(++ordinals[block->size]);
    pages_.for_each_seen(*block, block->view, [&](const Page& page, Range /*seen*/) NOT_ANALYSED {
      if (!may_go(page)) return;
      float& rank = ranks[pages_.id_of(page)];
      const PageId id = pages_.id_of(page);
      const float passes = is_for_swap ? std::max(heat_of(id), least_for(*block))
                                       : cost_of_evicting(id, *block, now, elders);
      rank = std::max(rank, block->peer_uses.empty() ? passes + spread : kHottest);
    });
  }
  // Idle pages can be given back instead, but for those that a private pool keeps.
  pages_.for_each([&](PageId id) NOT_ANALYSED {
    const Page& page = pages_[id];
    if (may_go(page) && (is_for_swap || heaps_.find(page.heap)->traits().keeps_holes))
      ranks.try_emplace(id, std::max(heat_of(id), least) + 1);
  });
  std::vector<Ranked> ranked;
  for (const auto& [page, rank] : ranks) {
    const std::uint64_t growth = page < records_.size() ? records_[page].growth : 0;
    const bool is_recent = growth > 0 && growth + kRecentGrowths > growths_;
    if (rank < kHottest) ranked.push_back({is_recent ? rank + least : rank, page});
  }
  std::ranges::sort(ranked);
  return ranked;
}

std::vector<Usage::Ranked> Usage::rank_coming(
    const std::function<bool(const Page&)>& is_chosen) const {
  std::vector<Ranked> ranked;
  pages_.for_each([&](PageId id) NOT_ANALYSED {
    const Page& page = pages_[id];
    if (is_on_host(page.residence) && page.pins == 0 && is_chosen(page)) {
      ranked.push_back({heat_of(id), id});
    }
  });
  std::ranges::sort(ranked, std::greater{});
  return ranked;
}

std::vector<PageId> Usage::choose_going(Bytes wanted, bool may_be_small) const {
  std::vector<PageId> going;
  const std::vector<Ranked> ranked = rank_going(false);
  for (const bool is_last_resort : {false, true}) {
    if (is_last_resort && !may_be_small) break;
    for (const auto& [passes, page] : ranked) {
      if (wanted == 0) return going;
      if (serves_large_blocks(pages_[page]) == is_last_resort) continue;
      going.push_back(page);
      wanted = excess(wanted, pages_[page].home.size);
    }
  }
  return going;
}

std::vector<PageId> Usage::choose_paused(const std::set<HeapId>& heaps, Bytes wanted) const {
  std::vector<Ranked> ranked;
  pages_.for_each([&](PageId id) NOT_ANALYSED {
    const Page& page = pages_[id];
    if (page.residence != Residence::kPaused || !heaps.contains(page.heap) || page.is_exported ||
        !heaps_.find(page.heap)->may_lie_on_host()) {
      return;
    }
    const float passes = std::max(heat_of(id), tuning_.spill.least_passes) + spread_of(id);
    ranked.push_back({serves_large_blocks(page) ? passes : kHottest, id});
  });
  std::ranges::sort(ranked);
  std::vector<PageId> chosen;
  for (auto next = ranked.begin(); wanted > 0 && next != ranked.end(); ++next) {
    chosen.push_back(next->page);
    wanted = excess(wanted, pages_[next->page].home.size);
  }
  return chosen;
}

std::vector<PageId> Usage::choose_coming(Bytes room,
                                         const std::function<bool(const Page&)>& is_chosen) const {
  std::vector<PageId> coming;
  for (const auto& [passes, page] : rank_coming(is_chosen)) {
    if (pages_[page].home.size > room) continue;
    coming.push_back(page);
    room -= pages_[page].home.size;
  }
  return coming;
}

std::vector<Usage::Swap> Usage::choose_swaps() const {
  const SpillTuning& tuning = tuning_.spill;
  const auto gain = [&](float coming, float going) {
    return coming - tuning.swap_factor * going - tuning.swap_passes;
  };
  const std::vector<Ranked> hot =
      rank_coming([&](const Page& page) NOT_ANALYSED { return may_come(page); });
  if (hot.empty()) return {};
  const auto is_cold_enough = [&](PageId page) NOT_ANALYSED {
    return may_go(pages_[page]) &&
           gain(hot.front().passes, std::max(heat_of(page), tuning.least_passes / 2)) > 0 &&
           serves_large_blocks(pages_[page]);
  };
  bool may_pay = false;
  pages_.for_each([&](PageId page) { may_pay = may_pay || is_cold_enough(page); });
  if (!may_pay) return {};

  std::vector<Ranked> cold = rank_going(true);
  std::erase_if(
      cold, [&](const Ranked& one) NOT_ANALYSED { return !serves_large_blocks(pages_[one.page]); });
  auto next = cold.begin();
  std::vector<Swap> swaps;
  Bytes room = 0;
  double saved = 0;
  for (const auto& [passes, page] : hot) {
    const Bytes size = pages_[page].home.size;
    Swap swap{page};
    for (; room < size && next != cold.end() && gain(passes, next->passes) > 0; ++next) {
      swap.going.push_back(next->page);
      room += pages_[next->page].home.size;
    }
    if (room < size || gain(passes, std::prev(next)->passes) <= 0) break;
    room -= size;
    const Bytes worth = serves_large_blocks(pages_[page]) ? size : kLargePage;
    saved += (passes - std::prev(next)->passes) * static_cast<double>(worth);
    swaps.push_back(std::move(swap));
  }
  if (saved < static_cast<double>(tuning.traffic_between_looks)) swaps.clear();
  return swaps;
}

void Usage::age() {
  double sum = 0;
  double squares = 0;
  double count = 0;
  pages_.for_each([&](PageId page) NOT_ANALYSED {
    if (pages_[page].residence != Residence::kSpilled || page >= records_.size()) return;
    const Record& record = records_[page];
    const double heat = (has_settled(record) ? record.own : record.heat).at(clock_, tuning_.spill);
    sum += heat;
    squares += heat * heat;
    ++count;
  });
  usual_on_host_ = count > 0 ? static_cast<float>(sum / count) : 0;
  if (squares <= tuning_.spill.halving_passes * sum) return;
  for (Record& record : records_) {
    record.heat.halve();
    record.own.halve();
  }
}

}  // namespace millpond::core
