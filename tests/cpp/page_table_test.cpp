// The owner of physical memory, with no device.
#include "pages/page_table.hpp"

#include <gmock/gmock.h>

#include "base/error.hpp"

namespace millpond::core {
namespace {

constexpr Address kHome = 64 * kGiB;
constexpr Range kView{128 * kGiB, 2 * kLargePage};

class Pages : public testing::Test {
 protected:
  /// Pages 0 to 2, and a view over the last and the first.
  Pages() {
    table.begin_growth(3 * kLargePage);
    EXPECT_EQ(table.committed() - table.held(), 3 * kLargePage);
    table.end_growth(3 * kLargePage,
                     {.begin = kHome,
                      .page_size = kLargePage,
                      .handles = {PageHandle{10}, PageHandle{11}, PageHandle{12}}},
                     7, kLarge);
    const std::array<PageId, 2> stitched{2, 0};
    EXPECT_THAT(table.begin_view(stitched), testing::ElementsAre(PageHandle{12}, PageHandle{10}));
    EXPECT_EQ(table[0].pins, 1);
    table.end_view(stitched, kView);
  }
  void TearDown() override { table.check_invariants(); }

  View& view() { return *table[2].aliases.at(0).view; }

  PageTable table;
};

TEST_F(Pages, AViewAddsMappingsAndNoMemory) {
  EXPECT_EQ(table.held(), 3 * kLargePage);
  EXPECT_EQ(table.held_by(7), 3 * kLargePage);
  EXPECT_EQ(table.mappings_made(), 5);
  EXPECT_TRUE(table.contains(kView.end() - 1));
  EXPECT_FALSE(table.contains(kView.end()));
}

TEST_F(Pages, ARangeKnowsThePagesUnderIt) {
  const auto handles = [&](Range range, const View* in) {
    std::vector<PageHandle> found;
    const Backing backing = table.backing_of(range, in).value_or(Backing{});
    found.reserve(backing.pages.size());
    for (const Backing::Page& page : backing.pages) found.push_back(page.handle);
    return found;
  };
  EXPECT_THAT(handles({kHome + kLargePage - 1, 2}, nullptr),
              testing::ElementsAre(PageHandle{10}, PageHandle{11}));
  EXPECT_THAT(handles({kView.begin + kLargePage, 1}, &view()),
              testing::ElementsAre(PageHandle{10}));
}

TEST_F(Pages, APageLeavesItsViewsAndIsHeldUntilTheDriverHasIt) {
  Removal removal;
  table.remove_page(0, removal);
  ASSERT_EQ(removal.aliases.size(), 1);
  EXPECT_EQ(removal.aliases[0].begin, kView.begin + kLargePage);
  EXPECT_EQ(table.held(), 3 * kLargePage);
  Removal meanwhile;
  table.remove_views(0, 1, meanwhile);
  EXPECT_THAT(meanwhile.views, testing::IsEmpty());
  table.end_removal(removal);
  EXPECT_EQ(table.held(), 2 * kLargePage);
}

TEST_F(Pages, AViewStaysWhileItHasABlockOrItsWorkMayRun) {
  const auto is_removed = [&](Epoch done) {
    Removal removal;
    table.remove_views(0, done, removal);
    return !removal.views.empty();
  };
  table.add_block(view());
  EXPECT_FALSE(is_removed(9));
  PageTable::remove_block(view(), 5);
  EXPECT_FALSE(is_removed(4));
  EXPECT_TRUE(is_removed(5));
  EXPECT_EQ(table.alias_count() + table.view_slots(), 0);
}

TEST_F(Pages, TheCheckNoticesAnAliasThatIsWrong) {
  std::swap(view().pages[0], view().pages[1]);
  EXPECT_THROW(table.check_invariants(), Error);
  std::swap(view().pages[0], view().pages[1]);
}

}  // namespace
}  // namespace millpond::core
