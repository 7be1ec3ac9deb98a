"""PyTorch's pluggable allocator on the pool, for when there is no shim.

That interface only allocates and frees. The controls that it lacks are answered here.
"""

import itertools
import os
import re
import warnings
from typing import Any

import torch

from ... import _native
from ...interop.monkeypatch import Function, replace
from .wrapping import wraps_if_present

LOST = (
    "torch.OutOfMemoryError and its observers, memory history and snapshots, the profiler's and "
    "the stream sanitizer's memory events, cudnn.benchmark, MemPool, and torch.compile's "
    "reduce-overhead mode"
)
LEAVE_OUT = "leave PyTorch out with millpond.install(libraries=[...])"

_SETTINGS_VARIABLES = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF")
_SETTERS = (
    "_accelerator_setAllocatorSettings",
    "_cuda_cudaCachingAllocator_set_allocator_settings",
)
_GRANULE = 2 << 20  # The pool has no segments; it counts these.


def install() -> None:
    _answer_statistics()
    _answer_fractions()
    _hide_backend()
    _decline_the_rest()
    allocate, free, record_stream, empty_cache = _native.torch_hooks()
    allocator = torch._C._cuda_customAllocator(allocate, free)
    allocator.set_record_stream_fn(record_stream)
    allocator.set_reset_fn(empty_cache)
    change_allocator = torch._C._cuda_changeCurrentAllocator
    _decline("_cuda_changeCurrentAllocator", "change_current_allocator")
    change_allocator(allocator)  # Last, since it cannot be undone.
    torch.cuda._lazy_call(_when_cuda_starts)


def _statistics(device: int) -> dict[str, Any]:
    def scaled(measure: dict[str, dict[str, int]], change: Function) -> dict[str, Any]:
        return {kind: {key: change(n) for key, n in row.items()} for kind, row in measure.items()}

    stats = _native.torch_statistics(device)
    segments = scaled(stats["reserved_bytes"], lambda size: size // _GRANULE)
    nothing = scaled(segments, lambda _: 0)
    return stats | {
        "active": stats["allocation"],
        "active_bytes": stats["allocated_bytes"],
        "segment": segments,
        "inactive_split": nothing,
        "inactive_split_bytes": nothing,
        "oversize_allocations": nothing["all"],
        "oversize_segments": nothing["all"],
        "num_alloc_retries": 0,
        "num_sync_all_streams": 0,
        "num_device_alloc": segments["all"]["allocated"],
        "num_device_free": segments["all"]["freed"],
        "max_split_size": -1,
    }


def _answer(name: str, function: Function) -> None:
    wraps_if_present(torch._C, name)(lambda _original: lambda *args: function(*args))


def _answer_statistics() -> None:
    _answer("_cuda_memoryStats", _statistics)
    _answer("_cuda_resetPeakMemoryStats", _native.reset_torch_peaks)
    _answer("_cuda_resetAccumulatedMemoryStats", _native.reset_torch_totals)
    # torch.accelerator would ask PyTorch's own allocator, which never starts.
    _answer("_accelerator_isAllocatorInitialized", torch.cuda.is_initialized)
    _answer("_accelerator_emptyCache", torch.cuda.empty_cache)
    _answer("_accelerator_getDeviceStats", _statistics)
    _answer("_accelerator_resetPeakStats", _native.reset_torch_peaks)
    _answer("_accelerator_resetAccumulatedStats", _native.reset_torch_totals)


def _answer_fractions() -> None:
    fractions: dict[int, float] = {}

    def set_fraction(fraction: float, device: int) -> None:
        size = int(fraction * _native.device_info(device)[1])
        _native.set_library_limit(device, "torch", size if fraction < 1 else _native.NO_LIMIT)
        fractions[device] = fraction

    _answer("_cuda_setMemoryFraction", set_fraction)
    _answer("_cuda_getMemoryFraction", lambda device: fractions.get(device, 1.0))


def _without_backend(settings: str) -> str:
    named = re.compile(r"\s*backend\s*:\s*(native|cudaMallocAsync)\s*")
    return ",".join(part for part in settings.split(",") if not named.fullmatch(part))


def _hide_backend() -> None:
    """PyTorch asserts that a backend which its settings name is the allocator in use."""
    for name in _SETTERS:
        wraps_if_present(torch._C, name)(
            lambda original: lambda settings: original(_without_backend(settings))
        )
    _parse_environment_without_backend()


def _settings_variable() -> tuple[str, str]:
    name = next(filter(os.environ.__contains__, _SETTINGS_VARIABLES), _SETTINGS_VARIABLES[0])
    return name, os.environ.get(name, "")


def _parse_environment_without_backend() -> None:
    """PyTorch parses the variable only once, at the first use of its settings."""
    name, settings = _settings_variable()
    if (rest := _without_backend(settings)) == settings:
        return
    os.environ[name] = rest
    try:
        next(getattr(torch._C, setter) for setter in _SETTERS if hasattr(torch._C, setter))(rest)
    finally:
        os.environ[name] = settings


def _warn_of(control: str) -> None:
    warnings.warn(
        f"{control} has no effect on the pluggable allocator that millpond uses for this "
        f"PyTorch: upgrade PyTorch, or {LEAVE_OUT}",
        RuntimeWarning,
        stacklevel=1,  # So that each is shown once.
    )


def _decline(name: str, control: str, is_harmless: Function = lambda *_: False) -> None:
    @wraps_if_present(torch._C, name)
    def _(original: Function) -> Function:
        return lambda *args: original(*args) if is_harmless(*args) else _warn_of(control)


def _decline_the_rest() -> None:
    _decline("_cuda_attach_out_of_memory_observer", "An out-of-memory observer")
    _decline("_cuda_cudaCachingAllocator_enable", "caching_allocator_enable", bool)
    # The search would raise, for want of an answer to how much memory is free.
    _decline("_set_cudnn_benchmark", "cudnn.benchmark", lambda is_on: not is_on)
    switch = vars(type(torch.backends.cudnn))["benchmark"]
    replace(switch, "setter", torch._C._set_cudnn_benchmark)
    if switch.getter():
        switch.setter(True)
        switch.setter(False)


def _when_cuda_starts() -> None:
    _parse_environment_without_backend()
    gpus = range(torch._C._cuda_getDeviceCount())
    if found := re.search(r"per_process_memory_fraction\s*:([^,]+)", _settings_variable()[1]):
        for gpu in gpus:
            torch._C._cuda_setMemoryFraction(float(found[1]), gpu)
    if os.environ.get("PYTORCH_NO_CUDA_MEMORY_CACHING") == "1":
        _warn_of("PYTORCH_NO_CUDA_MEMORY_CACHING")
    pairs = itertools.combinations(gpus, 2)
    if not all(itertools.starmap(torch._C._cuda_canDeviceAccessPeer, pairs)):
        warnings.warn(
            "some of these GPUs have no peer access, and PyTorch's pluggable allocator cannot "
            f"copy mapped memory between such GPUs: set MILLPOND=backing=malloc, or {LEAVE_OUT}",
            RuntimeWarning,
            stacklevel=1,
        )
