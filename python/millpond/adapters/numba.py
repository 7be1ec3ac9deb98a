"""Numba as a partner in exchanges."""

from typing import Any

from .base import Adapter


class _Numba(Adapter):
    name = "numba"
    takes_host_memory = False

    def from_array(self, array: Any) -> Any:
        from numba import cuda

        return cuda.from_cuda_array_interface(array.__cuda_array_interface__, owner=array)


ADAPTER = _Numba()
