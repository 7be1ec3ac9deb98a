#include "device/host/journal.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <cstring>
#include <filesystem>

#include "base/error.hpp"
#include "device/host/host_memory.hpp"
#include "device/host/host_pages.hpp"

namespace millpond::core {
namespace {

constexpr Bytes kWindow = kMiB;

[[noreturn]] void fail_to_write(const std::string& path, const char* cause) {
  fail(MILLPOND_INVALID_ARGUMENT, "cannot record to ", path, ": ", cause);
}

}  // namespace

Journal::Journal(const std::string& path) {
  std::error_code ignored;  // Opening the file reports it.
  if (std::filesystem::exists(path, ignored) && !std::filesystem::is_regular_file(path, ignored)) {
    fail_to_write(path, "it is not a regular file");
  }
  // Truncating would kill, with SIGBUS, a process that is still recording to the old file.
  unlink(path.c_str());
  Descriptor file([&] { return open(path.c_str(), O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, 0666); });
  if (!file) fail_to_write(path, std::strerror(errno));
  file_ = std::move(file);
}

Journal::~Journal() {
  host_memory::release(window_);
  [[maybe_unused]] const int result = ftruncate(file_.get(), static_cast<off_t>(length_));
}

void Journal::append(std::string_view record) {
  if (length_ + record.size() > start_ + window_.size) slide(record.size());
  char* const at = reinterpret_cast<char*>(window_.begin + length_ - start_);
  std::memcpy(at + 1, record.data() + 1, record.size() - 1);
  std::atomic_ref(*at).store(record.front(), std::memory_order_release);
  length_ += record.size();
}

void Journal::slide(Bytes room) {
  const Bytes start = length_ / kWindow * kWindow;
  const Bytes size = round_up(length_ + room, kWindow) - start;
  // A write to a hole of a full disk would raise SIGBUS.
  errno = posix_fallocate(file_.get(), static_cast<off_t>(start), static_cast<off_t>(size));
  if (errno != 0) fail_from_errno("posix_fallocate");
  const Range window{map_file({0, size}, file_.get(), start), size};
  host_memory::release(window_);
  window_ = window;
  start_ = start;
}

}  // namespace millpond::core
