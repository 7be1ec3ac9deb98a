"""Spilling and offloading, from Python. tests/cpp has the choice of pages, and their contents."""

import os

import pytest

from support import command, program
from support.machines import Machine


def test_a_job_past_its_limit_spills_with_one_warning_and_comes_home(machine):
    source = """
        def block(size): return millpond.empty(size * MIB, "uint8", 0)
        blocks = [block(64), block(32), block(16)]
        stats = millpond.stats(0)
        assert (stats.held_bytes, stats.spilled_bytes) == (64 * MIB, 48 * MIB)
        assert "48.00 MiB is spilled to the host" in millpond.report(0)
        pytest.raises(millpond.OutOfMemoryError, block, 32)
        del blocks[0]
        millpond.resume()
        assert millpond.stats(0).spilled_bytes == 0
        millpond.trim()
        assert millpond.stats(0).held_bytes == 48 * MIB
    """
    warnings = machine.run(source, MILLPOND="limit=64MiB,spill=64MiB").stderr
    assert warnings.count("millpond:") == warnings.count("lacked 48.00 MiB") == 1


@pytest.mark.gpu
def test_kernels_and_copies_work_on_a_block_that_is_partly_spilled():
    source = """
        import millpond, torch
        millpond.install()
        tensor = torch.empty(24 << 20, dtype=torch.int32, device="cuda")
        assert millpond.stats(0).spilled_bytes == millpond.stats(0).held_bytes == 48 << 20
        tensor.zero_().add_(3)
        assert tensor.cpu().unique().tolist() == [3]
        tensor.copy_(torch.ones(24 << 20, dtype=torch.int32))
        assert tensor.max().item() == tensor.min().item() == 1
    """
    program(source, MILLPOND="limit=56MiB,spill=64MiB")


@pytest.mark.gpu
def test_what_is_resumed_on_the_host_has_its_contents():
    source = """
        import millpond, torch
        millpond.install()
        tensors = []
        for tag in "first", "second":
            with millpond.tag(tag):
                tensors.append(torch.arange(24 << 20, dtype=torch.int32, device="cuda"))
            millpond.pause(tag)
        millpond.resume()
        assert millpond.stats(0).spilled_bytes == 64 << 20
        assert all(one.cpu().equal(torch.arange(24 << 20, dtype=torch.int32)) for one in tensors)
    """
    program(source, MILLPOND="limit=128MiB,spill=128MiB")


def test_run_passes_spill_on(tmp_path):
    (tmp_path / "job.py").write_text("import os; print(os.environ['MILLPOND'])")
    assert command("run", "--spill", "1KiB", tmp_path / "job.py").stdout == "on,spill=1KiB\n"
    assert command("run", "--spill", "50%", tmp_path / "job.py").stdout == "on,spill=50%\n"
    assert "percentage" in command("run", "--spill", "101%", "job.py", status=1).stderr
    assert "not a size" in command("run", "--spill", "lots", "job.py", status=1).stderr


@pytest.mark.gpu
def test_values_survive_a_pause_and_a_spill_on_the_gpu():
    source = """
        import cupy, torch
        with millpond.tag("weights"):
            tensors = [torch.randn(size, device="cuda") for size in (3, MIB, 5 * MIB + 1)]
        expected = [tensor.cpu() for tensor in tensors]
        torch.cuda._sleep(1 << 28)
        tensors[0] += 1
        expected[0] += 1
        millpond.pause("weights")
        millpond.resume("weights")
        millpond.set_limit(millpond.stats().held_bytes)
        tensors.append(torch.ones(16 * MIB, device="cuda"))
        expected.append(torch.ones(16 * MIB))
        assert millpond.stats().spilled_bytes > 0
        assert int(cupy.from_dlpack(tensors[-1]).sum()) == 16 * MIB
        millpond.set_limit(None)
        millpond.resume()
        assert millpond.stats().spilled_bytes == 0
        assert all(torch.equal(one.cpu(), other) for one, other in zip(tensors, expected))
    """
    Machine().run(source, MILLPOND="spill=1GiB")


def test_a_percentage_is_of_the_hosts_memory(simulated):
    source = """
        with pytest.raises(millpond.OutOfMemoryError) as error:
            blocks = [millpond.empty(16 * MIB, "uint8", 0) for _ in range(10**5)]
        print(millpond._native.spill_stats(0)["peak_spilled_bytes"], error.value)
    """
    spilled, error = simulated.run(source, MILLPOND="limit=64MiB,spill=1%").stdout.split(" ", 1)
    assert 0 < int(spilled) <= os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGESIZE") / 100
    assert "spill more than" in error


