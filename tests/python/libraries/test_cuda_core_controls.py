"""A Device's default memory resource keeps its attributes and controls."""

import pytest

pytest.importorskip("cuda.core")

START = """
    from cuda import core
    device = core.Device(0); device.set_current()
    stream = device.default_stream
"""


def test_the_default_resource_answers_as_on_stock(machine):
    source = """
    resource = device.memory_resource
    assert isinstance(resource, core.DeviceMemoryResource) and resource is device.memory_resource
    buffer = device.allocate(MIB, stream=stream)
    assert buffer.memory_resource is resource
    assert not pooled or millpond.stats().by_library["cuda.core"] == MIB
    assert int(resource.handle) == int(core.DeviceMemoryResource(device).handle)
    print(resource.device_id, resource.is_device_accessible, resource.is_host_accessible)
    print(resource.is_ipc_enabled, resource.is_mapped, resource.is_handle_owned, resource.uuid)
    print(list(resource.peer_accessible_by), resource.attributes.release_threshold)
    print(buffer.size, buffer.device_id, device.allocate(0, stream=stream).size)
    print(pytest.raises(Exception, lambda: buffer.ipc_descriptor).type)
    print(core.Device.memory_resource.__doc__)
    buffer.close()
    assert not pooled or millpond.stats().by_library["cuda.core"] == 0
    """
    machine.assert_as_on_stock(START + source)


def test_statistics_and_trim_speak_for_the_shared_pool(machine):
    source = """
    resource = device.memory_resource
    figures = resource.attributes
    buffer = device.allocate(64 * MIB, stream=stream)
    assert figures.used_mem_current == 64 * MIB <= figures.reserved_mem_current
    buffer.close()
    assert (figures.used_mem_current, figures.used_mem_high) == (0, 64 * MIB)
    assert figures.reserved_mem_high >= figures.reserved_mem_current >= 64 * MIB
    if hasattr(core.DeviceMemoryResource, "trim"):
        resource.trim()
        figures.used_mem_high = 0
        assert figures.reserved_mem_current == figures.used_mem_high == 0
    """
    machine.run(START + source)


def test_a_resource_that_was_set_before_install_stays(machine):
    before = START + "    device.memory_resource = own = core.LegacyPinnedMemoryResource()"
    machine.run("assert device.memory_resource is own", before=before)


def test_a_gpu_without_memory_pools_is_served(simulated):
    source = """
    buffer = device.allocate(MIB, stream=stream)
    assert millpond.stats().by_library["cuda.core"] == MIB
    """
    simulated.run(START + source, before="simulated_gpus.driver.simulate_old_gpus()")


@pytest.mark.parametrize(
    "grant",
    [
        "device.memory_resource.peer_accessible_by = [1]",
        "device.memory_resource.peer_accessible_by.add(core.Device(1))",
        "core.DeviceMemoryResource(0).peer_accessible_by.update([1])",
    ],
)
def test_peer_access_covers_the_pool(simulated, grant):
    source = f"""
    buffer = device.allocate(MIB, stream=stream)
    assert not simulated_gpus.can_write(1, int(buffer.handle))
    {grant}
    assert simulated_gpus.can_write(1, int(buffer.handle))
    assert [peer.device_id for peer in device.memory_resource.peer_accessible_by] == [1]
    """
    simulated.run(START + source)
