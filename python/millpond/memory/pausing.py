"""Tags, and moving memory off the GPU and back at its own addresses."""

import contextlib
import os
import warnings
from collections.abc import Iterator

from .. import _native
from ..interop import registry
from ..streams import keepalive


@contextlib.contextmanager
def tag(name: str | None) -> Iterator[None]:
    """Mark what any library allocates on this thread, with the backward passes and graphs begun.

    Tagged memory has pages of its own, so it can be paused alone. Tags nest, and None is no tag.
    """
    outer = _native.current_tag()
    with contextlib.ExitStack() as scopes:
        if name is not None:
            _checked(name)
            for adapter in registry.with_streams():
                scopes.enter_context(adapter.tagging())
        _native.set_tag(name)
        scopes.callback(_native.set_tag, outer)
        yield


def pause(*tags: str, discard: bool = False, folder: str | os.PathLike[str] | None = None) -> None:
    """Wait for the work in flight, copy the tags' memory to the host, and give its pages back.

    With no tag, that is the whole pool. With `discard`, no copy is made, and the contents are lost.
    With a `folder`, the copy is a temporary file there, and takes no host memory.
    Paused arrays may be dropped, but using one before `resume` is an illegal access.
    """
    names = list(map(_checked, tags))
    if discard and folder is not None:
        raise ValueError("a pause that discards makes no copy, so it takes no folder")
    _warn_of_other_pools("pause")
    keepalive.collect()
    if folder is None:
        _native.pause(names, bool(discard))
    else:
        _native.pause_to_disk(names, os.fsencode(os.path.realpath(folder)))


def offload(*tags: str) -> None:
    """Wait for the work in flight, and move the tags' memory to the host, where it stays usable.

    With no tag, that is the whole pool. Kernels reach it over the link until `resume`.
    """
    names = list(map(_checked, tags))
    _warn_of_other_pools("offload")
    keepalive.collect()
    _native.offload(names)


def resume(*tags: str) -> None:
    """Restore paused memory at its own addresses, so that arrays and captured graphs work again.

    If it does not fit, OutOfMemoryError is raised and nothing is lost. Offloaded and spilled memory
    moves to the GPU as far as there is room. With no tag, all is resumed.
    """
    keepalive.collect()
    _native.resume(list(map(_checked, tags)))


def _warn_of_other_pools(action: str) -> None:
    for library in registry.outside_the_pool():
        warnings.warn(
            f"millpond cannot {action} the arrays of {library}, which is not on its pool: call "
            "millpond.install() before making them",
            RuntimeWarning,
            stacklevel=3,
        )


def _checked(name: object) -> str:
    if not isinstance(name, str):
        raise TypeError(f"a tag is a string, not {name!r}")
    if not name.isprintable():
        raise ValueError(f"a tag is printable text, not {name!r}")
    return name
