"""The driver tap, as a Python program meets it. tests/abi has the driver's calls one by one."""

import importlib.util
import os
import platform
import shutil

import pytest

import millpond
from millpond.libraries.torch import shim_build
from support import command, native_library, program
from support.simulation import simulator

LOAD = """
    import os
    from support import native_library
    native = native_library.load(os.environ["NATIVE"])
"""


@pytest.fixture(scope="module")
def native(tmp_path_factory):
    return native_library.build(tmp_path_factory.mktemp("native"))


@pytest.fixture(scope="module")
def driver_on_the_path(tmp_path_factory):
    """The simulated driver, loaded only once something asks for it by the real one's name."""
    folder = tmp_path_factory.mktemp("driver")
    (folder / "libcuda.so.1").symlink_to(simulator())
    return {"LD_LIBRARY_PATH": str(folder)}


@pytest.mark.exclusive
@pytest.mark.parametrize("mode", ["off", "watch", "pool"])
def test_a_library_and_the_pool_each_take_most_of_the_card_in_turn(machine, native, mode):
    source = f"""
    size = native.free_bytes() * 2 // 3
    for _ in range(2):
        millpond.empty(size, "uint8", "cuda:0")
        pointer, stats = native.allocate(size), millpond.stats(0)
        assert bool(pointer) == {mode != "off"}
        assert stats.outside == ({{"libnative.so": size}} if {mode == "watch"} else {{}})
        assert stats.by_library.get("native", 0) == (size if {mode == "pool"} else 0)
        assert not pointer or native.release(pointer) == 0
        assert millpond.stats(0).outside == millpond.stats("cpu").outside == {{}}
    """
    machine.run(LOAD + source, MILLPOND=f"native={mode}", NATIVE=native)


def test_installing_starts_no_driver(driver_on_the_path):
    source = """
        import ctypes, millpond
        millpond.install()
        assert millpond._native.tap_info() == ("waiting", False, "", False)
        assert ctypes.CDLL("libcuda.so.1").cuDeviceGetCount(ctypes.byref(ctypes.c_int())) == 3
    """
    program(source, MILLPOND="native=pool", **driver_on_the_path)


def test_run_puts_the_tap_in_place(tmp_path, native, driver_on_the_path):
    (tmp_path / "job.py").write_text(
        f"import ctypes, millpond; native = ctypes.CDLL({native!r})\n"
        "native.start(); native.allocate(1 << 20); millpond.report(0)"
    )
    result = command("run", tmp_path / "job.py", MILLPOND="native=watch", **driver_on_the_path)
    assert "\nOutside, in this process: libnative.so 1.00 MiB\n" in result.stdout


def test_a_library_that_links_the_driver_and_was_loaded_first_is_seen(tmp_path, driver_on_the_path):
    source = """
        extern "C" int cuMemAlloc_v2(void**, unsigned long);
        extern "C" int take() { void* pointer; return cuMemAlloc_v2(&pointer, 512); }
    """
    linked = native_library.build(tmp_path, "linked.so", source, simulator(), "-Wl,-z,relro,-z,now")
    source = f"""
        import ctypes, millpond
        def protections():
            return [line.split()[:2] for line in open("/proc/self/maps") if "linked.so" in line]
        library, before = ctypes.CDLL({linked!r}), protections()
        millpond.install()
        millpond.empty(1, device="cuda:0")
        assert ctypes.CDLL("libcuda.so.1").cudaSetDevice(0) == library.take() == 0
        assert millpond.stats(0).outside == {{"linked.so": 512}}
        assert protections() == before
    """
    program(source, MILLPOND="native=watch", **driver_on_the_path)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="its code model has large arrays apart")
def test_the_search_for_references_reads_no_librarys_gpu_code(tmp_path, driver_on_the_path):
    source = """
        extern "C" int cuMemAlloc_v2(void**, unsigned long);
        char gpu_code[32 << 20] = {1};
        auto* volatile allocate = cuMemAlloc_v2;
        extern "C" int take() { void* pointer; return allocate(&pointer, 512); }
    """
    large = native_library.build(tmp_path, "large.so", source, simulator(), "-mcmodel=medium")
    source = f"""
        import ctypes, millpond, re
        library = ctypes.CDLL({large!r})
        millpond.install()
        parts = re.findall(r"large.so\\n.*?Rss: +(\\d+) kB", open("/proc/self/smaps").read(), re.S)
        assert 0 < sum(map(int, parts)) < 8 << 10
        millpond.empty(1, device="cuda:0")
        assert ctypes.CDLL("libcuda.so.1").cudaSetDevice(0) == library.take() == 0
        assert millpond.stats(0).outside == {{"large.so": 512}}
    """
    program(source, MILLPOND="native=watch", **driver_on_the_path)


