"""Numba: its memory manager, its streams, and its exchanges."""

import importlib.metadata
import weakref
from typing import Any

from numba import cuda
from numba.cuda.cudadrv import devicearray, driver

from .. import _native
from ..errors import InstallError, OutOfMemoryError
from .base import Adapter
from .patching import Bracket, Function, order_interface, require_version, wraps


class _MemoryManager(cuda.HostOnlyCUDAMemoryManager):  # type: ignore[misc]
    """Numba names no stream when it allocates or frees."""

    interface_version = 1
    _is_initialized = False

    def initialize(self) -> None:
        if self._is_initialized:
            return
        gpu, self._is_initialized = _gpu_of(self.context), True
        # Numba puts off freeing host memory, which synchronises, up to a share of this.
        self.deallocations.memory_capacity = _native.device_info(gpu)[1]
        if driver.config.CUDA_PER_THREAD_DEFAULT_STREAM:
            _native.begin_unkept_use(gpu)

    def memalloc(self, size: int) -> Any:
        try:
            address = _native.allocate(_gpu_of(self.context), size, _native.NO_STREAM, "numba")
        except OutOfMemoryError as error:
            code = driver.binding.CUresult.CUDA_ERROR_OUT_OF_MEMORY
            raise driver.CudaAPIError(code, f"{code.name}: {error}") from None
        pointer = driver.binding.CUdeviceptr(address)
        return cuda.MemoryPointer(
            weakref.proxy(self.context), pointer, size, finalizer=lambda: _native.free(address)
        )

    def get_memory_info(self) -> Any:
        gpu = _gpu_of(self.context)
        return cuda.MemoryInfo(free=_native.available(gpu), total=_native.device_info(gpu)[1])

    def get_ipc_handle(self, memory: Any) -> Any:
        if _native.device_info(_gpu_of(self.context))[2]:
            raise NotImplementedError(
                "Numba's IPC handles need MILLPOND=backing=malloc; or use millpond.share(array)"
            )
        return cuda.GetIpcHandleMixin.get_ipc_handle(self, memory)


def _gpu_of(context: Any) -> int:
    """A context that a third party attached has the driver's own device."""
    return int(getattr(context.device, "id", context.device))


def _meet_waits_on_first_use() -> None:
    """An outside stream must follow the pool's waits, but its handle may be junk until then."""

    def meet(stream: Any) -> None:
        gpu = vars(stream).pop("_millpond_unmet", None) if type(stream) is driver.Stream else None
        if gpu is not None:
            _native.lend(gpu, 0, _native.NO_STREAM, int(stream.handle))

    def before_use(original: Function) -> Function:
        def use(stream: Any) -> Any:
            meet(stream)
            return original(stream)

        return use

    wraps(driver, "_stream_handle")(before_use)
    wraps(driver, "_to_core_stream")(before_use)

    @wraps(driver.MemoryPointer, "memset")
    def _(original: Function) -> Function:
        def memset(memory: Any, byte: int, count: int | None = None, stream: Any = 0) -> Any:
            meet(stream)
            return original(memory, byte, count, stream)

        return memset


class _Numba(Adapter):
    name = "numba"
    reads_interfaces = True
    takes_host_memory = False

    def __init__(self) -> None:
        self._outside_streams: set[tuple[int, int]] = set()

    def from_array(self, array: Any) -> Any:
        interface = array.__cuda_array_interface__
        array._lend(_native.LEGACY)  # Numba's own streams all follow that one.
        return cuda.from_cuda_array_interface({**interface, "stream": None}, owner=array)

    def writers(self, device: int) -> list[int]:
        """Numba's own streams synchronise with the legacy one. Those it was given may not."""
        self._outside_streams = {one for one in self._outside_streams if _native.is_kept(*one)}
        return [_native.LEGACY, *(handle for gpu, handle in self._outside_streams if gpu == device)]

    def prepare(self) -> None:
        require_version("numba-cuda", importlib.metadata.version("numba-cuda"), (0, 30))
        if any(device.primary_context for device in driver.driver.devices.values()):
            raise InstallError(
                "Numba has started using the GPU with its own allocator. Call millpond.install() "
                "before its first CUDA call, or start the program with `millpond run`"
            )

    def install(self) -> None:
        if driver._memory_manager is None and driver.config.CUDA_MEMORY_MANAGER == "default":
            cuda.set_memory_manager(_MemoryManager)
        self._watch_streams()
        _meet_waits_on_first_use()
        order_interface(devicearray.DeviceNDArray, self)

        @wraps(driver, "device_memory_size")
        def _(original: Function) -> Function:
            """The driver would answer for the whole page, with other blocks on it."""

            def size(memory: Any) -> Any:
                known = getattr(memory, "_cuda_memsize_", None)
                return (
                    known or _native.size_of(driver.device_pointer(memory) or 0) or original(memory)
                )

            return size

    def _watch_streams(self) -> None:
        @wraps(driver.Context, "create_stream")
        def _(original: Function) -> Function:
            def create(context: Any) -> Any:
                stream, gpu = original(context), _gpu_of(context)
                _native.keep(gpu, int(stream.handle))
                # The newer finalizer runs first, so this comes before Numba destroys the stream.
                weakref.finalize(stream, _native.let_go, gpu, int(stream.handle))
                return stream

            return create

        def note_outside(original: Function) -> Function:
            def name_stream(context: Any, *args: Any, **kwargs: Any) -> Any:
                stream, gpu = original(context, *args, **kwargs), _gpu_of(context)
                if _native.is_kept(gpu, handle := int(stream.handle)):
                    self._outside_streams |= {(gpu, handle)} if handle > _native.LEGACY else set()
                else:
                    stream._millpond_use = Bracket(
                        _native.begin_unkept_use, _native.end_unkept_use, gpu
                    )
                    stream._millpond_unmet = gpu
                return stream

            return name_stream

        wraps(driver.Context, "create_external_stream")(note_outside)
        wraps(driver.Context, "get_per_thread_default_stream")(note_outside)

        @wraps(driver.Stream, "add_callback")
        def _(original: Function) -> Function:
            def add_callback(stream: Any, *args: Any, **kwargs: Any) -> Any:
                gpu = _gpu_of(cuda.current_context())
                if _native.is_kept(gpu, int(stream.handle)):
                    _native.may_stall(gpu, int(stream.handle))
                else:
                    _native.all_streams_may_stall()
                return original(stream, *args, **kwargs)

            return add_callback


ADAPTER = _Numba()
