"""Replacing PyTorch's CUDA allocator: by the shim, or else through the pluggable interface."""

import ctypes
import warnings
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from .. import _native
from ..errors import InstallError
from . import torch_shim
from .patching import Bracket, Function, announced_capture, wraps

_TOO_LATE = (
    "PyTorch has started using the GPU with its own allocator. Call millpond.install() before "
    "the first CUDA call, or start the program with `millpond run`"
)

is_installed = False


def prepare() -> Callable[[], None]:
    """Return the function that installs the allocator."""
    if torch.cuda.is_initialized():
        raise InstallError(_TOO_LATE)
    try:
        shim = ctypes.CDLL(str(torch_shim.find_or_build(Path(_native.__file__).parent)))
    except (torch_shim.ShimError, OSError) as error:
        warnings.warn(
            f"millpond falls back to PyTorch's pluggable allocator, because {error}. The pool is "
            "shared and record_stream works, but these are lost: torch.OutOfMemoryError, memory "
            "statistics, fractions and snapshots, cudnn.benchmark, MemPool, and torch.compile's "
            "reduce-overhead mode",
            RuntimeWarning,
            stacklevel=2,
        )
        shim = None

    def install() -> None:
        global is_installed
        if shim is None:
            _plug_in()
        elif not shim.millpond_torch_install():
            raise InstallError(_TOO_LATE)
        is_installed = True

    return install


def _plug_in() -> None:
    allocate, free, record_stream = _native.torch_hooks()
    allocator = torch._C._cuda_customAllocator(allocate, free)
    allocator.set_record_stream_fn(record_stream)
    torch._C._cuda_changeCurrentAllocator(allocator)
    captures: weakref.WeakKeyDictionary[object, Bracket] = weakref.WeakKeyDictionary()

    @wraps(torch.cuda.CUDAGraph, "capture_begin")
    def _(original: Function) -> Function:
        def capture_begin(graph: Any, *args: Any, **kwargs: Any) -> None:
            announcement = announced_capture(torch.cuda.current_device())
            original(graph, *args, **kwargs)
            captures[graph] = announcement

        return capture_begin

    @wraps(torch.cuda.CUDAGraph, "capture_end")
    def _(original: Function) -> Function:
        def capture_end(graph: Any) -> None:
            try:
                original(graph)
            finally:
                captures.pop(graph, None)

        return capture_end
