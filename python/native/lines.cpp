#include "lines.hpp"

#include <Python.h>
#include <frameobject.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <string>
#include <string_view>

namespace millpond::python {
namespace {

constexpr int kDeepestFrame = 256;
constexpr std::uint64_t kOddMultiplier = 0x9e3779b97f4a7c15;

#if PY_VERSION_HEX < 0x030b0000

using Frame = PyFrameObject;
const Frame* innermost(const PyThreadState& thread) { return thread.frame; }
const Frame* caller_of(const Frame& frame) { return frame.f_back; }
PyCodeObject* code_of(const Frame& frame) { return frame.f_code; }
int offset_of(const Frame& frame, const PyCodeObject& /*code*/) { return 2 * frame.f_lasti; }
std::uint64_t place_of(const Frame& frame) {
  return reinterpret_cast<std::uintptr_t>(frame.f_code) + (std::uint64_t{1} << 48) * frame.f_lasti;
}
const void* namespace_of(const Frame& frame) { return frame.f_locals; }
const void* globals_of(const Frame& frame) { return frame.f_globals; }

#else

/// The start of CPython's _PyInterpreterFrame, whose header C++ cannot include.
struct Frame {
#if PY_VERSION_HEX < 0x030c0000
  std::array<void*, 4> function_and_names;
  std::uintptr_t code;
  void* object;
  const Frame* caller;
#else
  std::uintptr_t code;  ///< From 3.14 on, with flags in its lowest bits.
  const Frame* caller;
  std::array<void*, 4> function_and_names;
  void* object;
#endif
  const char* instruction;
};

const Frame* innermost(const PyThreadState& thread) {
#if PY_VERSION_HEX < 0x030d0000
  return reinterpret_cast<const Frame*>(thread.cframe->current_frame);
#else
  return reinterpret_cast<const Frame*>(thread.current_frame);
#endif
}
const Frame* caller_of(const Frame& frame) { return frame.caller; }
/// Null for a frame that only marks a call from C.
PyCodeObject* code_of(const Frame& frame) {
  auto* object = reinterpret_cast<PyObject*>(frame.code & ~std::uintptr_t{alignof(void*) - 1});
  return object != nullptr && PyCode_Check(object) ? reinterpret_cast<PyCodeObject*>(object)
                                                   : nullptr;
}
int offset_of(const Frame& frame, const PyCodeObject& code) {
  return static_cast<int>(frame.instruction - static_cast<const char*>(code.co_code_adaptive));
}
/// Equal for the same instruction of the same code.
std::uint64_t place_of(const Frame& frame) {
  return reinterpret_cast<std::uintptr_t>(frame.instruction);
}
/// Never null for the code of a module or a cell, and mostly for a function's.
const void* namespace_of(const Frame& frame) { return frame.function_and_names.back(); }
/// Any value for a frame that only marks a call from C.
const void* globals_of(const Frame& frame) { return frame.function_and_names[1]; }

#endif

#if PY_VERSION_HEX < 0x030f0000 && !defined(Py_GIL_DISABLED)
constexpr bool kAreFramesKnown = true;
#else
constexpr bool kAreFramesKnown = false;
#endif

const Frame* current_frame() {
  const PyThreadState* thread = PyGILState_GetThisThreadState();
  return thread != nullptr ? innermost(*thread) : nullptr;
}

/// Calls `visit` with each frame, outwards, until it returns true.
template <class Visit>
void any_frame(const Visit& visit) {
  const Frame* frame = kAreFramesKnown ? current_frame() : nullptr;
  for (int depth = 0; frame != nullptr && depth < kDeepestFrame; ++depth) {
    if (visit(*frame)) return;
    frame = caller_of(*frame);
  }
}

/// Python's own encoder allocates. What could not be printed on one line becomes "?".
std::string as_utf8(PyObject* text) {
  std::string bytes;
  for (Py_ssize_t index = 0; index < PyUnicode_GET_LENGTH(text); ++index) {
    Py_UCS4 letter = PyUnicode_READ_CHAR(text, index);
    if (letter < ' ' || Py_UNICODE_IS_SURROGATE(letter)) letter = '?';
    constexpr std::array<Py_UCS4, 4> kLeads{0, 0xc0, 0xe0, 0xf0};
    int rest = int{letter >= 0x80} + int{letter >= 0x800} + int{letter >= 0x10000};
    bytes += static_cast<char>(kLeads.at(rest) | letter >> 6 * rest);
    while (rest-- > 0) bytes += static_cast<char>(0x80 | (letter >> 6 * rest & 0x3f));
  }
  return bytes;
}

/// New code may get the address of code that has died, but hardly its file and its line too. A
/// cell's file name dies with its code, so there the letters count.
std::uint64_t origin_of(const PyCodeObject& code) {
  constexpr Py_ssize_t kLetters = 12;
  std::uint64_t number = reinterpret_cast<std::uintptr_t>(code.co_filename) + code.co_firstlineno;
  if ((code.co_flags & CO_NEWLOCALS) != 0) return number;
  const Py_ssize_t length = PyUnicode_GET_LENGTH(code.co_filename);
  for (Py_ssize_t index = std::max<Py_ssize_t>(length - kLetters, 0); index < length; ++index)
    number = number * 31 + PyUnicode_READ_CHAR(code.co_filename, index);
  return number;
}

/// An edit may move a function's lines, and change nothing else.
std::uint64_t layout_of(const PyCodeObject& code) {
  return std::hash<std::string_view>()(
      {PyBytes_AS_STRING(code.co_linetable),
       static_cast<std::size_t>(PyBytes_GET_SIZE(code.co_linetable))});
}

/// The modules whose lines have been given as the user's, by `bit_of_module`.
constinit std::atomic<std::uint64_t> named_modules = 0;

std::uint64_t bit_of_module(const Frame& frame) {
  return std::uint64_t{1} << (reinterpret_cast<std::uintptr_t>(globals_of(frame)) *
                                  kOddMultiplier >>
                              58);
}

bool has_part(std::string_view file, std::string_view part) { return file.find(part) != file.npos; }

bool is_installed(std::string_view file) {
  return has_part(file, "/site-packages/") || has_part(file, "/dist-packages/");
}

/// Not the standard library's, and not written by Python or by a compiler of PyTorch's. From 3.13
/// on, Python calls a constructor through a frame whose file is "__init__".
bool is_users(std::string_view file) {
  constexpr std::array kOthers{"/lib/python3.", "/lib64/python3.", "<frozen ",
                               "<shim>",        "<eval_with_key>", "/torchinductor_"};
  return !file.empty() && file != "__init__" && !is_installed(file) &&
         std::ranges::none_of(kOthers, [&](const char* part) { return has_part(file, part); });
}

}  // namespace

bool is_running_python() { return current_frame() != nullptr; }

/// Reading each frame's code would take most of the time. So only the code that may be replaced is
/// read: that of modules and cells, the user's functions, and the innermost, which may be
/// generated.
std::uint64_t number_of_stack() {
  const std::uint64_t named = named_modules.load(std::memory_order_relaxed);
  std::uint64_t number = 0;
  const auto mix_in = [&](std::uint64_t word) {
    word *= kOddMultiplier;
    number = number * kOddMultiplier + (word ^ word >> 32);
  };
  any_frame([&](const Frame& frame) {
    const bool is_innermost = number == 0;
    const bool is_named = (named & bit_of_module(frame)) != 0;
    const bool has_namespace = namespace_of(frame) != nullptr;
    mix_in(place_of(frame));
    const PyCodeObject* code = is_innermost || is_named || has_namespace ? code_of(frame) : nullptr;
    if (code == nullptr) return false;
    const bool is_function = (code->co_flags & CO_NEWLOCALS) != 0;
    if (is_innermost || (is_function ? is_named : has_namespace)) mix_in(origin_of(*code));
    if (is_function && is_named) mix_in(layout_of(*code));
    return false;
  });
  if (number != 0) mix_in(named);
  return number;
}

const char* lines_of_stack() {
  thread_local std::string lines;
  lines.clear();
  any_frame([&](const Frame& frame) {
    PyCodeObject* code = code_of(frame);
    if (code == nullptr) return false;
    const std::string file = as_utf8(code->co_filename);
    const bool is_last = is_users(file);
    if (is_last || (lines.empty() && is_installed(file))) {
      if (!lines.empty()) lines += '\n';
      lines += as_utf8(code->co_name) + " (" + file + ':' +
               std::to_string(PyCode_Addr2Line(code, offset_of(frame, *code))) + ')';
    }
    if (is_last) named_modules |= bit_of_module(frame);
    return is_last;
  });
  return lines.c_str();
}

}  // namespace millpond::python
