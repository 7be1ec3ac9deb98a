// The owner of addresses, over a source of made-up pages and with epochs as plain numbers.
#include "heap/heap.hpp"

#include <gmock/gmock.h>

#include "device/dry/dry_device.hpp"

namespace millpond::core {
namespace {

class MadeUpPages final : public PageSource {
 public:
  [[nodiscard]] Traits traits() const override { return {.is_paged = true}; }
  Supply supply(const Growth& growth) override {
    Supply supply{.begin = growth.at, .page_size = growth.page_size};
    if (growth.at == 0) {
      supply.region = {supply.begin = next_, std::max(growth.region, growth.size)};
      next_ = supply.region.end();
    }
    supply.handles.resize(growth.size / supply.page_size);
    return supply;
  }
  void take_back(std::span<const Page> /*pages*/) noexcept override {}

 private:
  Address next_ = kGiB;
};

class HeapTest : public testing::Test {
 protected:
  void TearDown() override { heap.check_invariants(pages); }

  Lane& lane(Library library) { return heap.lane(nullptr, library); }
  Plan plan(Bytes size, Library library = 0) {
    return heap.plan(lane(library), {size, size_class_of(size)});
  }
  /// Extends the heap where no hole serves.
  Block* allocate(Bytes size, Library library = 0) {
    const Heap::Need need{size, size_class_of(size)};
    if (Plan first = plan(size, library); !first.place) {
      const Growth growth = heap.begin_growth(need, first.extension, 4 * kGiB);
      pages.begin_growth(growth.size);
      const Supply supply = heap.source()->supply(growth);
      pages.end_growth(growth.size, supply, 0, need.size_class);
      heap.end_growth(lane(library), need, first.extension, supply);
    }
    const Place place = plan(size, library).place.value_or(Place{});
    return heap.take(lane(library), need.size_class, {place.address, size}, place.pieces);
  }
  void free(Block* block, Epoch epoch) {
    block->freed = epoch;
    heap.give_back(block);
  }
  void shrink() {
    heap.promote_safe_holes(kLarge, ~Epoch{0});
    const Heap::Shrinking shrinking = heap.begin_shrinking(pages, kLarge, kUnlimited);
    pages.end_removal(shrinking.removal);
    heap.end_shrinking(shrinking);
  }

  const Tuning tuning{};
  PageTable pages;
  HeapStorage storage{pages, [](Library) { return ""; }};
  Heap heap{0, kMainTraits, std::make_shared<MadeUpPages>(), storage, tuning};
};

TEST_F(HeapTest, AHoleIsItsLanesUntilItsEpochIsSafe) {
  free(allocate(32 * kMiB), 5);
  EXPECT_TRUE(plan(32 * kMiB).place);
  EXPECT_EQ(heap.pending_bytes(lane(1), kLarge, true), 32 * kMiB);
  EXPECT_FALSE(heap.promote_safe_holes(kLarge, 4));
  EXPECT_FALSE(plan(32 * kMiB, 1).place);
  EXPECT_TRUE(heap.promote_safe_holes(kLarge, 5));
  EXPECT_TRUE(plan(32 * kMiB, 1).place);
}

TEST_F(HeapTest, ALentBlocksHoleIsNotEvenItsOwnLanesAtOnce) {
  Block* block = allocate(32 * kMiB);
  block->reuse = Block::kAfterOtherStreams;
  free(block, 5);
  heap.return_withheld_holes(lane(0), kLarge, 4);
  EXPECT_FALSE(plan(32 * kMiB).place);
  heap.return_withheld_holes(lane(0), kLarge, 5);
  EXPECT_TRUE(plan(32 * kMiB).place);
}

TEST_F(HeapTest, AHoleAtTheEndGrowsInPlace) {
  Block* block = allocate(100 * kMiB);
  const Address begin = block->begin;
  free(block, 1);
  EXPECT_EQ(plan(120 * kMiB).extension.range.size, kLargePage);
  EXPECT_EQ(allocate(120 * kMiB)->begin, begin);
}

TEST_F(HeapTest, ScatteredHolesNeedOnlyTheMissingPages) {
  const std::array blocks{allocate(32 * kMiB), allocate(32 * kMiB), allocate(32 * kMiB),
                          allocate(32 * kMiB)};
  free(blocks[0], 1);
  free(blocks[2], 1);
  EXPECT_EQ(plan(64 * kMiB).view_shortfall, 0);
  EXPECT_THAT(plan(64 * kMiB).view_pages, testing::ElementsAre(0, 1, 4, 5));
  EXPECT_EQ(plan(80 * kMiB).view_shortfall, kLargePage);
}

TEST_F(HeapTest, SurvivorsPinNoPagesOfLargerTemporaries) {
  for (const auto& [temporary, survivor] : {std::pair(14, 2), {30, 6}, {100, 12}}) {
    std::vector<Block*> temporaries;
    const Bytes before = pages.held();
    for (int pair = 0; pair < 16; ++pair) {
      temporaries.push_back(allocate(temporary * kMiB));
      allocate(survivor * kMiB);
    }
    for (Block* block : temporaries) free(block, 1);
    shrink();
    EXPECT_LE(pages.held() - before, 17 * kMiB * survivor) << survivor;
  }
}

TEST_F(HeapTest, AnEmptyRegionIsGivenBack) {
  free(allocate(100 * kMiB), 1);
  shrink();
  EXPECT_EQ(pages.held(), 0);
  EXPECT_THAT(heap.regions().all(), testing::IsEmpty());
}

TEST_F(HeapTest, TheCheckNoticesAHoleWithNoPageUnderIt) {
  free(allocate(kLargePage), 1);
  EXPECT_THROW(heap.check_invariants(PageTable()), Error);
}

TEST_F(HeapTest, ALaneMovesOnceToTheShardOfAnotherThread) {
  const std::unique_ptr<Device> device = make_dry_device();
  EventPool events(*device);
  Lane& moving =
      heap.lane(std::make_shared<Stream>(device->create_stream(), 1, *device, events), 0);
  moving.follow_this_thread();
  ShardIndex workers = this_threads_shard();
  while (workers == this_threads_shard()) {
    std::thread([&] {
      moving.follow_this_thread();
      workers = this_threads_shard();
    }).join();
  }
  moving.follow_this_thread();
  EXPECT_EQ(moving.shard(), workers);
  heap.retire_all_lanes(0);  // The stream must not outlive its events.
}

TEST_F(HeapTest, HolesUnderTheSizeAskedForStayWithTheirLane) {
  const std::array blocks{allocate(20 * kMiB), allocate(20 * kMiB), allocate(40 * kMiB)};
  free(blocks[0], 1);
  free(blocks[2], 1);
  heap.promote_safe_holes(kLarge, 1, 32 * kMiB);
  EXPECT_EQ(heap.pending_bytes(lane(1), kLarge, true), 20 * kMiB);
  heap.promote_safe_holes(kLarge, 1);
  EXPECT_EQ(heap.pending_bytes(lane(1), kLarge, true), 0U);
}

}  // namespace
}  // namespace millpond::core
