// Puts XLA's `cuda_async` allocator on the pool. XLA has no hook for this and does not support it:
// its plug-in looks up each driver function with dlsym, so we answer some of those look-ups.
#include <dlfcn.h>
#include <link.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <mutex>
#include <set>
#include <span>
#include <string_view>
#include <vector>

#include "interpreter.hpp"

namespace millpond::python {
namespace {

constexpr int kSuccess = 0;  // CUresult
constexpr int kOutOfMemory = 2;
constexpr int kUnknownError = 999;

template <class... Arguments>
using DriverFunction = int (*)(Arguments...);

struct Xla {
  struct Gpu {
    std::atomic<void*> pool = nullptr;
    std::atomic<millpond_stream> compute_stream = nullptr;
  };

  std::atomic<void*> driver = nullptr;
  millpond_library library = 0;
  std::array<Gpu, 62> gpus;
  std::mutex mutex;
  std::set<std::pair<int, millpond_stream>> kept;
};

Xla& xla() {
  static auto* const state = new Xla;
  return *state;
}

template <class... Arguments>
DriverFunction<Arguments...> from_driver(const char* name) {
  return reinterpret_cast<DriverFunction<Arguments...>>(dlsym(xla().driver, name));
}

/// XLA makes its context current before all of the calls that need this. -1 if none is.
int current_gpu() {
  static const auto get_device = from_driver<int*>("cuCtxGetDevice");
  int device = -1;
  return get_device(&device) == kSuccess ? device : -1;
}

void keep(int device, millpond_stream stream) {
  const std::lock_guard guard(xla().mutex);
  if (!xla().kept.contains({device, stream}) &&
      millpond_stream_keep(device, stream) == MILLPOND_OK) {
    xla().kept.emplace(device, stream);
  }
}

bool is_default_pool(int device, void* pool) {
  static const auto get_default = from_driver<void**, int>("cuDeviceGetDefaultMemPool");
  if (device < 0 || static_cast<std::size_t>(device) >= xla().gpus.size()) return false;
  void* known = xla().gpus.at(device).pool;
  if (known == nullptr && get_default(&known, device) == kSuccess)
    xla().gpus.at(device).pool = known;
  return known == pool;
}

int allocate_for_xla(void** block, std::size_t size, void* pool, millpond_stream stream) {
  static const auto real =
      from_driver<void**, std::size_t, void*, void*>("cuMemAllocFromPoolAsync");
  const int device = current_gpu();
  if (!is_default_pool(device, pool)) return real(block, size, pool, stream);
  if (xla().gpus.at(device).compute_stream.exchange(stream) != stream) keep(device, stream);
  const GilStaysPut scope;  // XLA holds a mutex here that threads with the GIL also take.
  const millpond_status status = millpond_allocate(device, size, stream, xla().library, block);
  if (status == MILLPOND_OK) return kSuccess;
  return status == MILLPOND_OUT_OF_MEMORY ? kOutOfMemory : kUnknownError;
}

int free_block(void* block, millpond_stream stream) {
  static const auto real = from_driver<void*, void*>("cuMemFreeAsync");
  return millpond_free_on(block, stream) == MILLPOND_OK ? kSuccess : real(block, stream);
}

int destroy_stream(millpond_stream stream) {
  static const auto real = from_driver<void*>("cuStreamDestroy_v2");
  {
    const std::lock_guard guard(xla().mutex);
    std::erase_if(xla().kept, [&](const auto& entry) {
      if (entry.second != stream) return false;
      millpond_stream expected = stream;
      xla().gpus.at(entry.first).compute_stream.compare_exchange_strong(expected, nullptr);
      millpond_stream_let_go(entry.first, stream);
      return true;
    });
  }
  return real(stream);
}

/// The GPUs of the captures that this thread has begun; XLA ends each on the same thread.
thread_local std::vector<int> captures;

template <class Begin>
int announced(const Begin& begin) {
  const GilStaysPut scope;
  const int device = current_gpu();
  const bool is_announced = device >= 0 && millpond_begin_capture(device) == MILLPOND_OK;
  const int result = begin();
  if (is_announced && result == kSuccess) captures.push_back(device);
  if (is_announced && result != kSuccess) millpond_end_capture(device);
  return result;
}

int begin_capture(void* stream, int mode) {
  static const auto real = from_driver<void*, int>("cuStreamBeginCapture_v2");
  return announced([&] { return real(stream, mode); });
}

int begin_capture_to_graph(void* stream, void* graph, void* after, void* edges, std::size_t count,
                           int mode) {
  static const auto real =
      from_driver<void*, void*, void*, void*, std::size_t, int>("cuStreamBeginCaptureToGraph");
  return announced([&] { return real(stream, graph, after, edges, count, mode); });
}

int end_capture(void* stream, void** graph) {
  static const auto real = from_driver<void*, void**>("cuStreamEndCapture");
  const int result = real(stream, graph);
  if (!captures.empty()) {
    millpond_end_capture(captures.back());
    captures.pop_back();
  }
  return result;
}

void* look_up(void* library, const char* name) {
  static const std::array<std::pair<std::string_view, void*>, 6> kAnswers{
      {{"cuMemAllocFromPoolAsync", reinterpret_cast<void*>(allocate_for_xla)},
       {"cuMemFreeAsync", reinterpret_cast<void*>(free_block)},
       {"cuStreamDestroy_v2", reinterpret_cast<void*>(destroy_stream)},
       {"cuStreamBeginCapture_v2", reinterpret_cast<void*>(begin_capture)},
       {"cuStreamBeginCaptureToGraph", reinterpret_cast<void*>(begin_capture_to_graph)},
       {"cuStreamEndCapture", reinterpret_cast<void*>(end_capture)}}};
  for (const auto& [wanted, answer] : kAnswers) {
    if (wanted != name || dlsym(library, name) == nullptr) continue;
    xla().driver = library;
    return answer;
  }
  return dlsym(library, name);
}

/// The places where a loaded library keeps the address of dlsym.
std::vector<void**> dlsym_slots(const dl_phdr_info& library) {
  std::array<ElfW(Xword), DT_NUM> dynamic{};
  for (const ElfW(Phdr) & header : std::span(library.dlpi_phdr, library.dlpi_phnum)) {
    if (header.p_type != PT_DYNAMIC) continue;
    for (const auto* entry = reinterpret_cast<const ElfW(Dyn)*>(library.dlpi_addr + header.p_vaddr);
         entry->d_tag != DT_NULL; ++entry) {
      if (entry->d_tag < DT_NUM) dynamic.at(entry->d_tag) = entry->d_un.d_val;
    }
  }
  // glibc has made these addresses absolute.
  const auto* symbols = reinterpret_cast<const ElfW(Sym)*>(dynamic[DT_SYMTAB]);
  const auto* names = reinterpret_cast<const char*>(dynamic[DT_STRTAB]);
  std::vector<void**> slots;
  for (const auto& [table, size] :
       {std::pair(DT_RELA, DT_RELASZ), std::pair(DT_JMPREL, DT_PLTRELSZ)}) {
    for (const ElfW(Rela) & entry :
         std::span(reinterpret_cast<const ElfW(Rela)*>(dynamic.at(table)),
                   dynamic.at(size) / sizeof(ElfW(Rela)))) {
      if (std::string_view(names + symbols[ELF64_R_SYM(entry.r_info)].st_name) == "dlsym") {
        slots.push_back(reinterpret_cast<void**>(library.dlpi_addr + entry.r_offset));
      }
    }
  }
  return slots;
}

/// Whether the loader made this page read-only after filling it.
bool is_sealed(const dl_phdr_info& library, std::uintptr_t page, std::uintptr_t page_size) {
  return std::ranges::any_of(std::span(library.dlpi_phdr, library.dlpi_phnum),
                             [&](const auto& header) {
                               const std::uintptr_t begin = library.dlpi_addr + header.p_vaddr;
                               return header.p_type == PT_GNU_RELRO && begin < page + page_size &&
                                      page + page_size <= begin + header.p_memsz;
                             });
}

std::size_t redirect(const dl_phdr_info& library) {
  const auto page_size = static_cast<std::uintptr_t>(sysconf(_SC_PAGESIZE));
  std::size_t count = 0;
  for (void** slot : dlsym_slots(library)) {
    const std::uintptr_t page = reinterpret_cast<std::uintptr_t>(slot) / page_size * page_size;
    if (mprotect(reinterpret_cast<void*>(page), page_size, PROT_READ | PROT_WRITE) != 0) continue;
    *slot = reinterpret_cast<void*>(look_up);
    if (is_sealed(library, page, page_size))
      mprotect(reinterpret_cast<void*>(page), page_size, PROT_READ);
    ++count;
  }
  return count;
}

std::size_t redirect_xla(const char* file_name) {
  xla().library = library_named("jax");
  std::pair<std::string_view, std::size_t> search{file_name, 0};
  const auto visit = [](dl_phdr_info* library, std::size_t /*size*/, void* argument) {
    auto& [name, count] = *static_cast<decltype(search)*>(argument);
    if (std::string_view(library->dlpi_name).ends_with(name)) count += redirect(*library);
    return 0;
  };
  dl_iterate_phdr(visit, &search);
  return search.second;
}

}  // namespace

void bind_xla(nb::module_& module) {
  module.def("redirect_xla", redirect_xla);
  module.def("xla_compute_stream",
             [](std::size_t device) { return number_of(xla().gpus.at(device).compute_stream); });
  module.def("keep_xla_stream",
             [](int device, Handle stream) { keep(device, pointer_at(stream)); });
}

}  // namespace millpond::python
