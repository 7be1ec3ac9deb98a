"""Putting libraries on the pool, now or when they are imported."""

import importlib.util
import sys
import threading
from collections.abc import Iterable

from . import _native, adapters, import_hook
from .errors import InstallError
from .pool import parse_limit

_lock = threading.RLock()
_requested: set[str] = set()


def install(libraries: Iterable[str] | str | None = None, limit: int | str | None = None) -> None:
    """Put every supported library on the pool, whether it is imported now or later.

    Call it before the GPU is used. If it raises, nothing has changed. MILLPOND=off disables it.
    """
    size = parse_limit(limit)
    names = _chosen(libraries)
    if not _native.is_enabled():
        return
    with _lock:
        names = [name for name in names if name not in _requested]
        present = [adapters.imported(name) for name in names if sys.modules.get(name)]
        for adapter in present:
            adapter.prepare()
        if limit is not None:
            _native.set_every_limit(size)
        for adapter in present:
            adapter.install()
        for name in names:
            if not sys.modules.get(name):
                import_hook.after_import(name, _install_one)
        _requested.update(names)


def _install_one(name: str) -> None:
    adapter = adapters.imported(name)
    adapter.prepare()
    adapter.install()


def _chosen(libraries: Iterable[str] | str | None) -> list[str]:
    if libraries is None:
        return list(adapters.INSTALLABLE)
    names = [libraries] if isinstance(libraries, str) else list(dict.fromkeys(libraries))
    for name in names:
        if name not in adapters.INSTALLABLE:
            raise ValueError(f"cannot install {name!r}: choose from {adapters.INSTALLABLE}")
        if importlib.util.find_spec(name) is None:
            raise InstallError(f"{name} was asked for by name, but cannot be imported")
    return names
