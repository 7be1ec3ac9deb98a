"""Tags and pausing. Contents are checked on the host device, and on a GPU."""

import contextlib
import ctypes
import importlib.util
import resource
import threading
from pathlib import Path

import numpy
import pytest

import millpond
from millpond.libraries.torch import shim_build
from support import MIB, PROJECT, program, python
from support.cards import Card, figures_of
from support.peers import Peer, eventually

needs_torch = pytest.mark.skipif(not shim_build.has_cuda(), reason="needs PyTorch for CUDA")
needs_cupy = pytest.mark.skipif(not importlib.util.find_spec("cupy"), reason="needs CuPy")


@pytest.fixture(autouse=True)
def _nothing_stays_paused(fresh_pool):
    yield
    millpond.set_limit(None)
    millpond.set_limit(None, "pinned")
    millpond.resume()


def filled(tag, size, seed=0):
    """An array of the host device, NumPy's view of it, and its contents."""
    with millpond.tag(tag):
        array = millpond.empty(size, "uint8", "cpu")
    contents = numpy.random.default_rng(seed).integers(256, size=size, dtype="uint8")
    (view := numpy.from_dlpack(array))[:] = contents
    return array, view, contents


def test_contents_and_addresses_survive_in_any_order_of_calls():
    sizes = [1, 700, MIB, 3 * MIB + 1, 40 * MIB]
    arrays = [filled(tag, size, size) for tag in ("weights", "cache") for size in sizes]
    _, untagged, contents = filled(None, MIB)
    before = millpond.stats("cpu")
    assert before.by_tag == {"weights": sum(sizes), "cache": sum(sizes)}

    millpond.pause("weights")
    millpond.pause("weights", "cache")
    paused = millpond.stats("cpu")
    assert set(paused.paused_by_tag) == {"weights", "cache"}
    assert paused.paused_bytes == before.held_bytes - paused.held_bytes >= 2 * sum(sizes)
    assert paused.paused_bytes == millpond.stats("pinned").live_bytes
    assert "\nLive by tag: weights 44.00 MiB (paused), cache" in millpond.report("cpu")
    assert numpy.array_equal(untagged, contents)
    del arrays[1::3]
    arrays.append(filled("weights", 5 * MIB))

    millpond.resume("cache")
    assert set(millpond.stats("cpu").paused_by_tag) == {"weights"}
    millpond.resume()
    assert all(numpy.array_equal(view, contents) for _, view, contents in arrays)
    assert millpond.stats("pinned").live_bytes == 0 < millpond.stats("pinned").held_bytes
    millpond.trim("pinned")
    assert millpond.stats("pinned").held_bytes == 0


def test_a_stitched_array_survives_and_can_be_read_while_paused():
    millpond.set_limit(millpond.stats("cpu").held_bytes + 96 * MIB, "cpu")
    parts = [filled("weights", 32 * MIB)[0] for _ in range(3)]
    del parts[::2]
    array, view, contents = filled("weights", 60 * MIB)
    part = numpy.zeros(40 * MIB, "uint8")
    read = [array.ptr + 12345, part.size, part.ctypes.data]
    assert not millpond._native.read_paused(*read)
    millpond.pause("weights")
    assert millpond._native.read_paused(*read)
    assert numpy.array_equal(part, contents[12345:][: part.size])
    millpond.resume("weights")
    assert numpy.array_equal(view, contents)


def test_a_pause_waits_for_work_that_nobody_recorded():
    array, view, _ = filled("weights", MIB)
    stream = millpond.new_stream("cpu")
    millpond.sleep(0.2, stream)
    write = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(lambda _: ctypes.memset(array.ptr, 7, MIB))
    library = ctypes.CDLL(f"{millpond.cmake_prefix()}/lib/libmillpond.so")
    assert library.millpond_stream_enqueue(-1, ctypes.c_void_p(stream.handle), write, None) == 0
    millpond.pause("weights")
    millpond.resume("weights")
    assert (view == 7).all()


def test_what_does_not_fit_raises_and_loses_nothing():
    _, view, contents = filled("weights", 32 * MIB)
    millpond.set_limit("16MiB", "pinned")
    with pytest.raises(millpond.OutOfMemoryError, match="the host cannot hold"):
        millpond.pause("weights")
    assert numpy.array_equal(view, contents)
    millpond.set_limit(None, "pinned")
    millpond.pause("weights")
    millpond.set_limit(millpond.stats("cpu").held_bytes + 48 * MIB, "cpu")
    other = filled(None, 32 * MIB)
    with pytest.raises(millpond.OutOfMemoryError, match="stays paused"):
        millpond.resume("weights")
    del other
    millpond.resume("weights")
    assert numpy.array_equal(view, contents)


