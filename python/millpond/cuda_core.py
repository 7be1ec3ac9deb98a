"""The pool as a memory resource of cuda.core."""

from .libraries.cuda_core.resource import MemoryResource

__all__ = ["MemoryResource"]
