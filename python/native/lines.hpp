#pragma once

#include <cstdint>

/// Where this thread is in its Python code. These take no GIL and call nothing that might, so any
/// lock may be held: only a thread itself changes its frames, and they keep their code alive.
namespace millpond::python {

bool is_running_python();
/// Equal for equal stacks, and 0 for none.
std::uint64_t number_of_stack();
/// The innermost frame of the user's own code, after the innermost of all if that is a package's.
/// The form is that of a millpond_site_hook.
const char* lines_of_stack();

}  // namespace millpond::python
