"""Measures under one allocator: measure.py ALLOCATOR LIBRARY.

It imports what the jobs need, and says so. For each part that it then reads, a fork with a CUDA
context of its own prints one line.
"""

import ctypes
import json
import multiprocessing
import os
import sys
import timeit
import warnings
from typing import Any

import cliffs
import cupy
import jobs
import scaling
import sending
import torch
import workloads

import millpond

LATENCY_CASES = {
    "1 live block": (1, 1, False, False),
    "2,000 live blocks": (1, 2000, False, False),
    "4 KiB with `record_stream`": (1, 1, True, False),
    "A named stream": (1, 1, False, True),
    "8 threads, own streams, 250 live each": (8, 250, False, False),
    "8 threads, named streams, 250 live each": (8, 250, False, True),
}


def measure_latency(library: str) -> dict[str, Any]:
    torch.cuda.init()
    latency = ctypes.CDLL(library).latency
    latency.restype = ctypes.c_double
    result = {}
    for name, case in LATENCY_CASES.items():
        time = latency(*case)
        held, live = torch.cuda.max_memory_reserved(), torch.cuda.max_memory_allocated()
        result[name] = {"time": time, "held / live": held / live}
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    return result


def measure_borrowed(library: str, is_ours: bool) -> dict[str, float]:
    stream = cupy.cuda.runtime.streamCreateWithFlags(cupy.cuda.runtime.streamNonBlocking)
    step_time = ctypes.CDLL(library).borrowed_step_time
    step_time.restype = ctypes.c_double
    routes = {"cuMemAllocAsync": False} | ({"millpond": True} if is_ours else {})
    return {name: step_time(ctypes.c_void_p(stream), route) for name, route in routes.items()}


def measure_exchange(is_ours: bool) -> dict[str, float]:
    tensor, array = torch.ones(1024, device="cuda"), cupy.ones(1024, "float32")
    calls = ["cupy.from_dlpack(tensor)", "torch.from_dlpack(array)", "cupy.asarray(tensor)"]
    calls += ["torch.as_tensor(array, device='cuda')", "cupy.empty(1024)"]
    if is_ours:
        calls += ["millpond.convert(tensor, 'cupy')", "millpond.convert(array, 'torch')"]
    names = {"cupy": cupy, "torch": torch, "millpond": millpond, "tensor": tensor, "array": array}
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


def measure(part: str, is_ours: bool, library: str) -> Any:
    match part:
        case "latency":
            return measure_latency(library)
        case "borrowed":
            return measure_borrowed(library, is_ours)
        case "scaling":
            return scaling.step_times(library, device=0, largest=2**20)
        case "exchange":
            return measure_exchange(is_ours)
        case "sending":
            routes = ["torch.multiprocessing", *(["share"] if is_ours else [])]
            return {route: sending.microseconds_per_tensor(is_ours, route) for route in routes}
        case "jax":
            import jax_training

            return jax_training.measure()
    if part in cliffs.CASES:
        result = cliffs.CASES[part]()
        for worker in multiprocessing.active_children():
            worker.kill()
            worker.join()
        return result
    return jobs.measure(workloads.WORKLOADS[part], is_ours)


def machine() -> str:
    return f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}, CuPy {cupy.__version__}"


def main(allocator: str, library: str) -> None:
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # What the libraries print is no answer.
    is_ours = allocator == "millpond"
    sys.modules["torchao"] = None  # Its import starts CUDA, and transformers would import it.
    import torchvision.models  # noqa: F401
    from transformers import AutoModelForCausalLM, GPT2Model, LlamaModel  # noqa: F401

    warnings.filterwarnings("ignore", ".*use of fork")  # The threads are NumPy's, and idle.
    print("ready", file=answers, flush=True)
    for line in sys.stdin:
        if os.fork() == 0:
            result = measure(line.strip(), is_ours, library)
            json.dump({"machine": machine(), "result": result}, answers)
            answers.flush()
            os._exit(0)
        if os.wait()[1] != 0:
            sys.exit(1)
        print(file=answers, flush=True)  # The next process must not meet this one's memory.


if __name__ == "__main__":
    main(*sys.argv[1:])
