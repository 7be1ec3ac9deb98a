"""Keeps memory that is not the pool's alive while a recorded stream may use it.

Its free cannot be seen, so its Python object is held here. Once no other reference is left, it is
dropped, and the pool lets the object go when the stream has passed that point.
"""

import gc
import sys

from .. import _native
from ..base import devices, dtypes
from ..base.stream import Stream

_FEW = 64
_held: dict[int, tuple[object, dict[int, _native.RawArray]]] = {}
_sweep_at = 0


def hold(owner: object, stream: Stream) -> None:
    if len(_held) >= _sweep_at:
        _sweep()
    device = stream._device
    _, by_device = _held.setdefault(id(owner), (owner, {}))
    if device not in by_device:
        byte = dtypes.parse("uint8")
        by_device[device] = _native.wrap(
            id(owner), devices.to_dl(device), byte, (), None, True, owner, _native.LEGACY
        )
    by_device[device]._record(device, stream.handle)


def collect() -> None:
    """Let go of the outside memory that nothing uses any more."""
    if _held:
        _sweep()
    _native.collect()


def _sweep() -> None:
    global _sweep_at
    for key, entry in _held.copy().items():
        ours = 2 + len(entry[1])  # The entry, the argument below, and one for each device.
        if sys.getrefcount(entry[0]) <= ours:
            _held.pop(key, None)
    _sweep_at = 0 if len(_held) < _FEW else 2 * len(_held)


def _after_collection(phase: str, info: dict[str, int]) -> None:
    if phase == "stop" and info["generation"] == 2 and not sys.is_finalizing():
        collect()


gc.callbacks.append(_after_collection)
