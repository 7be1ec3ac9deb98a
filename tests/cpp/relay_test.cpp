// Streams that wait, through the relay, for counters that are not pinned.
#include "share/relay.hpp"

#include <gtest/gtest.h>

#include <thread>

#include "device/host/host_device.hpp"
#include "device/host/host_pages.hpp"
#include "device/marker.hpp"

namespace millpond::core {
namespace {

class Relayed : public testing::Test {
 protected:
  ~Relayed() override {
    for (const Counters& sender : senders) Relay::get().forget(sender);
  }

  /// The point after a new stream's wait for the signal.
  std::unique_ptr<Marker> await(const Counters& sender, const Signal& signal) {
    const StreamHandle stream = device->create_stream();
    Relay::get().reach_from(device->port());
    Relay::get().await(device->port(), stream, sender, signal);
    auto marker = std::make_unique<Marker>(*device, stream);
    device->destroy_stream(stream);
    return marker;
  }
  bool is_passed_within(const Marker& marker, int milliseconds) {
    while (!device->is_done(marker.event()) && milliseconds-- > 0) {
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
    return device->is_done(marker.event());
  }
  bool goes_on(const Marker& marker) { return is_passed_within(marker, 20'000); }
  bool still_waits(const Marker& marker) { return !is_passed_within(marker, 30); }

  std::unique_ptr<Device> device = make_host_device();
  std::array<Counters, 2> senders{Counters(make_memory_file(Counters::kBytes)),
                                  Counters(make_memory_file(Counters::kBytes))};
};

TEST_F(Relayed, EachStreamWaitsForItsOwnSignalAlone) {
  for (int round = 0; round < 3; ++round) {
    const std::array signals{senders[0].reserve(), senders[0].reserve(), senders[1].reserve()};
    const std::array waits{await(senders[0], signals[0]), await(senders[0], signals[1]),
                           await(senders[1], signals[2])};
    senders[0].pass(signals[1]);
    EXPECT_TRUE(goes_on(*waits[1]));
    EXPECT_TRUE(still_waits(*waits[0]) && still_waits(*waits[2]));
    senders[1].pass(signals[2]);
    EXPECT_TRUE(goes_on(*waits[2]));
    EXPECT_TRUE(still_waits(*waits[0]));
    senders[0].pass(signals[0]);
    EXPECT_TRUE(goes_on(*waits[0]));
  }
}

TEST_F(Relayed, ASendersDeathOrTheEndOfItsLinkEndsItsWaitsAndNoOthers) {
  const std::array waits{await(senders[0], senders[0].reserve()),
                         await(senders[1], senders[1].reserve())};
  senders[0].release_all();
  EXPECT_TRUE(goes_on(*waits[0]));
  Relay::get().forget(senders[0]);
  EXPECT_TRUE(still_waits(*waits[1]));
  Relay::get().forget(senders[1]);
  EXPECT_TRUE(goes_on(*waits[1]));
}

}  // namespace
}  // namespace millpond::core
