"""Starts millpond for MILLPOND=on and `millpond run`, but not before a GPU is within reach.

Only native code reaches one: an extension from outside the standard library, or ctypes. A Python
that loads neither never pays for importing the package. That is why this file lies beside it, and
imports next to nothing.
"""

from __future__ import annotations

import os
import sys
import time
from _thread import get_ident
from importlib import import_module
from importlib.machinery import ExtensionFileLoader, ModuleSpec

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from types import ModuleType
    from typing import Any

STARTS_BEFORE = {
    *("millpond", "ctypes", "_ctypes"),
    # These load their extensions halfway through their import, which is too late to hook its end.
    *("torch", "cupy", "jax", "numba.cuda", "cuda.core", "rmm", "triton", "torch_memory_saver"),
    # These put sys.modules back as it was, which would drop a package imported in between.
    *("unittest.mock", "mock", "_pytest"),
}

_create_extension = ExtensionFileLoader.create_module
_busy_threads: set[int] = set()
_is_waiting = False
_VARIABLES = "MILLPOND", "_MILLPOND_LAUNCH"
_variables_at_start = {name: os.environ.get(name) for name in _VARIABLES}


def _is_foreign(extension: str) -> bool:
    return extension not in sys.stdlib_module_names


def _start() -> None:
    import_module("millpond")  # First, so that a thread which is importing that can go on.
    import_module("millpond.startup.automatic")


def _set_variables(values: dict[str, str | None]) -> None:
    for name, value in values.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


def _stop_waiting() -> None:
    """Starts with the settings that the process was given, whatever it has made of them since."""
    global _is_waiting
    _busy_threads.add(get_ident())
    present = {name: os.environ.get(name) for name in _VARIABLES}
    changed = [name for name in _VARIABLES if present[name] != _variables_at_start[name]]
    _set_variables({name: _variables_at_start[name] for name in changed})
    try:
        _start()
    except ImportError:
        pass  # This Python cannot import the package, and so runs without the pool.
    finally:
        _set_variables({name: present[name] for name in changed})
        _is_waiting = False
        # A new list, since another thread may be going through the old one.
        sys.meta_path = [finder for finder in sys.meta_path if finder is not _Finder]


def _let_other_threads_finish() -> None:
    """A forked child would wait for good for an import that a thread of its parent has begun."""
    deadline = time.monotonic() + 10
    while _is_waiting and _busy_threads - {get_ident()} and time.monotonic() < deadline:
        time.sleep(0.001)


def _is_due() -> bool:
    return _is_waiting and get_ident() not in _busy_threads


class _Finder:
    @staticmethod
    def find_spec(
        name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in STARTS_BEFORE or not _is_due():
            return None
        _busy_threads.add(get_ident())  # Other such hooks ask every finder too.
        try:
            finders = (finder for finder in sys.meta_path if hasattr(finder, "find_spec"))
            spec = next(filter(None, (one.find_spec(name, path, target) for one in finders)), None)
        finally:
            _busy_threads.discard(get_ident())
        if spec is not None and spec.loader is not None:
            spec.loader = _Loader(spec.loader)  # type: ignore[assignment]
        return spec


class _Loader:
    """Starts millpond, and then has the module imported as if nothing had been waiting."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        _stop_waiting()
        module = import_module(spec.name)
        self._own_spec = module.__spec__
        return module

    def exec_module(self, module: ModuleType) -> None:
        module.__spec__ = self._own_spec


def _start_and_create(self: ExtensionFileLoader, spec: ModuleSpec) -> ModuleType:
    if _is_foreign(spec.name) and _is_due():
        _stop_waiting()
    return _create_extension(self, spec)


def _has_errands() -> bool:
    """The command itself reports, and the first Python with new settings checks them.

    A relative folder for dumps must be resolved before the program can change its own.
    """
    settings = os.environ.get("MILLPOND", "").replace(" ", "").lower()
    if settings.count("dump=") > settings.count("dump=/"):
        return True
    launch = os.environ.get("_MILLPOND_LAUNCH")
    if launch is None:
        return settings != "on"
    return f'"pid": {os.getpid()},' in launch.replace("}", ",") or '"witness":' in launch


def _has_native_code() -> bool:
    """That of a program which embeds Python, or of an earlier start-up file."""
    return not sys.orig_argv or any(
        name in STARTS_BEFORE
        or (_is_foreign(name) and str(getattr(module, "__file__", "")).endswith(".so"))
        for name, module in list(sys.modules.items())
    )


if _has_errands() or _has_native_code():
    _start()
else:
    _is_waiting = True
    os.register_at_fork(before=_let_other_threads_finish)
    sys.meta_path.insert(0, _Finder)
    ExtensionFileLoader.create_module = _start_and_create  # type: ignore[method-assign]
