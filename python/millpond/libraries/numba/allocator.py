"""The pool as Numba's memory manager."""

import contextlib
import functools
import warnings
import weakref
from collections.abc import Iterator
from typing import Any

from numba import cuda
from numba.cuda.cudadrv import driver

from ... import _native
from ...errors import DeviceError, OutOfMemoryError
from ...interop.monkeypatch import Function, replace, wraps


def contexts() -> list[Any]:
    return [gpu.primary_context for gpu in driver.driver.devices.values() if gpu.primary_context]


def install() -> None:
    started = contexts()  # Numba chooses its own manager when it makes the first.
    unchosen = driver.NumbaCUDAMemoryManager if started else None
    if driver._memory_manager is unchosen and driver.config.CUDA_MEMORY_MANAGER == "default":
        replace(driver, "_memory_manager", _MemoryManager)
        for context in started:
            _take_over(context)
    _keep_the_context_at_a_reset()

    @wraps(driver, "device_memory_size")
    def _(original: Function) -> Function:
        """The driver would answer for the whole page, with other blocks on it."""

        def size(devmem: Any) -> Any:
            if getattr(devmem, "_cuda_memsize_", None) is not None:
                return original(devmem)
            return _native.size_of(driver.device_pointer(devmem) or 0) or original(devmem)

        return size


def _take_over(context: Any) -> None:
    """With the old manager's books, a reset and a lack of memory reach the earlier arrays too."""
    old, new = context.memory_manager, _MemoryManager(context=context)
    new.allocations, new.deallocations = old.allocations, old.deallocations
    replace(context, "memory_manager", new)
    context.push()  # It initializes the manager.
    try:
        new.deallocations.clear()
    finally:
        context.pop()


class _MemoryManager(cuda.HostOnlyCUDAMemoryManager):  # type: ignore[misc]
    """Numba names no stream when it allocates or frees."""

    interface_version = 1
    _is_initialized = False

    def initialize(self) -> None:
        if self._is_initialized:
            return
        gpu, self._is_initialized = gpu_of(self.context), True
        # Numba puts off freeing host memory, which synchronises, up to a share of this.
        self.deallocations.memory_capacity = _native.device_info(gpu)[1]
        if driver.config.CUDA_PER_THREAD_DEFAULT_STREAM:
            _native.begin_unkept_use(gpu)

    def memalloc(self, size: int) -> Any:
        address = self._attempt_allocation(lambda: self._allocate(size))
        key, allocations, deallocations = object(), self.allocations, self.deallocations

        def free() -> None:
            allocations.pop(key, None)
            if deallocations.is_disabled:
                deallocations.add_item(_native.free, address, size)
            else:
                _native.free(address)

        # The manager owns the memory, so that resetting the context frees it.
        memory = allocations[key] = driver.AutoFreePointer(
            weakref.proxy(self.context), driver.binding.CUdeviceptr(address), size, finalizer=free
        )
        return memory.own()

    def _allocate(self, size: int) -> int:
        try:
            return _native.allocate(gpu_of(self.context), size, _native.NO_STREAM, "numba")
        except OutOfMemoryError as error:
            code = driver.binding.CUresult.CUDA_ERROR_OUT_OF_MEMORY
            raise driver.CudaAPIError(code, f"{code.name}: {error}") from None

    @contextlib.contextmanager
    def defer_cleanup(self) -> Iterator[None]:
        """No later free would release what was put off, since ours do not queue."""
        pending = len(self.deallocations)
        try:
            with super().defer_cleanup():
                yield
        finally:
            if len(self.deallocations) > pending:
                self.deallocations.clear()

    def get_memory_info(self) -> Any:
        gpu = gpu_of(self.context)
        return cuda.MemoryInfo(free=_native.available(gpu), total=_native.device_info(gpu)[1])

    def get_ipc_handle(self, memory: Any) -> Any:
        is_pooled = _native.pool_of(int(memory.handle)) is not None
        is_tapped = _native.tap_info()[0] == "in force"
        if is_pooled and not is_tapped and _native.device_info(gpu_of(self.context))[2]:
            raise NotImplementedError(
                "Numba's IPC handles need millpond's driver tap in both processes, and it is not "
                "in force (see `millpond doctor`). Set MILLPOND=backing=malloc, or use "
                "millpond.share(array)"
            )
        return cuda.GetIpcHandleMixin.get_ipc_handle(self, memory)


def gpu_of(context: Any) -> int:
    """A context that a third party attached has the driver's own device."""
    return int(getattr(context.device, "id", context.device))


def _keep_the_context_at_a_reset() -> None:
    """Destroying the context would take the pool, and every other library's arrays, with it."""

    @wraps(driver.Device, "reset")
    def _(original: Function) -> Function:
        def reset(self: Any) -> None:
            if self.id not in _native.devices_in_use():
                original(self)
                return
            if self.primary_context is not None:
                self.primary_context.reset()
                self.primary_context = None
            with contextlib.suppress(DeviceError):  # Programs reset a GPU that has failed.
                _native.trim(self.id)
            _say_that_the_context_stays()

        return reset


@functools.cache
def _say_that_the_context_stays() -> None:
    warnings.warn(
        "millpond freed Numba's memory but kept the CUDA context, which its pool lives in. To free "
        "another library's memory, drop its arrays and call millpond.trim()",
        RuntimeWarning,
        stacklevel=3,
    )
