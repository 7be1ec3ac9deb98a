"""Ordering streams when a library's array is read through the CUDA array interface."""

import inspect
from typing import Any

from .. import _native
from .adapter import Adapter
from .monkeypatch import replace
from .registry import readers


def lend_to_others(source: Adapter, device: int, address: int, writer: int) -> None:
    """The CUDA array interface names no consumer, so every other library's stream is ordered."""
    sender, names_stream = source.number, source.interface_names_stream
    consumer = _native.NO_STREAM
    for adapter in readers():
        if adapter is not source:
            consumer = adapter.current_handle(device)
            _native.lend_by_interface(device, address, writer, consumer, sender, names_stream)
    if consumer == _native.NO_STREAM:
        _native.lend_by_interface(device, address, writer, consumer, sender, names_stream)


def order_interface(kind: type, source: Adapter) -> None:
    """Make reading the CUDA array interface of this type a hand-over."""
    stock = inspect.getattr_static(kind, "__cuda_array_interface__")
    describe = stock.__get__

    def cuda_array_interface(array: Any) -> Any:
        interface = describe(array)
        address = interface["data"][0]
        if address and (device := _native.pool_of(address)) is not None:
            for writer in source.writers(device):
                lend_to_others(source, device, address, writer)
        return interface

    replace(kind, "__cuda_array_interface__", property(cuda_array_interface, doc=stock.__doc__))
