// Also a stand-in for NVML on those cards, and a way to stop or kill a process inside the driver.
#include "shared_cards.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <cstring>
#include <iomanip>
#include <utility>

#include "base/text.hpp"
#include "machine.hpp"

namespace millpond::sim {
namespace {

constexpr Bytes kContext = 32 * core::kMiB;
constexpr int kSlots = 64;

struct Use {
  unsigned id;
  Bytes bytes;
};

/// The file has a count of bytes for each slot. A slot is in use while a process has its lock.
class Card {
 public:
  explicit Card(const std::string& path)
      : name_(std::hash<std::string>{}(path)),
        file_(open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0600)) {
    if (ftruncate(file_, kSlots * sizeof(Bytes)) != 0) std::abort();
    bytes_ = static_cast<std::atomic<Bytes>*>(
        mmap(nullptr, kSlots * sizeof(Bytes), PROT_READ | PROT_WRITE, MAP_SHARED, file_, 0));
  }

  void publish(Bytes used) {
    for (int slot = 0; own_ < 0; ++slot) {
      if (slot == kSlots) std::abort();
      flock lock = lock_of(slot);
      if (fcntl(file_, F_SETLK, &lock) == 0) own_ = slot;
    }
    bytes_[own_] = kContext + used;
  }

  [[nodiscard]] std::vector<Use> others() const {
    std::vector<Use> uses;
    for (int slot = 0; slot < kSlots; ++slot) {
      flock lock = lock_of(slot);
      if (bytes_[slot] > 0 && fcntl(file_, F_GETLK, &lock) == 0 && lock.l_type != F_UNLCK) {
        uses.push_back({static_cast<unsigned>(lock.l_pid), bytes_[slot]});
      }
    }
    return uses;
  }

  [[nodiscard]] std::vector<Use> everyone() const {
    std::vector<Use> uses = others();
    if (own_ >= 0) uses.push_back({static_cast<unsigned>(getpid()), bytes_[own_]});
    return uses;
  }

  [[nodiscard]] std::array<std::uint8_t, 16> uuid() const {
    std::array<std::uint8_t, 16> bytes{};
    std::memcpy(bytes.data(), &name_, sizeof(name_));
    return bytes;
  }

  [[nodiscard]] std::string uuid_text() const {
    std::string text = "GPU";
    for (int index = 0; const int byte : uuid()) {
      const bool begins_group = index == 0 || (index >= 4 && index <= 10 && index % 2 == 0);
      text +=
          core::concat(begins_group ? "-" : "", std::hex, std::setfill('0'), std::setw(2), byte);
      ++index;
    }
    return text;
  }

 private:
  static flock lock_of(int slot) {
    return {.l_type = F_WRLCK, .l_whence = SEEK_SET, .l_start = slot, .l_len = 1};
  }

  std::size_t name_;
  int file_;
  std::atomic<Bytes>* bytes_;
  int own_ = -1;
};

std::vector<Card>& all_cards() {
  static auto* const cards = [] {
    auto* opened = new std::vector<Card>;
    const char* variable = std::getenv("MILLPOND_SIM_CARDS");
    std::istringstream paths(variable != nullptr ? variable : "");
    for (std::string path; std::getline(paths, path, ':');) opened->emplace_back(path);
    return opened;
  }();
  return *cards;
}

Card* card_at(std::size_t device) {
  return device < all_cards().size() ? &all_cards()[device] : nullptr;
}

constexpr int kNotFound = 6;
constexpr int kInsufficientSize = 7;

}  // namespace

Bytes cards::used_outside(int device) {
  const Card* card = card_at(device);
  if (card == nullptr) return 0;
  Bytes used = kContext;
  for (const Use& other : card->others()) used += other.bytes;
  return used;
}

void cards::publish(int device, Bytes used) {
  if (Card* card = card_at(device)) card->publish(used);
}

void cards::personalize(int device, void* uuid) {
  if (const Card* card = card_at(device)) std::memcpy(uuid, card->uuid().data(), 16);
}

#pragma GCC visibility push(default)
extern "C" {

/// This process sends itself the signal as it enters a driver function for the `nth` time from now.
void simSignalAt(const char* function, int nth, int signal) {
  before_call(function, [left = std::make_shared<std::atomic<int>>(nth), signal] {
    if (--*left == 0) raise(signal);
  });
}

std::uint64_t simCalls(const char* function) { return calls(function); }

/// Prints the rules that were broken, and counts them.
std::size_t simTakeViolations() {
  const std::vector<std::string> violations = take_violations();
  for (const std::string& violation : violations) std::fprintf(stderr, "%s\n", violation.c_str());
  return violations.size();
}

int nvmlInit_v2() { return 0; }
const char* nvmlErrorString(int /*result*/) { return "Not Found"; }
int nvmlDeviceGetMemoryInfo(void* /*card*/, void* /*memory*/) { return kNotFound; }

int nvmlDeviceGetCount_v2(unsigned* count) {
  *count = all_cards().size();
  return 0;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, void** card) {
  return (*card = card_at(index)) != nullptr ? 0 : kNotFound;
}

int nvmlDeviceGetHandleByUUID(const char* uuid, void** card) {
  const auto found = std::ranges::find(all_cards(), uuid, &Card::uuid_text);
  return nvmlDeviceGetHandleByIndex_v2(found - all_cards().begin(), card);
}

int nvmlDeviceGetUUID(void* card, char* text, unsigned capacity) {
  std::snprintf(text, capacity, "%s", static_cast<Card*>(card)->uuid_text().c_str());
  return 0;
}

int nvmlDeviceGetComputeRunningProcesses(void* card, unsigned* count, void* into) {
  const std::vector<Use> uses = static_cast<Card*>(card)->everyone();
  if (std::exchange(*count, uses.size()) < uses.size()) return kInsufficientSize;
  std::ranges::copy(uses, static_cast<Use*>(into));
  return 0;
}

int nvmlDeviceGetGraphicsRunningProcesses(void* /*card*/, unsigned* count, void* /*into*/) {
  *count = 0;
  return 0;
}

}  // extern "C"
#pragma GCC visibility pop

}  // namespace millpond::sim
