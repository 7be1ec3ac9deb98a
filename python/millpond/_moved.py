"""Keeps the module paths of release 0.1.0 importable, for programs and for pickles."""

import functools
import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

# Each old module, and those that now hold what it held.
_MOVED = {
    "adapters": "libraries interop.registry",
    "adapters.base": "interop.adapter",
    "adapters.cuda_core": "libraries.cuda_core.adapter",
    "adapters.cupy": "libraries.cupy.adapter",
    "adapters.cupy_allocator": "libraries.cupy.allocator",
    "adapters.cupy_patches": "libraries.cupy.patches",
    "adapters.jax": "libraries.jax",
    "adapters.numba": "libraries.numba.adapter",
    "adapters.numpy": "libraries.numpy",
    "adapters.patching": (
        "interop.monkeypatch interop.versions interop.cuda_array_interface interop.stream_tracking"
    ),
    "adapters.rmm": "libraries.rmm.adapter",
    "adapters.torch": "libraries.torch.adapter",
    "adapters.torch_allocator": "libraries.torch.allocator",
    "adapters.torch_patches": "libraries.torch.patches",
    "adapters.torch_sharing": "libraries.torch.sharing",
    "adapters.torch_shim": "libraries.torch.shim_build",
    "adapters.triton": "libraries.triton",
    "array": "arrays.array",
    "descriptions": "arrays.byte_layout",
    "devices": "base.devices",
    "dtypes": "base.dtypes",
    "exchange": "arrays.exchange",
    "guards": "streams.keepalive",
    "import_hook": "base.import_hook",
    "inspecting": "memory.reports",
    "installation": "startup.installation",
    "launch": "startup.run_options",
    "ordering": "streams.current streams.operations",
    "pool": "memory.controls",
    "sizes": "base.sizes",
    "stream": "base.stream",
    "uses": "arrays.record_stream",
}
_HOMES = {f"millpond.{old}": new.split() for old, new in _MOVED.items()}


def submodule(package: str, name: str) -> ModuleType:
    """For a package's `__getattr__`."""
    if f"{package}.{name}" not in _HOMES:
        raise AttributeError(f"module {package!r} has no attribute {name!r}")
    return importlib.import_module(f"{package}.{name}")


class _Importer:
    """A module that moved whole is the new one itself. One that was split has its parts' names."""

    def find_spec(self, name: str, _path: object, _target: object = None) -> ModuleSpec | None:
        if name not in _HOMES:
            return None
        is_package = any(old.startswith(f"{name}.") for old in _HOMES)
        return ModuleSpec(name, self, is_package=is_package)  # type: ignore[arg-type]

    def create_module(self, _spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        homes = [importlib.import_module(f"millpond.{new}") for new in _HOMES[module.__name__]]
        names = vars(module)
        names["__getattr__"] = functools.partial(submodule, module.__name__)
        for home in homes:
            for name, value in vars(home).items():
                if not name.startswith("__") and not isinstance(value, ModuleType):
                    names[name] = value
        if len(homes) == 1:  # Filled all the same, since another thread may be waiting for it.
            sys.modules[module.__name__] = homes[0]


sys.meta_path.append(_Importer())
