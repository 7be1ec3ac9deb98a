#include "intercept/loaded_objects.hpp"

#include <dlfcn.h>
#include <link.h>
#include <sys/mman.h>
#include <unistd.h>
#include <unwind.h>

#include <atomic>
#include <cerrno>
#include <map>
#include <system_error>
#include <vector>

#include "base/error.hpp"
#include "base/units.hpp"

namespace millpond::intercept {
namespace {

using core::Address;
using core::Range;
using Object = dl_phdr_info;
using Segment = ElfW(Phdr);

Address address_of(const void* pointer) { return reinterpret_cast<Address>(pointer); }
Address own_address() { return reinterpret_cast<Address>(&address_of); }

/// Calls `test` until it returns true. No object is unloaded meanwhile. Unlike dladdr, this does
/// not wait for another thread's constructors, which may be waiting for our caller.
template <class Test>
void any_object(Test test) {
  const auto visit = [](Object* object, std::size_t /*size*/, void* argument) -> int {
    return (*static_cast<Test*>(argument))(*object);
  };
  dl_iterate_phdr(visit, &test);
}

std::span<const Segment> segments_of(const Object& object) {
  return {object.dlpi_phdr, object.dlpi_phnum};
}

Range range_of(const Object& object, const Segment& segment) {
  return {object.dlpi_addr + segment.p_vaddr, segment.p_memsz};
}

const Segment* segment_at(const Object& object, Address address, ElfW(Word) type = PT_LOAD) {
  for (const Segment& segment : segments_of(object)) {
    if (segment.p_type == type && range_of(object, segment).contains(address)) return &segment;
  }
  return nullptr;
}

/// Writes one word of the object, and leaves its page as protected as the loader made it. Returns
/// 0 or an errno.
int overwrite(const Object& object, Address& word, Address value) {
  static const auto page_size = static_cast<core::Bytes>(sysconf(_SC_PAGESIZE));
  const Address address = address_of(&word);
  const Address page = core::round_down(address, page_size);
  const ElfW(Word) flags = segment_at(object, address)->p_flags;
  const bool is_sealed = segment_at(object, page + page_size - 1, PT_GNU_RELRO) != nullptr;
  const bool is_read_only = is_sealed || (flags & PF_W) == 0;
  const int protection = PROT_READ | ((flags & PF_X) != 0 ? PROT_EXEC : 0);
  void* const start = reinterpret_cast<void*>(page);
  if (is_read_only && mprotect(start, page_size, protection | PROT_WRITE) != 0) return errno;
  std::atomic_ref(word).store(value);
  if (is_read_only) mprotect(start, page_size, protection);
  return 0;
}

void check_written(int error) {
  if (error == 0) return;
  core::fail(MILLPOND_DEVICE_ERROR, "a loaded library's tables cannot be written: ",
             std::generic_category().message(error));
}

/// The aligned words of `range` whose values lie in `values`. They belong to others, who may be
/// writing them, and have a sanitizer's red zones between them.
[[gnu::no_sanitize("address", "thread")]] void find_words(Range range, Range values,
                                                          std::vector<Address*>& found) {
  auto* word = reinterpret_cast<Address*>(core::round_up(range.begin, sizeof(Address)));
  auto* const end = reinterpret_cast<Address*>(core::round_down(range.end(), sizeof(Address)));
  for (; word < end; ++word) {
    if (*word - values.begin < values.size) found.push_back(static_cast<Address*>(word));
  }
}

/// A linker gives very large arrays a segment of their own, apart from variables and relocations.
/// In cuFFT and cuBLASLt that is 360 MB of GPU code, which a search would read from the disk.
bool has_only_large_arrays(const Object& object, const Segment& segment) {
  return segment.p_filesz == segment.p_memsz && segment.p_memsz > 16 * core::kMiB &&
         segment_at(object, range_of(object, segment).begin, PT_GNU_RELRO) == nullptr;
}

std::string_view file_name_of(const Object& object) {
  const std::string_view path = object.dlpi_name;
  return path.empty() ? program_invocation_short_name : path.substr(path.rfind('/') + 1);
}

struct Code {
  Range addresses;
  std::string_view file;  ///< Valid while the code is on this thread's stack.
};

Code find_code(Address address) {
  Code code{.file = "generated code"};
  any_object([&](const Object& object) {
    const Segment* segment = segment_at(object, address);
    if (segment == nullptr) return false;
    code = {range_of(object, *segment), file_name_of(object)};
    return true;
  });
  return code;
}

/// The code that this thread has found of late. A search takes 7 us with PyTorch loaded, which is
/// ten times a cuMemAllocAsync.
class RecentCode {
 public:
  /// Empty if an object has been unloaded since the last call.
  static RecentCode& get() {
    thread_local constinit RecentCode recent;
    any_object([](const Object& first) {
      if (first.dlpi_subs != recent.unloads_) recent = {};
      recent.unloads_ = first.dlpi_subs;
      return true;
    });
    return recent;
  }

