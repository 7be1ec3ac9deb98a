// Sharing by PyTorch's rules on the simulated driver: what it costs, and what a stock receiver
// gets.
#include <fcntl.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cstring>

#include "millpond/share.h"
#include "simulated.hpp"

namespace millpond {
namespace {

constexpr std::uint64_t kPage = 16 * kMiB;

/// A block and its export.
class Exported {
 public:
  explicit Exported(std::uint64_t size, int torch_minor = 11) : buffer_(size, StreamView(0)) {
    check(millpond_export_create(0, buffer_.data(), size, torch_minor, &memory_));
  }
  ~Exported() { millpond_export_drop(memory_, nullptr, nullptr); }
  Exported(const Exported&) = delete;
  Exported& operator=(const Exported&) = delete;

  struct Fields {
    std::uint64_t size;
    std::uint64_t offset;
    std::size_t handle_size;
    std::array<char, 8192> handle;
    millpond_send send;

    template <class T>
    [[nodiscard]] T read(std::size_t at) const {
      T value{};
      std::memcpy(&value, &handle.at(at), sizeof(value));
      return value;
    }
  };

  Fields send() {
    Fields fields{.size = buffer_.size()};
    const char* handle = millpond_export_handle(memory_, &fields.handle_size, &fields.offset);
    std::copy_n(handle, std::min(fields.handle_size, fields.handle.size()), fields.handle.begin());
    check(millpond_export_send(memory_, nullptr, nullptr, nullptr, &fields.send));
    return fields;
  }

 private:
  Buffer buffer_;
  millpond_export* memory_ = nullptr;
};

/// A process that opens and drops what it is sent, and says what its driver has done so far.
class Receiver {
 public:
  struct Report {
    millpond_status status;
    std::uint64_t imports;
    std::uint64_t access_calls;
    std::size_t mappings;
  };

  Receiver() {
    socketpair(AF_UNIX, SOCK_SEQPACKET, 0, ends_.data());
    const bool is_child = fork() == 0;
    close(ends_[is_child ? 0 : 1]);
    if (is_child) serve();
  }
  ~Receiver() {
    close(ends_[0]);
    int status = -1;
    wait(&status);
    EXPECT_EQ(status, 0);
  }
  Receiver(const Receiver&) = delete;
  Receiver& operator=(const Receiver&) = delete;

  /// Fields of size 0 only ask for the report.
  Report open(const Exported::Fields& fields = {}) {
    Report report{};
    EXPECT_GT(write(ends_[0], &fields, sizeof(fields)), 0);
    EXPECT_GT(read(ends_[0], &report, sizeof(report)), 0);
    EXPECT_EQ(report.status, MILLPOND_OK);
    return report;
  }

 private:
  [[noreturn]] void serve() {
    check(millpond_enter_device(0));
    for (Exported::Fields fields{}; read(ends_[1], &fields, sizeof(fields)) > 0;) {
      millpond_status status = MILLPOND_OK;
      millpond_array* array = nullptr;
      if (fields.size > 0) {
        status =
            millpond_send_open(fields.handle.data(), fields.handle_size, fields.offset, fields.size,
                               fields.send.counter, fields.send.counter_size, nullptr, &array);
      }
      if (array != nullptr) {
        sim::touch(
            nullptr,
            {reinterpret_cast<core::Address>(millpond_array_tensor(array)->data), fields.size},
            sim::new_owner());
        millpond_array_release(array);
      }
      const Report report{status, sim::calls("cuMemImportFromShareableHandle"),
                          sim::calls("cuMemSetAccess"), sim::census().mappings};
      if (write(ends_[1], &report, sizeof(report)) < 0) break;
    }
    EXPECT_THAT(sim::take_violations(), testing::IsEmpty());
    std::fflush(stdout);
    _exit(testing::Test::HasFailure() ? 1 : 0);
  }

