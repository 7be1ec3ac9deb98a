"""A stream of any library, as millpond names it."""

from collections.abc import Callable

from .. import _native
from .._native import HOST, LEGACY
from . import devices


class Stream:
    """Names a stream, and keeps alive the object that owns it. Make one with `new_stream`."""

    __slots__ = ("_device", "_handle", "_owner")

    def __init__(self, device: int, handle: int, owner: object = None) -> None:
        self._device = device
        self._handle = handle or LEGACY
        self._owner = owner

    @property
    def device(self) -> str:
        return devices.name_of(self._device)

    @property
    def handle(self) -> int:
        """The stream's number in the array API: 1 is the legacy stream."""
        return self._handle

    def __cuda_stream__(self) -> tuple[int, int]:
        if self._device == HOST:
            raise TypeError(f"{self!r} is not a CUDA stream")
        return 0, 0 if self._handle == LEGACY else self._handle

    def synchronize(self) -> None:
        """Block until the work queued so far is complete."""
        _native.wait(HOST, LEGACY, self._device, self._handle)

    def enqueue(self, function: Callable[[], object]) -> None:
        """Call `function` in the stream's order. On a GPU's stream, it must not use the GPU."""
        _native.enqueue(self._device, self._handle, function)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Stream):
            return NotImplemented
        return (self._device, self._handle) == (other._device, other._handle)

    def __hash__(self) -> int:
        return hash((self._device, self._handle))

    def __deepcopy__(self, _memo: object = None) -> "Stream":
        return self

    __copy__ = __deepcopy__

    def __reduce__(self) -> str:
        if self is not CPUStream:
            raise TypeError(f"{self!r} belongs to this process, and cannot be pickled")
        return "CPUStream"

    def __repr__(self) -> str:
        if self == CPUStream:
            return "millpond.CPUStream"
        return f"<millpond.Stream {self._handle:#x} on {self.device}>"


CPUStream = Stream(HOST, LEGACY)
"""Stands for the calling host thread."""

_spare_handles: dict[int, list[int]] = {}


class OwnedHandle:
    """A stream that millpond made, until the last reference to this is gone."""

    def __init__(self, device: int) -> None:
        self.handle = 0
        self.is_known_to_torch = False
        self._device = device
        self._spares = _spare_handles.setdefault(device, [])
        try:
            self.handle = self._spares.pop()
            self.is_known_to_torch = True
        except IndexError:
            self.handle = _native.create_stream(device)

    def __del__(self, destroy: Callable[[int, int], None] = _native.destroy_stream) -> None:
        # Autograd and cuBLAS remember bare handles, so such a stream is reused, never destroyed.
        if self.is_known_to_torch:
            self._spares.append(self.handle)
        elif self.handle:
            destroy(self._device, self.handle)
