#include "device/cuda/nvml.hpp"

#include <dlfcn.h>
#include <unistd.h>

#include <charconv>

#include "base/text.hpp"

namespace millpond::core::nvml {
namespace {

constexpr int kSuccess = 0;
constexpr int kInsufficientSize = 7;
constexpr Bytes kNotAvailable = ~Bytes{0};
constexpr unsigned kUuidCapacity = 96;

using Gpu = struct Opaque*;
/// Of the functions without a version, whose layout no driver has changed.
struct ProcessInfo {
  unsigned id;
  Bytes bytes;
};
using ListProcesses = int (*)(Gpu, unsigned* count, ProcessInfo*);

struct Library {
  Library() {
    void* library = dlopen("libnvidia-ml.so.1", RTLD_NOW | RTLD_NODELETE);
    const auto bind = [&]<class Function>(const char* name, Function& function) {
      return (function = reinterpret_cast<Function>(dlsym(library, name))) != nullptr;
    };
    int (*start)() = nullptr;
    works = library != nullptr && bind("nvmlInit_v2", start) &&
            bind("nvmlDeviceGetCount_v2", count) &&
            bind("nvmlDeviceGetHandleByIndex_v2", by_index) &&
            bind("nvmlDeviceGetHandleByUUID", by_uuid) && bind("nvmlDeviceGetUUID", uuid) &&
            bind("nvmlDeviceGetComputeRunningProcesses", computing) &&
            bind("nvmlDeviceGetGraphicsRunningProcesses", drawing) && start() == kSuccess;
  }

  int (*count)(unsigned*) = nullptr;
  int (*by_index)(unsigned, Gpu*) = nullptr;
  int (*by_uuid)(const char*, Gpu*) = nullptr;
  int (*uuid)(Gpu, char*, unsigned capacity) = nullptr;
  ListProcesses computing = nullptr;
  ListProcesses drawing = nullptr;
  bool works = false;
};

const Library& library() {
  static const Library loaded;
  return loaded;
}

std::vector<ProcessInfo> list(ListProcesses function, Gpu gpu) {
  constexpr unsigned kRoomForNewcomers = 64;
  std::vector<ProcessInfo> found;
  unsigned count = 0;
  int result = kInsufficientSize;
  for (int tries = 0; tries < 3 && result == kInsufficientSize; ++tries) {
    found.resize(count += kRoomForNewcomers);
    result = function(gpu, &count, found.data());
  }
  found.resize(result == kSuccess ? count : 0);
  return found;
}

std::optional<Uuid> parse_uuid(std::string text) {
  Uuid uuid{};
  std::erase(text, '-');
  if (!text.starts_with("GPU") || text.size() != 3 + 2 * uuid.size()) return {};
  const char* digits = &text[3];
  for (std::uint8_t& byte : uuid) digits = std::from_chars(digits, digits + 2, byte, 16).ptr;
  return uuid;
}

}  // namespace

bool is_available() { return library().works; }

std::vector<Use> processes_on(const Uuid& gpu) {
  Gpu handle = nullptr;
  const auto is_called = [&](const char* prefix) {
    return library().by_uuid((prefix + text_of(gpu)).c_str(), &handle) == kSuccess;
  };
  if (!is_available() || !(is_called("GPU-") || is_called("MIG-"))) return {};
  std::vector<Use> uses;
  for (const ListProcesses function : {library().computing, library().drawing}) {
    for (const auto& [number, bytes] : list(function, handle)) {
      const int id = static_cast<int>(number);
      if (std::ranges::count(uses, id, &Use::id) > 0) continue;  // It computes and draws.
      uses.push_back(
          {id, bytes != kNotAvailable ? std::optional(bytes) : std::nullopt, id == getpid()});
    }
  }
  return uses;
}

std::vector<Uuid> gpus() {
  unsigned count = 0;
  if (!is_available() || library().count(&count) != kSuccess) return {};
  std::vector<Uuid> all;
  for (unsigned index = 0; index < count; ++index) {
    Gpu handle = nullptr;
    std::array<char, kUuidCapacity> text{};
    if (library().by_index(index, &handle) != kSuccess ||
        library().uuid(handle, text.data(), kUuidCapacity) != kSuccess) {
      continue;
    }
    if (const std::optional<Uuid> uuid = parse_uuid(text.data())) all.push_back(*uuid);
  }
  return all;
}

std::string text_of(const Uuid& gpu) {
  std::string text;
  for (const std::uint8_t byte : gpu) text += concat(std::hex, byte >> 4, byte & 0xf);
  for (const std::size_t dash : {8, 13, 18, 23}) text.insert(dash, "-");
  return text;
}

}  // namespace millpond::core::nvml
