import gc
import threading

import numpy as np
import pytest
import torch

import millpond
from support import GIB, MIB, program

cupy = pytest.importorskip("cupy")

TAKERS = {
    "torch": lambda size: torch.zeros(size, dtype=torch.uint8, device="cuda"),
    "cupy": lambda size: cupy.zeros(size, "uint8"),
    "millpond": lambda size: millpond.empty(size, "uint8"),
}
ERRORS = {
    "torch": torch.OutOfMemoryError,
    "cupy": cupy.cuda.memory.OutOfMemoryError,
    "millpond": millpond.OutOfMemoryError,
}


def cap(room):
    limit = millpond.stats().held_bytes + room
    millpond.set_limit(limit)
    return limit


def test_libraries_take_turns_under_one_cap():
    limit = cap(GIB)
    for name, take in [*TAKERS.items()] * 2:
        before = millpond.stats().by_library[name]
        array = take(768 * MIB)
        assert millpond.stats().by_library[name] - before == 768 * MIB
        del array
    assert millpond.stats().peak_held_bytes <= limit


@pytest.mark.parametrize("name", TAKERS)
@pytest.mark.parametrize("room", [None, 64 * MIB])
def test_each_library_sees_its_own_out_of_memory_error(name, room):
    size = 2**42 if room is None else cap(room) + 1
    with pytest.raises(ERRORS[name]):
        TAKERS[name](size)
    assert TAKERS[name](MIB).shape == (MIB,)


def test_memory_is_not_stranded_on_finished_streams():
    before = millpond.stats().held_bytes
    for _ in range(100):
        with cupy.cuda.Stream(non_blocking=True) as stream:
            cupy.zeros(256 * MIB, "uint8")
        stream.synchronize()
    assert millpond.stats().peak_held_bytes - before <= 512 * MIB


def test_a_host_far_ahead_of_a_recorded_stream_stays_under_the_cap():
    side, seen = torch.cuda.Stream(), []
    limit = cap(GIB)
    for value in range(100):
        tensor = torch.full((64 * MIB,), value, dtype=torch.int32, device="cuda")
        side.wait_stream(torch.cuda.current_stream())
        tensor.record_stream(side)
        with torch.cuda.stream(side):
            millpond.sleep(0.002)
            seen.append(tensor.max())
        del tensor
    side.synchronize()
    assert [value.item() for value in seen] == list(range(100))
    assert millpond.stats().peak_held_bytes <= limit


def test_a_stitched_tensor_is_right_to_its_last_byte():
    pieces = [torch.full((32 * MIB,), n, dtype=torch.uint8, device="cuda") for n in range(16)]
    del pieces[::2]
    held = millpond.stats().held_bytes
    whole = torch.ones(192 * MIB, dtype=torch.uint8, device="cuda")
    assert millpond.stats().held_bytes == held
    assert whole.cpu().all()
    assert [piece[::1001].cpu().unique().item() for piece in pieces] == list(range(1, 16, 2))


def test_cupys_default_pool_speaks_for_the_shared_one():
    pool = cupy.get_default_memory_pool()
    cupy.cuda.set_allocator(pool.malloc)
    before = pool.used_bytes()
    array = cupy.empty(64 * MIB, "uint8")
    assert pool.used_bytes() - before == 64 * MIB
    held = millpond.stats().held_bytes
    del array
    pool.free_all_blocks()
    assert millpond.stats().held_bytes <= held - 48 * MIB


@pytest.mark.parametrize("name", TAKERS)
def test_a_new_thread_may_allocate_first_and_another_free(name):
    made = []
    thread = threading.Thread(target=lambda: made.append(TAKERS[name](40 * MIB)))
    before = millpond.stats().live_bytes
    thread.start()
    thread.join()
    assert millpond.stats().live_bytes - before == 40 * MIB
    thread = threading.Thread(target=made.clear)
    thread.start()
    thread.join()
    assert millpond.stats().live_bytes == before


def test_running_out_of_memory_in_cupy_lets_its_host_function_run():
    cap(64 * MIB)
    called = []
    with cupy.cuda.Stream(non_blocking=True) as stream:
        cupy.empty(48 * MIB, "uint8")
        millpond.sleep(0.1)
        stream.launch_host_func(called.append, 1)
    with pytest.raises(cupy.cuda.memory.OutOfMemoryError):
        [cupy.empty(48 * MIB, "uint8") for _ in range(64)]
    stream.synchronize()
    assert called == [1]


def test_copies_cross_between_host_and_gpu_only_when_asked():
    values = np.arange(24, dtype="int16").reshape(2, 3, 4)[:, ::-1, ::2]
    on_gpu = millpond.convert(values, "cupy", copy=True)
    assert on_gpu.tolist() == values.tolist()
    assert np.from_dlpack(millpond.asarray(on_gpu), device="cpu").tolist() == values.tolist()
    for source, library in ((values, "cupy"), (on_gpu, "numpy")):
        with pytest.raises(BufferError, match="pass copy=True"):
            millpond.convert(source, library)


def test_cupy_refuses_a_type_by_name_and_exports_negative_strides():
    with pytest.raises(BufferError, match="float8_e5m2"):
        millpond.convert(torch.zeros(2, device="cuda").to(torch.float8_e5m2), "cupy")
    reversed_columns = cupy.arange(12.0).reshape(3, 4)[:, ::-1]
    assert millpond.asarray(reversed_columns.__dlpack__()).strides == (4, -1)
    with pytest.raises(BufferError, match="negative strides"):
        torch.from_dlpack(reversed_columns)


def test_numba_takes_an_array():
    cuda = pytest.importorskip("numba.cuda")
    tensor = torch.arange(4, device="cuda")
    array = millpond.convert(tensor, "numba")
    assert cuda.is_cuda_array(array)
    assert array.copy_to_host().tolist() == [0, 1, 2, 3]
    assert millpond.asarray(array).ptr == tensor.data_ptr()
    del array
    gc.collect()


def test_legacy_ipc_needs_the_malloc_mode():
    with pytest.raises(cupy.cuda.runtime.CUDARuntimeError):
        cupy.cuda.runtime.ipcGetMemHandle(cupy.zeros(4 * MIB).data.ptr)
    source = """
        import millpond; millpond.install()
        import cupy
        assert len(cupy.cuda.runtime.ipcGetMemHandle(cupy.zeros(1 << 22).data.ptr)) == 64
        assert int(cupy.ones(1 << 24).sum()) == 1 << 24
    """
    program(source, MILLPOND="backing=malloc")


def test_exit_with_live_arrays_is_silent():
    result = program("""
        import millpond; millpond.install()
        import cupy, torch
        with cupy.cuda.Stream():
            array = cupy.from_dlpack(torch.ones(1 << 24, device="cuda"))
        tensor = millpond.convert(cupy.ones(5), "torch")
        tensor.record_stream(torch.cuda.Stream())
        ours = torch.from_dlpack(millpond.empty(5, stream=millpond.new_stream()))
    """)
    assert result.stderr == ""
