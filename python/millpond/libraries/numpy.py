"""NumPy as a partner in exchanges."""

from typing import Any

import numpy

from ..interop.adapter import Adapter


class _NumPy(Adapter):
    name = "numpy"
    array_types = (numpy.ndarray,)
    takes_gpu_memory = False

    def from_array(self, array: Any) -> Any:
        return numpy.asarray(memoryview(array))

    def export(self, array: Any) -> None:
        if type(array) is not numpy.ndarray and numpy.ma.is_masked(array):
            raise BufferError("an array with a mask cannot be represented: use array.filled()")

    def owner_of(self, array: Any) -> object:
        while isinstance(array.base, numpy.ndarray):
            array = array.base
        return array


ADAPTER = _NumPy()
