"""Numba's streams and exchanges."""

import importlib.metadata
from typing import Any

from numba import cuda
from numba.cuda.cudadrv import devicearray, driver

from ... import _native
from ...interop.adapter import Adapter
from ...interop.cuda_array_interface import order_interface
from ...interop.late_start import LateStart
from ...interop.monkeypatch import Function, wraps
from ...interop.stream_tracking import Bracket
from ...interop.versions import require_version
from ..cuda_bindings import follow_peer_access

_IS_SIMULATED = cuda.config.ENABLE_CUDASIM  # Then it uses no GPU, and has no memory manager.
if not _IS_SIMULATED:
    from . import allocator


def _handle_of(stream: Any) -> int:
    """`stream.handle` has another type in each range of releases."""
    return int(stream.__cuda_stream__()[1])


def _meet_waits_on_first_use() -> None:
    """An outside stream must follow the pool's waits, but its handle may be junk until then."""

    def meet(stream: Any) -> None:
        gpu = vars(stream).pop("_millpond_unmet", None) if type(stream) is driver.Stream else None
        if gpu is not None:
            _native.hand_over(gpu, 0, _native.NO_STREAM, _handle_of(stream))

    def before_use(original: Function) -> Function:
        def use(stream: Any) -> Any:
            meet(stream)
            return original(stream)

        return use

    wraps(driver, "_stream_handle")(before_use)
    if hasattr(driver, "_to_core_stream"):  # Older releases launch kernels by the handle.
        wraps(driver, "_to_core_stream")(before_use)

    @wraps(driver.MemoryPointer, "memset")
    def _(original: Function) -> Function:
        def memset(self: Any, byte: int, count: int | None = None, stream: Any = 0) -> Any:
            meet(stream)
            return original(self, byte, count, stream)

        return memset


class _Numba(Adapter):
    name = "numba"
    reads_interfaces = not _IS_SIMULATED
    takes_host_memory = False

    def __init__(self) -> None:
        self._outside_streams: set[tuple[int, int]] = set()

    def from_array(self, array: Any) -> Any:
        if array._pool_device is None:
            raise BufferError("it is not in CUDA memory")
        interface = array.__cuda_array_interface__
        array._hand_over(_native.LEGACY)  # Numba's own streams all follow that one.
        return cuda.from_cuda_array_interface({**interface, "stream": None}, owner=array)

    def alignment(self, array: Any) -> int:
        """To Numba, a complex number is two real ones."""
        return super().alignment(array) // (2 if array.dtype.startswith("complex") else 1)

    def writers(self, device: int) -> list[int]:
        """Numba's own streams synchronise with the legacy one. Those it was given may not."""
        self._outside_streams = {one for one in self._outside_streams if _native.is_kept(*one)}
        return [_native.LEGACY, *(handle for gpu, handle in self._outside_streams if gpu == device)]

    def prepare(self) -> None:
        if _IS_SIMULATED:
            return
        require_version("numba-cuda", importlib.metadata.version("numba-cuda"), (0, 22))
        gpus = list(map(allocator.gpu_of, allocator.contexts()))
        notice = "Numba's arrays so far stay with its own memory manager."
        self.late_start = LateStart(notice, gpus) if gpus else None

    def install(self) -> None:
        if _IS_SIMULATED:
            return
        allocator.install()
        self._watch_streams()
        _meet_waits_on_first_use()
        follow_peer_access()
        order_interface(devicearray.DeviceNDArray, self)

    def _watch_streams(self) -> None:
        def note_outside(original: Function) -> Function:
            def name_stream(context: Any, *args: Any, **kwargs: Any) -> Any:
                stream, gpu = original(context, *args, **kwargs), allocator.gpu_of(context)
                if _native.is_kept(gpu, handle := _handle_of(stream)):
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
                gpu = allocator.gpu_of(cuda.current_context())
                if _native.is_kept(gpu, _handle_of(stream)):
                    _native.may_stall(gpu, _handle_of(stream))
                else:
                    _native.all_streams_may_stall()
                return original(stream, *args, **kwargs)

            return add_callback


ADAPTER = _Numba()
