"""One job's calls in one process: first, warm, with `spill`, recorded, and on a full card."""

import ctypes
import gc
import tempfile
import time
from collections.abc import Callable
from typing import Any

import cupy
import torch
from tables import LIVE, MIB

import millpond

Job = Callable[[], float]
# Their time is the host's, and they allocate most often.
RECORDED = ("decode_growing_cache", "small_ops")


def peaks(is_ours: bool) -> dict[str, int]:
    if is_ours:
        stats = millpond.stats()
        return {"held": stats.peak_held_bytes, "live": stats.peak_live_bytes}
    # CuPy's pool never shrinks by itself, so its total is its peak.
    return {"held": torch.cuda.max_memory_reserved() + cupy.get_default_memory_pool().total_bytes()}


def miscount() -> int:
    """What the driver gets back when everything is dropped, less what the pool says it held."""
    held, free = millpond.stats().held_bytes, torch.cuda.mem_get_info()[0]
    torch._C._cuda_clearCublasWorkspaces()
    cupy.fft.config.get_plan_cache().clear()
    gc.collect()
    millpond.trim()
    return torch.cuda.mem_get_info()[0] - free - held


def leave_only(size: float) -> None:
    taken = torch.cuda.mem_get_info()[0] - int(size)
    cupy.cuda.runtime.malloc(taken + -taken % (2 * MIB))


def set_spill_limit(size: int) -> None:
    library = ctypes.CDLL(f"{millpond.cmake_prefix()}/lib/libmillpond.so")
    if library.millpond_set_spill_limit(0, ctypes.c_uint64(size)) != 0:
        raise RuntimeError("the limit on spilling was refused")


def measure(job: Job, is_ours: bool) -> dict[str, Any]:
    result: dict[str, Any] = {"checksums": []}

    def call(name: str) -> None:
        gc.collect()
        start = time.perf_counter()
        result["checksums"].append(job())
        torch.cuda.synchronize()
        result[name] = time.perf_counter() - start

    gc.freeze()  # Else collections in this fork would copy the pages of all that was imported.
    call("first")
    result["first peaks"] = peaks(is_ours)
    call("warm")
    if not is_ours:
        return result
    result["later peaks"] = peaks(is_ours)
    set_spill_limit(2**36)
    call("may spill")
    set_spill_limit(0)
    if job.__name__ in RECORDED:
        with tempfile.TemporaryDirectory() as folder, millpond.record(f"{folder}/job.csv"):
            call("recorded")
    result["miscount"] = miscount()
    if job.__name__ in LIVE:
        leave_only(1.02 * LIVE[job.__name__] + 64 * MIB)
        try:
            call("tight")
        except (torch.OutOfMemoryError, MemoryError):
            result["tight"] = float("inf")
    return result