  std::array<int, 2> ends_{};
};

class Exports : public Abi {
 protected:
  void SetUp() override {
    Abi::SetUp();
    sim::reset(options());
  }
  static sim::Options options() { return {.capacity = 64 * core::kGiB, .pace = sim::Pace::kEarly}; }
};

TEST_F(Exports, APageIsExportedAndMappedOnceUntilItIsTrimmed) {
  Receiver receiver;
  const Receiver::Report first = receiver.open(Exported(32 * kPage).send());
  EXPECT_EQ(first.imports, 32);
  EXPECT_EQ(first.access_calls, 1);
  for (const std::uint64_t pages : {3, 32, 17, 8}) {
    EXPECT_EQ(receiver.open(Exported(pages * kPage).send()).imports, 32);
  }
  EXPECT_EQ(sim::calls("cuMemExportToShareableHandle"), 32);
  EXPECT_LE(sim::calls("cuIpcGetEventHandle"), 1);
  EXPECT_EQ(stats(0).shared_bytes, 0);

  const int descriptor = [&] {
    const Exported::Fields fields = Exported(kPage).send();
    receiver.open(fields);
    return fields.read<int>(26);
  }();
  EXPECT_NE(fcntl(descriptor, F_GETFD), -1);
  check(millpond_trim(0));
  EXPECT_EQ(receiver.open().mappings, 0);
  EXPECT_EQ(fcntl(descriptor, F_GETFD), -1);
}

TEST_F(Exports, ATrimLeavesMappedWhatIsStillExported) {
  Receiver receiver;
  Exported kept(4 * kPage);
  receiver.open(kept.send());
  receiver.open(Exported(4 * kPage).send());
  check(millpond_trim(0));
  EXPECT_EQ(receiver.open().mappings, 4);
  EXPECT_EQ(receiver.open(kept.send()).imports, 8);
}

TEST_F(Exports, TheHandleIsThatOfAnExpandableSegment) {
  for (const auto& [minor, version, descriptors_at] : {std::tuple{12, 1, 26}, {13, 3, 34}}) {
    Exported exported(3 * kPage, minor);
    const Exported::Fields fields = exported.send();
    EXPECT_EQ(fields.handle[0], version);
    EXPECT_EQ(fields.handle[1], 'e');
    EXPECT_EQ(fields.read<pid_t>(2), getpid());
    EXPECT_EQ(fields.read<std::uint64_t>(10), kPage);
    EXPECT_EQ(fields.read<std::uint64_t>(18), 3);
    for (int page = 0; page < 3; ++page) {
      EXPECT_EQ(lseek(fields.read<int>(descriptors_at + 4 * page), 0, SEEK_END), kPage);
    }
    EXPECT_EQ(fields.send.has_event, 1);
  }
}

TEST_F(Exports, MorePagesThanDescriptorsLeaveTheProgramItsOwn) {
  // UBSan needs two descriptors to check the type of the first error that it meets.
  EXPECT_REFUSED(millpond_trim(99), MILLPOND_NO_DEVICE, "99");
  const rlimit limit{128, 128};
  ASSERT_EQ(setrlimit(RLIMIT_NOFILE, &limit), 0);
  Receiver receiver;
  churn(400 * kPage, StreamView(0));
  Exported large(400 * kPage);
  const Exported::Fields fields = large.send();
  EXPECT_GE(fields.read<int>(26), 64);
  EXPECT_EQ(fields.read<int>(26 + 4 * 399), -1);
  EXPECT_EQ(receiver.open(fields).mappings, 400);
}

TEST_F(Exports, WeightsGoAsOnePage) {
  Receiver receiver;
  EXPECT_EQ(receiver.open(Exported(400 * kPage + 2 * kMiB).send()).mappings, 1);
}

TEST_F(Exports, ASoftLimitOnDescriptorsIsRaised) {
  const rlimit limit{64, 2048};
  ASSERT_EQ(setrlimit(RLIMIT_NOFILE, &limit), 0);
  churn(400 * kPage, StreamView(0));
  EXPECT_GE(Exported(400 * kPage).send().read<int>(26 + 4 * 399), 1024);
}

TEST_F(Exports, PastPyTorchsLimitOfEventsASendWaitsInstead) {
  Exported exported(kMiB);
  int events = 0;
  for (int send = 0; send < 1100; ++send) events += exported.send().send.has_event;
  EXPECT_EQ(events, 1000);
}

TEST_F(Exports, AGpuWithNo64BitStreamOperationsSharesToo) {
  sim::Options limited = options();
  limited.has_stream_values = false;
  sim::reset(limited);
  Receiver receiver;
  EXPECT_EQ(receiver.open(Exported(kPage).send()).imports, 1);
  EXPECT_GE(sim::calls("cuLaunchHostFunc"), 1);
}

TEST_F(Exports, PagesThatCannotBeExportedNameTheWayOut) {
  sim::Options limited = options();
  limited.exports_pages = false;
  sim::reset(limited);
  const Buffer buffer(kPage, StreamView(0));
  millpond_export* memory = nullptr;
  EXPECT_REFUSED(millpond_export_create(0, buffer.data(), kPage, 11, &memory), MILLPOND_UNSUPPORTED,
                 "MILLPOND=backing=malloc");
}

}  // namespace
}  // namespace millpond
