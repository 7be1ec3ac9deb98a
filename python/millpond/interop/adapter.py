"""What millpond needs to know about a library."""

import functools
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from .._native import HOST, LEGACY, library_number
from ..base.stream import Stream
from .late_start import LateStart


class Adapter:
    """The defaults suit a library that has only the standard protocols."""

    name: str
    array_types: tuple[type, ...] = ()
    takes_host_memory = True
    takes_gpu_memory = True
    is_immutable = False
    reads_interfaces = False
    """Whether it takes arrays by the CUDA array interface, on the stream of `current_handle`."""
    interface_names_stream = True
    """Whether its own CUDA array interface does. If not, nothing makes its streams join others."""
    reports_handles = False
    """Whether the pool hears of each handle of its streams that the program reads. If not, a
    library that the pool cannot name may run on any of them."""
    late_start: LateStart | None = None
    """Set by `prepare`, if the library has used the GPU already."""
    has_streams = False
    """Whether it has a current CUDA stream. If so, it implements all that is below."""

    @functools.cached_property
    def number(self) -> int:
        """What the pool knows the library by."""
        return library_number(self.name)

    def from_array(self, array: Any) -> Any:
        """The library's own view of a millpond Array."""
        raise NotImplementedError

    def alignment(self, array: Any) -> int:
        """What the address of a millpond Array must be a multiple of, for the library to use it.

        A kernel that reads a misaligned element faults, and takes the context with it.
        """
        return 1 if array._pool_device == HOST else max(1, int(array._type[1]) // 8)

    def export(self, array: Any) -> object | None:
        """A DLPack capsule with nothing ordered, or None to go through `__dlpack__`."""
        return None

    def owner_of(self, array: Any) -> object:
        """The object that lives as long as any view of the array's memory."""
        return array

    def record_itself(self, array: Any, stream: Stream) -> bool:
        """Tell the library's own allocator of a use, and say whether that protects the array."""
        return False

    def current_handle(self, device: int) -> int:
        return LEGACY

    def writers(self, device: int) -> list[int]:
        """The streams on which it may have written an array."""
        return [self.current_handle(device)]

    def tagging(self) -> AbstractContextManager[object]:
        """A scope in which the work that this thread begins also allocates on this thread."""
        return nullcontext()

    def prepare(self) -> None:
        """Do all of installing that can fail, and change nothing."""

    def install(self) -> None:
        """Put the library on the pool, after `prepare`."""

    def from_capsule(self, capsule: object) -> Any:
        """The library's array over a capsule, with nothing ordered."""
        raise NotImplementedError

    def locate(self, array: Any) -> tuple[int, int | None]:
        """An address in the array's memory, and its device."""
        raise NotImplementedError

    def current_gpu(self) -> int | None:
        """None if asking would start the driver."""
        raise NotImplementedError

    def current_stream(self, device: int) -> object:
        raise NotImplementedError

    def describe_stream(self, stream: Any) -> tuple[int | None, int] | None:
        """The GPU, if known, and the handle of one of the library's streams."""
        raise NotImplementedError

    def using(self, stream: Stream) -> AbstractContextManager[object]:
        raise NotImplementedError
