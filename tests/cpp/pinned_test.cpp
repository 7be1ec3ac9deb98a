// The pinned pool's books and invariants. tests/abi/pinned_test.cpp has its contracts.
#include <cmath>
#include <random>

#include "device/dry/dry_device.hpp"
#include "pinned/pinned_pool.hpp"
#include "support/seeds.hpp"
#include "support/simulation.hpp"

namespace millpond::test {
namespace {

/// Serves requests as the pinned pool does, with no memory behind the addresses.
class PinnedBooks {
 public:
  using Cut = PinnedSegments::Cut;

  Cut take(Bytes size, int node = 0) {
    size = segments.rounded(block_size(size));
    const PinnedSegments::Request request{size, node};
    Cut cut = segments.take(request);
    if (!cut) {
      const PinnedSegments::Growth growth = segments.begin_growth(request, kUnlimited).value();
      const Address begin = std::exchange(next_, next_ + growth.size());
      cut = segments.cut(segments.end_growth(growth, begin, device_.get()), size);
      registered += growth.size();
    }
    stock.take(size);
    return cut;
  }
  void give(Cut cut) {
    if (!cut) return;
    stock.give_back(cut.extent->size);
    segments.give_back(cut);
  }
  Bytes held_after_trim() {
    segments.remove_idle(0);
    stock.empty_cache();
    return segments.held();
  }

  PinnedAccounts accounts;
  StockModel stock;
  PinnedSegments segments{4 * kKiB, stock, accounts};
  Bytes registered = 0;

