// Reading a library's CUDA array interface is a hand-over.
#include <vector>

#include "interpreter.hpp"

namespace millpond::python {
namespace {

/// Never released, since a patched type keeps its getter until the very end.
nb::handle for_good(nb::object object) { return object.release(); }
nb::handle interned(const char* name) { return PyUnicode_InternFromString(name); }

/// The interface names no consumer, so this orders every other library's stream. The GIL guards it.
class InterfaceHandOver {
 public:
  InterfaceHandOver(const nb::object& source, const nb::object& find_readers)
      : source_(for_good(source)),
        find_readers_(for_good(find_readers)),
        sender_(nb::cast<bool>(source.attr("reports_handles")) ? library_of(source) : 0),
        terms_(MILLPOND_HAND_OVER_BESIDE_SIBLINGS | MILLPOND_HAND_OVER_TO_OTHERS_TOO |
               (nb::cast<bool>(source.attr("interface_names_stream"))
                    ? 0U
                    : MILLPOND_HAND_OVER_PRODUCER_ALONE)) {}

  void operator()(int device, std::intptr_t address, Handle writer) {
    bool has_reader = false;
    const auto pass_to = [&](millpond_stream consumer, millpond_library reader) {
      result_of<int>(millpond_hand_over_between, device, pointer_at(address), pointer_at(writer),
                     consumer, sender_, reader, terms_);
      has_reader = true;
    };
    const auto adapters = nb::cast<nb::list>(find_readers_());
    for (std::size_t index = 0; index < adapters.size(); ++index) {
      const nb::object adapter = adapters[index];
      if (adapter.is(source_)) continue;
      const Reader reader = reader_for(adapter);
      pass_to(pointer_at(nb::cast<Handle>(reader.current_handle(device))), reader.library);
    }
    if (!has_reader) pass_to(MILLPOND_STREAM_NONE, 0);
  }

 private:
  struct Reader {
    nb::handle adapter;
    millpond_library library;
    nb::handle current_handle;
  };

  static millpond_library library_of(nb::handle adapter) {
    return nb::cast<millpond_library>(adapter.attr("number"));
  }

  Reader reader_for(const nb::object& adapter) {
    for (const Reader& reader : readers_) {
      if (reader.adapter.is(adapter)) return reader;
    }
    const Reader reader{for_good(adapter), library_of(adapter),
                        for_good(adapter.attr("current_handle"))};
    return readers_.emplace_back(reader);
  }

  nb::handle source_;
  nb::handle find_readers_;
  millpond_library sender_;
  unsigned terms_;
  std::vector<Reader> readers_;
};

nb::object interface_hand_over(const nb::object& source, const nb::object& find_readers) {
  return nb::cpp_function([hand_over = new InterfaceHandOver(source, find_readers)](
                              int device, std::intptr_t address, Handle writer) {
    (*hand_over)(device, address, writer);
  });
}

/// `stock` is the descriptor of CuPy's own answer.
nb::object cupy_interface(const nb::object& stock, const nb::object& get_current_stream,
                          const nb::object& source, const nb::object& find_readers) {
  const nb::handle describe = for_good(stock);
  const nb::handle current_stream = for_good(get_current_stream);
  const nb::handle data = interned("data");
  const nb::handle device_id = interned("device_id");
  const nb::handle ptr = interned("ptr");
  auto* hand_over = new InterfaceHandOver(source, find_readers);
  return nb::cpp_function([=](nb::handle array) {
    nb::object interface =
        checked(Py_TYPE(describe.ptr())->tp_descr_get(describe.ptr(), array.ptr(), nullptr));
    if (const auto address = nb::cast<std::intptr_t>(interface[data][0]); address != 0) {
      const int device = nb::cast<int>(array.attr(data).attr(device_id));
      (*hand_over)(device, address, nb::cast<Handle>(current_stream(device).attr(ptr)));
    }
    return interface;
  });
}

}  // namespace

void bind_array_interface(nb::module_& module) {
  module.def("interface_hand_over", interface_hand_over);
  module.def("cupy_interface", cupy_interface);
}

}  // namespace millpond::python
