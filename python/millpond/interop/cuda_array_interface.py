"""Ordering streams when a library's array is read through the CUDA array interface."""

import inspect
from typing import Any

from .. import _native
from .._native import NO_STREAM, hand_over_by_interface
from .adapter import Adapter
from .monkeypatch import replace
from .registry import readers


def hand_over_to_others(source: Adapter, device: int, address: int, writer: int) -> None:
    """The CUDA array interface names no consumer, so every other library's stream is ordered."""
    sender = source.number if source.reports_handles else 0
    names_stream = source.interface_names_stream
    consumer = NO_STREAM
    for reader in readers():
        if reader is not source:
            consumer = reader.current_handle(device)
            hand_over_by_interface(
                device, address, writer, consumer, sender, reader.number, names_stream
            )
    if consumer == NO_STREAM:
        hand_over_by_interface(device, address, writer, consumer, sender, 0, names_stream)


def order_interface(kind: type, source: Adapter) -> None:
    """Make reading the CUDA array interface of this type a hand-over."""
    stock = inspect.getattr_static(kind, "__cuda_array_interface__")
    describe = stock.__get__

    def cuda_array_interface(array: Any) -> Any:
        interface = describe(array)
        address = interface["data"][0]
        if address and (device := _native.pool_of(address)) is not None:
            for writer in source.writers(device):
                hand_over_to_others(source, device, address, writer)
        return interface

    replace(kind, "__cuda_array_interface__", property(cuda_array_interface, doc=stock.__doc__))
