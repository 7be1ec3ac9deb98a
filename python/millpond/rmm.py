"""The pool as a memory resource of RMM."""

from .libraries.rmm.resource import memory_resource

__all__ = ["memory_resource"]
