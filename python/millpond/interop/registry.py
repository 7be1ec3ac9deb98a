"""Finding a library's adapter, by its name or by an array's type."""

import functools
import sys
from collections.abc import Callable, Mapping

from .adapter import Adapter

partners: tuple[str, ...] = ()
"""The libraries that `convert` can give an array to."""

_load: Callable[[str], Adapter]
_stream_libraries: tuple[str, ...] = ()
_array_packages: dict[str, str] = {}
_by_name: dict[str, Adapter] = {}
_not_yet_imported: set[str] = set()
_with_streams: list[Adapter] = []
_other_readers: list[Adapter] = []
_installed: set[str] = set()


def declare(
    load: Callable[[str], Adapter],
    convertible: tuple[str, ...],
    stream_libraries: tuple[str, ...],
    array_packages: Mapping[str, str],
) -> None:
    """Say, once, which libraries there are. Each of `stream_libraries` is named as its module."""
    global _load, partners, _stream_libraries
    _load, partners, _stream_libraries = load, convertible, stream_libraries
    _not_yet_imported.update(stream_libraries)
    _array_packages.update(array_packages)


@functools.cache
def imported(name: str) -> Adapter:
    """The library's adapter. Imports the library."""
    adapter = _by_name[name] = _load(name)
    loaded = (_by_name[known] for known in _stream_libraries if known in _by_name)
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
    _installed.add(adapter.name)
    if adapter.reads_interfaces and not adapter.has_streams:
        _other_readers.append(adapter)


def is_installed(name: str) -> bool:
    return name in _installed


def outside_the_pool() -> list[str]:
    """The libraries with streams that may have GPU arrays from an allocator of their own."""
    others = (adapter for adapter in with_streams() if adapter.name not in _installed)
    return [adapter.name for adapter in others if adapter.current_gpu() is not None]


def readers() -> list[Adapter]:
    """The libraries that may be the consumer of a CUDA array interface."""
    streamed = with_streams() if _not_yet_imported else _with_streams
    return streamed + _other_readers if _other_readers else streamed


def _search(kind: type) -> Adapter | None:
    packages = (base.__module__.partition(".")[0] for base in kind.__mro__)
    names = (_array_packages[package] for package in packages if package in _array_packages)
    return next((one for one in map(imported, names) if issubclass(kind, one.array_types)), None)


for_type: Callable[[type], Adapter | None] = functools.lru_cache(maxsize=1024)(_search)
"""The adapter of the library whose arrays have this type."""
