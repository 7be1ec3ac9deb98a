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
