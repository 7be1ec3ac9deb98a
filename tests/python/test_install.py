import importlib.util
import sys

import pytest

import millpond
from millpond.libraries.torch import shim_build
from support import program, python

needs_cuda_torch = pytest.mark.skipif(not shim_build.has_cuda(), reason="needs PyTorch for CUDA")
needs_cupy = pytest.mark.skipif(not importlib.util.find_spec("cupy"), reason="needs CuPy")


def test_importing_and_installing_start_nothing():
    program("""
        import sys, millpond
        millpond.install(limit="1GiB")
        assert not {"torch", "cupy", "numpy", "jax"} & set(sys.modules)
        assert "libcuda" not in open("/proc/self/maps").read()
        assert millpond.stats("cpu").limit == 2**30
    """)


@needs_cuda_torch
@needs_cupy
@pytest.mark.parametrize("steps", ["{libraries}; {install}", "{install}; {libraries}; {install}"])
def test_libraries_are_covered_in_either_order(steps):
    program(f"""
        import millpond
        {steps.format(libraries="import cupy, torch", install="millpond.install()")}
        assert torch.cuda.get_allocator_backend() == "millpond"
        assert "nanobind" in repr(type(cupy.cuda.get_allocator().__func__))
        assert type(torch.__spec__.loader).__name__ == "SourceFileLoader"
        assert not hasattr(torch.Tensor.__dlpack__.__wrapped__, "__wrapped__")
        assert not millpond._native.has_started_driver() and not torch.cuda.is_initialized()
    """)


@needs_cuda_torch
@pytest.mark.parametrize(("setting", "libraries"), [("off", None), ("", [])])
def test_a_library_can_be_left_alone(setting, libraries):
    source = f"""
        import millpond, torch
        millpond.install(libraries={libraries})
        assert torch.cuda.get_allocator_backend() == "native"
    """
    program(source, MILLPOND=setting)


INSTALLED = {
    "jax": "hasattr(jax._src.xla_bridge.backends, '__wrapped__')",
    "numba.cuda": "numba.cuda.cudadrv.driver._memory_manager.__module__.startswith('millpond')",
    "cuda.core": "cuda.core.Device.memory_resource.fget.__module__.startswith('millpond')",
    "rmm": "type(rmm.mr.get_per_device_resource(3)) is rmm.mr.CallbackMemoryResource",
    "triton": "triton.runtime._allocation._allocator.get().__module__.startswith('millpond')",
}


@pytest.mark.parametrize("is_imported_first", [True, False])
@pytest.mark.parametrize("module", INSTALLED)
def test_the_other_libraries_are_covered_in_either_order(module, is_imported_first):
    pytest.importorskip(module)
    steps = [f"import {module}", "import millpond; millpond.install()"]
    source = "; ".join(steps if is_imported_first else reversed(steps))
    check = f"assert {INSTALLED[module]} and not millpond._native.has_started_driver()"
    assert "millpond" not in program(f"{source}; {check}").stderr


@pytest.mark.parametrize("is_imported_first", [True, False])
def test_a_library_that_is_too_old_is_left_alone(tmp_path, is_imported_first):
    (tmp_path / "triton.py").write_text("__version__ = '2.1.0'")
    steps = ["import triton", "import millpond; millpond.install(); millpond.install()"]
    source = "; ".join(steps if is_imported_first else reversed(steps))
    said = program(source, cwd=tmp_path).stderr
    assert said.count("leaves triton alone: triton 2.1.0 is too old: upgrade to 3.5") == 1


def test_a_library_that_is_too_old_cannot_be_asked_for_by_name(tmp_path):
    (tmp_path / "triton.py").write_text("__version__ = '2.1.0'")
    source = "import triton, millpond; millpond.install('triton')"
    assert "triton 2.1.0 is too old" in program(source, status=1, cwd=tmp_path).stderr


