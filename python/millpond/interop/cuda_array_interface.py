"""Ordering streams when a library's array is read through the CUDA array interface."""

import inspect
from collections.abc import Callable
from typing import Any

from .. import _native
from .adapter import Adapter
from .monkeypatch import replace
from .registry import readers


def hand_over_to_others(source: Adapter) -> Callable[[int, int, int], None]:
    """Its arguments are the device, the array's address, and the stream that has written it."""
    return _native.interface_hand_over(source, readers)


def replace_interface(kind: type, getter: Callable[[Any], Any]) -> None:
    """`getter` makes a hand-over, so it runs only once for the two reads of a consumer."""
    doc = inspect.getattr_static(kind, "__cuda_array_interface__").__doc__
    replace(kind, "__cuda_array_interface__", property(_native.read_once(getter), doc=doc))


def order_interface(kind: type, source: Adapter) -> None:
    """Make reading the CUDA array interface of this type a hand-over."""
    stock = inspect.getattr_static(kind, "__cuda_array_interface__")
    describe, hand_over = stock.__get__, hand_over_to_others(source)

    def cuda_array_interface(array: Any) -> Any:
        interface = describe(array)
        address = interface["data"][0]
        if address and (device := _native.pool_of(address)) is not None:
            for writer in source.writers(device):
                hand_over(device, address, writer)
        return interface

    replace_interface(kind, cuda_array_interface)