def test_what_the_shared_runtime_allocates_is_its_callers(tmp_path, simulated):
    runtime = native_library.build(tmp_path, "libcudart.so.13")
    source = """
        extern "C" unsigned long allocate(unsigned long);
        extern "C" bool take() { return allocate(512) != 0; }
    """
    caller = native_library.build(tmp_path, "caller.so", source, runtime)
    source = f"""
    import ctypes
    ctypes.CDLL({caller!r}).take()
    assert millpond.stats(0).outside == {{"caller.so": 512}}
    """
    simulated.run(LOAD + source, MILLPOND="native=watch", NATIVE=runtime)


def test_callers_that_take_turns_on_one_way_through_the_runtime_are_told_apart(tmp_path, simulated):
    runtime = native_library.build(tmp_path, "libcudart.so.13")
    source = """
        extern "C" unsigned long allocate(unsigned long);
        extern "C" bool take(int size, int depth) {
          return depth == 0 ? allocate(size) != 0 : take(size, depth - 1) && size > 0;
        }
    """
    paths = [native_library.build(tmp_path, name, source, runtime) for name in ("a.so", "b.so")]
    source = f"""
    import ctypes
    callers = [*map(ctypes.CDLL, {paths!r})]
    for depth in range(4):
        for size, caller in zip((1024, 512), callers):
            caller.take(size, depth)
    assert millpond.stats(0).outside == {{"a.so": 4096, "b.so": 2048}}
    """
    simulated.run(LOAD + source, MILLPOND="native=watch", NATIVE=runtime)


def test_a_report_has_one_plain_line_for_any_libraries(tmp_path, simulated, native):
    names = ["a.so", "b.so", "c.so", "d.so", os.fsdecode(b"\x1b[2J\n\xff.so")]
    paths = [shutil.copy(native, str(tmp_path / name)) for name in names]
    source = f"""
        from support import native_library
        for size, path in enumerate({paths!r}, 1):
            native_library.load(path).allocate(size * MIB)
        assert list(millpond.stats(0).outside) == {names[::-1]!r}
        millpond.report(0)
    """
    assert simulated.run(source, MILLPOND="native=watch").stdout.splitlines()[-1] == (
        "Outside, in this process: ?[2J??.so 5.00 MiB, d.so 4.00 MiB, c.so 3.00 MiB, "
        "others 3.00 MiB"
    )


def test_a_recording_and_its_page_have_what_is_outside(tmp_path, simulated, native):
    odd = shutil.copy(native, str(tmp_path / os.fsdecode(b'<i>,"\xff.so')))
    source = f"""
    early = native.allocate(3 * MIB)
    millpond.empty(1, device="cuda:0")
    with millpond.record({str(tmp_path / "job.csv")!r}):
        array = millpond.empty(MIB, "uint8", "cuda:0")
        native.allocate(2 * MIB), native.release(early)
        native_library.load({odd!r}).allocate(MIB)
    """
    simulated.run(LOAD + source, MILLPOND="native=watch", NATIVE=native)
    assert (tmp_path / "job.csv").read_text().startswith("# millpond recording 2\n")
    assert '"peak_live_bytes": 1048576' in command("replay", tmp_path / "job.csv", "--json").stdout
    command("view", tmp_path / "job.csv", "--snapshot")
    command("view", tmp_path / "job.csv")
    assert (
        "<tr><td>libnative.so<td>3.00 MiB<td>5.00 MiB<td>2.00 MiB\n"
        "<tr><td>&lt;i&gt;,&quot;?.so<td>0 B<td>1.00 MiB<td>1.00 MiB\n"
    ) in (tmp_path / "job.csv.html").read_text()


def test_a_runtime_that_started_first_keeps_working_and_the_report_says_so(machine, native):
    source = """
        assert native.release(native.allocate(MIB)) == 0
        assert not millpond._native.is_kept(0, native.new_stream())
        assert "driver tap is not in force: CUDA was started without it" in millpond.report(0)
    """
    machine.run(source, before=LOAD, MILLPOND="native=pool", NATIVE=native)


@pytest.mark.parametrize(
    ("settings", "before"), [("", ""), ("native=off", ""), ("", LOAD)], ids=["tap", "off", "late"]
)
def test_memory_waits_for_a_native_stream_with_the_tap_or_its_fallback(
    simulated, native, settings, before
):
    source = """
    import ctypes
    first, second = millpond.new_stream(0), millpond.new_stream(0)
    with millpond.use_stream(first):
        address = (array := millpond.empty(64 * MIB, "uint8", 0)).ptr
    stream = ctypes.c_void_p(native.new_stream())
    simulated_gpus.driver.cuMemsetD8Async(ctypes.c_size_t(address), 0, ctypes.c_size_t(1), stream)
    del array
    millpond.set_limit(64 * MIB, 0)
    with millpond.use_stream(second):
        assert millpond.empty(64 * MIB, "uint8", 0).ptr == address
    query = simulated_gpus.driver.cuStreamQuery
    assert query(stream) != 0
    simulated_gpus.driver.cuStreamSynchronize(ctypes.c_void_p(second.handle))
    assert query(stream) == 0
    """
    simulated.run(LOAD + source, before=before, MILLPOND=settings, NATIVE=native)


