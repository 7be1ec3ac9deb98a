"""Replacing a library's functions and attributes, and undoing that if installing fails."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

from .. import _native

Function = Callable[..., Any]


_undoing: ContextVar[contextlib.ExitStack] = ContextVar("undoing")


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
