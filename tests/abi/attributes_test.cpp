// What the tap answers about a block, and the calls beside allocations that it makes room for.
#include "millpond/pause.h"
#include "tapped.hpp"

namespace millpond {
namespace {

using core::kHostPage;

class Attributes : public Tapped {
 protected:
  static cu::Pointer address_of(const Buffer& buffer) {
    return reinterpret_cast<cu::Pointer>(buffer.data());
  }
  static std::uint64_t attribute(int which, cu::Pointer pointer) {
    std::uint64_t value = 0;
    call("cuPointerGetAttribute", &value, which, pointer);
    return value;
  }
  static std::pair<cu::Pointer, Bytes> range_at(cu::Pointer pointer) {
    std::pair<cu::Pointer, Bytes> range;
    call("cuMemGetAddressRange_v2", &range.first, &range.second, pointer);
    return range;
  }
};

TEST_F(Attributes, ABlockHasItsGpusContextAndOnlyTheLegacyKindOfHandle) {
  start("watch");
  const auto second = reinterpret_cast<std::uintptr_t>(enter(1));
  enter(0);
  const Buffer block(40 * kMiB, StreamView(1));
  EXPECT_EQ(attribute(cu::kPointerContext, address_of(block) + 39 * kMiB), second);
  EXPECT_EQ(attribute(cu::kPointerIsLegacyIpcCapable, address_of(block)), 1);
  EXPECT_EQ(attribute(cu::kPointerHandleTypes, address_of(block)), 0);
  EXPECT_EQ(attribute(cu::kPointerIsLegacyIpcCapable, allocate(kMiB)), 0) << "the driver's own";
}

TEST_F(Attributes, ABufferIdChangesWithAnyPageUnderTheBlockAndWithNoOther) {
  start("watch");
  const Buffer keeps_first_page(2 * kMiB, StreamView(0));
  std::optional<Buffer> block(std::in_place, 8 * kMiB, StreamView(0));
  std::optional<Buffer> across(std::in_place, 9 * kMiB, StreamView(0));
  const cu::Pointer address = address_of(*across);
  ASSERT_EQ(address, address_of(keeps_first_page) + 10 * kMiB);
  const std::uint64_t id = attribute(cu::kPointerBufferId, address);
  const std::uint64_t neighbours = attribute(cu::kPointerBufferId, address_of(*block));
  EXPECT_NE(id, neighbours);
  EXPECT_EQ(attribute(cu::kPointerBufferId, address + 8 * kMiB), id);

  across.reset();
  trim(0);
  across.emplace(9 * kMiB, StreamView(0));
  ASSERT_EQ(address_of(*across), address);
  EXPECT_NE(attribute(cu::kPointerBufferId, address), id);
  EXPECT_EQ(attribute(cu::kPointerBufferId, address_of(*block)), neighbours);

  check(millpond_pause(nullptr, 0, MILLPOND_PAUSE_DISCARD));
  check(millpond_resume(nullptr, 0));
  EXPECT_NE(attribute(cu::kPointerBufferId, address_of(*block)), neighbours);
}

TEST_F(Attributes, EachServedAllocationHasANewBufferId) {
  start("pool");
  const cu::Pointer first = allocate(2 * kMiB);
  const std::uint64_t id = attribute(cu::kPointerBufferId, first);
  call("cuMemFree_v2", first);
  set_limit(0, stats(0).held_bytes);
  cu::Pointer again = 0;
  while (again != first && !HasFailure()) again = allocate(2 * kMiB);
  EXPECT_NE(attribute(cu::kPointerBufferId, again), id);
}

TEST_F(Attributes, SynchronousCopiesAreSetOnABlockByItsContextsFlag) {
  start("watch");
  const Buffer block(kMiB, StreamView(0));
  const Buffer other(kMiB, StreamView(0));
  call("cuCtxSetFlags", 4U);
  for (const int wanted : {1, 0}) {
    call("cuPointerSetAttribute", &wanted, cu::kPointerSyncMemops, address_of(block));
    unsigned flags = 0;
    call("cuCtxGetFlags", &flags);
    EXPECT_EQ(flags, 4 | cu::kContextSyncMemops);
    EXPECT_EQ(attribute(cu::kPointerSyncMemops, address_of(block) + 1), wanted);
    EXPECT_EQ(attribute(cu::kPointerSyncMemops, address_of(other)), 1);
  }
}

TEST_F(Attributes, ALargeBlockIsWholeHostPages) {
  start("watch");
  std::vector<Buffer> blocks;
  for (const Bytes size : {1'200'001, 3'000'000, 20'000'004, 3'000'000, 20'000'004}) {
    const cu::Pointer address = address_of(blocks.emplace_back(size, StreamView(0)));
    EXPECT_EQ(address % kHostPage, 0);
    EXPECT_EQ(range_at(address), std::pair(address, core::round_up(size, kHostPage)));
  }
}

TEST_F(Attributes, TheRangeOfASmallTensorIsWholeHostPagesAndItsBeginningFindsItAgain) {
  start("watch");
  const Buffer array(512, StreamView(0), library_named("torch"));
  const cu::Pointer page = address_of(array);
  EXPECT_EQ(range_at(page), std::pair(page, kHostPage));
  const Buffer tensor(kHostPage, StreamView(0), library_named("torch"));
  ASSERT_EQ(address_of(tensor), page + 512);
  EXPECT_EQ(range_at(address_of(tensor)), std::pair(page, 2 * kHostPage));
  EXPECT_EQ(range_at(page), std::pair(page, 2 * kHostPage));
}

TEST_F(Attributes, PeerAccessCoversThePoolThoughThePeerHasNone) {
  start("watch");
  const cu::Context owner = enter(0);
  const Buffer before(kMiB, StreamView(0));
  enter(1);
  call("cuCtxEnablePeerAccess", owner, 0U);
  const Buffer after(32 * kMiB, StreamView(0));
  for (const Buffer* block : {&before, &after}) {
    call("cuMemsetD8Async", address_of(*block), std::uint8_t{0}, block->size(), cu::Stream{});
  }
}

TEST_F(Attributes, IdleMemoryYieldsToWhatTheDriverTakesItself) {
  start("watch");
  const std::vector<std::function<void()>> ways{
      [] { call("cuGraphInstantiateWithParams", nullptr, nullptr, nullptr); },
      [] { call("cuGraphUpload", nullptr, nullptr); }, [] { call("cuFuncLoad", nullptr); },
      [] { call("cuCtxCreate_v4", nullptr, nullptr, 0U, 0); }};
  for (const auto& way : ways) {
    leave_idle(4 * kGiB - 64 * kMiB);
    way();
    EXPECT_LE(stats(0).held_bytes, 4 * kGiB - 256 * kMiB);
  }
}

}  // namespace
}  // namespace millpond
