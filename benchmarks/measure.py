"""One part of the benchmark under one allocator: measure.py PART ALLOCATOR LATENCY_LIBRARY.

It imports what it needs, says so, and leaves the GPU alone until it reads a line.
"""

import ctypes
import gc
import json
import sys
import time
import timeit
from collections.abc import Callable
from typing import Any

import cupy
import sending
import torch
import workloads

import millpond

WARM_CALLS = 2
LATENCY_CASES = {
    "1 live block": (1, 1, False),
    "2,000 live blocks": (1, 2000, False),
    "4 KiB with `record_stream`": (1, 1, True),
    "8 threads, own streams, 250 live each": (8, 250, False),
}


def timed(job: Callable[[], float]) -> tuple[float, float]:
    gc.collect()
    start = time.perf_counter()
    checksum = job()
    torch.cuda.synchronize()
    return time.perf_counter() - start, checksum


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


def measure_job(name: str, is_ours: bool) -> dict[str, Any]:
    job = workloads.WORKLOADS[name]
    cold, checksum = timed(job)
    result = {"cold": cold, "checksum": checksum, "first": peaks(is_ours)}
    warm = [timed(job) for _ in range(WARM_CALLS)]
    result["warm"] = min(seconds for seconds, _ in warm)
    result["warm_checksums"] = [checksum for _, checksum in warm]
    result["all"] = peaks(is_ours)
    if is_ours:
        stats = millpond.stats()
        result["costs"] = [stats.pages_mapped, stats.device_waits, stats.host_waits]
        result["miscount"] = miscount()
    return result


def measure_latency(library: str, through_abi: bool) -> dict[str, float]:
    torch.cuda.init()
    latency = ctypes.CDLL(library).latency
    latency.restype = ctypes.c_double
    result = {}
    for name, case in LATENCY_CASES.items():
        result[name] = latency(through_abi, *case)
        torch.cuda.empty_cache()
    return result


def measure_exchange(is_ours: bool) -> dict[str, float]:
    tensor, array = torch.ones(1024, device="cuda"), cupy.ones(1024, "float32")
    calls = ["cupy.from_dlpack(tensor)", "torch.from_dlpack(array)", "cupy.asarray(tensor)"]
    calls += ["torch.as_tensor(array, device='cuda')", "cupy.empty(1024)"]
    if is_ours:
        calls += ["millpond.convert(tensor, 'cupy')", "millpond.convert(array, 'torch')"]
    names = {**globals(), "tensor": tensor, "array": array}
    result = {}
    for label, stream in (
        ("one", cupy.cuda.Stream.null),
        ("two", cupy.cuda.Stream(non_blocking=True)),
    ):
        with stream:
            for call in calls:
                times = timeit.repeat(call, number=500, repeat=25, globals=names)
                result[f"{label} {call}"] = min(times) / 500 * 1e6
    return result


def main(part: str, allocator: str, latency_library: str) -> None:
    is_ours = allocator.startswith("millpond")
    if is_ours:
        millpond.install()
    if part in workloads.WORKLOADS:
        import torchvision.models  # noqa: F401
        from transformers import AutoModelForCausalLM, GPT2Model, LlamaModel  # noqa: F401
    if part == "jax":
        import jax_training
    print("ready", flush=True)
    if not sys.stdin.readline():
        return
    if part == "latency":
        result = measure_latency(latency_library, allocator == "millpond C ABI")
    elif part == "jax":
        result = jax_training.measure()
    elif part == "sending":
        routes = ["torch.multiprocessing", *(["share"] if is_ours else [])]
        result = {route: sending.microseconds_per_tensor(is_ours, route) for route in routes}
    elif part == "exchange":
        result = measure_exchange(is_ours)
    else:
        result = measure_job(part, is_ours)
    machine = (
        f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}, CuPy {cupy.__version__}"
    )
    print(json.dumps({"machine": machine, "result": result}))


if __name__ == "__main__":
    main(*sys.argv[1:])
