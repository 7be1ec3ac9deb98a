"""Many small calls on the paths that PyTorch's own tensors do not take."""

import ctypes
import subprocess
import tempfile

import cupy
import torch

from .tools import KIB, Figures, case, figures, held_by_both, warm_ms

_PAIRS = """
int pairs(int (*take)(void**, unsigned long, void*), int (*give)(void*, void*), void* stream,
          int count) {
    int faults = 0;
    for (int i = 0; i < count; ++i) {
        void* block = 0;
        faults |= take(&block, 4096ul << i % 8, stream);
        faults |= give(block, stream);
    }
    return faults;
}"""


@case
def extension_with_malloc_async() -> Figures:
    """An extension that links CUDA's shared runtime, as PyTorch's extensions do."""
    with tempfile.TemporaryDirectory() as folder:
        command = ["cc", "-O2", "-shared", "-fPIC", "-xc", "-", "-o", f"{folder}/pairs.so"]
        subprocess.run(command, input=_PAIRS, text=True, check=True)
        pairs = ctypes.CDLL(f"{folder}/pairs.so").pairs
    runtime = ctypes.CDLL(f"libcudart.so.{torch.version.cuda.partition('.')[0]}")
    stream = ctypes.c_void_p(torch.cuda.Stream().cuda_stream)

    def steps(count: int) -> None:
        assert pairs(runtime.cudaMallocAsync, runtime.cudaFreeAsync, stream, count) == 0

    return figures(warm_ms(steps, 60_000))


@case
def per_thread_stream() -> Figures:
    """CuPy makes and drops small arrays on it."""

    def steps(count: int) -> None:
        with cupy.cuda.Stream.ptds:
            for _ in range(count):
                cupy.zeros(64 * KIB, "uint8")

    return figures(warm_ms(steps, 20_000), held_by_both())
