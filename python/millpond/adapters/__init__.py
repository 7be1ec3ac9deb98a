"""One adapter for each library. None is loaded before its library is."""

import importlib
import sys

from .base import Adapter

MODULES = {
    "torch": "torch",
    "cupy": "cupy",
    "jax": "jax",
    "numba": "numba.cuda",
    "cuda.core": "cuda.core",
    "rmm": "rmm",
    "triton": "triton",
    "numpy": "numpy",
}
INSTALLABLE = tuple(name for name in MODULES if name != "numpy")
PARTNERS = ("torch", "cupy", "numpy", "jax", "numba")
"""The libraries that `convert` can give an array to."""
_WITH_STREAMS = ("torch", "cupy")
_WITH_ARRAYS = ("torch", "cupy", "numpy", "jax")
_ALIASES = {"jaxlib": "jax"}

_by_name: dict[str, Adapter] = {}
_by_type: dict[type, Adapter | None] = {}
_MOST_TYPES = 1024
_not_yet_imported = set(_WITH_STREAMS)
_with_streams: list[Adapter] = []
_other_readers: list[Adapter] = []


def imported(name: str) -> Adapter:
    """The library's adapter. Imports the library."""
    adapter = _by_name.get(name)
    if adapter is None:
        importlib.import_module(MODULES[name])  # First, since its import hook asks for this too.
        module = importlib.import_module(f"{__name__}.{name.replace('.', '_')}")
        adapter = _by_name[name] = module.ADAPTER
        loaded = (_by_name[known] for known in _WITH_STREAMS if known in _by_name)
        _with_streams[:] = [one for one in loaded if one.has_streams]
        _not_yet_imported.discard(name)
    return adapter


def with_streams() -> list[Adapter]:
    """The adapters of the libraries imported so far that have a current CUDA stream."""
    for name in tuple(_not_yet_imported):
        if sys.modules.get(name):
            imported(name)
    return _with_streams


def install(adapter: Adapter) -> None:
    adapter.install()
    if adapter.reads_interfaces and not adapter.has_streams:
        _other_readers.append(adapter)


def readers() -> list[Adapter]:
    """The libraries that may be the consumer of a CUDA array interface."""
    return with_streams() + _other_readers if _other_readers else with_streams()


def for_type(kind: type) -> Adapter | None:
    """The adapter of the library whose arrays have this type."""
    try:
        return _by_type[kind]
    except KeyError:
        packages = (base.__module__.partition(".")[0] for base in kind.__mro__)
        names = (_ALIASES.get(package, package) for package in packages)
        candidates = (imported(name) for name in names if name in _WITH_ARRAYS)
        adapter = next((one for one in candidates if issubclass(kind, one.array_types)), None)
        if len(_by_type) < _MOST_TYPES:
            _by_type[kind] = adapter
        return adapter
