"""What the adapters share when they wrap a library's functions."""

import contextlib
import functools
import inspect
import re
import threading
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

from .. import _native
from ..errors import InstallError
from .adapter import Adapter
from .registry import readers

Function = Callable[..., Any]


_undoing: ContextVar[contextlib.ExitStack] = ContextVar("undoing")


class Unsupported(InstallError):
    """The library cannot be put on the pool, whenever that is tried. It works on without it."""


@contextlib.contextmanager
def all_or_nothing() -> Iterator[None]:
    """If the body raises, undo each `replace` and `wraps` in it."""
    with contextlib.ExitStack() as undoing:
        token = _undoing.set(undoing)
        try:
            yield
        finally:
            _undoing.reset(token)
        undoing.pop_all()


def to_undo(function: Callable[[], object]) -> None:
    """Have `function` called if the surrounding `all_or_nothing` fails."""
    if (undoing := _undoing.get(None)) is not None:
        undoing.callback(function)


def replace(owner: object, name: str, value: object) -> None:
    """Set an attribute that exists, even on the type of an extension module."""
    original = (
        inspect.getattr_static(owner, name) if isinstance(owner, type) else getattr(owner, name)
    )
    _set(owner, name, value)
    to_undo(functools.partial(_set, owner, name, original))


def _set(owner: object, name: str, value: object) -> None:
    try:
        setattr(owner, name, value)
    except TypeError:
        if not isinstance(owner, type):
            raise
        _native.set_type_attribute(owner, name, value)


def wraps(owner: object, name: str) -> Callable[[Callable[[Function], Function]], None]:
    """Replace an attribute by what the decorated function makes of it."""

    def wrap(make: Callable[[Function], Function]) -> None:
        original = getattr(owner, name)
        wrapper = functools.wraps(original)(make(original))
        is_static = False
        if isinstance(owner, type):
            is_static = isinstance(inspect.getattr_static(owner, name), staticmethod)
            if getattr(original, "__module__", None) is None:  # Pickle looks for it there.
                wrapper.__module__ = owner.__module__
        replace(owner, name, staticmethod(wrapper) if is_static else wrapper)

    return wrap


def require_version(package: str, version: str, oldest: tuple[int, int]) -> None:
    if tuple(map(int, re.findall(r"[0-9]+", version)[:2])) < oldest:
        raise Unsupported(
            f"{package} {version} is too old: upgrade to {oldest[0]}.{oldest[1]} or later, or "
            "leave it out with millpond.install(libraries=[...])"
        )


def lend_to_others(source: Adapter, device: int, address: int, writer: int) -> None:
    """The CUDA array interface names no consumer, so every other library's stream is ordered."""
    consumer = _native.NO_STREAM
    for adapter in readers():
        if adapter is not source:
            consumer = adapter.current_handle(device)
            _native.lend(device, address, writer, consumer)
    if consumer == _native.NO_STREAM:
        _native.lend(device, address, writer, consumer)


def order_interface(kind: type, source: Adapter) -> None:
    """Make reading the CUDA array interface of this type a hand-over."""
    stock = inspect.getattr_static(kind, "__cuda_array_interface__")
    describe = stock.__get__

    def cuda_array_interface(array: Any) -> Any:
        interface = describe(array)
        address = interface["data"][0]
        if address and (device := _native.pool_of(address)) is not None:
            for writer in source.writers(device):
                lend_to_others(source, device, address, writer)
        return interface

    replace(kind, "__cuda_array_interface__", property(cuda_array_interface, doc=stock.__doc__))


class Bracket:
    """Calls `begin` now, and `end` when it is dropped."""

    _end: Callable[[], None] | None = None

    def __init__(
        self, begin: Callable[[int], None], end: Callable[[int], None], device: int
    ) -> None:
        begin(device)
        self._end = functools.partial(end, device)

    def __del__(self) -> None:
        if self._end is not None:
            self._end()


def announced_capture(device: int) -> Bracket:
    return Bracket(_native.begin_capture, _native.end_capture, device)


class CurrentStreams(threading.local):
    """Tells the pool while one library's current stream, on any thread, is not a kept one."""

    def __init__(self) -> None:
        self._unkept: dict[int, Bracket] = {}

    def note(self, device: int, handle: int) -> None:
        if _native.is_kept(device, handle):
            self._unkept.pop(device, None)
        elif device not in self._unkept:
            self._unkept[device] = Bracket(_native.begin_unkept_use, _native.end_unkept_use, device)
