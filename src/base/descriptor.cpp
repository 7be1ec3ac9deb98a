#include "base/descriptor.hpp"

#include <pthread.h>
#include <sys/stat.h>
#include <unistd.h>

#include <atomic>
#include <map>
#include <mutex>
#include <system_error>

#include "base/error.hpp"

namespace millpond::core {
namespace {

FileId file_at(int number) {
  struct stat status {};
  return fstat(number, &status) == 0 ? FileId{status.st_dev, status.st_ino} : FileId{};
}

struct Registry {
  static Registry& get() {
    static auto* const registry = new Registry;
    return *registry;
  }

  Registry() {
    pthread_atfork([] { get().mutex.lock(); }, [] { get().mutex.unlock(); },
                   [] { get().start_child(); });
  }

  void start_child() {
    for (const auto& [number, file] : std::exchange(files, {})) {
      if (file_at(number) == file) close(number);
    }
    ++generation;
    mutex.unlock();
  }

  std::mutex mutex;
  std::map<int, FileId> files;
  std::atomic<std::uint64_t> generation = 0;
};

}  // namespace

std::uint64_t fork_generation() { return Registry::get().generation; }

Descriptor::Descriptor(const std::function<int()>& open) : generation_(fork_generation()) {
  const std::lock_guard guard(Registry::get().mutex);
  number_ = open();
  if (number_ >= 0) Registry::get().files[number_] = file_ = file_at(number_);
}

std::vector<Descriptor> Descriptor::all(const std::function<std::vector<int>()>& open) {
  std::vector<Descriptor> opened;
  const std::lock_guard guard(Registry::get().mutex);
  const std::vector<int> numbers = open();
  opened.resize(numbers.size());
  for (std::size_t index = 0; index < numbers.size(); ++index) {
    Registry::get().files[numbers[index]] = opened[index].file_ = file_at(numbers[index]);
    opened[index].number_ = numbers[index];
    opened[index].generation_ = fork_generation();
  }
  return opened;
}

Descriptor::~Descriptor() {
  if (!is_intact()) return;
  const std::lock_guard guard(Registry::get().mutex);
  Registry::get().files.erase(number_);
  close(number_);
}

bool Descriptor::is_intact() const {
  return number_ >= 0 && generation_ == fork_generation() && file_at(number_) == file_;
}

void fail_from_errno(const char* call) {
  const int code = errno;
  fail(code == ENOMEM ? MILLPOND_OUT_OF_MEMORY : MILLPOND_DEVICE_ERROR, call,
       " failed: ", std::generic_category().message(code));
}

}  // namespace millpond::core
