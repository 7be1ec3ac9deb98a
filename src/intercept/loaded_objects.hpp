#pragma once

#include <span>
#include <string_view>
#include <vector>

#include "base/units.hpp"

/// Reads and changes what the dynamic loader has made of the process's ELF objects.
namespace millpond::intercept {

struct Redirection {
  const char* symbol;
  void* original;
  void* replacement;
};

/// Changes the symbol's entry in the library that defines it, so that dlsym and the loader give the
/// replacement from now on. No code is changed.
void redirect_symbol(const Redirection& function);

/// Replaces the originals' addresses wherever a loaded object keeps one in its static data, whether
/// the loader or the object's own look-up put it there. The defining library and this one are left.
void rebind_references(std::span<const Redirection> functions);

/// The names that a library, as from dlopen, defines for others. They are valid while it is loaded.
std::vector<const char*> exported_symbols(void* library);

/// The file name of the library or program that made the call in progress, which returns to
/// `return_address`. CUDA's shared runtime calls for others, so its own caller counts. Valid until
/// the call returns.
std::string_view calling_file(const void* return_address);

/// The name of the file that has this code. Valid while that stays loaded.
std::string_view file_at(const void* code);
/// Where the library that made the call in progress returns to, when it is done itself.
const void* caller_behind(const void* return_address);

/// Rises whenever an object is loaded.
std::uint64_t count_of_loads();
bool is_loaded(std::string_view part_of_path);

/// Where the loaded objects of this file name have their code.
std::vector<core::Range> code_of(std::string_view file_name);

}  // namespace millpond::intercept
