"""What release 0.1.0 could import still imports from there.

Each line of python_modules.txt is a module of that release, and the public names that it defined.
"""

import importlib
import pickle
import sys

import pytest

import millpond
from support import PROJECT, program

LINES = (PROJECT / "tests/python/data/python_modules.txt").read_text().splitlines()
RELEASED = {module: names for module, *names in map(str.split, LINES)}
NEEDS = {"cuda_core": "cuda.core", "numba": "numba.cuda", "dask": "distributed"}
NEEDS |= {name: name for name in ("torch", "cupy", "jax", "numpy", "rmm", "triton")}


@pytest.mark.parametrize("path", RELEASED)
def test_a_released_module_has_its_names(path):
    for prefix, library in NEEDS.items():
        if path.rpartition(".")[2].startswith(prefix):
            pytest.importorskip(library)
    module = importlib.import_module(path)
    for name in RELEASED[path]:
        thing = getattr(module, name)
        if getattr(thing, "__name__", None) == name:
            assert thing is getattr(sys.modules[thing.__module__], name)
        if name in millpond.__all__ and path != "millpond.adapters":  # It has its own `install`.
            assert thing is getattr(millpond, name)


def test_old_paths_are_attributes_and_import_no_framework():
    program(f"""
        import millpond, sys
        assert "millpond.ordering" not in sys.modules
        assert millpond.ordering.sleep is millpond.sleep
        assert millpond.ordering.use_stream is millpond.use_stream
        assert millpond.adapters.base.Adapter is millpond.interop.adapter.Adapter
        assert millpond.adapters.patching.wraps is millpond.interop.monkeypatch.wraps
        from millpond.adapters import torch_shim
        from millpond.libraries.torch import shim_build
        assert torch_shim is shim_build and shim_build.__spec__.name == shim_build.__name__
        assert not sys.modules.keys() & {set(NEEDS.values())}
    """)


def test_a_path_that_never_was_is_refused():
    assert not hasattr(millpond, "nothing")
    assert not hasattr(millpond.adapters, "nothing")
    with pytest.raises(ModuleNotFoundError, match=r"millpond\.adapters\.nothing"):
        importlib.import_module("millpond.adapters.nothing")


@pytest.mark.parametrize(
    ("module", "name", "thing"),
    [
        ("installation", "install", millpond.install),
        ("installation", "_install", millpond.startup.installation._install),
        ("pool", "Stats", millpond.Stats),
        ("sharing", "Handle", millpond.Handle),
        ("stream", "CPUStream", millpond.CPUStream),
    ],
)
def test_a_released_pickle_loads(module, name, thing):
    assert pickle.loads(f"cmillpond.{module}\n{name}\n.".encode()) is thing
