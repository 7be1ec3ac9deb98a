"""CuPy's limits, statistics and hooks keep their meaning."""

import pytest

from support import MIB
from support.machines import Machine

pytest.importorskip("cupy")

REFUSED = """
    import cupy
    pool = cupy.get_default_memory_pool()
    def is_refused(size):
        try:
            cupy.empty(size, "uint8")
        except cupy.cuda.memory.OutOfMemoryError as error:
            assert f"limit set to: {pool.get_limit():,} bytes" in str(error)
            return True
        return False
"""


@pytest.mark.parametrize("limit", [str(256 * MIB), "1%"])
def test_the_limit_variable_caps_cupy_alone(machine, limit):
    source = """
    assert is_refused(2048 * MIB)
    limit = pool.get_limit()
    kept = cupy.empty(limit // 2, "uint8")
    print(limit, is_refused(limit // 2 + MIB), is_refused(limit // 4))
    if pooled:
        assert millpond.empty(2 * limit, "uint8", device="cuda").ptr
    """
    output = machine.assert_as_on_stock(REFUSED + source, CUPY_GPU_MEMORY_LIMIT=limit)
    assert output.endswith("True False\n")


def test_a_bad_limit_variable_is_cupys_own_error(machine):
    source = """
        import cupy
        for _ in range(2):
            print(pytest.raises(ValueError, cupy.empty, 1).value)
    """
    machine.assert_as_on_stock(source, CUPY_GPU_MEMORY_LIMIT="1GiB")


def test_set_limit_works_before_and_after_install(machine):
    before = "import cupy; early = cupy.get_default_memory_pool(); early.set_limit(8 * MIB)"
    source = """
    assert is_refused(9 * MIB) and not is_refused(8 * MIB)
    early.set_limit(size=64 * MIB)
    assert is_refused(65 * MIB) and not is_refused(40 * MIB)
    pool.set_limit(fraction=0.01)
    assert is_refused(2048 * MIB)
    print(pool.get_limit())
    for bad in ({"size": -1}, {"fraction": 2}, {"size": 1, "fraction": 0.5}):
        print(pytest.raises(ValueError, pool.set_limit, **bad).value)
    pool.set_limit()
    assert pool.get_limit() == 0 and not is_refused(1024 * MIB)
    """
    machine.assert_as_on_stock(REFUSED + source, before=before)


def test_statistics_count_cupy_alone_and_the_pool_is_the_same_object(machine):
    before = "import cupy; pool = cupy.get_default_memory_pool()"
    source = """
        def show():
            print(pool.used_bytes(), pool.free_bytes(), pool.total_bytes(), pool.n_free_blocks())
        assert pool is cupy.get_default_memory_pool() and type(pool) is cupy.cuda.MemoryPool
        assert cupy.cuda.get_allocator() == pool.malloc and pool.malloc.__self__ is pool
        other = pooled and millpond.empty(100, device="cuda")
        cupy.cuda.set_allocator(pool.malloc)
        for size in (400, 40 * MIB + 1):
            array = cupy.empty(size, "uint8")
            assert not pooled or millpond.stats().by_library["cupy"] == size
            print(array.data.mem.size, array.data.mem.identity); show()
            del array; show()
            pool.free_all_blocks(); show()
        assert not pooled or millpond.stats().held_bytes < 40 * MIB
        pool.malloc(size=MIB).mem.free(); show()
        with pytest.warns(DeprecationWarning):
            pool.free_all_free()
        show()
        for bad in (-1, "1", None):
            print(pytest.raises(Exception, pool.malloc, bad).type)
    """
    assert machine.assert_as_on_stock(source, before=before).startswith("512 Memory\n512 0 512 0")


def test_other_pools_and_allocators_are_cupys_own(machine):
    source = """
        import cupy
        class Counting(cupy.cuda.MemoryPool):
            def malloc(self, size):
                print("asked", size)
                return super().malloc(size)
        default = cupy.get_default_memory_pool()
        for own in (cupy.cuda.MemoryPool(), Counting(), cupy.cuda.MemoryPool(default.malloc)):
            own.set_limit(2 * MIB)
            with cupy.cuda.using_allocator(own.malloc):
                array = cupy.empty(MIB, "uint8")
                pytest.raises(cupy.cuda.memory.OutOfMemoryError, cupy.empty, 3 * MIB, "uint8")
            print(own.used_bytes(), default.used_bytes(), default.get_limit())
        cupy.cuda.set_allocator(None)
        print(type(cupy.empty(1).data.mem))
    """
    machine.assert_as_on_stock(source)