def test_the_error_suggests_spilling_only_where_that_would_help(simulated):
    source = """
        def suggests(size, device=0):
            with pytest.raises(millpond.OutOfMemoryError) as error:
                millpond.empty(size, "uint8", device)
            return "--spill" in str(error.value)
        assert suggests(128 * MIB) == is_paged
        assert not suggests(128 * MIB, "cpu") and not suggests(1 << 48)
    """
    simulated.run(source, before="is_paged = True", MILLPOND="limit=64MiB")
    simulated.run(source, before="is_paged = False", MILLPOND="limit=64MiB,backing=malloc")


def test_an_offloaded_tag_takes_no_room_until_it_is_resumed(machine):
    source = """
        from support.legacy_ipc import byte_at, fill
        with millpond.tag("teacher"):
            teacher = millpond.empty(64 * MIB, "uint8", 0)
        address = teacher.__cuda_array_interface__["data"][0]
        fill(address, 64 * MIB, 7)
        student = millpond.empty(32 * MIB, "uint8", 0)
        for move, held in (millpond.offload, 32), (millpond.offload, 32), (millpond.resume, 96):
            move("teacher")
            stats = millpond.stats(0)
            assert (stats.held_bytes, stats.spilled_bytes) == (held * MIB, (96 - held) * MIB)
            assert "simulated_gpus" in globals() or byte_at(address) == 7
        with pytest.raises(ValueError, match="pupil"):
            millpond.offload("teacher", "pupil")
    """
    assert "millpond" not in machine.run(source).stderr


BLOCKS = """
        def blocks(count, mib, tag=None):
            with millpond.tag(tag):
                return [millpond.empty(int(mib * MIB), "uint8", 0) for _ in range(count)]
        def held_spilled_paused():
            stats = millpond.stats(0)
            return stats.held_bytes // MIB, stats.spilled_bytes // MIB, stats.paused_bytes // MIB
"""


def test_tags_that_do_not_fit_together_resume_partly_on_the_host(machine):
    source = """
        first = blocks(6, 32, "first"); millpond.pause("first")
        second = blocks(6, 32, "second"); millpond.pause("second")
        millpond.resume()
        assert held_spilled_paused() == (256, 128, 0)
    """
    machine.run(BLOCKS + source, MILLPOND="limit=256MiB,spill=128MiB")


def test_a_resume_that_the_spill_size_cannot_hold_leaves_all_paused(machine):
    source = """
        first = blocks(6, 32, "first"); millpond.pause("first")
        second = blocks(6, 32, "second"); millpond.pause("second")
        pytest.raises(millpond.OutOfMemoryError, millpond.resume)
        assert held_spilled_paused() == (0, 0, 384)
    """
    machine.run(BLOCKS + source, MILLPOND="limit=256MiB,spill=112MiB")


def test_what_a_resume_leaves_on_the_host_does_not_pass_the_spill_size(machine):
    source = """
        cold = blocks(6, 32, "cold"); millpond.offload("cold")
        hot = blocks(8, 32)
        millpond.resume("cold")
        hot += blocks(1, 32)
        assert held_spilled_paused() == (256, 224, 0)
    """
    machine.run(BLOCKS + source, MILLPOND="limit=256MiB,spill=64MiB")


def test_new_small_arrays_of_an_offloaded_tag_lie_on_the_gpu(machine):
    source = """
        kept = blocks(40, 0.5, "cold"); millpond.offload("cold")
        kept[1:] = []
        kept += blocks(39, 0.5, "cold")
        assert held_spilled_paused()[0] == 20
    """
    machine.run(BLOCKS + source)


def test_millponds_own_trim_gives_back_the_spare_host_pages_that_a_librarys_keeps(machine):
    source = """
        for _ in range(2):
            kept = blocks(2, 32, "cold"); millpond.offload("cold"); millpond.resume("cold")
            millpond.trim(0)
        assert "64.00 MiB is spare" in millpond.report(0)
        millpond.trim()
        assert millpond._native.spill_stats(0)["spare_bytes"] == 0
    """
    machine.run(BLOCKS + source)


@pytest.mark.parametrize("move", ["pause", "offload"])
def test_cupy_counts_and_trims_idle_memory_beside_memory_that_has_moved(machine, move):
    pytest.importorskip("cupy")
    source = f"""
        import cupy
        pool = cupy.get_default_memory_pool()
        with millpond.tag("cold"):
            kept = cupy.cuda.alloc(128 * MIB)
        millpond.{move}("cold")
        cupy.cuda.alloc(64 * MIB)
        assert (pool.free_bytes(), pool.total_bytes()) == (64 * MIB, 192 * MIB)
        pool.free_all_blocks()
        assert millpond.stats(0).held_bytes == 0
    """
    machine.run(source)
