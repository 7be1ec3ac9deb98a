#include <thread>

#include "programs/virtual_time.hpp"
#include "tapped.hpp"

namespace millpond {
namespace {

TEST_F(Tapped, WeightsAreNoLeakOnceAProcessHasLongAllocatedNothing) {
  test::let_this_thread_drive_time();
  start("watch,leaks");
  std::vector<Buffer> weights;
  while (weights.size() < 50) weights.emplace_back(kMiB, StreamView(0));
  EXPECT_THAT(report(), HasSubstr("keep growing"));
  std::this_thread::sleep_for(std::chrono::minutes(1));
  EXPECT_THAT(report(), testing::Not(HasSubstr("keep growing")));
}

}  // namespace
}  // namespace millpond
