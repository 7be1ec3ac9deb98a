"""Replacing PyTorch's CUDA allocator: by the shim, or else through the pluggable interface."""

import ctypes
import warnings
from pathlib import Path
from typing import Any

import torch

from ... import _native
from ...errors import InstallError
from ...interop.monkeypatch import Function
from ...interop.versions import Unsupported
from . import late, pluggable, shim_build
from .wrapping import wraps_if_present

_TOO_LATE = f"PyTorch has started using the GPU with its own allocator. {late.START_EARLIER}"

is_installed = False
shim: ctypes.CDLL | None = None


def prepare() -> None:
    global shim
    if torch.cuda.get_allocator_backend() == "pluggable":
        raise Unsupported("the program has given PyTorch an allocator of its own")
    try:
        shim = ctypes.CDLL(str(shim_build.find_or_build(Path(_native.__file__).parent)))
    except (shim_build.ShimError, OSError) as error:
        if torch.cuda.is_initialized():  # The pluggable allocator cannot be set any more.
            raise Unsupported(
                f"{_TOO_LATE}. A late start is not possible, because {error}"
            ) from None
        warnings.warn(
            f"millpond falls back to PyTorch's pluggable allocator, because {error}. The pool is "
            f"shared, but these are lost: {pluggable.LOST}. To keep them, "
            f"{pluggable.LEAVE_OUT}",
            RuntimeWarning,
            stacklevel=2,
        )
        shim = None


def install() -> None:
    global is_installed
    if shim is None:
        pluggable.install()
    else:
        wraps_if_present(torch._C, "_cuda_changeCurrentAllocator")(_give_way)
        if not shim.millpond_torch_install():
            raise InstallError(_TOO_LATE)
        if _native.pools_pinned():
            shim.millpond_torch_pool_pinned()
    _native.collect_garbage_for("torch")
    is_installed = True


def _give_way(original: Function) -> Function:
    def change_allocator(*args: Any, **kwargs: Any) -> None:
        global is_installed
        original(*args, **kwargs)
        is_installed = False
        warnings.warn(
            "change_current_allocator takes PyTorch off millpond's pool. To keep it there, give "
            "that allocator to a torch.cuda.MemPool instead",
            RuntimeWarning,
            stacklevel=3,
        )

    return change_allocator