  Code at(Address address) {
    for (const Code& code : found_) {
      if (code.addresses.contains(address)) return code;
    }
    return found_.at(next_++ % found_.size()) = find_code(address);
  }

 private:
  std::array<Code, 8> found_{};
  std::size_t next_ = 0;
  std::uint64_t unloads_ = 0;
};

/// Where the stack has the return addresses of a call's way through one library, from the inside
/// out. The last leads to that library's caller.
struct Trail {
  struct Frame {
    std::ptrdiff_t offset;  ///< From the frame of `caller_of`.
    Address returns_to;
  };
  std::array<Frame, 8> frames{};
  std::size_t length = 0;
};

[[gnu::no_sanitize("address", "thread")]] Address word_at(Address place) {
  return *reinterpret_cast<const volatile Address*>(place);
}

/// The caller at the end of the trail, or 0 if this call has come another way. Each return address
/// tells the size of the next frame, so this reads no further than the stack goes.
Address follow(const Trail& trail, Address base, Range code) {
  for (const Trail::Frame& frame : std::span(trail.frames).first(trail.length - 1)) {
    if (word_at(base + frame.offset) != frame.returns_to) return 0;
  }
  const Address caller = word_at(base + trail.frames.at(trail.length - 1).offset);
  return code.contains(caller) ? 0 : caller;
}

/// Unwinds to the first return address above the frames of `code`, and gives that, or 0. The trail
/// stays empty unless it can be followed.
Address unwind(Range code, Address base, Trail& trail) {
  struct Walk {
    Range code;
    Address base;
    Trail trail;
    bool can_be_followed = true;
    Address caller = 0;
  } walk{code, base};
  const auto step = [](_Unwind_Context* frame, void* argument) {
    Walk& walk = *static_cast<Walk*>(argument);
    const Address address = _Unwind_GetIP(frame);
    const bool is_inside = walk.code.contains(address);
    if (!is_inside && walk.trail.length == 0) return _URC_NO_REASON;
    const Address place = _Unwind_GetCFA(frame) - sizeof(Address);
    if (walk.trail.length < walk.trail.frames.size() && word_at(place) == address) {
      walk.trail.frames.at(walk.trail.length) = {static_cast<std::ptrdiff_t>(place - walk.base),
                                                 address};
    } else {
      walk.can_be_followed = false;
    }
    ++walk.trail.length;
    if (!is_inside) walk.caller = address;
    return is_inside ? _URC_NO_REASON : _URC_END_OF_STACK;
  };
  _Unwind_Backtrace(step, &walk);
  if (walk.can_be_followed && walk.caller != 0) trail = walk.trail;
  return walk.caller;
}

/// Who has called `code`, whose own call returns to `return_address`, or 0. Unwinding takes twice
/// as long as a cuMemAllocAsync, so each way through a library is unwound only once.
[[gnu::noinline]] Address caller_of(Range code, Address return_address) {
  thread_local constinit std::array<Trail, 8> trails{};
  thread_local constinit std::size_t next = 0;
  const Address base = address_of(__builtin_frame_address(0));
  for (const Trail& trail : trails) {
    if (trail.length == 0 || trail.frames[0].returns_to != return_address) continue;
    if (const Address caller = follow(trail, base, code)) return caller;
  }
  return unwind(code, base, trails.at(next++ % trails.size()));
}

}  // namespace

void redirect_symbol(const Redirection& function) {
  Dl_info place{};
  void* entry = nullptr;
  if (dladdr1(function.original, &place, &entry, RTLD_DL_SYMENT) == 0 || entry == nullptr ||
      std::string_view(place.dli_sname) != function.symbol) {
    core::fail(MILLPOND_DEVICE_ERROR, "another tool has replaced ", function.symbol);
  }
  int error = 0;
  any_object([&](const Object& object) {
    if (segment_at(object, address_of(entry)) == nullptr) return false;
    error = overwrite(object, static_cast<ElfW(Sym)*>(entry)->st_value,
                      address_of(function.replacement) - object.dlpi_addr);
    return true;
  });
  check_written(error);
}

void rebind_references(std::span<const Redirection> functions) {
  const auto original_of = [](const Redirection& one) { return address_of(one.original); };
  const Address lowest = original_of(std::ranges::min(functions, {}, original_of));
  const Address highest = original_of(std::ranges::max(functions, {}, original_of));
  int error = 0;
  any_object([&](const Object& object) {
    const auto contains = [&](Address address) { return segment_at(object, address) != nullptr; };
    if (contains(own_address()) || std::ranges::any_of(functions, contains, original_of)) {
      return false;
    }
    std::vector<Address*> words;
    for (const Segment& segment : segments_of(object)) {
      if (segment.p_type != PT_LOAD || (segment.p_flags & PF_W) == 0) continue;
      if (has_only_large_arrays(object, segment)) continue;
      find_words(range_of(object, segment), {lowest, highest - lowest + 1}, words);
    }
    for (Address* word : words) {
      const auto function = std::ranges::find(functions, *word, original_of);
      if (function == functions.end()) continue;
      if ((error = overwrite(object, *word, address_of(function->replacement))) != 0) return true;
    }
    return false;
  });
  check_written(error);
}

std::vector<const char*> exported_symbols(void* library) {
  link_map* object = nullptr;
  if (dlinfo(library, RTLD_DI_LINKMAP, static_cast<void*>(&object)) != 0) return {};
  std::map<ElfW(Sxword), Address> tables;  // The loader has made these addresses absolute.
  for (const ElfW(Dyn)* entry = object->l_ld; entry->d_tag != DT_NULL; ++entry) {
    tables[entry->d_tag] = entry->d_un.d_ptr;
  }
  if (!tables.contains(DT_GNU_HASH)) return {};
  const auto* symbols = reinterpret_cast<const ElfW(Sym)*>(tables[DT_SYMTAB]);
  // After four words of header come the Bloom filter, the buckets, and a hash for each symbol.
  const auto* header = reinterpret_cast<const std::uint32_t*>(tables[DT_GNU_HASH]);
  const std::span buckets(header + 4 + header[2] * (sizeof(Address) / 4), header[0]);
  const std::uint32_t* hashes = buckets.data() + buckets.size();
  std::vector<const char*> names;
  for (std::uint32_t index : buckets) {
    for (bool is_last = index == 0; !is_last; is_last = (hashes[index++ - header[1]] & 1) != 0) {
      names.push_back(reinterpret_cast<const char*>(tables[DT_STRTAB]) + symbols[index].st_name);
    }
  }
  return names;
}

std::string_view calling_file(const void* return_address) {
  const Address inner = address_of(return_address);
  RecentCode& recent = RecentCode::get();
  const Code code = recent.at(inner);
  const Address outer = code.file.starts_with("libcudart") ? caller_of(code.addresses, inner) : 0;
  return outer != 0 ? recent.at(outer).file : code.file;
}

std::string_view file_at(const void* code) { return RecentCode::get().at(address_of(code)).file; }

const void* caller_behind(const void* return_address) {
  const Address inner = address_of(return_address);
  const Address outer = caller_of(RecentCode::get().at(inner).addresses, inner);
  return outer != 0 ? reinterpret_cast<const void*>(outer) : return_address;
}

std::uint64_t count_of_loads() {
  std::uint64_t count = 0;
  any_object([&](const Object& first) {
    count = first.dlpi_adds;
    return true;
  });
  return count;
}

bool is_loaded(std::string_view part_of_path) {
  bool is_found = false;
  any_object([&](const Object& object) {
    is_found = std::string_view(object.dlpi_name).find(part_of_path) != std::string_view::npos;
    return is_found;
  });
  return is_found;
}

std::vector<Range> code_of(std::string_view file_name) {
  std::vector<Range> code;
  any_object([&](const Object& object) {
    if (file_name_of(object) != file_name) return false;
    for (const Segment& segment : segments_of(object)) {
      if (segment.p_type == PT_LOAD && (segment.p_flags & PF_X) != 0) {
        code.push_back(range_of(object, segment));
      }
    }
    return false;
  });
  return code;
}

}  // namespace millpond::intercept
