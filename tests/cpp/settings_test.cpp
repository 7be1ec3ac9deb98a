#include <filesystem>

#include "support/simulation.hpp"

namespace millpond::test {
namespace {

TEST(Settings, AreReadAsPeopleWriteThem) {
  const Settings settings = Settings::parse(" Limit = 1.5 GiB, backing=MALLOC ,,fence=context,off");
  EXPECT_EQ(settings.limit.value_or(Limit(0)).of(kGiB), 1536 * kMiB);
  EXPECT_TRUE(settings.segments && settings.context_fences && !settings.enabled);
  EXPECT_EQ(parse_size("2GB"), 2'000'000'000);
  EXPECT_EQ(parse_size("4096"), 4096);
}

TEST(Settings, KeepTheFolderOfDumpsWhereItWasAtTheStart) {
  EXPECT_EQ(Settings::parse("dump=Logs/a b").dump_folder,
            std::filesystem::current_path() / "Logs/a b");
  setenv("HOME", "/home/me", 1);  // NOLINT(concurrency-mt-unsafe)
  EXPECT_EQ(Settings::parse("on,dump=~/oom").dump_folder, "/home/me/oom");
}

TEST(Settings, TakeALimitAsAPercentageOfTheCapacity) {
  EXPECT_EQ(Settings::parse("limit = 12.5 %").limit.value_or(Limit(0)).of(8 * kGiB), kGiB);
  EXPECT_EQ(Limit::parse("100%").of(80 * kGiB + 1), 80 * kGiB + 1);
  EXPECT_EQ(Limit::parse("70%").of(10 * kGiB), 7 * kGiB);
  EXPECT_EQ(Limit::parse("0%").of(kGiB), 0);
  for (const char* text : {"%", "101%", "-1%", "nan%", "inf%", "5GiB%", "5%%", "1e1%"}) {
    expect_failure(MILLPOND_INVALID_ARGUMENT, "not a percentage", [&] { Limit::parse(text); });
  }
}

TEST(Settings, NameWhatIsWrong) {
  for (const char* text :
       {"limt=1", "limit=", "limit=-1", "limit=1XB", "limit=99999999999TiB", "limit=nan",
        "fence=all", "driver=", "off=1", "0", "1", "limit=none", "dump", "dump=", "leaks=1"}) {
    expect_failure(MILLPOND_INVALID_ARGUMENT, "MILLPOND: ", [&] { Settings::parse(text); });
  }
  expect_failure(MILLPOND_INVALID_ARGUMENT, "spill needs a size", [] { Settings::parse("spill"); });
}

}  // namespace
}  // namespace millpond::test
