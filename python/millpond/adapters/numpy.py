"""NumPy as a partner in exchanges."""

from typing import Any

import numpy

from .base import Adapter


class _NumPy(Adapter):
    name = "numpy"
    array_types = (numpy.ndarray,)
    takes_gpu_memory = False

    def from_array(self, array: Any) -> Any:
        return numpy.asarray(memoryview(array))

    def owner_of(self, array: Any) -> object:
        while isinstance(array.base, numpy.ndarray):
            array = array.base
        return array


ADAPTER = _NumPy()
