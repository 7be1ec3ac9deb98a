"""cudaIpcGetMemHandle on the pool's memory. Simulated processes do not see each other's bytes."""

import textwrap

import pytest

from support.machines import Machine

PRELUDE = """
from millpond import _native
from support.legacy_ipc import *
from support.peers import eventually, shared_bytes
there = fork_receiver()
sees_bytes = "simulated_gpus" not in globals()
def allocate(size): return _native.allocate(0, size, 0, "job")
def assert_shared(ours, theirs, size):
    assert there(fill, theirs, size, 7) == 0
    assert not sees_bytes or byte_at(ours) == byte_at(ours + size - 1) == 7
"""


def run(machine, source, mode="watch"):
    machine.run(PRELUDE + textwrap.dedent(source), MILLPOND=f"native={mode}")


@pytest.mark.parametrize("size", [512, 3 << 20, 100 << 20])
def test_a_block_opens_by_its_ranges_start_and_an_offset(machine, size):
    source = f"""
        allocate({size})
        block, size = allocate({size}), {size}
        inside = block + size - 256
        assert address_range(inside) == (block, size)
        assert (attribute(RANGE_START, inside), attribute(RANGE_SIZE, inside)) == (block, size)
        assert handle_of(inside) == handle_of(block) != handle_of(allocate(size))
        opened = there(open_handle, handle_of(block))
        assert opened % (2 * MIB) == block % (2 * MIB)
        assert_shared(block, opened, size)
        assert shared_bytes(0) == size and there(close, opened) == 0
        eventually(lambda: shared_bytes(0) == 0)
    """
    run(machine, source)


def test_a_stitched_block_opens_whole(machine):
    source = """
        millpond.set_limit(128 * MIB)
        blocks = [allocate(32 * MIB) for _ in range(4)]
        _native.free(blocks[0]), _native.free(blocks[2])
        block = allocate(64 * MIB)
        assert block not in blocks and address_range(block + 63 * MIB) == (block, 64 * MIB)
        assert_shared(block, there(open_handle, handle_of(block)), 64 * MIB)
    """
    run(machine, source)


def test_opens_are_counted_and_give_one_address(machine):
    source = """
        handle = handle_of(block := allocate(MIB))
        opened = there(open_handle, handle)
        assert there(open_handle, handle) == opened and there(close, opened) == 0
        millpond.trim()
        assert_shared(block, opened, MIB)
        assert there(close, opened) == 0 != there(close, opened)
        assert_shared(block, there(open_handle, handle), MIB)
    """
    run(machine, source)


def test_what_a_capture_has_freed_opens_while_its_pool_grows(machine):
    source = """
        pool = _native.open_private(0)
        def temporary(size):
            _native.free(block := _native.allocate_privately(0, pool, size, 0, "job"))
            return block
        kept = _native.allocate_privately(0, pool, 3 * MIB, 0, "job")
        first = temporary(20 * MIB)
        early = handle_of(base := attribute(RANGE_START, first))
        assert base == kept < first and temporary(60 * MIB) == first
        short, long = there(open_handle, early), there(open_handle, handle_of(base))
        assert_shared(first, short + first - base, 20 * MIB)
        assert there(close, short) == 0
        assert_shared(first, long + first - base, 60 * MIB)
    """
    run(machine, source)


def test_what_the_pool_serves_for_cuda_malloc_opens(machine):
    source = """
        blocks = [c_size_t(), c_size_t()]
        assert [driver().cuMemAlloc_v2(byref(one), c_size_t(1000)) for one in blocks] == [0, 0]
        assert_shared(blocks[1].value, there(open_handle, handle_of(blocks[1].value)), 1000)
    """
    run(machine, source, "pool")


def test_bad_handles_get_the_drivers_errors(machine):
    source = """
        handle = handle_of(block := allocate(32 * MIB))
        assert open_handle(handle) == INVALID_CONTEXT
        for index in (4, 6, 8, 24, 44, 52, 55, 56):
            altered = bytearray(handle)
            altered[index] ^= 0x81
            assert there(open_handle, altered) == INVALID_HANDLE, index
        _native.free(block)
        assert there(open_handle, handle) == INVALID_HANDLE
        millpond.trim()
        assert handle_of(allocate(32 * MIB)) != handle
        assert there(open_handle, handle) == INVALID_HANDLE
        eventually(lambda: shared_bytes(0) == 0)
    """
    run(machine, source)


