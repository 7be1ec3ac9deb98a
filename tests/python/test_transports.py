"""Libraries that register the pool's memory, and other tools on the driver, on simulated GPUs."""

import shutil
import textwrap

import pytest

from support import native_library, program
from support.simulation import simulator

ASKING = """
    extern "C" int cuPointerGetAttribute(void*, int, unsigned long);
    extern "C" unsigned long ask(int attribute, unsigned long pointer) {
      unsigned long value = 0;
      cuPointerGetAttribute(&value, attribute, pointer);
      return value;
    }
"""
PRELUDE = """
import ctypes
from millpond import _native
from support.legacy_ipc import *
IPC_CAPABLE = 10
def allocate(size): return _native.allocate(0, size, 0, "job")
def load(path):
    ask = ctypes.CDLL(path).ask
    ask.argtypes, ask.restype = [ctypes.c_int, c_size_t], c_size_t
    return ask
def is_one_piece(block, size):
    # The driver answers for a segment itself, and the simulated one gives a handle of any.
    retain = driver().cuMemRetainAllocationHandle
    base, length = address_range(block)
    return retain(byref(c_size_t()), c_size_t(block)) == 0 and block + size <= base + length
"""


def run(machine, source, **options):
    return machine.run(PRELUDE + textwrap.dedent(source), **options)


@pytest.mark.parametrize("order", ["UCX first", "tap first"])
@pytest.mark.parametrize("mode", ["bistro", "reloc"])
def test_ucxs_own_hooks_hear_of_the_pools_pages(simulated, mode, order):
    pytest.importorskip("libucx")
    hook = """
        import ctypes, libucx, os
        folder = os.path.dirname(libucx.__file__) + "/lib"
        libucx.load_library()
        ucm = ctypes.CDLL(folder + "/libucm.so.0")
        MAPPED, UNMAPPED, events = 1 << 20, 1 << 21, []
        @ctypes.CFUNCTYPE(None, ctypes.c_int, ctypes.POINTER(ctypes.c_size_t), ctypes.c_void_p)
        def note(kind, event, _): events.append((kind, range(event[0], event[0] + event[1])))
        assert ucm.ucm_set_event_handler(MAPPED | UNMAPPED, 0, note, None) == 0
        def last_event(address): return [kind for kind, span in events if address in span][-1]
    """
    source = """
        events.clear()
        block = allocate(40 * MIB)
        assert last_event(block) == last_event(block + 39 * MIB) == MAPPED
        _native.free(block), millpond.trim()
        assert last_event(block) == last_event(block + 39 * MIB) == UNMAPPED
        assert driver().cuMemAlloc_v2(byref(served := c_size_t()), c_size_t(MIB)) == 0
        assert millpond.stats(0).by_library["native"] == MIB
        assert driver().cuMemFree_v2(served) == 0 and last_event(served.value) == MAPPED
        assert _native.tap_info()[0] == "in force"
        os._exit(0)
    """
    before = hook if order == "UCX first" else ""
    settings = {"UCX_MEM_CUDA_HOOK_MODE": mode, "MILLPOND": "native=pool"}
    run(simulated, source if before else hook + source, before=before, **settings)


def test_once_ucx_has_seen_a_block_no_later_one_overlaps_it(simulated, tmp_path):
    ucx = native_library.build(tmp_path, "libuct_cuda.so", ASKING)
    source = f"""
        ask = load({ucx!r})
        seen, idle = allocate(64 * MIB), allocate(256 * MIB)
        _native.free(idle)
        assert not is_one_piece(seen, 64 * MIB)
        assert ask(IPC_CAPABLE, seen) == 1 and ask(RANGE_SIZE, seen) == 64 * MIB
        _native.free(seen)
        later = allocate(48 * MIB)
        assert later not in range(seen, seen + 64 * MIB) and is_one_piece(later, 48 * MIB)
        _native.free(later)
        assert allocate(48 * MIB) == later
        driver().cuCtxSynchronize(), allocate(100 * MIB)
        assert millpond.stats(0).held_bytes == 148 * MIB
        with millpond.tag("model"):
            tagged = allocate(32 * MIB)
        assert ask(IPC_CAPABLE, tagged) == 0 and attribute(IPC_CAPABLE, tagged) == 1
        millpond.pause()
        assert (millpond.stats(0).paused_bytes, fill(later, MIB, 1)) == (32 * MIB, 0)
    """
    assert run(simulated, source).stderr.count("UCX may register arrays") == 1


def test_with_a_chosen_backing_ucx_gets_no_handle_that_it_could_misuse(simulated, tmp_path):
    ucx = native_library.build(tmp_path, "libuct_cuda.so", ASKING)
    source = f"""
        assert load({ucx!r})(IPC_CAPABLE, allocate(64 * MIB)) == 0
        assert not is_one_piece(allocate(64 * MIB), 64 * MIB)
    """
    assert run(simulated, source, MILLPOND="backing=vmm").stderr == ""


