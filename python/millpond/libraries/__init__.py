"""One folder or file for each library. None is loaded before its library is."""

import importlib

from ..interop import registry
from ..interop.adapter import Adapter

MODULES = {
    "torch": "torch",
    "cupy": "cupy",
    "jax": "jax",
    "numba": "numba.cuda",
    "cuda.core": "cuda.core",
    "rmm": "rmm",
    "triton": "triton",
    "numpy": "numpy",
}
"""Each library's name, and the module whose import brings it in."""
INSTALLABLE = tuple(name for name in MODULES if name != "numpy")
PARTNERS = ("torch", "cupy", "numpy", "jax", "numba")
"""The libraries that `convert` can give an array to."""
_WITH_STREAMS = ("torch", "cupy")
"""Those with a current stream. If they disagree on it, the earlier one wins."""
_ARRAY_PACKAGES = {
    "torch": "torch",
    "cupy": "cupy",
    "numpy": "numpy",
    "jax": "jax",
    "jaxlib": "jax",
}
"""The packages that define array types, and their libraries."""


def _load(name: str) -> Adapter:
    importlib.import_module(MODULES[name])  # First, since its import hook asks for this too.
    module = importlib.import_module(f"{__name__}.{name.replace('.', '_')}")
    if hasattr(module, "__path__"):
        module = importlib.import_module(f"{module.__name__}.adapter")
    adapter: Adapter = module.ADAPTER
    return adapter


registry.declare(_load, PARTNERS, _WITH_STREAMS, _ARRAY_PACKAGES)
