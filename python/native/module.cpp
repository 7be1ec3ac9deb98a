#include "bindings.hpp"

NB_MODULE(_native, module) {
  using namespace millpond::python;  // NOLINT(google-build-using-namespace)
  nb::set_leak_warnings(false);      // Arrays may rightly be alive at exit.
  bind_interpreter(module);
  bind_builtins(module);
  bind_pool(module);
  bind_streams(module);
  bind_arrays(module);
  bind_array_interface(module);
  bind_reading_once(module);
  bind_capsules(module);
  bind_exchange_table(module);
  bind_pausing(module);
  bind_pinned(module);
  bind_sharing(module);
  bind_neighbours(module);
  bind_tap(module);
  bind_inspecting(module);
  bind_garbage(module);
  bind_hooks(module);
  bind_torch_hooks(module);
}
