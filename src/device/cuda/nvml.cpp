#include "device/cuda/nvml.hpp"

#include <dlfcn.h>
#include <unistd.h>

#include <charconv>

#include "base/error.hpp"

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
struct Memory {
  Bytes total, free, used;
};
using ListProcesses = int (*)(Gpu, unsigned* count, ProcessInfo*);

struct Library {
  Library() {
    void* library = dlopen("libnvidia-ml.so.1", RTLD_NOW | RTLD_NODELETE);
    const auto bind = [&]<class Function>(const char* name, Function& function) {
      return (function = reinterpret_cast<Function>(dlsym(library, name))) != nullptr;
    };
    int (*start)() = nullptr;
    if (library == nullptr || !bind("nvmlInit_v2", start) || !bind("nvmlErrorString", explain) ||
        !bind("nvmlDeviceGetCount_v2", count) || !bind("nvmlDeviceGetHandleByIndex_v2", by_index) ||
        !bind("nvmlDeviceGetHandleByUUID", by_uuid) || !bind("nvmlDeviceGetUUID", uuid) ||
        !bind("nvmlDeviceGetMemoryInfo", memory) ||
        !bind("nvmlDeviceGetComputeRunningProcesses", computing) ||
        !bind("nvmlDeviceGetGraphicsRunningProcesses", drawing)) {
      failure = concat("there is no NVIDIA GPU to measure: ", dlerror());
    } else if (const int result = start(); result != kSuccess) {
      failure = complaint("nvmlInit_v2", result);
    }
  }

  [[nodiscard]] std::string complaint(const char* call, int result) const {
    return concat("GPU memory cannot be measured here: ", call, " says '", explain(result), "'");
  }

  const char* (*explain)(int) = nullptr;
  int (*count)(unsigned*) = nullptr;
  int (*by_index)(unsigned, Gpu*) = nullptr;
  int (*by_uuid)(const char*, Gpu*) = nullptr;
  int (*uuid)(Gpu, char*, unsigned capacity) = nullptr;
  int (*memory)(Gpu, Memory*) = nullptr;
  ListProcesses computing = nullptr;
  ListProcesses drawing = nullptr;
  std::string failure;
};

const Library& library() {
  static const auto* const loaded = new Library;
  return *loaded;
}

void require(int result, const char* call) {
  if (result != kSuccess) fail(MILLPOND_DEVICE_ERROR, library().complaint(call, result));
}

Gpu gpu_at(unsigned index) {
  Gpu gpu = nullptr;
  if (index >= gpu_count()) fail(MILLPOND_NO_DEVICE, "NVML lists no GPU ", index);
  require(library().by_index(index, &gpu), "nvmlDeviceGetHandleByIndex_v2");
  return gpu;
}

/// Adds the processes that `uses` lacks, since one may both compute and draw.
void add_uses(ListProcesses function, Gpu gpu, std::vector<Use>& uses) {
  constexpr unsigned kRoomForNewcomers = 64;
  std::vector<ProcessInfo> found;
  unsigned count = 0;
  int result = kInsufficientSize;
  for (int tries = 0; tries < 3 && result == kInsufficientSize; ++tries) {
    found.resize(count += kRoomForNewcomers);
    result = function(gpu, &count, found.data());
  }
  found.resize(result == kSuccess ? count : 0);
  for (const auto& [number, bytes] : found) {
    const int id = static_cast<int>(number);
    if (std::ranges::count(uses, id, &Use::id) > 0) continue;
    uses.push_back(
        {id, bytes != kNotAvailable ? std::optional(bytes) : std::nullopt, id == getpid()});
  }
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

bool is_available() { return library().failure.empty(); }

std::vector<Use> processes_on(const Uuid& gpu) {
  Gpu handle = nullptr;
  const auto is_called = [&](const char* prefix) {
    return library().by_uuid((prefix + text_of(gpu)).c_str(), &handle) == kSuccess;
  };
  if (!is_available() || !(is_called("GPU-") || is_called("MIG-"))) return {};
  std::vector<Use> uses;
  add_uses(library().computing, handle, uses);
  add_uses(library().drawing, handle, uses);
  return uses;
}

unsigned gpu_count() {
  if (!is_available()) fail(MILLPOND_NO_DEVICE, library().failure);
  unsigned count = 0;
  require(library().count(&count), "nvmlDeviceGetCount_v2");
  return count;
}

Bytes used_on(unsigned index) {
  Gpu gpu = gpu_at(index);
  Memory memory{};
  require(library().memory(gpu, &memory), "nvmlDeviceGetMemoryInfo");
  return memory.used;
}

std::vector<Use> compute_processes_on(unsigned index) {
  std::vector<Use> uses;
  add_uses(library().computing, gpu_at(index), uses);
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
