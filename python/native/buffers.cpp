#include <algorithm>
#include <array>
#include <memory>
#include <vector>

#include "interpreter.hpp"
#include "raw_array.hpp"

namespace millpond::python {
namespace {

struct Format {
  int code;
  int bits;
  const char* text;
};

constexpr std::array<Format, 14> kFormats{{{MILLPOND_DL_BOOL, 8, "?"},
                                           {MILLPOND_DL_INT, 8, "b"},
                                           {MILLPOND_DL_INT, 16, "h"},
                                           {MILLPOND_DL_INT, 32, "i"},
                                           {MILLPOND_DL_INT, 64, "l"},
                                           {MILLPOND_DL_UINT, 8, "B"},
                                           {MILLPOND_DL_UINT, 16, "H"},
                                           {MILLPOND_DL_UINT, 32, "I"},
                                           {MILLPOND_DL_UINT, 64, "L"},
                                           {MILLPOND_DL_FLOAT, 16, "e"},
                                           {MILLPOND_DL_FLOAT, 32, "f"},
                                           {MILLPOND_DL_FLOAT, 64, "d"},
                                           {MILLPOND_DL_COMPLEX, 64, "Zf"},
                                           {MILLPOND_DL_COMPLEX, 128, "Zd"}}};

using Extents = std::vector<Py_ssize_t>;

bool has(int flags, int wanted) { return (flags & wanted) == wanted; }

const char* format_of(nb::handle exporter, millpond_dl_dtype type) {
  const auto* format = std::ranges::find_if(kFormats, [&](const Format& known) {
    return known.code == type.code && known.bits == type.bits && type.lanes == 1;
  });
  if (format == kFormats.end()) {
    raise(PyExc_BufferError, "the buffer protocol has no format for %R", exporter.ptr());
  }
  return format->text;
}

void check_contiguity(const Py_buffer& view, int flags) {
  const auto lacks = [&](char order) { return PyBuffer_IsContiguous(&view, order) == 0; };
  if (((!has(flags, PyBUF_STRIDES) || has(flags, PyBUF_C_CONTIGUOUS)) && lacks('C')) ||
      (has(flags, PyBUF_F_CONTIGUOUS) && lacks('F')) ||
      (has(flags, PyBUF_ANY_CONTIGUOUS) && lacks('A'))) {
    raise(PyExc_BufferError, "the array is not contiguous");
  }
}

Py_buffer buffer_of(nb::handle exporter, int flags) {
  if (!nb::inst_ready(exporter)) raise(PyExc_BufferError, "the array is not initialised");
  const RawArray& array = *nb::inst_ptr<RawArray>(exporter);
  const millpond_dl_tensor& tensor = array.tensor();
  int device = 0;
  if (millpond_array_device(array.get(), &device) == 0 || device != MILLPOND_HOST) {
    raise(PyExc_BufferError, "%R is not in host memory", exporter.ptr());
  }
  if (has(flags, PyBUF_WRITABLE) && array.is_read_only()) {
    raise(PyExc_BufferError, "the array is read-only");
  }

  static char nothing = 0;  // Consumers take a null pointer for no buffer at all.
  const Py_ssize_t item = tensor.dtype.bits / 8;
  auto extents = std::make_unique<Extents>(tensor.shape, tensor.shape + tensor.ndim);
  Py_buffer view{.buf = tensor.data != nullptr ? tensor.data : &nothing,
                 .len = item,
                 .itemsize = item,
                 .readonly = array.is_read_only(),
                 .ndim = tensor.ndim,
                 .format = const_cast<char*>(format_of(exporter, tensor.dtype))};
  for (int axis = 0; axis < tensor.ndim; ++axis) {
    view.len *= tensor.shape[axis];
    extents->push_back(tensor.strides[axis] * item);
  }
  view.shape = extents->data();
  view.strides = view.shape + tensor.ndim;
  check_contiguity(view, flags);
  const Interruptible interruptible;
  check(millpond_array_lend(array.get(), MILLPOND_STREAM_LEGACY));

  if (!has(flags, PyBUF_FORMAT)) view.format = nullptr;
  if (!has(flags, PyBUF_STRIDES)) view.strides = nullptr;
  if (!has(flags, PyBUF_ND)) {
    view.shape = nullptr;
    view.ndim = 1;
  }
  view.internal = extents.release();
  view.obj = exporter.inc_ref().ptr();
  return view;
}

}  // namespace

int get_buffer(PyObject* exporter, Py_buffer* view, int flags) {
  view->obj = nullptr;
  return for_c_caller([&] { *view = buffer_of(exporter, flags); });
}

void release_buffer(PyObject* /*exporter*/, Py_buffer* view) {
  delete static_cast<Extents*>(view->internal);
}

}  // namespace millpond::python
