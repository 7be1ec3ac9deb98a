#include "support/simulation.hpp"

namespace millpond::test {
namespace {

TEST(Settings, AreReadAsPeopleWriteThem) {
  const Settings settings = Settings::parse(" Limit = 1.5 GiB, backing=MALLOC ,,fence=context,off");
  EXPECT_EQ(settings.limit, 1536 * kMiB);
  EXPECT_TRUE(settings.segments && settings.context_fences && !settings.enabled);
  EXPECT_EQ(parse_size("2GB"), 2'000'000'000);
  EXPECT_EQ(parse_size("4096"), 4096);
}

TEST(Settings, NameWhatIsWrong) {
  for (const char* text : {"limt=1", "limit=", "limit=-1", "limit=1XB", "limit=99999999999TiB",
                           "limit=nan", "fence=all", "driver=", "off=1"}) {
    expect_failure(MILLPOND_INVALID_ARGUMENT, "MILLPOND: ", [&] { Settings::parse(text); });
  }
}

}  // namespace
}  // namespace millpond::test
