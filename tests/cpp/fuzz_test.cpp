#include <gmock/gmock.h>

#include <bit>
#include <random>

#include "base/error.hpp"
#include "base/settings.hpp"
#include "exchange/layout.hpp"
#include "share/handle.hpp"
#include "support/seeds.hpp"

namespace millpond::test {
namespace {

using namespace core;  // NOLINT(google-build-using-namespace)

class Fuzz : public testing::Test {
 protected:
  /// `parses` tries one input, and throws `refusal` if it is bad. Both must happen often.
  template <class Parses>
  void run(millpond_status refusal, const Parses& parses) {
    constexpr int kInputsPerSeed = 100;
    std::uint64_t tried = 0;
    std::uint64_t refused = 0;
    for (auto [seed, last] = seeds(200); seed <= last && !HasFailure(); ++seed) {
      SCOPED_TRACE(seed);
      random.seed(seed);
      for (int input = 0; input < kInputsPerSeed; ++input, ++tried) {
        try {
          parses();
        } catch (const Error& error) {
          EXPECT_EQ(error.status(), refusal) << error.what();
          ++refused;
        }
      }
    }
    EXPECT_GT(refused, tried / 20);
    EXPECT_LT(refused, tried - tried / 20);
  }

  std::uint64_t below(std::uint64_t bound) { return random() % bound; }

  /// Mostly small, and else close to a power of two, of either sign.
  std::int64_t awkward_number() {
    if (below(4) > 0) return static_cast<std::int64_t>(below(5));
    const std::uint64_t number = (std::uint64_t{1} << below(64)) + below(3) - 1;
    return static_cast<std::int64_t>(below(4) > 0 ? number : -number);
  }

  std::string damaged(std::string text) {
    constexpr std::string_view kTelling = "0123456789.,=-+eE xkKiB";
    for (std::uint64_t edits = below(4); edits > 0; --edits) {
      const char byte =
          below(2) > 0 ? kTelling[below(kTelling.size())] : static_cast<char>(random());
      text.replace(below(text.size() + 1), below(3), below(8) > 0 ? below(2) : below(400), byte);
    }
    return text;
  }

  std::mt19937_64 random;
};

TEST_F(Fuzz, Settings) {
  run(MILLPOND_INVALID_ARGUMENT, [&] {
    const Settings settings =
        Settings::parse(damaged("limit=1.5GiB, check,backing=malloc,waits=off,driver=x"));
    EXPECT_LT(settings.limit.value_or(Limit(0)).of(kGiB), Bytes{1} << 63);
  });
}

TEST_F(Fuzz, APercentageIsWithinTheCapacity) {
  run(MILLPOND_INVALID_ARGUMENT,
      [&] { EXPECT_LE(Limit::parse(damaged("87.5") + "%").of(kGiB), kGiB); });
}

TEST_F(Fuzz, SizesInBytesAreExact) {
  run(MILLPOND_INVALID_ARGUMENT, [&] {
    const std::int64_t size = awkward_number();
    EXPECT_EQ(parse_size(std::to_string(size)), size);
  });
}

TEST_F(Fuzz, Handles) {
  run(MILLPOND_INVALID_ARGUMENT, [&] {
    Handle handle{.sender = {random(), random()}, .number = random(), .token = {random()}};
    handle.seal();
    const auto bytes = std::bit_cast<std::array<char, sizeof(Handle)>>(handle);
    const std::string sent = damaged({bytes.begin(), bytes.end()});
    EXPECT_TRUE(Handle::parse(sent.data(), sent.size()).equals(handle));
  });
}

TEST_F(Fuzz, ArrayLayouts) {
  run(MILLPOND_UNREPRESENTABLE, [&] {
    std::array<std::int64_t, 5> shape{};
    std::array<std::int64_t, 5> strides{};
    std::ranges::generate(shape, [&] { return awkward_number(); });
    std::ranges::generate(strides, [&] { return awkward_number(); });
    const auto address = below(2) > 0 ? kGiB : static_cast<Address>(awkward_number());
    const millpond_dl_tensor tensor{
        .data = reinterpret_cast<void*>(address),
        .device = {MILLPOND_DL_CPU, 0},
        .ndim = static_cast<int>(below(shape.size() + 2)) - 1,
        .dtype = {MILLPOND_DL_UINT, static_cast<std::uint8_t>(8 << below(5)), 1},
        .shape = shape.data(),
        .strides = strides.data(),
        .byte_offset = static_cast<std::uint64_t>(awkward_number())};
    const Layout layout(tensor, 0);
    if (layout.bytes() == 0 || address == 0) return;

    const __int128 item = tensor.dtype.bits / 8;
    __int128 bytes = item;
    __int128 lowest = __int128{address} + tensor.byte_offset;
    __int128 highest = lowest;
    for (int axis = 0; axis < tensor.ndim; ++axis) {
      bytes *= shape.at(axis);
      (strides.at(axis) < 0 ? lowest : highest) += item * strides.at(axis) * (shape.at(axis) - 1);
    }
    EXPECT_TRUE(layout.bytes() == bytes);
    EXPECT_TRUE(layout.span().begin == lowest && layout.span().end() == highest + item);
    const Gather copy = layout.elements();
    EXPECT_EQ(copy.count * copy.item, layout.bytes());
  });
}

}  // namespace
}  // namespace millpond::test
