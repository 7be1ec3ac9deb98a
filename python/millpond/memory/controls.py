"""The pool's statistics and limits."""

import dataclasses
import operator

from .. import _native
from ..streams import keepalive
from ..streams.current import device_index


@dataclasses.dataclass(frozen=True)
class Stats:
    """One device's pool. Live bytes are as requested; held bytes are what the device has given."""

    live_bytes: int
    held_bytes: int
    peak_live_bytes: int
    peak_held_bytes: int
    by_library: dict[str, int]
    """Live bytes."""
    limit: int | None
    parked_bytes: int
    """Freed, but a recorded stream may still use them."""
    private_bytes: int
    """Held by graphs and private pools."""
    shared_bytes: int
    """Held for other processes, counted once for each handle."""
    pages_mapped: int
    device_waits: int
    host_waits: int
    outside: dict[str, int]
    """The bytes that each library holds outside the pool, by file name. Needs the driver tap."""
    by_tag: dict[str, int]
    """Live bytes, paused or not."""
    paused_by_tag: dict[str, int]
    """The part of `paused_bytes` of each tag that is paused."""
    paused_bytes: int
    """Pages that `pause` has given back. Their arrays still count as live."""
    spilled_bytes: int
    """Host pages that stand in for the GPU's. Their arrays count as live, but they are not held."""


def stats(device: object = None) -> Stats:
    """By default, of the current GPU where there is one, else of the host."""
    keepalive.collect()
    index = _index_of(device)
    tags = _native.tags(index).items()
    return Stats(
        **_native.stats(index),
        outside=_native.outside(index),
        by_tag={name: live for name, (live, _, _) in tags},
        paused_by_tag={name: paused for name, (_, _, paused) in tags if paused},
    )


def reset_peaks(device: object = None) -> None:
    """Set the peaks to the current values, by default on every device."""
    for index in _chosen(device):
        _native.reset_peaks(index)


def idle_bytes(device: int) -> int:
    """What the pool holds and no block uses. Live bytes may also be paused, or on the host."""
    found = _native.stats(device)
    in_pages = found["held_bytes"] + found["paused_bytes"] + found["spilled_bytes"]
    return int(max(0, min(in_pages - found["live_bytes"], found["held_bytes"])))


def trim(device: object = None) -> None:
    """Wait for the work on freed memory and give back all idle pages, by default everywhere."""
    keepalive.collect()
    for index in _chosen(device) + [_native.PINNED] * (device is None):
        _native.trim(index)


def set_limit(limit: int | str | None, device: object = None) -> None:
    """Cap what a pool holds, in bytes, as "20GiB", or as "80%" of its device's capacity.

    By default, every pool gets this cap.
    """
    size = parse_limit(limit)
    if device is not None:
        index = _index_of(device)
        capacity = _native.device_info(_native.HOST if index == _native.PINNED else index)[1]
        _native.set_limit(index, parse_limit(limit, capacity))
    elif isinstance(limit, str):
        _native.set_every_limit_text(limit)
    else:
        _native.set_every_limit(size)


def parse_limit(limit: int | str | None, capacity: int = 0) -> int:
    """The bytes that a limit comes to on a device of this capacity."""
    if limit is None:
        return _native.NO_LIMIT
    if isinstance(limit, float):
        raise TypeError(f'a size is whole bytes, or text such as "2GiB" or "80%", not {limit!r}')
    size = _native.parse_limit(limit, capacity) if isinstance(limit, str) else operator.index(limit)
    if not 0 <= size < 2**63:
        raise ValueError(f"a limit is from 0 to 2**63 - 1 bytes, not {size}")
    return size


def _chosen(device: object) -> list[int]:
    return _native.devices_in_use() if device is None else [_index_of(device)]


def _index_of(device: object) -> int:
    return (
        _native.PINNED if isinstance(device, str) and device == "pinned" else device_index(device)
    )
