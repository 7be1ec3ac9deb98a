"""Putting libraries on the pool, now or when they are imported."""

import contextlib
import functools
import importlib.util
import itertools
import sys
import threading
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from .. import _native
from ..base import import_hook
from ..errors import DeviceError, InstallError
from ..interop import registry
from ..interop.adapter import Adapter
from ..interop.late_start import LateStart
from ..interop.monkeypatch import Function, all_or_nothing, wraps
from ..interop.versions import Unsupported
from ..libraries import INSTALLABLE, MODULES
from ..memory.controls import parse_limit, set_limit
from . import other_packages

_OLDEST_DRIVER = 12000

_lock = threading.RLock()
_requested: set[str] = set()
_last_limit: int | str | None = None


def install(libraries: Iterable[str] | str | None = None, limit: int | str | None = None) -> None:
    """Put every supported library on the pool, whether it is imported now or later.

    Arrays that exist already stay with their old allocator, as a warning says. If it raises
    InstallError, nothing has changed. A library that is too old is left alone with a warning,
    unless `libraries` names it. MILLPOND=off disables all of this.
    """
    parse_limit(limit)
    names = _chosen(libraries)
    if libraries is not None:
        for name in names:
            if not is_available(name):
                raise InstallError(f"{name} was asked for by name, but cannot be imported")
    _install(names, limit, are_named=libraries is not None)


def _install(names: list[str], limit: int | str | None, are_named: bool = False) -> None:
    global _last_limit
    if not _native.is_enabled():
        return
    with _lock:
        names = [name for name in names if name not in _requested]
        tolerated = () if are_named else (Unsupported,)
        present = {name: _try_to_prepare(name, tolerated) for name in names if _is_imported(name)}
        _native.install_tap()
        other_packages.turn_off_nccl_graph_registration()
        if limit is not None:
            set_limit(limit)
            _last_limit = limit
        late = []
        for name in names:
            if name not in present:
                import_hook.after_import(MODULES[name], functools.partial(_install_on_import, name))
            elif (adapter := _install_or_leave_alone(name, present[name])) and adapter.late_start:
                late.append(adapter.late_start)
        _requested.update(names)
        if "torch" in names:
            other_packages.serve_memory_saver()
        _reach_spawned_children()
        if late:
            _finish_late_start(late)


def _finish_late_start(late: list[LateStart]) -> None:
    # The libraries have enabled peer access unseen, and will not do so again.
    for owner, user in itertools.permutations({gpu for one in late for gpu in one.gpus}, 2):
        with contextlib.suppress(DeviceError):  # These GPUs cannot be peers.
            _native.allow_peer(owner, user)
    warnings.warn(
        "millpond started after the GPU was first used. New arrays come from the pool, but its "
        "limit, statistics and stream safety do not cover the earlier ones. "
        + " ".join(one.notice for one in late),
        RuntimeWarning,
        stacklevel=4,
    )


def _is_imported(name: str) -> bool:
    return sys.modules.get(MODULES[name]) is not None


def is_available(name: str) -> bool:
    try:
        return importlib.util.find_spec(name) is not None
    except ModuleNotFoundError:  # Its parent package is missing.
        return False


def prepared_adapter(name: str) -> Adapter:
    if 0 < (version := _native.driver_version()) < _OLDEST_DRIVER:
        raise Unsupported(
            f"the driver is for CUDA {version // 1000}, and millpond needs 12 or later"
        )
    try:
        adapter = registry.imported(name)
        adapter.prepare()
    except (InstallError, Warning):
        raise
    except Exception as error:
        raise Unsupported(
            f"this {name} lacks what millpond needs ({error}): upgrade it, or leave it out with "
            "millpond.install(libraries=[...])"
        ) from error
    return adapter


def _try_to_prepare(name: str, tolerated: tuple[type[InstallError], ...]) -> Adapter | None:
    try:
        return prepared_adapter(name)
    except tolerated as error:
        _say_left_alone(name, error)
        return None


def _install_or_leave_alone(name: str, adapter: Adapter | None) -> Adapter | None:
    """Returns the adapter if it is installed."""
    if adapter is None:
        return None
    try:
        with all_or_nothing():
            registry.install(adapter)
    except Exception as error:
        _say_left_alone(name, f"it is not as millpond expects ({type(error).__name__}: {error})")
        return None
    return adapter


def _say_left_alone(name: str, reason: object) -> None:
    warnings.warn(f"millpond leaves {name} alone: {reason}", RuntimeWarning, stacklevel=2)


def _install_on_import(name: str) -> None:
    """An import must not fail for our sake."""
    _install_or_leave_alone(name, _try_to_prepare(name, (InstallError,)))


def _chosen(libraries: Iterable[str] | str | None) -> list[str]:
    if libraries is None:
        return list(INSTALLABLE)
    names = [libraries] if isinstance(libraries, str) else list(dict.fromkeys(libraries))
    for name in names:
        if name not in INSTALLABLE:
            raise ValueError(f"cannot install {name!r}: choose from {INSTALLABLE}")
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
        "import sys; sys.path.append(home); "
        "import millpond; millpond.startup.installation._install(*a)"
    )

    def __reduce__(self) -> tuple[Any, ...]:
        arguments = sorted(_requested), _last_limit
        return exec, (self.SOURCE, {"home": str(Path(__file__).parents[2]), "a": arguments})


@functools.cache
def _reach_spawned_children() -> None:
    """A child of multiprocessing unpickles this before it imports the program."""
    from multiprocessing import spawn

    @wraps(spawn, "get_preparation_data")
    def _(original: Function) -> Function:
        return lambda name: {**original(name), "millpond": _InstallWhenUnpickled()}