@needs_cuda_torch
@pytest.mark.parametrize(
    ("change", "backend", "text"),
    [
        ("del torch.cuda.get_stream_from_external", "millpond", ""),
        ("torch.__version__ = '2.6.0'", "native", "torch 2.6.0 is too old"),
        ("del torch.cuda.ExternalStream", "native", "it is not as millpond expects"),
    ],
)
def test_an_unexpected_pytorch_imports_and_is_never_half_installed(change, backend, text):
    said = program(f"""
        import sys, millpond
        from millpond.base import import_hook
        millpond.install()
        install, before = import_hook._waiting["torch"], []
        def state(torch):
            interface = vars(torch.Tensor)["__cuda_array_interface__"]
            return [torch.Tensor.__dlpack__, torch.to_dlpack, torch._C._from_dlpack, interface]
        def change_and_install():
            torch = sys.modules["torch"]
            {change}
            before.extend(state(torch))
            install()
        import_hook.after_import("torch", change_and_install)
        import torch
        assert torch.cuda.get_allocator_backend() == {backend!r}
        assert (state(torch) == before) == {backend == "native"}
        assert millpond.convert(torch.ones(3), "numpy").sum() == 3
    """).stderr
    assert f"leaves torch alone: {text}" in said if text else "leaves" not in said


def test_unknown_names_are_refused():
    with pytest.raises(ValueError, match="cannot install 'tensorflow'"):
        millpond.install(libraries=["tensorflow"])
    result = program("import millpond; millpond.install()", status=1, MILLPOND="limt=1GiB")
    assert "unknown setting 'limt=1GiB'" in result.stderr


def test_a_missing_library_is_skipped_unless_it_is_named():
    program("""
        import sys, pytest, millpond
        sys.modules["cupy"] = None
        with pytest.raises(millpond.InstallError, match="cupy was asked for by name"):
            millpond.install(libraries="cupy")
        millpond.install()
    """)


@needs_cuda_torch
@needs_cupy
def test_a_refused_install_changes_nothing():
    program("""
        import cupy, millpond, pytest, torch
        cupy.cuda.set_allocator(None)
        state = lambda: cupy.cuda.get_allocator(), lambda: torch.Tensor.__dlpack__
        before = [part() for part in state]
        with pytest.raises(millpond.InstallError, match="another allocator"):
            millpond.install(limit=1 << 30)
        assert [part() for part in state] == before
        assert torch.cuda.get_allocator_backend() == "native"
        assert millpond.stats("cpu").limit is None
    """)


@needs_cuda_torch
@pytest.mark.parametrize(
    ("cause", "text"),
    [
        ("shim_build.KNOWN_MINORS = ()", "does not know the allocator interface"),
        ("shim_build.find = lambda package: None", "no C++ compiler"),
    ],
)
def test_without_a_shim_the_pluggable_allocator_serves_with_one_warning(cause, text, tmp_path):
    source = f"""
        import millpond, torch
        from millpond.libraries.torch import shim_build
        {cause}
        millpond.install(); millpond.install()
        assert torch.cuda.get_allocator_backend() == "pluggable"
    """
    warning = program(source, CXX="no-such-compiler", XDG_CACHE_HOME=str(tmp_path)).stderr
    assert warning.count("these are lost") == 1
    assert text in warning


@needs_cuda_torch
def test_eight_ranks_build_the_shim_once(tmp_path):
    compiler = tmp_path / "compiler.py"
    compiler.write_text(
        "import pathlib, sys, time\n"
        "output = pathlib.Path(sys.argv[sys.argv.index('-o') + 1])\n"
        "output.write_text('half'); time.sleep(0.5); output.write_text('whole')\n"
    )
    rank = (
        "from pathlib import Path; from millpond.libraries.torch import shim_build as shim;"
        f"package = Path({millpond.cmake_prefix()!r});"
        f"print(shim.build(package, package, Path({str(tmp_path)!r})).read_text())"
    )
    launcher = (
        "import subprocess, sys;"
        f"ranks = [subprocess.Popen([sys.executable, '-c', {rank!r}]) for _ in range(8)];"
        "[rank.wait() for rank in ranks]"
    )
    result = python("-c", launcher, CXX=f"{sys.executable} {compiler}")
    assert result.stdout.count("whole") == 8
    assert result.stderr.count("building the allocator") == 1