def test_discarding_needs_no_host_memory():
    array = filled("cache", 32 * MIB)[0]
    millpond.set_limit(0, "pinned")
    millpond.pause("cache", discard=True)
    assert millpond.stats("cpu").paused_by_tag == {"cache": 32 * MIB}
    millpond.resume("cache")
    numpy.from_dlpack(array)[:] = 1


def files_in(folder):
    """Those that this process has mapped, with or without a name."""
    return sum(str(folder) in line for line in Path("/proc/self/maps").read_text().splitlines())


def test_a_pause_to_a_disk_takes_no_host_memory_and_leaves_no_file(device, tmp_path):
    library = numpy if device == "cpu" else pytest.importorskip("cupy")
    (folder := tmp_path / "a földer").mkdir()
    contents = numpy.random.default_rng(0).integers(256, size=40 * MIB, dtype="uint8")
    with millpond.tag("weights"):
        arrays = [millpond.empty(size, "uint8", device) for size in (700, 40 * MIB, 20 * MIB)]
    views = [library.from_dlpack(array) for array in arrays[:2]]
    for view in views:
        view[:] = library.asarray(contents[-view.size :])
    millpond.set_limit(0, "pinned")
    millpond.pause("weights", folder=folder)
    assert millpond.stats(device).paused_bytes >= 60 * MIB
    assert (files_in(folder), list(folder.iterdir())) == (1, [])
    del arrays[2]
    millpond.resume("weights")
    assert all(view.tobytes() == contents[-view.size :].tobytes() for view in views)
    assert files_in(folder) == 0


