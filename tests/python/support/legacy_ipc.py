"""CUDA's own handles between processes, by the driver's calls, in a sender and its forked child."""

import ctypes
import multiprocessing
import traceback
from ctypes import byref, c_size_t, c_void_p

from millpond import _native

INVALID_VALUE, INVALID_CONTEXT, INVALID_HANDLE = 1, 201, 400
RANGE_START, RANGE_SIZE = 11, 12


class Handle(ctypes.Structure):
    _fields_ = [("bytes", ctypes.c_ubyte * 64)]


def driver(gpu=None):
    """With a context current, by default that of the first GPU."""
    library, context = ctypes.CDLL("libcuda.so.1"), c_void_p()
    assert library.cuInit(0) == library.cuCtxGetCurrent(byref(context)) == 0
    if gpu is not None or not context:
        library.cuDevicePrimaryCtxRetain(byref(context), gpu or 0)
        library.cuCtxSetCurrent(context)
    return library


def address_range(pointer):
    base, size = c_size_t(), c_size_t()
    assert driver().cuMemGetAddressRange_v2(byref(base), byref(size), c_size_t(pointer)) == 0
    return base.value, size.value


def attribute(which, pointer):
    value = c_size_t()
    assert driver().cuPointerGetAttribute(byref(value), which, c_size_t(pointer)) == 0
    return value.value


def handle_of(pointer):
    """The handle's bytes, or the driver's error."""
    return driver().cuIpcGetMemHandle(byref(handle := Handle()), c_size_t(pointer)) or bytes(handle)


def open_handle(data):
    """The address, or the driver's error."""
    pointer, handle = c_size_t(), Handle.from_buffer_copy(data)
    return driver().cuIpcOpenMemHandle_v2(byref(pointer), handle, 1) or pointer.value


def open_with_cupy(data):
    import cupy

    return cupy.cuda.runtime.ipcOpenMemHandle(data)


def close(pointer):
    return driver().cuIpcCloseMemHandle(c_size_t(pointer))


def fill(pointer, size, byte):
    status = driver().cuMemsetD8Async(c_size_t(pointer), byte, c_size_t(size), None)
    return status or driver().cuCtxSynchronize()


def byte_at(pointer):
    byte = ctypes.c_ubyte()
    assert driver().cuMemcpyDtoHAsync_v2(byref(byte), c_size_t(pointer), c_size_t(1), None) == 0
    assert driver().cuCtxSynchronize() == 0
    return byte.value


def fork_receiver():
    """Call it before CUDA starts. The result runs one of this module's functions over there."""

    def serve():
        while True:
            function, arguments = theirs.recv()
            try:
                theirs.send(function(*arguments))
            except Exception:
                theirs.send(traceback.format_exc())

    def there(function, *arguments):
        ours.send((function, arguments))
        return ours.recv()

    ours, theirs = multiprocessing.Pipe()
    there.process = multiprocessing.get_context("fork").Process(target=serve, daemon=True)
    there.process.start()
    theirs.close()
    return there


def enter(gpu):
    driver(gpu)


def pools_in_use():
    return _native.devices_in_use()
