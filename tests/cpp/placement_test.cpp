#include <gtest/gtest.h>

#include <cmath>
#include <random>

#include "placement/address_index.hpp"
#include "placement/extents.hpp"

namespace millpond::core {
namespace {

Bytes random_size(std::mt19937_64& random) {
  const double exponent = std::uniform_real_distribution<>(9, 25)(random);
  return round_up(static_cast<Bytes>(std::exp2(exponent)), kAlignment);
}

TEST(Placement, AHoleIsFoundByTheSizeThatLeftItAndAllHolesMergeAgain) {
  constexpr Range kRange{kGiB, 16 * kGiB};
  std::mt19937_64 random(1);
  Extents extents;
  HoleSet holes;
  extents.release(extents.open(kRange), holes, 0);
  const auto take = [&](Bytes size) {
    Extent* hole = holes.best_fit(size);
    return extents.take(hole, {hole->begin, size});
  };
  std::vector<Extent*> taken;
  for (int count = 0; count < 1000; ++count) {
    const Bytes size = random_size(random);
    taken.push_back(take(size));
  }
  for (std::size_t index = 0; index + 1 < taken.size(); ++index) {
    const Range range = *taken[index];
    extents.release(taken[index], holes, 0);
    taken[index] = take(range.size);
    ASSERT_EQ(taken[index]->begin, range.begin);
  }
  std::ranges::shuffle(taken, random);
  for (Extent* extent : taken) extents.release(extent, holes, 0);
  ASSERT_NE(holes.best_fit(kRange.size), nullptr);
  EXPECT_EQ(holes.bytes(), kRange.size);
}

TEST(Placement, RangesOfAnySizeAreFoundWhereOthersHaveLain) {
  std::mt19937_64 random(3);
  std::uniform_real_distribution<> exponent(9, 37);
  constexpr Range kSpace{31 * kGiB, 200 * kGiB};
  std::map<Address, Range> live;
  AddressIndex<Range> index;
  const auto around = [&](Address address) -> Range* {
    auto next = live.upper_bound(address);
    return next != live.begin() && (--next)->second.contains(address) ? &next->second : nullptr;
  };
  for (int change = 0; change < 4000; ++change) {
    Address begin = round_down(kSpace.begin + random() % kSpace.size, 64 * kMiB);
    begin -= round_down(random() % (2 * kMiB), kAlignment) * (random() % 2);
    if (const Range* old = around(begin)) {
      ASSERT_EQ(index.extract(old->begin), old);
      live.erase(Address{old->begin});
    }
    const auto next = live.upper_bound(begin);
    Bytes size = round_up(static_cast<Bytes>(std::exp2(exponent(random))), kAlignment);
    if (next != live.end()) size = std::min(size, next->first - begin);
    Range* range = &(live[begin] = {begin, size});
    auto* slot = index.prepare_slot(*range);
    slot != nullptr ? void(*slot = range) : index.insert(range);
    for (const Address address : {begin - 1, begin + random() % size, begin + size - 1,
                                  begin + size, kSpace.begin + random() % kSpace.size}) {
      ASSERT_EQ(index.find(address), around(address));
    }
    if (live.size() < 100) continue;
    const auto going = std::next(live.begin(), static_cast<int>(random() % live.size()));
    index.extract(going->first);
    live.erase(going);
  }
}

TEST(Placement, EveryByteOfARangeFindsItAndNoOtherDoes) {
  std::mt19937_64 random(2);
  std::vector<Range> ranges(2000);
  AddressIndex<Range> index;
  Address next = 31 * kGiB;
  for (Range& range : ranges) {
    range = {next, random_size(random)};
    next = range.end();
    index.insert(&range);
  }
  std::vector<bool> is_live;
  for (Range& range : ranges) {
    is_live.push_back(random() % 2 == 0);
    if (!is_live.back()) {
      ASSERT_EQ(index.extract(range.begin), &range);
    }
  }
  for (std::size_t at = 0; at < ranges.size(); ++at) {
    const Range& range = ranges[at];
    for (const Bytes offset : {Bytes{0}, random() % range.size, range.size - 1}) {
      ASSERT_EQ(index.find(range.begin + offset), is_live[at] ? &range : nullptr);
    }
  }
}

}  // namespace
}  // namespace millpond::core
