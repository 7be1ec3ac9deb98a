"""The same few things, done in each library. Importing this needs all four, and a GPU."""

import functools
import warnings

import cupy
import jax
import numpy
import torch

import millpond

numpy.row_stack = numpy.vstack  # Numba still uses it to compile kernels.
from numba import cuda  # noqa: E402

warnings.filterwarnings("ignore", "Grid size")
BUSY = 0.05


class Torch:
    def __init__(self):
        self.stream = torch.cuda.Stream()

    def scope(self):
        return torch.cuda.stream(self.stream)

    def full(self, count, value):
        return torch.full((count,), float(value), device="cuda")

    def slow_copy(self, array):
        millpond.sleep(BUSY, self.stream)
        return array + 0

    def take(self, array):
        if hasattr(array, "__dlpack__"):
            return torch.from_dlpack(array)
        return torch.as_tensor(array, device="cuda")


class CuPy(Torch):
    def __init__(self):
        self.stream = cupy.cuda.Stream(non_blocking=True)

    def scope(self):
        return self.stream

    def full(self, count, value):
        return cupy.full(count, value, "float32")

    def take(self, array):
        return cupy.asarray(array)


@jax.jit
def _jax_slow_copy(array, matrix):
    spun = jax.lax.fori_loop(0, 20, lambda _, product: product @ matrix, matrix, unroll=True)
    return array * spun[0, 0]


class Jax:
    @functools.cached_property
    def identity(self):
        return jax.numpy.eye(4096)

    def scope(self):
        return warnings.catch_warnings()

    def full(self, count, value):
        return jax.numpy.full(count, value, "float32")

    def slow_copy(self, array):
        return _jax_slow_copy(array, self.identity)

    def take(self, array):
        return (
            jax.numpy.from_dlpack(array)
            if hasattr(array, "__dlpack__")
            else jax.numpy.asarray(array)
        )


@cuda.jit
def _fill(target, value):
    for index in range(cuda.grid(1), target.size, cuda.gridsize(1)):
        target[index] = value


@cuda.jit
def _copy(target, source):
    for index in range(cuda.grid(1), target.size, cuda.gridsize(1)):
        target[index] = source[index]


class Numba(Jax):
    def __init__(self):
        self.stream = cuda.stream()

    def full(self, count, value):
        array = cuda.device_array(count, "float32")
        _fill[1024, 256, self.stream](array, float(value))
        return array

    def slow_copy(self, array):
        copy = cuda.device_array(array.size, "float32")
        millpond.sleep(BUSY, self.stream)
        _copy[1024, 256, self.stream](copy, array)
        return copy

    def take(self, array):
        return cuda.as_cuda_array(array)


LIBRARIES = {"torch": Torch, "cupy": CuPy, "jax": Jax, "numba": Numba}
