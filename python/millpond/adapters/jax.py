"""JAX as a partner in exchanges."""

from typing import Any

import jax

from .. import _native
from .base import Adapter


class _Jax(Adapter):
    name = "jax"
    array_types = (object,)  # The concrete type is private, and only JAX's own types get here.
    is_immutable = True

    def from_array(self, array: Any) -> Any:
        if jax.dtypes.canonicalize_dtype(array.dtype).name != array.dtype:
            raise BufferError("it would be narrowed, unless jax_enable_x64 is set")
        if array.readonly:  # JAX takes only the old capsule, which has no place for the mark.
            array._lend(_native.LEGACY)
            array = type(array)(array._alias(array.__dlpack_device__(), False))
        return jax.dlpack.from_dlpack(array, copy=False)


ADAPTER = _Jax()
