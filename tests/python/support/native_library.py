"""A library with no adapter, which finds the driver's functions as a static CUDA runtime does."""

import ctypes
from pathlib import Path

from . import shared_library

SOURCE = """
#include <dlfcn.h>
using Size = unsigned long;
using LookUp = int (*)(const char*, void**, int, Size, int*);

template <class... Arguments>
static int driver(const char* name, Arguments... arguments) {
  static LookUp look_up = [] {
    auto first = (LookUp)dlsym(dlopen("libcuda.so.1", RTLD_NOW), "cuGetProcAddress_v2");
    void* second = nullptr;
    first("cuGetProcAddress", &second, 12000, 0, nullptr);
    return (LookUp)second;
  }();
  void* function = nullptr;
  look_up(name, &function, 12000, 0, nullptr);
  return ((int (*)(Arguments...))function)(arguments...);
}

extern "C" {
int start() {
  void* context = nullptr;
  return driver("cuInit", 0) || driver("cuDevicePrimaryCtxRetain", &context, 0) ||
         driver("cuCtxSetCurrent", context);
}
Size free_bytes() {
  Size free = 0, total = 0;
  driver("cuMemGetInfo", &free, &total);
  return free;
}
Size allocate(Size size) {
  Size pointer = 0;
  return driver("cuMemAlloc", &pointer, size) == 0 ? pointer : 0;
}
int release(Size pointer) { return driver("cuMemFree", pointer); }
Size new_stream() {
  Size stream = 0;
  driver("cuStreamCreate", &stream, 1);
  return stream;
}
int destroy_stream(Size stream) { return driver("cuStreamDestroy", stream); }
}
"""


def build(folder: Path, name="libnative.so", source=SOURCE, *libraries):
    return str(Path(shared_library(source, folder, *libraries)).rename(folder / name))


def load(path):
    library = ctypes.CDLL(path)
    for name in ("free_bytes", "allocate", "new_stream"):
        getattr(library, name).restype = ctypes.c_size_t
    for name in ("allocate", "release", "destroy_stream"):
        getattr(library, name).argtypes = [ctypes.c_size_t]
    assert library.start() == 0
    return library
