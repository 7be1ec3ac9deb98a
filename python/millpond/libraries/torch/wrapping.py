"""Wrapping PyTorch's functions so that neither a program nor torch.compile can tell."""

import inspect
import sys
from collections.abc import Callable
from typing import Any

import torch

from ... import _native
from ...base import import_hook
from ...interop.monkeypatch import Function, replace, wraps

_TRACE_RULES = "torch._dynamo.trace_rules"


def hide_package_from_dynamo() -> None:
    """It would trace into the wrappers of every library, and warn of each native call in them."""
    import_hook.after_import(_TRACE_RULES, lambda: sys.modules[_TRACE_RULES].add("millpond"))


def uncompiled(function: Function) -> Function:
    """Have Dynamo run the function, and all that it calls, as it runs PyTorch's own code."""
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


def builtin_like(original: Function, wrapper: Function, module: str, name: str) -> Function:
    """The wrapper of a builtin as a builtin, which pickles as `module.name`."""
    return _native.as_builtin(uncompiled(wrapper), module, name, original.__doc__ or "")


def wraps_if_present(owner: Any, name: str) -> Callable[[Callable[[Function], Function]], None]:
    """As `wraps`, for a function that not every version of PyTorch has."""

    def wrap(make: Callable[[Function], Function]) -> None:
        original = getattr(owner, name, None)
        if inspect.isbuiltin(original) and inspect.ismodule(owner):
            replace(owner, name, builtin_like(original, make(original), owner.__name__, name))
        elif original is not None:
            wraps(owner, name)(lambda original: uncompiled(make(original)))

    return wrap
