"""For a program that runs on the simulated driver: two GPUs that keep books and run no kernels.

CuPy links CUDA's runtime statically, and that needs the real driver. So importing this puts a few
of the runtime's functions in the table through which CuPy's modules call each other.
"""

import ctypes
import importlib.util
from ctypes import PYFUNCTYPE, byref, c_int, c_size_t, c_ssize_t, c_void_p, py_object

driver = ctypes.CDLL("libcuda.so.1")


def current_gpu():
    gpu, context = c_int(0), c_void_p()
    driver.cuCtxGetCurrent(byref(context))
    if context:
        driver.cuCtxGetDevice(byref(gpu))
    return gpu.value


def primary_context(gpu):
    driver.cuDevicePrimaryCtxRetain(byref(context := c_void_p()), gpu)
    return context


def can_write(gpu, address):
    """Whether a kernel on this GPU has access to the address."""
    driver.cuCtxPushCurrent_v2(primary_context(gpu))
    status = driver.cuMemsetD8Async(c_size_t(address), 0, c_size_t(1), None)
    driver.cuCtxSynchronize()
    driver.cuCtxPopCurrent_v2(byref(c_void_p()))
    return status == 0


def set_gpu(gpu):
    driver.cuCtxSetCurrent(primary_context(gpu))


def memory_info():
    set_gpu(current_gpu())
    driver.cuMemGetInfo_v2(byref(free := c_size_t()), byref(total := c_size_t()))
    return free.value, total.value


def _malloc(size):
    set_gpu(current_gpu())
    driver.cuMemAlloc_v2(byref(address := c_size_t()), c_size_t(size))
    return address.value


def _free(address):
    driver.cuMemFree_v2(c_size_t(address))


_CUPY_RUNTIME = {
    "getDevice": (current_gpu, c_int),
    "getDeviceCount": (lambda: 2, c_int),
    "setDevice": (set_gpu, py_object, c_int),
    "memGetInfo": (memory_info, py_object),
    "malloc": (_malloc, c_ssize_t, c_size_t),
    "free": (_free, py_object, c_ssize_t),
    "deviceCanAccessPeer": (lambda gpu, peer: int(gpu != peer), c_int, c_int, c_int),
    "deviceEnablePeerAccess": (lambda peer: None, py_object, c_int),
    "pointerGetMemoryType": (lambda address: 2, c_int, c_ssize_t),
}


def _serve_cupy():
    from cupy_backends.cuda.api import runtime

    for name, (function, *types) in _CUPY_RUNTIME.items():
        if name not in runtime.__pyx_capi__:  # An older CuPy.
            continue
        callback = PYFUNCTYPE(*types)(function)
        ctypes.pythonapi.Py_IncRef(py_object(callback))  # CuPy frees memory at exit, too.
        ctypes.pythonapi.PyCapsule_SetPointer(py_object(runtime.__pyx_capi__[name]), callback)
        setattr(runtime, name, function)


if importlib.util.find_spec("cupy_backends"):
    _serve_cupy()