def test_a_library_in_the_place_of_an_unloaded_one_has_its_own_name(simulated, tmp_path):
    code = """
        extern "C" int cuMemAlloc_v2(void**, unsigned long);
        extern "C" int take() { void* pointer; return cuMemAlloc_v2(&pointer, 512); }
    """
    paths = [native_library.build(tmp_path, name, code) for name in ("one.so", "two.so")]
    source = f"""
        import _ctypes, ctypes
        simulated_gpus.driver.cuInit(0)
        simulated_gpus.set_gpu(0)
        for path in {paths}:
            library = ctypes.CDLL(path)
            assert library.take() == 0
            _ctypes.dlclose(library._handle)
        assert millpond.stats(0).outside == {{"one.so": 512, "two.so": 512}}
    """
    simulated.run(source)


def test_only_a_loaded_library_can_be_adopted():
    with pytest.raises(ValueError, match=r"no loaded library is named absent\.so"):
        millpond._native.adopt_library("absent.so", "jax")


def test_a_forked_child_has_none_of_its_parents_books(simulated, native):
    source = """
    native.allocate(MIB)
    if os.fork() == 0:
        os._exit(len(millpond._native.outside(0)))
    assert os.wait()[1] == 0 and millpond.stats(0).outside == {"libnative.so": MIB}
    """
    simulated.run(LOAD + source, MILLPOND="native=watch", NATIVE=native)


@pytest.mark.parametrize(
    ("settings", "line"),
    [
        ("native=off", "off, so only libraries"),
        ("off", "off,"),
        ("", "in force; other libraries allocate from the driver"),
        ("native=pool", "in force; other libraries allocate from the pool"),
        ("native=watch,driver=/no/such/libcuda.so", "adapter are seen: no CUDA driver"),
    ],
)
def test_doctor_gives_the_state(driver_on_the_path, settings, line):
    source = """
        from millpond.cli import doctor, main
        doctor._torch, doctor._other = str, str  # They import every library.
        doctor._examine = lambda gpu: True  # It polls for work that a simulated GPU never ends.
        assert main(["doctor"]) == 0
    """
    output = program(source, MILLPOND=settings, **driver_on_the_path).stdout
    assert line in output.partition("\ndriver tap: ")[2].splitlines()[0]


def test_a_bad_mode_is_named():
    error = program("import millpond; millpond.install()", status=1, MILLPOND="native=on").stderr
    assert "native is off, watch or pool, not 'on'" in error


@pytest.mark.exclusive
@pytest.mark.skipif(not shim_build.has_cuda(), reason="needs PyTorch for CUDA")
@pytest.mark.skipif(not importlib.util.find_spec("cupy"), reason="needs CuPy")
def test_the_adapters_work_beside_the_tap(machine, native):
    source = """
    size = native.free_bytes() * 2 // 3
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.empty(size, dtype=torch.uint8, device="cuda")
    assert native.release(native.allocate(size) or 1) == 0
    cupy.cuda.alloc(size)
    stream = native.new_stream()
    with torch.cuda.stream(torch.cuda.ExternalStream(stream)):
        tensor = torch.empty(size, dtype=torch.uint8, device="cuda")
    assert millpond._native.is_kept(0, stream) and native.destroy_stream(stream) == 0
    del tensor
    assert native.allocate(size) and not millpond._native.is_kept(0, stream)
    """
    machine.run(LOAD + source, before="import cupy, torch", MILLPOND="native=watch", NATIVE=native)


@pytest.mark.skipif(not shim_build.has_cuda(), reason="needs PyTorch for CUDA")
@pytest.mark.skipif(not importlib.util.find_spec("cupy"), reason="needs CuPy")
@pytest.mark.parametrize(
    "use",
    [
        "torch.cuda.ExternalStream(2)",
        "torch.cuda.get_stream_from_external(2)",
        "with cupy.cuda.Stream.ptds: pass",
    ],
)
def test_only_a_stream_that_the_tap_cannot_keep_calls_for_context_wide_events(machine, use):
    source = f"""
    gpus = []
    millpond._native.begin_unkept_use = gpus.append
    with torch.cuda.stream(torch.cuda.Stream()), cupy.cuda.Stream.null:
        torch.cuda.ExternalStream(torch.cuda.Stream().cuda_stream)
    assert gpus == []
    for _ in range(2):
        {use}
    assert gpus == [0]
    """
    machine.run(source, before="import cupy, torch", MILLPOND="native=watch")