HOOK = """
    import cupy, threading
    class Log(cupy.cuda.MemoryHook):
        calls = []
    for step in ("alloc", "malloc", "free"):
        for name in (f"{step}_preprocess", f"{step}_postprocess"):
            setattr(Log, name, lambda self, name=name, **details: Log.calls.append((name, details)))
    def show(address, identity):
        for name, details in Log.calls:
            assert details.pop("mem_ptr", address) == address, name
            assert details.pop("pmem_id", identity) == identity, name
            print(name, sorted(details.items()))
        Log.calls.clear()
"""


def test_a_hook_hears_all_six_callbacks(machine):
    source = """
    older = cupy.empty(1000, "uint8")
    with Log():
        for size in (4 * MIB + 1, 4 * MIB, 0):
            array = cupy.empty(size, "uint8")
            names = array.data.ptr, id(array.data.mem)
            del array
            show(*names)
        names = older.data.ptr, id(older.data.mem)
        del older
        show(*names)
        (thread := threading.Thread(target=cupy.empty, args=(8,))).start(); thread.join()
    cupy.empty(8)
    assert not Log.calls
    """
    output = machine.assert_as_on_stock(HOOK + source)
    assert len({line.split()[0] for line in output.splitlines()}) == 6


def test_a_hook_hears_of_a_refusal_and_may_refuse(machine):
    source = """
    cupy.get_default_memory_pool().set_limit(MIB)
    with Log():
        pytest.raises(cupy.cuda.memory.OutOfMemoryError, cupy.empty, 2 * MIB, "uint8")
    Log.calls[:] = [call for call in Log.calls if call[0].startswith("malloc")]
    show(0, 0)
    for name in ("malloc_preprocess", "malloc_postprocess"):
        with type("Veto", (cupy.cuda.MemoryHook,), {name: lambda *_, **__: 1 / 0})():
            pytest.raises(ZeroDivisionError, cupy.empty, 8)
        print(cupy.get_default_memory_pool().used_bytes())
    """
    assert "malloc_postprocess" in machine.assert_as_on_stock(HOOK + source)


def test_the_bundled_hooks_report_the_programs_lines(machine):
    before = """
        import cupy, io, json
        from cupy.cuda.memory_hooks import DebugPrintHook, LineProfileHook
        profile = LineProfileHook().__enter__()
    """
    source = """
        def step():
            cupy.empty(MIB, "uint8")
        step()
        with DebugPrintHook(log := io.StringIO()):
            step()
        profile.print_report()
        print([json.loads(line)["hook"] for line in log.getvalue().splitlines()])
    """
    output = machine.assert_as_on_stock(source, before=before, may_fork=False)
    assert output.startswith("_root (2.00MB, 1.00MB)")


def test_wrapped_functions_keep_their_forms(machine):
    source = """
        import cupy, pickle, warnings
        warnings.simplefilter("ignore")
        array = cupy.empty(4)
        assert cupy.from_dlpack is cupy._core.from_dlpack
        assert pickle.loads(pickle.dumps(cupy.from_dlpack)) is cupy.from_dlpack
        assert cupy.from_dlpack(array=array.toDlpack()).data.ptr == array.data.ptr
        assert cupy.fromDlpack(dltensor=array.toDlpack()).data.ptr == array.data.ptr
        assert cupy.from_dlpack(array, copy=None).data.ptr == array.data.ptr
        for stream in (None, -1, 0, 1, True, -2, "1", 1.0):
            try:
                print(type(array.__dlpack__(stream=stream)))
            except Exception as error:
                print(type(error))
        array.__dlpack__(stream=-1, max_version=(1, 0), dl_device=(2, 0), copy=False)
        pytest.raises(BufferError, array.__dlpack__, copy=True)
        with cupy.cuda.Device(0) as device:
            assert device.use() is device
        pool = cupy.get_default_memory_pool()
        for wrapped in (cupy.from_dlpack, array.toDlpack, pool.set_limit):
            print(wrapped.__name__, wrapped.__doc__)
        assert pool.malloc.__doc__.endswith(cupy.cuda.MemoryPool.malloc.__doc__)
    """
    machine.assert_as_on_stock(source)


