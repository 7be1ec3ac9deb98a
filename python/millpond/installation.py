"""Putting libraries on the pool, now or when they are imported."""

import functools
import importlib.util
import sys
import threading
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from . import _native, adapters, import_hook
from .adapters.base import Adapter
from .adapters.patching import Function, wraps
from .errors import InstallError
from .pool import parse_limit

_lock = threading.RLock()
_requested: set[str] = set()
_last_limit: int | str | None = None


def install(libraries: Iterable[str] | str | None = None, limit: int | str | None = None) -> None:
    """Put every supported library on the pool, whether it is imported now or later.

    Call it before the GPU is used. If it raises, nothing has changed. MILLPOND=off disables it.
    """
    size = parse_limit(limit)
    names = _chosen(libraries)
    if libraries is not None:
        for name in names:
            if not is_available(name):
                raise InstallError(f"{name} was asked for by name, but cannot be imported")
    _install(names, limit, size)


def _install(names: list[str], limit: int | str | None, size: int) -> None:
    global _last_limit
    if not _native.is_enabled():
        return
    with _lock:
        names = [name for name in names if name not in _requested]
        present = {name: prepared_adapter(name) for name in names if _is_imported(name)}
        if limit is not None:
            _native.set_every_limit(size)
            _last_limit = limit
        for name in names:
            if name in present:
                adapters.install(present[name])
            else:
                import_hook.after_import(
                    adapters.MODULES[name], functools.partial(_install_late, name)
                )
        _requested.update(names)
        _reach_spawned_children()


def _is_imported(name: str) -> bool:
    return sys.modules.get(adapters.MODULES[name]) is not None


def is_available(name: str) -> bool:
    try:
        return importlib.util.find_spec(name) is not None
    except ModuleNotFoundError:  # Its parent package is missing.
        return False


def prepared_adapter(name: str) -> Adapter:
    try:
        adapter = adapters.imported(name)
        adapter.prepare()
    except (ImportError, AttributeError) as error:
        raise InstallError(
            f"this {name} lacks what millpond needs ({error}): upgrade it, or leave it out with "
            "millpond.install(libraries=[...])"
        ) from error
    return adapter


def _install_late(name: str) -> None:
    """An import must not fail for our sake."""
    try:
        adapter = prepared_adapter(name)
    except InstallError as error:
        warnings.warn(f"millpond leaves {name} alone: {error}", RuntimeWarning, stacklevel=2)
    else:
        adapters.install(adapter)


def _chosen(libraries: Iterable[str] | str | None) -> list[str]:
    if libraries is None:
        return list(adapters.INSTALLABLE)
    names = [libraries] if isinstance(libraries, str) else list(dict.fromkeys(libraries))
    for name in names:
        if name not in adapters.INSTALLABLE:
            raise ValueError(f"cannot install {name!r}: choose from {adapters.INSTALLABLE}")
    return names


def deferred_install(
    libraries: Iterable[str] | str | None, limit: int | str | None
) -> Callable[[], None]:
    """A picklable call of `install`, with its arguments checked now."""
    parse_limit(limit)
    return functools.partial(install, None if libraries is None else _chosen(libraries), limit)


class _InstallWhenUnpickled:
    # The child does not have the parent's sys.path yet.
    SOURCE = (
        "import sys; sys.path.append(home); import millpond; millpond.installation._install(*a)"
    )

    def __reduce__(self) -> tuple[Any, ...]:
        arguments = sorted(_requested), _last_limit, parse_limit(_last_limit)
        return exec, (self.SOURCE, {"home": str(Path(__file__).parents[1]), "a": arguments})


@functools.cache
def _reach_spawned_children() -> None:
    """A child of multiprocessing unpickles this before it imports the program."""
    from multiprocessing import spawn

    @wraps(spawn, "get_preparation_data")
    def _(original: Function) -> Function:
        return lambda name: {**original(name), "millpond": _InstallWhenUnpickled()}
