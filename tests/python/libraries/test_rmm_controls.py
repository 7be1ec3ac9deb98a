"""RMM's adaptors, logs and statistics work over the pool."""

import pytest

from support.machines import Machine

pytest.importorskip("rmm")

START = """
    import rmm
    default = rmm.mr.get_per_device_resource(0)
    live = lambda: millpond.stats().by_library["rmm"]
"""
WITHOUT_THE_RUNTIME = """
    import rmm._cuda.gpu
    rmm.mr.available_device_memory = simulated_gpus.memory_info
    rmm._cuda.gpu.getDevice = simulated_gpus.current_gpu
"""


def test_adaptors_stack_over_the_pool(machine):
    source = """
    counted = rmm.mr.StatisticsResourceAdaptor(default)
    limited = rmm.mr.LimitingResourceAdaptor(counted, 2 * MIB)
    address = limited.allocate(MIB)
    pytest.raises(MemoryError, limited.allocate, 2 * MIB)
    assert counted.allocation_counts.current_bytes == live() == MIB
    limited.deallocate(address, MIB)
    assert counted.allocation_counts.current_bytes == live() == 0

    failures = []
    give_up = lambda size: failures.append(size) or False
    spilling = rmm.mr.FailureCallbackResourceAdaptor(default, give_up)
    pytest.raises(MemoryError, spilling.allocate, 1 << 42)
    assert failures == [1 << 42]
    """
    machine.run(START + source)


def test_only_gpus_in_use_get_a_log(simulated):
    source = """
    logs = []
    def logged(upstream, name):  # A real log asks CUDA's runtime for its file's name.
        logs.append(name)
        return rmm.mr.StatisticsResourceAdaptor(upstream)
    rmm.mr.LoggingResourceAdaptor = logged
    assert rmm.enable_logging is rmm.mr.enable_logging
    rmm.enable_logging("log")
    assert logs == ["log"] and list(rmm.get_log_filenames()) == [0]
    """
    simulated.run(START + source, before=WITHOUT_THE_RUNTIME)


def test_enabling_peer_access_covers_the_pool(simulated):
    source = """
    from cuda.bindings import driver
    address = default.allocate(MIB)
    simulated_gpus.set_gpu(1)
    assert driver.cuCtxEnablePeerAccess(0, 0)[0] != 0 and not simulated_gpus.can_write(1, address)
    driver.cuCtxEnablePeerAccess(peerContext=simulated_gpus.primary_context(0).value, Flags=0)
    assert simulated_gpus.can_write(1, address)
    """
    simulated.run(START + source)


def test_the_runtimes_peer_access_covers_the_pool(simulated):
    before = """
        from cuda.bindings import runtime  # It needs the real driver.
        runtime.cudaDeviceEnablePeerAccess = lambda peerDevice, flags: (0,)
        runtime.cudaGetDevice = lambda: (0, 1)
    """
    source = """
    address = default.allocate(MIB)
    assert not simulated_gpus.can_write(1, address)
    assert runtime.cudaDeviceEnablePeerAccess(0, 0) == (0,)
    assert simulated_gpus.can_write(1, address)
    """
    simulated.run(START + source, before=before)


def test_idle_memory_is_available(simulated):
    source = """
    default.deallocate(default.allocate(512 * MIB), 512 * MIB)
    free, total = rmm.mr.available_device_memory()
    assert simulated_gpus.memory_info()[0] + 512 * MIB <= free <= total
    """
    simulated.run(START + source, before=WITHOUT_THE_RUNTIME)


@pytest.mark.gpu
def test_statistics_logs_pools_and_reinitialize_work_as_on_stock(tmp_path):
    source = """
    import rmm.statistics
    with rmm.statistics.statistics():
        rmm.DeviceBuffer(size=MIB)
        print(rmm.statistics.get_statistics())
    rmm.enable_logging("log.csv")
    (log,) = rmm.get_log_filenames().values()
    rmm.DeviceBuffer(size=MIB)
    rmm.mr.get_current_device_resource().flush()
    print(len(open(log).readlines()))
    rmm.disable_logging()
    rmm.mr.set_current_device_resource(rmm.mr.PoolMemoryResource(default, 8 * MIB))
    print(rmm.DeviceBuffer.to_device(b"abc").tobytes())
    rmm.reinitialize(managed_memory=True)
    print(type(rmm.mr.get_current_device_resource()), rmm.DeviceBuffer.to_device(b"abc").tobytes())
    """
    Machine().assert_as_on_stock(START + source, cwd=tmp_path)
