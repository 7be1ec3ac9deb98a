#include "base/descriptor.hpp"

#include <pthread.h>
#include <unistd.h>

#include <atomic>
#include <mutex>
#include <set>
#include <system_error>

#include "base/error.hpp"

namespace millpond::core {
namespace {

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
    for (const int number : std::exchange(numbers, {})) close(number);
    ++generation;
    mutex.unlock();
  }

  std::mutex mutex;
  std::set<int> numbers;
  std::atomic<std::uint64_t> generation = 0;
};

}  // namespace

std::uint64_t fork_generation() { return Registry::get().generation; }

Descriptor::Descriptor(const std::function<int()>& open) : generation_(fork_generation()) {
  const std::lock_guard guard(Registry::get().mutex);
  number_ = open();
  if (number_ >= 0) Registry::get().numbers.insert(number_);
}

std::vector<Descriptor> Descriptor::all(const std::function<std::vector<int>()>& open) {
  std::vector<Descriptor> opened;
  const std::lock_guard guard(Registry::get().mutex);
  const std::vector<int> numbers = open();
  opened.resize(numbers.size());
  for (std::size_t index = 0; index < numbers.size(); ++index) {
    Registry::get().numbers.insert(numbers[index]);
    opened[index].number_ = numbers[index];
    opened[index].generation_ = fork_generation();
  }
  return opened;
}

Descriptor::~Descriptor() {
  if (number_ < 0 || generation_ != fork_generation()) return;
  const std::lock_guard guard(Registry::get().mutex);
  Registry::get().numbers.erase(number_);
  close(number_);
}

void fail_from_errno(const char* call) {
  const int code = errno;
  fail(code == ENOMEM ? MILLPOND_OUT_OF_MEMORY : MILLPOND_DEVICE_ERROR, call,
       " failed: ", std::generic_category().message(code));
}

}  // namespace millpond::core