def test_a_disk_that_refuses_a_pause_is_named_and_nothing_is_lost(tmp_path):
    _, view, contents = filled("weights", 32 * MIB)
    with pytest.raises(ValueError, match=r"folder '.*/missing': No such file"):
        millpond.pause("weights", folder=tmp_path / "missing")
    with pytest.raises(ValueError, match="null"):
        millpond.pause("weights", folder=f"{tmp_path}\0")
    with pytest.raises(ValueError, match="takes no folder"):
        millpond.pause("weights", folder=tmp_path, discard=True)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (16 * MIB, limits[1]))
    try:
        with pytest.raises(millpond.OutOfMemoryError, match=r"32\.00 MiB cannot be written"):
            millpond.pause("weights", folder=tmp_path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert numpy.array_equal(view, contents)
    assert (millpond.stats("cpu").paused_bytes, list(tmp_path.iterdir())) == (0, [])


def test_millponds_calls_refuse_a_paused_array_by_name():
    array = filled("weights", MIB)[0]
    millpond.pause("weights")
    for use in (numpy.from_dlpack, millpond.share, lambda it: millpond.convert(it, "numpy")):
        with pytest.raises(Exception, match=r"paused: call millpond\.resume\('weights'\)"):
            use(array)


def test_tags_nest_and_belong_to_their_thread():
    arrays = []

    def allocate(size):
        arrays.append(millpond.empty(size, "uint8", "cpu"))

    with millpond.tag("outer"):
        with pytest.raises(KeyError), millpond.tag("inner"):
            allocate(1)
            with millpond.tag(None):
                allocate(2)
            raise KeyError
        allocate(4)
        (thread := threading.Thread(target=allocate, args=[8])).start()
        thread.join()
    allocate(16)
    assert millpond.stats("cpu").by_tag == {"outer": 4, "inner": 1}


@pytest.mark.parametrize(
    ("name", "text"),
    [("", "1 to 200 bytes"), ("x" * 201, "1 to 200 bytes"), ("a\0b", "printable"), (3, "string")],
)
def test_a_bad_tag_is_refused(name, text):
    with pytest.raises((TypeError, ValueError), match=text), millpond.tag(name):
        pass
    assert millpond._native.current_tag() is None


def test_an_unknown_tag_is_named_and_nothing_is_paused():
    _kept = filled("weights", 1)
    for call in (millpond.pause, millpond.resume):
        with pytest.raises(ValueError, match="no tag 'wieghts'; those used include '"):
            call("weights", "wieghts")
    assert millpond.stats("cpu").paused_bytes == 0


def test_memory_that_another_process_has_open_is_not_paused_until_it_lets_go():
    array, _, contents = filled("weights", 3 * MIB)
    with Peer() as peer:
        for _ in range(2):
            peer("len(opened := [handle.open()])", handle=millpond.share(array))
            assert peer("int(np.from_dlpack(opened[0]).sum())") == contents.sum()
            with pytest.raises(Exception, match="another process has it open"):
                millpond.pause("weights")
            peer("opened.clear()")
            eventually(lambda: millpond.stats("cpu").shared_bytes == 0)
            millpond.pause("weights")
            millpond.resume("weights")


def test_the_whole_pool_can_be_paused_and_used_meanwhile():
    program("""
        import millpond, numpy
        def view(**options): return numpy.from_dlpack(millpond.empty(999, device="cpu", **options))
        with millpond.tag("weights"):
            views = [view()]
        views += [view(), view(own_pages=True)]
        for value, one in enumerate(views): one[:] = value
        millpond.pause()
        assert millpond.stats("cpu").held_bytes == 0
        for _ in range(3): view()[:] = 9
        millpond.resume()
        assert [set(one) for one in views] == [{0}, {1}, {2}]
    """)


@pytest.mark.parametrize(("setting", "text"), [("check", "checked"), ("backing=malloc", "cuMem")])
def test_modes_that_cannot_pause_say_so(machine, setting, text):
    source = f"""
        array = millpond.empty(1, device=0)
        with pytest.raises(Exception, match="cannot be paused .*{text}"):
            millpond.pause()
    """
    machine.run(source, MILLPOND=setting)


@needs_torch
@needs_cupy
def test_every_librarys_arrays_and_the_backward_pass_get_the_tag(machine):
    source = """
        import cupy, torch
        def empty(**options): return torch.empty(MIB, device="cuda", **options)
        weight, gradient, pool = empty(requires_grad=True), empty(), torch.cuda.MemPool()
        with millpond.tag("model"):
            array = cupy.empty(MIB, "uint8")
            (weight * 2).backward(gradient)
            with torch.cuda.use_mem_pool(pool):
                private = empty()
        assert torch.autograd.is_multithreading_enabled()
        assert millpond.stats(0).by_tag == {"model": 9 * MIB}
        allocated = torch.cuda.memory_allocated()
        millpond.pause("model", discard=True)
        assert torch.cuda.memory_reserved() >= torch.cuda.memory_allocated() == allocated
        with torch.cuda.use_mem_pool(pool):
            pytest.raises(RuntimeError, empty).match("private pool is paused")
        millpond.resume("model")
    """
    machine.run(source)


@needs_torch
def test_a_workspace_of_cublas_gets_no_tag(simulated, tmp_path):
    source = f"""
        import ctypes, pathlib, torch
        from millpond.libraries.torch import shim_build
        from support import shared_library
        root = shim_build.torch_dir()
        library = ctypes.CDLL(shared_library('''
            #include <c10/core/Allocator.h>
            void take(size_t n) {{ new auto(c10::GetAllocator(c10::kCUDA)->allocate(n)); }}
            namespace at::cuda {{ void getCurrentCUDABlasHandle(char) {{ take(32); }} }}
            extern "C" void product() {{ at::cuda::getCurrentCUDABlasHandle(0); take(8); }}
        ''', pathlib.Path({str(tmp_path)!r}), f"-I{{root}}/include", f"{{root}}/lib/libc10.so"))
        torch.cuda.init()
        with millpond.tag("model"):
            library.product()
        assert (millpond.stats(0).by_tag, millpond.stats(0).live_bytes) == ({{"model": 8}}, 40)
    """
    simulated.run(source)


@needs_torch
def test_a_tensor_that_was_sent_and_given_back_is_sent_again_from_its_new_pages(machine):
    source = """
        import torch
        with millpond.tag("weights"):
            storage = torch.empty(MIB, device="cuda").untyped_storage()
        handles = []
        for _ in range(2):
            fields = storage._share_cuda_()
            handles.append(fields[1])
            with pytest.raises(Exception, match="another process"):
                millpond.pause("weights")
            torch.UntypedStorage._release_ipc_counter_cuda(fields[4], fields[5])
            millpond.pause("weights")
            with pytest.raises(Exception, match="is paused"):
                storage._share_cuda_()
            millpond.resume("weights")
        assert handles[0] != handles[1]
    """
    machine.run(source)


@needs_torch
@pytest.mark.parametrize("pooled", [False, True])
def test_a_pause_says_when_install_was_forgotten(simulated, pooled):
    source = """
        import millpond, torch
        with millpond.tag("weights"):
            weights = torch.empty(MIB, device="cuda")
        millpond.pause("weights")
    """
    assert ("cannot pause the arrays of torch" in simulated.run(source, pooled).stderr) != pooled


def test_ps_shows_what_is_paused_and_a_resume_borrows(tmp_path):
    with contextlib.closing(Card(tmp_path)) as card:
        job = card.process()
        job("""
            with millpond.tag("cache"): hold(3008)
            millpond.pause("cache", discard=True)
        """)
        lender = card.process(idle=3008)
        figures = figures_of(job)
        assert (figures["paused_bytes"], figures["by_tag/cache"]) == (3008 * MIB, 3008 * MIB)
        lender("millpond._native.set_lends(True)")
        job("millpond.resume('cache')")
        assert "paused_bytes" not in figures_of(job)


@pytest.mark.gpu
def test_a_trainer_and_a_generator_take_turns():
    words = python(PROJECT / "examples/take_turns.py").stdout.splitlines()[-1].split()
    assert int(words[1]) > 2000 > int(words[-3])


@pytest.mark.gpu
@pytest.mark.exclusive
def test_a_card_that_is_too_full_for_a_new_stream_is_paused():
    source = """
    import ctypes, millpond
    from support.legacy_ipc import byte_at, fill
    millpond.install()
    driver, taken = ctypes.CDLL("libcuda.so.1"), []
    with millpond.tag("weights"):
        weights = millpond.empty(1 << 30, "uint8", "cuda:0")
    fill(weights.ptr, 1 << 30, 7)
    for size in (ctypes.c_uint64(1 << bits) for bits in range(37, 11, -1)):
        while driver.cuMemAlloc_v2(ctypes.byref(block := ctypes.c_uint64()), size) == 0:
            taken.append(block)
    assert any(driver.cuStreamCreate(ctypes.byref(ctypes.c_void_p()), 1) for _ in range(64))
    millpond.pause("weights")
    driver.cuMemFree_v2(taken[0])
    millpond.resume("weights")
    assert byte_at(weights.ptr + (1 << 29)) == 7
    """
    program(source)


SHARED_POOL = """
    from millpond import _native
    from support.legacy_ipc import byte_at, fill
    pool = _native.open_private(0)
    for name in names:
        with millpond.tag(name):
            block = _native.allocate_privately(0, pool, 16 * MIB, 0, "job")
    fill(block, 16 * MIB, 7)
    def is_paused(): return millpond.stats(0).private_bytes == 0
"""


def test_a_pool_of_several_tags_is_paused_with_the_last_and_resumed_with_the_first(machine):
    source = """
    for first, last in names, names[::-1]:
        millpond.pause(first), millpond.resume(first), millpond.pause(last)
        assert not is_paused()
        millpond.pause(first, discard=True)
        assert is_paused()
        copy = ctypes.c_ubyte()
        assert _native.read_paused(block, 1, ctypes.addressof(copy)), "the other tag wants a copy"
        millpond.resume(last)
        assert not is_paused()
        millpond.resume(first)
    assert "simulated_gpus" in globals() or byte_at(block) == 7
    """
    machine.run("    import ctypes; names = 'one', 'other'" + SHARED_POOL + source)


def test_a_pool_of_several_tags_keeps_its_copy_in_the_folder_of_an_earlier_pause(machine, tmp_path):
    source = f"""
    millpond.pause("weights", folder={str(tmp_path)!r})
    millpond.pause("cache", discard=True)
    assert is_paused() and millpond.stats("pinned").live_bytes == 0
    assert {str(tmp_path / "millpond-")!r} in open("/proc/self/maps").read()
    """
    machine.run('\n    names = "weights", "cache"' + SHARED_POOL + source)


def test_a_pool_that_has_also_served_no_tag_is_paused_only_with_everything(machine):
    source = """
    millpond.pause("one")
    assert not is_paused()
    millpond.pause()
    assert is_paused()
    """
    machine.run("    names = 'one', None" + SHARED_POOL + source)
