"""The oldest release of each library that the manual claims, on the simulated driver.

Each wheel goes in front of the environment's own release. Needs a package index.
"""

import os
import shutil
import subprocess
import sys

import pytest

from support import MIB
from support.machines import Machine

pytestmark = pytest.mark.timeout(1200)

CUPY = """
    import cupy
    pool, sizes = cupy.get_default_memory_pool(), []
    class Sizes(cupy.cuda.MemoryHook):
        def free_postprocess(self, mem_size, **details): sizes.append(mem_size)
    pool.set_limit(2 * MIB)
    with Sizes():
        cupy.empty(MIB, "uint8")
    block = cupy.empty(MIB, "uint8")
    assert block.__cuda_array_interface__["data"][0] == block.data.ptr
    pytest.raises(cupy.cuda.memory.OutOfMemoryError, cupy.empty, 2 * MIB, "uint8")
    assert sizes == [MIB] and pool.used_bytes() == MIB
    version = cupy.__version__
"""
NUMBA = """
    import numba_cuda
    from numba import cuda
    assert cuda.__file__.startswith(numba_cuda.__path__[0])
    cuda.device_array(8)
    block = cuda.device_array(MIB, "uint8", stream=cuda.stream())
    assert millpond.asarray(block).shape == (MIB,)
    version = numba_cuda.__version__
"""
CUDA_CORE = """
    from cuda import core
    device = core.Device(0); device.set_current()
    device.memory_resource.peer_accessible_by = [1]
    device.allocate(8, stream=device.default_stream).close()
    block = device.allocate(MIB, stream=device.default_stream)
    assert simulated_gpus.can_write(1, int(block.handle)) or core.__version__ < "1.2"
    version = core.__version__
"""
RMM = """
    import rmm
    resource = rmm.mr.get_per_device_resource(0)
    if type(resource) is not rmm.mr.CudaMemoryResource:  # That one needs the real driver.
        resource.deallocate(resource.allocate(8), 8)
        block = resource.allocate(MIB)
    version = rmm.__version__
"""
JAX = """
    import jax, jax.numpy as jnp
    array = millpond.convert(millpond.asarray(jnp.arange(64.0)), "jax")
    assert float(array.sum()) == 2016 and jax.devices()[0].memory_stats() is None
    import numpy
    pytest.raises(BufferError, millpond.convert, numpy.zeros(64, "float32")[1:], "jax")
    assert hasattr(jax._src.xla_bridge.backends, "__wrapped__")
    version = jax.__version__
"""
TRITON = """
    import triton
    block = triton.runtime._allocation._allocator.get()(MIB, 128, None)
    version = triton.__version__
"""


@pytest.fixture
def run(tmp_path):
    """Gives the program's version, the bytes that it has in the pool, and the warnings about it."""

    def run(library, wheels, source):
        install = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--no-compile"]
        subprocess.run([*install, "--target", tmp_path / "site", *wheels.split()], check=True)
        path = os.pathsep.join(filter(None, [str(tmp_path / "site"), os.getenv("PYTHONPATH")]))
        ending = "    print(version, millpond.stats('cuda').live_bytes)"
        result = Machine(is_simulated=True).run(source + ending, PYTHONPATH=path)
        version, live = result.stdout.split()
        return version, int(live), result.stderr.count(f"millpond leaves {library} ")

    yield run
    shutil.rmtree(tmp_path / "site", ignore_errors=True)


NUMBA_WHEELS = "numba-cuda==0.22.2 numba==0.60.0 llvmlite==0.43.0 cuda-core==0.3.2 numpy==2.0.2"
RMM_WHEELS = "rmm-cu13=={0} librmm-cu13=={0} rapids-logger=={1}.*"


@pytest.mark.parametrize(
    ("library", "wheels", "source", "version", "live"),
    [
        ("cupy", "cupy-cuda12x==13.4.0 fastrlock", CUPY, "13.4.0", MIB),
        ("cupy", "cupy-cuda13x==14.0.0", CUPY, "14.0.0", MIB),
        ("numba", NUMBA_WHEELS, NUMBA, "0.22.2", MIB),
        ("cuda.core", "cuda-core==1.2.0", CUDA_CORE, "1.2.0", MIB),
        ("rmm", RMM_WHEELS.format("25.12.0", "0.2"), RMM, "25.12.00", MIB),
        ("jax", "jax==0.7.0 jaxlib==0.7.0", JAX, "0.7.0", 0),
        ("triton", "triton==3.5.0", TRITON, "3.5.0", MIB),
    ],
    ids=["cupy 13", "cupy 14", "numba", "cuda.core", "rmm", "jax", "triton"],
)
def test_the_oldest_release_works(run, library, wheels, source, version, live):
    assert run(library, wheels, source) == (version, live, 0)


@pytest.mark.parametrize(
    ("library", "wheels", "source", "version"),
    [
        ("cuda.core", "cuda-core==1.1.1", CUDA_CORE, "1.1.1"),
        ("rmm", RMM_WHEELS.format("25.10.0", "0.1"), RMM, "25.10.00"),
    ],
    ids=["cuda.core", "rmm"],
)
def test_an_older_one_is_left_alone_and_works(run, library, wheels, source, version):
    assert run(library, wheels, source) == (version, 0, 1)