@pytest.mark.parametrize("has_module", [True, False])
@pytest.mark.parametrize("name", ["libfabric.so.1", "libnixl.so", "libtransfer_engine.so"])
def test_a_transport_that_pins_through_the_kernel_gets_one_piece(tmp_path, name, has_module):
    with_module = f"""
        #include <string.h>
        #include <fcntl.h>
        extern "C" int faccessat(int, const char*, int, int);
        extern "C" int access(const char* path, int mode) {{
          if (strncmp(path, "/sys/module/", 12) != 0) return faccessat(AT_FDCWD, path, mode, 0);
          return {int(has_module)} && strcmp(path + 12, "nvidia_peermem") == 0 ? 0 : -1;
        }}
    """
    kernel = native_library.build(tmp_path, "kernel.so", with_module)
    transport = native_library.build(tmp_path, name, ASKING)
    source = f"""
        import millpond
        millpond.install()
        assert not is_one_piece(allocate(64 << 20), 64 << 20)
        load({transport!r})
        assert is_one_piece(allocate(64 << 20), 64 << 20) == {has_module}
    """
    program(PRELUDE + textwrap.dedent(source), LD_PRELOAD=f"{kernel} {simulator()}")


def test_what_nccl_has_registered_is_not_paused(simulated, tmp_path):
    nccl = native_library.build(tmp_path, "libnccl.so.2", ASKING)
    source = f"""
        ask = load({nccl!r})
        with millpond.tag("model"):
            registered, checked = allocate(32 * MIB), allocate(64 * MIB)
        ask(RANGE_START, registered), ask(IPC_CAPABLE, checked)
        before = attribute(7, registered)
        millpond.pause("model")
        assert millpond.stats(0).paused_bytes == 64 * MIB
        millpond.resume("model")
        assert attribute(7, registered) == before
    """
    run(simulated, source)


@pytest.mark.parametrize(
    ("variable", "file", "expected"), [(None, "", "0"), ("1", "", "1"), (None, "=1", None)]
)
def test_nccl_registers_no_captured_buffer_unless_the_user_says(tmp_path, variable, file, expected):
    (tmp_path / "nccl.conf").write_text(f"NCCL_DEBUG=WARN\nNCCL_GRAPH_REGISTER{file}\n")
    source = f"""
        import os, millpond
        os.environ.pop("NCCL_GRAPH_REGISTER", None)
        os.environ.update({{"NCCL_GRAPH_REGISTER": {variable!r}}} if {variable} else {{}})
        millpond.install()
        assert os.environ.get("NCCL_GRAPH_REGISTER") == {expected!r}
    """
    program(source, NCCL_CONF_FILE=str(tmp_path / "nccl.conf"))


@pytest.mark.parametrize(
    ("function", "state"), [("cuGraphUpload", "in force"), ("cuStreamBeginCaptureToCig", "failed")]
)
def test_another_tools_answer_ends_the_tap_only_if_something_could_pass(tmp_path, function, state):
    """The simulated driver's look-up prefers a name with this suffix, wherever that is defined."""
    tool = native_library.build(tmp_path, "tool.so", f'extern "C" void {function}_v2() {{}}')
    source = f"""
        import millpond
        millpond.install()
        millpond.empty(1, device="cuda:0")
        assert millpond._native.tap_info()[0] == {state!r}
    """
    program(source, LD_PRELOAD=f"{tool} {simulator()}")


@pytest.mark.parametrize("mode", ["watch", "off"])
def test_a_tool_that_manages_only_cu_mem_alloc_sees_all_of_the_pool(tmp_path, mode):
    code = """
        #include <dlfcn.h>
        extern "C" {
        unsigned long seen = 0;
        int cuMemAlloc_v2(void* pointer, unsigned long size) {
          seen += size;
          return ((decltype(&cuMemAlloc_v2))dlsym(RTLD_NEXT, "cuMemAlloc_v2"))(pointer, size);
        }
        }
    """
    tool = native_library.build(tmp_path, "tool.so", code, simulator())
    source = f"""
        import ctypes, millpond
        millpond.install()
        array = millpond.empty(64 << 20, "uint8", "cuda:0")
        seen = ctypes.c_size_t.in_dll(ctypes.CDLL({tool!r}), "seen").value
        assert seen == millpond.stats(0).held_bytes == 64 << 20
    """
    result = program(source, LD_PRELOAD=simulator(), MILLPOND=f"native={mode},driver={tool}")
    assert "another tool manages what cuMemAlloc gives" in result.stderr


def test_a_driver_that_the_program_loads_by_its_path_is_the_only_one_if_it_is_named(tmp_path):
    for folder in "system", "compat":
        (tmp_path / folder).mkdir()
        shutil.copy(simulator(), tmp_path / folder / "libcuda.so.1")
    wanted = str(tmp_path / "compat/libcuda.so.1")
    source = f"""
        import ctypes, millpond
        millpond.install()
        ctypes.CDLL({wanted!r}, ctypes.RTLD_GLOBAL), ctypes.CDLL("libcuda.so.1")
        millpond.empty(1, device="cuda:0")
        loaded = {{line.split()[-1] for line in open("/proc/self/maps") if "libcuda" in line}}
        assert loaded == {{{wanted!r}}} and millpond._native.tap_info()[0] == "in force"
    """
    program(source, LD_LIBRARY_PATH=str(tmp_path / "system"), MILLPOND=f"driver={wanted}")
