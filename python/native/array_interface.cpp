// Reading a library's CUDA array interface is a hand-over, and consumers read it twice.
#include "interpreter.hpp"

namespace millpond::python {
namespace {

/// The interface names no consumer, so every other library's stream is ordered.
nb::object interface_hand_over(const nb::object& source, const nb::object& readers) {
  // These are never released, since a patched type keeps the function until the very end.
  const nb::handle own = nb::object(source).release();
  const nb::handle find_readers = nb::object(readers).release();
  const nb::handle number = PyUnicode_InternFromString("number");
  const nb::handle current_handle = PyUnicode_InternFromString("current_handle");
  const auto library_of = [=](nb::handle adapter) {
    return nb::cast<millpond_library>(adapter.attr(number));
  };
  const millpond_library sender = nb::cast<bool>(own.attr("reports_handles")) ? library_of(own) : 0;
  const unsigned terms =
      MILLPOND_HAND_OVER_BESIDE_SIBLINGS | MILLPOND_HAND_OVER_TO_OTHERS_TOO |
      (nb::cast<bool>(own.attr("interface_names_stream")) ? 0U : MILLPOND_HAND_OVER_PRODUCER_ALONE);

  return nb::cpp_function([=](int device, std::intptr_t address, Handle writer) {
    bool has_reader = false;
    const auto pass_to = [&](millpond_stream consumer, millpond_library reader) {
      result_of<int>(millpond_hand_over_between, device, pointer_at(address), pointer_at(writer),
                     consumer, sender, reader, terms);
      has_reader = true;
    };
    const auto adapters = nb::cast<nb::list>(find_readers());
    for (std::size_t index = 0; index < adapters.size(); ++index) {
      const nb::object reader = adapters[index];
      if (reader.is(own)) continue;
      pass_to(pointer_at(nb::cast<Handle>(reader.attr(current_handle)(device))),
              library_of(reader));
    }
    if (!has_reader) pass_to(MILLPOND_STREAM_NONE, 0);
  });
}

}  // namespace

void bind_array_interface(nb::module_& module) {
  module.def("interface_hand_over", interface_hand_over);
}

}  // namespace millpond::python
