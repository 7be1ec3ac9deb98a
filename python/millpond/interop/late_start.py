"""What adapters share for a library that has used the GPU before `install()`."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class LateStart:
    notice: str
    """Whole sentences, on what stays outside the pool."""
    gpus: list[int]
    """Those that the library has used."""