 private:
  std::unique_ptr<Device> device_ = make_dry_device();
  Address next_ = kGiB;
};

TEST(PinnedSegments, ASmallBufferDoesNotKeepALargeDroppedSegment) {
  for (const Bytes small : {Bytes{8}, kMiB, 8 * kMiB, 64 * kMiB, 200 * kMiB}) {
    PinnedBooks books;
    books.give(books.take(1020 * kMiB));
    books.take(small);
    EXPECT_LE(books.held_after_trim(), std::max(small, kSmallPage)) << small;
  }
}

TEST(PinnedSegments, ALargeRequestTakesItsPagesBackFromUnderABatch) {
  PinnedBooks books;
  books.give(books.take(1020 * kMiB));
  const PinnedBooks::Cut batch = books.take(300 * kMiB);
  EXPECT_EQ(books.segments.held(), 1020 * kMiB);
  books.give(books.take(1020 * kMiB));
  EXPECT_LE(books.segments.held(), 1536 * kMiB);
  // The batch's registration still pins the pages that moved.
  const Bytes held = books.segments.held();
  EXPECT_EQ(books.held_after_trim(), held);
  books.give(batch);
  EXPECT_EQ(books.held_after_trim(), 0U);
}

TEST(PinnedSegments, AGrowingBufferRegistersLittleMoreThanStockWouldAndStaysWarm) {
  PinnedBooks books;
  Bytes largest = 0;
  const auto grow = [&](Bytes slack) {
    for (Bytes size = 400 * kMiB; size < 30 * kGiB; size += size / 100) {
      books.give(books.take(size));
      largest = std::max(largest, size);
      ASSERT_LE(books.segments.held(), stock_size_of(largest) + slack);
    }
  };
  grow(0);
  EXPECT_LE(books.registered, books.stock.held() + 8 * kGiB);
  const Bytes registered = books.registered;
  grow(2 * kGiB);
  EXPECT_LE(books.registered - registered, 4 * kGiB);
}

TEST(PinnedSegments, AnotherNodesMemoryIsUsedOnlyWhereStockWouldReuseABlock) {
  PinnedBooks books;
  const PinnedBooks::Cut first = books.take(256 * kMiB, 0);
  const Address on_first_node = first.extent->begin;
  books.give(first);
  EXPECT_NE(books.take(128 * kMiB, 1).extent->begin, on_first_node);
  EXPECT_EQ(books.take(256 * kMiB, 1).extent->begin, on_first_node);
}

TEST(PinnedSegments, RandomProgramsHoldNoMoreThanStockAndSettle) {
  constexpr int kRounds = 12;
  const auto [first, last] = seeds(150);
  for (std::uint64_t seed = first; seed <= last; ++seed) {
    std::mt19937_64 random(seed);
    std::uniform_real_distribution<double> exponent(seed % 2 == 0 ? 8 : 21, 31);
    std::vector<Bytes> sizes(2 + random() % (seed % 3 == 0 ? 40 : 4));
    // Sizes just under a power of two leave the stock caches no waste.
    for (Bytes& size : sizes) {
      size = static_cast<Bytes>(std::exp2(exponent(random)));
      if (seed % 5 < 2) size = stock_size_of(size) - size / 64;
    }
    std::vector<PinnedBooks::Cut> slots(1 + random() % 12);
    PinnedBooks books;
    Bytes before_round = 0;
    for (int round = 0; round < kRounds; ++round) {
      before_round = books.registered;
      std::mt19937_64 steps(seed);
      for (int step = 0; step < 150; ++step) {
        PinnedBooks::Cut& slot = slots[steps() % slots.size()];
        books.give(slot);
        slot = books.take(sizes[steps() % sizes.size()]);
        if (steps() % 3 == 0) books.give(std::exchange(slot, {}));
        ASSERT_LE(books.segments.held(), books.stock.held() + 32 * kMiB) << seed;
      }
      books.segments.check_invariants();
      for (PinnedBooks::Cut& slot : slots) books.give(std::exchange(slot, {}));
    }
    EXPECT_EQ(books.registered, before_round) << seed;
    EXPECT_EQ(books.held_after_trim(), 0U) << seed;
    EXPECT_EQ(books.segments.vacated(), 0U) << seed;
  }
}

class PinnedOnGpu : public OnSimulatedGpu {};

TEST_F(PinnedOnGpu, RandomProgramsKeepTheInvariantsAndEachBuffersBytes) {
  const auto [first, last] = seeds(6);
  for (std::uint64_t seed = first; seed <= last; ++seed) {
    restart({.pace = sim::Pace::kRandom, .seed = seed});
    std::mt19937_64 random(seed);
    const std::array streams{kLegacy, registered_stream(), cuda.stream()};
    PinnedPool pinned;
    const Bytes limit = seed % 2 == 0 ? 96 * kMiB : kUnlimited;
    pinned.set_limit(limit);
    std::array<Range, 6> slots;
    std::vector<PageCopy> copies;
    const auto ends_of = [](Range buffer) {
      return std::tie(*reinterpret_cast<Address*>(buffer.begin),
                      reinterpret_cast<Address*>(buffer.end())[-1]);
    };
    for (int step = 0; step < 300; ++step) {
      Range& slot = slots.at(random() % slots.size());
      if (slot.size > 0) {
        ASSERT_EQ(ends_of(slot), std::tuple(slot.begin, slot.begin)) << seed;
        while (random() % 2 == 0) {
          ASSERT_TRUE(pinned.record_stream(slot.end() - 1, *pool, streams.at(random() % 3)));
        }
        ASSERT_TRUE(pinned.free(std::exchange(slot, {}).begin));
      }
      try {
        if (random() % 20 == 0) {
          copies.clear();
          pinned.allocate_copies(
              std::array{kSmallPage, kLargePage, kSmallPage}, pool->device(),
              [&](std::size_t, const PageCopy& copy) { copies.push_back(copy); });
        }
        const Bytes most = random() % 2 == 0 ? 40 * kMiB : Bytes{8} << random() % 20;
        const Bytes size = round_up(1 + random() % most, 8);
        slot = {pinned.allocate(pool->device(), size, random() % 2), size};
        ends_of(slot) = std::tuple(slot.begin, slot.begin);
      } catch (const Error& error) {
        ASSERT_EQ(std::pair(error.status(), limit), std::pair(MILLPOND_OUT_OF_MEMORY, 96 * kMiB));
      }
      if (random() % 40 == 0) pinned.trim(random() % (64 * kMiB));
      if (random() % 100 == 0) pinned.forget(pool->device());
      pinned.check_invariants();
    }
    EXPECT_LE(pinned.stats().peak_held_bytes, limit) << seed;
    for (const Range& slot : slots) pinned.free(slot.begin);
    copies.clear();
    pinned.forget(pool->device());
    pinned.trim(0);
    EXPECT_EQ(pinned.stats().held_bytes, 0U) << seed;
  }
}

}  // namespace
}  // namespace millpond::test
