"""One adapter for each library. None is loaded before its library is."""

import importlib
import sys

from .base import Adapter

INSTALLABLE = ("torch", "cupy")
_LIBRARIES = (*INSTALLABLE, "numpy", "jax", "numba")
_ALIASES = {"jaxlib": "jax"}

_by_name: dict[str, Adapter] = {}
_by_type: dict[type, Adapter | None] = {}
_MOST_TYPES = 1024
_not_yet_imported = set(INSTALLABLE)
_with_streams: list[Adapter] = []


def imported(name: str) -> Adapter:
    """The library's adapter. Imports the library."""
    adapter = _by_name.get(name)
    if adapter is None:
        if name not in _LIBRARIES:
            raise ValueError(f"{name!r} is not a library that millpond knows: {_LIBRARIES}")
        importlib.import_module(name)  # First, since its import hook asks for the adapter too.
        adapter = _by_name[name] = importlib.import_module(f"{__name__}.{name}").ADAPTER
        loaded = (_by_name[known] for known in INSTALLABLE if known in _by_name)
        _with_streams[:] = [one for one in loaded if one.has_streams]
        _not_yet_imported.discard(name)
    return adapter


def with_streams() -> list[Adapter]:
    """The adapters of the libraries imported so far that have a current CUDA stream."""
    for name in tuple(_not_yet_imported):
        if sys.modules.get(name):
            imported(name)
    return _with_streams


def for_type(kind: type) -> Adapter | None:
    """The adapter of the library whose arrays have this type."""
    try:
        return _by_type[kind]
    except KeyError:
        packages = (base.__module__.partition(".")[0] for base in kind.__mro__)
        names = (_ALIASES.get(package, package) for package in packages)
        candidates = (imported(name) for name in names if name in _LIBRARIES)
        adapter = next((one for one in candidates if issubclass(kind, one.array_types)), None)
        if len(_by_type) < _MOST_TYPES:
            _by_type[kind] = adapter
        return adapter
