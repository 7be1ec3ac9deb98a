"""Numba's memory manager, deferred frees and resets keep their meaning."""

import pytest

pytest.importorskip("numba.cuda")

START = """
    import warnings
    from numba import cuda
    context = cuda.current_context()
    live = lambda: millpond.stats().by_library["numba"]
"""


def test_defer_cleanup_keeps_memory_until_its_end(machine):
    source = """
    with cuda.defer_cleanup():
        with cuda.defer_cleanup():
            cuda.device_array(MIB, "uint8")
        assert live() == MIB
    assert live() == 0
    cuda.device_array(MIB, "uint8")
    assert live() == 0
    """
    machine.run(START + source, NUMBA_CUDA_MAX_PENDING_DEALLOCS_COUNT="100")


def test_resetting_the_context_frees_numbas_arrays(machine):
    source = """
    array = cuda.device_array(MIB, "uint8")
    view = cuda.device_array(MIB, "uint8")[8:]
    print(len(context.memory_manager.allocations))
    del view
    context.reset()
    print(len(context.memory_manager.allocations))
    assert not pooled or live() == 0
    pytest.raises(ReferenceError, lambda: array.gpu_data.size)
    """
    assert machine.assert_as_on_stock(START + source) == "2\n0\n"


@pytest.mark.parametrize("reset", ["cuda.close()", "cuda.get_current_device().reset()"])
def test_closing_frees_numbas_memory_and_keeps_the_pool_working(machine, reset):
    source = f"""
    other = millpond.empty(MIB, "uint8", device="cuda")
    for _ in range(2):
        array = cuda.device_array(256 * MIB, "uint8")
        {reset}
        assert live() == 0 and millpond.stats().held_bytes < 64 * MIB
    if "simulated_gpus" in globals():
        import ctypes
        assert ctypes.c_int.in_dll(simulated_gpus.driver, "first_gpus_resets").value == 0
    else:
        taken = millpond.convert(other, "numba")
        taken.copy_to_device(__import__("numpy").full(MIB, 7, "uint8"))
        assert taken.copy_to_host().min() == 7
    """
    assert machine.run(START + source).stderr.count("kept the CUDA context") == 1


def test_idle_memory_counts_as_free_and_running_out_is_numbas_error(simulated):
    source = """
    cuda.device_array(512 * MIB, "uint8")
    context.memory_manager.deallocations.clear()
    free, total = context.get_memory_info()
    print(total, free > total - 64 * MIB)
    error = pytest.raises(cuda.cudadrv.driver.CudaAPIError, cuda.device_array, 2 * total, "uint8")
    print(int(error.value.code))
    print(cuda.cudadrv.driver.device_memory_size(devmem=context.memalloc(40)))
    """
    simulated.assert_as_on_stock(START + source)


OWN_MANAGER = """
from numba.cuda.cudadrv import driver
class Own(driver.NumbaCUDAMemoryManager): pass
_numba_memory_manager = Own
"""


@pytest.mark.parametrize("when", ["before", "after", "variable"])
def test_the_programs_own_manager_wins(machine, tmp_path, when):
    (tmp_path / "own.py").write_text(OWN_MANAGER)
    choose = "import own; from numba import cuda; cuda.set_memory_manager(own.Own)"
    source = f"""
        {choose if when == "after" else "from numba import cuda"}
        array = cuda.device_array(8)
        assert type(cuda.current_context().memory_manager).__name__ == "Own"
        assert millpond.stats().live_bytes == 0
    """
    manager = "own" if when == "variable" else "default"
    before = choose if when == "before" else ""
    machine.run(source, before=before, cwd=tmp_path, NUMBA_CUDA_MEMORY_MANAGER=manager)


def test_enabling_peer_access_covers_the_pool(simulated):
    source = """
    array = cuda.device_array(8)
    address = array.gpu_data.device_pointer_value
    assert not simulated_gpus.can_write(1, address)
    with cuda.gpus[1]:
        cuda.current_context().enable_peer_access(context.handle)
    assert simulated_gpus.can_write(1, address)
    """
    simulated.run(START + source)


def test_numbas_simulator_runs_as_on_stock(simulated):
    source = "from numba import cuda; print(cuda.to_device(__import__('numpy').ones(2))[1])"
    simulated.assert_as_on_stock(source, NUMBA_ENABLE_CUDASIM="1")