@pytest.mark.parametrize(
    "steps",
    [
        "a = cupy.empty(8); cupy.cuda.Device(1).use(); user = 1",
        "a = cupy.empty(8); cupy.cuda.runtime.setDevice(1); user = 1",
        "user = 0\nwith cupy.cuda.Device(1): a = cupy.empty(8)",
        "a = cupy.empty(8); simulated_gpus.set_gpu(user := 1)\n"
        "assert not simulated_gpus.can_write(1, a.data.ptr)\n"
        "cupy.cuda.runtime.deviceEnablePeerAccess(0)",
    ],
)
def test_a_gpu_that_never_allocates_can_use_anothers_array(simulated, steps):
    simulated.run(f"import cupy\n{steps}\nassert simulated_gpus.can_write(user, a.data.ptr)")


def test_a_green_context_stays_current(simulated):
    simulated.run("""
        import ctypes, cupy, threading
        from concurrent.futures import ThreadPoolExecutor
        driver, green = simulated_gpus.driver, 3
        def context_after_allocating(context):
            driver.cuCtxSetCurrent(ctypes.c_void_p(context))
            with millpond.use_stream(cupy.cuda.Stream.null):
                cupy.empty(8)
            driver.cuCtxGetCurrent(ctypes.byref(current := ctypes.c_void_p()))
            return current.value
        for first, last in ((green, green), (None, simulated_gpus.primary_context(0).value)):
            assert ThreadPoolExecutor(1).submit(context_after_allocating, first).result() == last
    """)


@pytest.mark.gpu
def test_managed_and_async_pools_work_beside_the_shared_one():
    source = """
        import cupy
        shared = cupy.arange(1024)
        for own in (cupy.cuda.MemoryPool(cupy.cuda.malloc_managed), cupy.cuda.MemoryAsyncPool()):
            with cupy.cuda.using_allocator(own.malloc):
                print(int((shared + 1).sum()), cupy.get_default_memory_pool().used_bytes())
            own.free_all_blocks()
    """
    Machine().assert_as_on_stock(source)


def test_pytorch_takes_an_array_with_one_hand_over(machine):
    pytest.importorskip("torch")
    source = """
        import cupy, torch
        array = cupy.empty((4, 6), "float32")
        with torch.cuda.stream(torch.cuda.Stream()):
            torch._C._from_dlpack = None  # It would order the streams again.
            tensor = torch.from_dlpack(array[1:, ::2])
            pytest.raises(BufferError, torch.from_dlpack, array[::-1])
        assert (tensor.data_ptr(), tensor.stride()) == (array[1].data.ptr, (6, 2))
        del array
        assert millpond.stats(0).live_bytes == 96
    """
    machine.run(source)


def test_a_consumers_two_reads_of_an_interface_are_one_hand_over(simulated):
    pytest.importorskip("torch")
    source = """
        import cupy, gc, torch
        from support.simulated_gpus import driver
        array, tensor = cupy.empty(6, "float32"), torch.empty(6, device="cuda")

        def waits(call):
            before = driver.simCalls(b"cuStreamWaitEvent")
            call()
            return driver.simCalls(b"cuStreamWaitEvent") - before

        class ReadsTwice(torch.overrides.TorchFunctionMode):
            def __torch_function__(self, function, types, args=(), kwargs=None):
                return array.__cuda_array_interface__, array.__cuda_array_interface__

        with torch.cuda.stream(torch.cuda.Stream()):
            assert waits(lambda: array.__cuda_array_interface__) == 1
            assert torch.as_tensor(array, device="cuda").data_ptr() == array.data.ptr
            assert waits(lambda: [torch.as_tensor(array, device="cuda") for _ in range(3)]) == 3
            assert waits(lambda: [array.__cuda_array_interface__ for _ in range(2)]) == 2
            with ReadsTwice():
                assert waits(lambda: torch.as_tensor(array)) == 2
        with torch.cuda.stream(torch.cuda.Stream()):
            once = waits(lambda: tensor.__cuda_array_interface__)
            # After its reads, CuPy needs more of its runtime than is simulated.
            error = cupy.cuda.runtime.CUDARuntimeError
            assert waits(lambda: pytest.raises(error, cupy.asarray, tensor)) == once > 0
        del array, tensor
        gc.collect()
        assert millpond.stats(0).live_bytes == 0
    """
    simulated.run(source)
