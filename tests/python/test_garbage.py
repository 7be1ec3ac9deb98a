"""Python's cycles are collected before a request of PyTorch's fails."""

import textwrap

import pytest

pytest.importorskip("torch")

PRELUDE = """
import ctypes, gc, os, threading, time, torch
millpond.set_limit(128 * MIB)
gc.disable()
collections = []
gc.callbacks.append(lambda phase, info: phase == "start" and collections.append(info))

def empty(mib):
    return torch.empty(mib * MIB, dtype=torch.uint8, device="cuda")

def litter(*things):
    cycle = list(things)
    cycle.append(cycle)

def fits(mib):
    try:
        empty(mib)
    except RuntimeError as error:
        assert "CUDA out of memory" in str(error)
        return False
    return True

def failures():
    rows = millpond._native.list_processes()
    return sum(figures.get("failures", 0) for pid, *_, figures in rows if pid == os.getpid())
"""


def run(machine, source, **options):
    return machine.run(PRELUDE + textwrap.dedent(source), **options)


def test_a_job_runs_on_though_garbage_holds_the_memory(machine, tmp_path):
    source = """
        heard = []
        empty(1), torch._C._cuda_attach_out_of_memory_observer(lambda *_: heard.append(1))
        for _ in range(6):
            litter(empty(48))
        assert len(collections) == 2
        assert (torch.cuda.memory_stats()["num_ooms"], heard, failures()) == (0, [], 0)
    """
    run(machine, source, MILLPOND=f"dump={tmp_path}")
    assert list(tmp_path.iterdir()) == []


def test_it_works_under_a_fraction_and_in_a_backward_pass(machine):
    source = """
        millpond.set_limit(None)
        torch.cuda.set_per_process_memory_fraction(150 * MIB / torch.cuda.mem_get_info()[1])
        weight = torch.empty(8 * MIB, device="cuda", requires_grad=True)
        doubled, gradient = weight * 2, torch.empty_like(weight)
        litter(empty(40))
        doubled.backward(gradient)
        assert len(collections) == 1
    """
    run(machine, source)


def test_it_works_on_the_pluggable_allocator(machine):
    before = """
        from millpond.libraries.torch import shim_build
        def refuse(*_): raise shim_build.ShimError("the test wants none")
        shim_build.find_or_build = refuse
    """
    source = """
        assert torch.cuda.get_allocator_backend() == "pluggable"
        litter(empty(96))
        assert fits(96)
    """
    run(machine, source, before=before, may_fork=False)


def test_a_program_that_catches_errors_in_a_loop_pays_for_one_collection(machine):
    source = """
        held = empty(64)
        assert not any(fits(1000) for _ in range(50))
        assert collections == []  # No collection could make room for those.
        assert not any(fits(96) for _ in range(50))
        assert (len(collections), failures()) == (1, 100)
        litter(empty(48))
        assert fits(48)
    """
    run(machine, source)


def test_nothing_is_collected_during_a_capture(machine):
    source = """
        litter(empty(96))
        millpond._native.begin_capture(0)
        assert not fits(96) and collections == []
        millpond._native.end_capture(0)
        assert fits(96)
    """
    run(machine, source)


def test_a_request_fails_rather_than_wait_for_a_gil_that_waits_for_it(simulated):
    """One thread allocates under a native lock. The other waits for that lock with the GIL."""
    source = """
        import tempfile, pathlib
        from support import shared_library
        library = shared_library('''
            #include <atomic>
            #include <cstddef>
            #include <mutex>
            #include <unistd.h>
            extern "C" int millpond_allocate(int, size_t, void*, unsigned, void**);
            static std::mutex mutex;
            static std::atomic<bool> is_locked, has_gil;
            extern "C" int allocate(unsigned library) {
              const std::lock_guard guard(mutex);
              for (is_locked = true; !has_gil;) usleep(100);
              void* block;
              return millpond_allocate(0, 96 << 20, nullptr, library, &block);
            }
            extern "C" bool has_locked() { return is_locked; }
            extern "C" void lock() { has_gil = true, mutex.lock(), mutex.unlock(); }
        ''', pathlib.Path(tempfile.mkdtemp()), f"{millpond.cmake_prefix()}/lib/libmillpond.so")
        litter(empty(96))
        statuses, torch_number = [], millpond._native.library_number("torch")
        request = lambda: statuses.append(ctypes.CDLL(library).allocate(torch_number))
        (thread := threading.Thread(target=request)).start()
        while not ctypes.CDLL(library).has_locked() & 1: time.sleep(0.001)
        ctypes.PyDLL(library).lock()
        thread.join(), time.sleep(0.05)
        assert statuses != [0] and collections == []
    """
    run(simulated, source)


def test_a_finaliser_may_allocate_and_raise(machine):
    source = """
        class Odd:
            def __del__(self):
                outcomes.extend([fits(1), fits(127)])
                raise ValueError("from a finaliser")
        outcomes, held = [], empty(16)
        litter(empty(96), Odd())
        assert fits(96) and outcomes == [True, False]
    """
    assert "from a finaliser" in run(machine, source).stderr


def test_threads_that_fail_together_wait_for_one_collection(machine):
    source = """
        class Slow:
            def __del__(self):
                time.sleep(0.2)
        litter(Slow(), [empty(10) for _ in range(12)])
        outcomes = []
        threads = [threading.Thread(target=lambda: outcomes.append(fits(16))) for _ in range(4)]
        [thread.start() for thread in threads], [thread.join() for thread in threads]
        assert outcomes == [True] * 4
    """
    run(machine, source)


def test_a_request_gives_up_on_a_finaliser_that_waits_for_its_lock(machine):
    source = """
        lock, outcomes = threading.RLock(), []
        class Entry:
            def __del__(self):
                outcomes.append(lock.acquire(timeout=8))
        litter(empty(96), Entry())
        with lock:
            assert not fits(96)
        while not outcomes: time.sleep(0.01)
        assert outcomes == [True]
    """
    run(machine, source)


def test_a_finalisers_child_process_gets_signals(machine):
    source = """
        import signal
        class Parent:
            def __del__(self):
                masks.append(signal.pthread_sigmask(signal.SIG_BLOCK, []))
        masks = []
        litter(empty(96), Parent())
        assert fits(96) and masks == [set()]
    """
    run(machine, source)