@pytest.mark.parametrize("kind", ["block", "freed in a private pool"])
def test_open_memory_is_not_paused_and_paused_memory_is_not_opened(machine, kind):
    source = f"""
        with millpond.tag("shared"):
            if {kind == "block"}:
                block = allocate(MIB)
            else:
                pool = _native.open_private(0)
                _native.free(block := _native.allocate_privately(0, pool, MIB, 0, "job"))
        opened = there(open_handle, handle := handle_of(block))
        with pytest.raises(Exception, match="another process has it open"):
            millpond.pause("shared")
        there.process.kill()
        eventually(lambda: shared_bytes(0) == 0)
        millpond.pause("shared")
        assert handle_of(block) == INVALID_VALUE
        millpond.resume("shared")
        assert handle_of(block) not in (handle, INVALID_VALUE)
    """
    run(machine, source)


def test_a_block_has_no_page_handle_as_its_range_is_not_a_pages(machine):
    source = """
        block = c_size_t(allocate(MIB))
        assert driver().cuMemRetainAllocationHandle(byref(c_size_t()), block) == INVALID_VALUE
    """
    run(machine, source)


def test_a_receiver_on_another_gpu_does_not_start_the_senders(simulated):
    source = """
        there(enter, 1)
        block = allocate(4 * MIB)
        assert_shared(block, there(open_handle, handle_of(block)), 4 * MIB)
        assert there(pools_in_use) == [1]
    """
    run(simulated, source)


def test_numbas_handle_opens_in_another_process(machine):
    pytest.importorskip("numba.cuda")
    source = """
        import ctypes
        from numba import cuda
        arrays = [cuda.device_array(MIB, "uint8") for _ in range(2)]
        handle = arrays[1].get_ipc_handle()._ipc_handle
        opened = there(open_handle, ctypes.string_at(handle.handle.getPtr(), 64)) + handle.offset
        assert_shared(int(arrays[1].gpu_data.handle), opened, MIB)
    """
    run(machine, source)


@pytest.mark.gpu
def test_cupys_handle_opens_in_another_process():
    source = """
        import cupy
        arrays = [cupy.empty(MIB, "uint8") for _ in range(2)]
        opened = there(open_with_cupy, cupy.cuda.runtime.ipcGetMemHandle(arrays[1].data.ptr))
        assert_shared(arrays[1].data.ptr, opened, MIB)
    """
    run(Machine(), source)


def test_without_the_tap_numba_says_what_its_handles_need(machine):
    pytest.importorskip("numba.cuda")
    source = """
        from numba import cuda
        with pytest.raises(NotImplementedError, match="backing=malloc"):
            cuda.device_array(MIB, "uint8").get_ipc_handle()
    """
    run(machine, source, mode="off")


def test_a_receiver_is_told_the_whole_range_that_it_has_opened(machine):
    source = """
        allocate(3 * MIB)
        opened = there(open_handle, handle_of(allocate(40 * MIB)))
        assert there(address_range, opened + 39 * MIB) == (opened, 40 * MIB)
        assert there(attribute, RANGE_SIZE, opened) == 40 * MIB
    """
    run(machine, source)


@pytest.mark.parametrize("first", ["range", "handle"])
def test_a_small_tensor_opens_at_its_offset_whichever_is_asked_first(machine, first):
    source = f"""
        neighbour, tensor = (_native.allocate(0, size, 0, "torch") for size in (512, 9000))
        handle = handle_of(tensor) if {first == "handle"} else None
        base, size = address_range(tensor)
        assert base == (tensor if handle else neighbour)
        _native.free(neighbour)
        assert handle_of(base) == handle_of(tensor) == (handle or handle_of(base))
        assert_shared(tensor, there(open_handle, handle_of(base)) + tensor - base, 9000)
        with pytest.raises(Exception, match="another process has it open"):
            millpond.pause()
    """
    run(machine, source)
