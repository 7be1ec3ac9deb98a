"""What adapters share for a library that has used the GPU before `install()`."""

import dataclasses
import gc
from typing import Any


@dataclasses.dataclass(frozen=True)
class LateStart:
    notice: str
    """Whole sentences, on what stays outside the pool."""
    gpus: list[int]
    """Those that the library has used."""


def instances_of(kind: type) -> list[Any]:
    """Finds the streams that were made unseen. `isinstance` would wake lazy proxies."""
    return [thing for thing in gc.get_objects() if issubclass(type(thing), kind)]
