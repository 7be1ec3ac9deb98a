"""Processes that share one simulated card of 4 GiB. Sizes are in MiB."""

import os
import pickle
import random
import signal
import time

import pytest

import millpond
from support import command, program
from support.cards import answer, figures_of, socket_names, wait_until_waiting
from support.peers import eventually

FOREVER = "patience=1000"  # A test that waited for it would time out.


def test_only_a_process_that_was_told_to_lend_does(card):
    hoarder, asker = card.process(idle=3000), card.process()
    assert not asker("fits(2048)")
    assert hoarder("held()") >= 3000
    hoarder("millpond._native.set_lends(True)")
    assert asker("fits(2048)")
    assert 1500 < hoarder("held()") < 2048, "it lends what is lacking, and little more"
    assert hoarder("driver().simTakeViolations()") == 0


def test_being_watched_calls_no_driver_function_but_for_the_gpus_name(card):
    job = card.process(live=100, idle=100)
    figures_of(job)
    calls = job("driver().simCalls(b'')")
    assert all(figures_of(job)["live_bytes"] == 100 << 20 for _ in range(20))
    assert job("driver().simCalls(b'')") == calls


def test_four_processes_take_turns_with_most_of_the_card(card):
    four = [card.process("lend") for _ in range(4)]
    for process in four * 2:
        process("use(2730)")
        assert process("held()") >= 2730


def test_four_patient_processes_that_start_at_once_all_finish(card):
    four = [card.process(f"lend,{FOREVER}") for _ in range(4)]
    for process in four:
        process.start("[(hold(2730), time.sleep(0.02), drop()) for _ in range(3)]")
    assert [len(answer(process)) for process in four] == [3] * 4


def test_several_lenders_make_up_one_loan(card):
    lenders = [card.process("lend", idle=1200) for _ in range(3)]
    assert card.process()("fits(3500)")
    assert sum(lender("held()") for lender in lenders) < 500


def test_a_library_with_no_adapter_borrows_through_the_tap_and_ps_names_it(card):
    lender, asker = card.process("lend", idle=3000), card.process("native=watch")
    asker("millpond.install([]), hold(1), allocate_natively(2048)")
    assert lender("held()") < 2048
    figures = figures_of(asker)
    assert figures["outside_bytes"] == 2048 << 20
    assert [size for name, size in figures.items() if name.startswith("by_file/")] == [2048 << 20]


def test_a_process_that_cannot_even_start_its_pool_borrows(card):
    lender = card.process("lend", idle=4064)
    assert card.process()("fits(1)")
    assert lender("held()") < 4064


@pytest.mark.parametrize("keep", [1000, 1024])
def test_a_lender_keeps_its_floor_and_its_live_blocks(card, keep):
    lender, asker = card.process(f"lend,keep={keep}MiB", live=512, idle=3000), card.process()
    assert not asker("fits(3200)")
    assert lender("held()") > 3500, "a loan that cannot suffice is not asked for"
    while asker("fits(256)"):
        assert lender("held()") >= keep
    assert keep <= lender("held()") < keep + 256
    assert lender("millpond.stats(0).live_bytes") == 512 << 20


def test_segments_are_lent_whole_or_not_at_all(card):
    lender, asker = card.process("lend,backing=malloc,keep=1GiB", idle=3000), card.process()
    assert not asker("fits(2048)")
    lender("millpond._native.set_keep(0)")
    assert asker("fits(2048)")
    assert lender("held()") == 0


def test_nobody_is_asked_under_the_own_limit_or_while_own_memory_is_idle(card):
    lender = card.process("lend", idle=2048)
    asker = card.process(f"limit=2000MiB,{FOREVER}", idle=1900)
    assert asker("fits(1000), fits(900), fits(512)") == (True, True, False)
    assert lender("held()") == 2048


def test_gpus_are_matched_by_uuid_and_not_by_number(card):
    lender = card.process("lend", cards=("other", "card"))
    lender("use(3000, 0), use(3000, 1)")
    assert card.process()("fits(3000)")
    assert lender("held(0) >= 3000, held(1) < 1100") == (True, True)


def test_a_lender_answers_while_it_holds_the_gil(card):
    lender = card.process("lend", idle=3000)
    lender.start("pipe.send((True, 'blocked')), ctypes.PyDLL(None).pause()")
    assert answer(lender) == "blocked"
    assert card.process()("fits(3000)")


def test_a_loan_waits_for_the_work_on_freed_memory(card):
    lender = card.process("lend")
    lender("""
        stream = millpond.new_stream(0)
        block = millpond._native.allocate(0, 3000 << 20, stream.handle, "job")
        size, handle = ctypes.c_size_t(3000 << 20), ctypes.c_void_p(stream.handle)
        assert driver().cuMemsetD8Async(ctypes.c_size_t(block), 1, size, handle) == 0
        millpond._native.free(block)
    """)
    assert card.process()("fits(3000)")
    assert lender("driver().simTakeViolations()") == 0


@pytest.mark.parametrize("backing", ["vmm", "malloc"])
def test_a_loan_is_put_off_until_a_capture_is_over(card, backing):
    lender = card.process(f"lend,fence=context,backing={backing}", idle=3000)
    asker = card.process(FOREVER)
    lender("""
        stream = millpond.new_stream(0)
        handle, graph = ctypes.c_void_p(stream.handle), ctypes.c_void_p()
        assert driver().cuStreamBeginCapture_v2(handle, 0) == 0
        queries = driver().simCalls(b"cuStreamIsCapturing")
        None
    """)
    asker.start("fits(3000)")
    lender("eventually(lambda: driver().simCalls(b'cuStreamIsCapturing') > queries + 20)")
    assert lender("driver().cuStreamEndCapture(handle, ctypes.byref(graph))") == 0
    assert answer(asker)
    assert lender("driver().simTakeViolations()") == 0


def test_a_second_asker_leaves_the_first_its_loan(card):
    lender, first, second = card.process("lend", idle=4000), card.process(), card.process()
    for asker in (first, second):
        asker("hold(1)")
    first("hold(8), driver().simSignalAt(b'cuMemCreate', 2, signal.SIGSTOP)")
    first.start("fits(1900)")
    eventually(lambda: lender("held()") < 2200)
    second.start("fits(1950)")
    time.sleep(0.2)
    first.resume()
    assert (answer(first), answer(second)) == (True, True)


def test_a_stopped_lender_costs_a_bounded_wait_and_lends_nothing_later(card):
    stopped, willing = card.process("lend", idle=2000), card.process("lend", idle=2000)
    asker = card.process()
    stopped.stop()
    assert asker("fits(1500)")
    asker.start("fits(1500)")
    assert not answer(asker)
    stopped.resume()
    assert figures_of(stopped)["held_bytes"] == 2000 << 20
    assert asker("fits(1500)")
    assert willing("held()") < 500


def test_an_asker_that_is_stopped_in_its_turn_costs_a_bounded_wait(card):
    lender, stopped, asker = card.process("lend", idle=4000), card.process(), card.process()
    stopped("hold(8), driver().simSignalAt(b'cuMemCreate', 2, signal.SIGSTOP)")
    stopped.start("fits(512)")
    eventually(lambda: lender("held()") < 3600)
    asker.start("fits(2048)")
    assert answer(asker)


def test_a_patient_request_gets_what_a_lender_frees(card):
    holder, asker = card.process("lend", live=3000), card.process(FOREVER)
    asker.start("fits(3000)")
    wait_until_waiting(asker)
    holder("drop()")
    assert answer(asker)
    assert "awaited_bytes" not in figures_of(asker)


def test_a_patient_request_gets_what_an_exit_frees_even_if_that_lags(card):
    holder, asker = card.process(live=1000), card.process(FOREVER)
    lagging = card.process()
    lagging("allocate_natively(2000)")
    asker.start("fits(2000)")
    wait_until_waiting(asker)
    lagging("allocate_natively(900)")
    holder.kill()
    time.sleep(0.1)
    lagging.kill()
    assert answer(asker)


def test_a_patient_request_lets_other_threads_run_and_gets_what_they_free(card):
    card.process(live=2048)
    asker = card.process(FOREVER, live=1800)
    asker("""
        results = []
        thread = threading.Thread(target=lambda: results.append(fits(1800)))
        thread.start()
    """)
    wait_until_waiting(asker)
    assert asker("drop(), thread.join(), results")[-1] == [True]


def test_patience_ends_and_is_not_doubled_by_a_librarys_retry(card):
    card.process(live=3000)
    asker = card.process("patience=0.4")
    did_fit, seconds = asker("timed(fits, 3000)")
    assert not did_fit
    assert seconds >= 0.4
    asker("millpond._native.set_patience(1000)")
    assert not asker("fits(3000)")


def test_a_request_that_nothing_can_help_does_not_wait(card):
    asker = card.process(FOREVER, live=3000)
    assert not asker("fits(2000)")
    card.process(live=500)
    assert not asker("fits(2000)")


def test_when_all_are_waiting_the_last_one_fails_and_the_others_go_on(card):
    *earlier, last = (card.process(f"lend,{FOREVER}", live=1200) for _ in range(3))
    for process in earlier:
        process.start("hold(1200), drop(), drop()")
        wait_until_waiting(process)
    last.start("fits(1200)")
    assert not answer(last)
    assert not any(process.pipe.poll() for process in earlier)
    last("drop()")
    for process in earlier:
        answer(process)


def test_ctrl_c_ends_the_wait_of_millponds_own_arrays(card):
    card.process(live=3000)
    asker = card.process(FOREVER)
    asker.start("""
        try: millpond.empty(3000 << 20, "uint8", device=0)
        except KeyboardInterrupt: interrupted = True
        interrupted
    """)
    wait_until_waiting(asker)
    os.kill(asker.process.pid, signal.SIGINT)
    assert answer(asker)


# Each driver call that a side makes during a loan of 60 pages, and how often at the least.
KILL_POINTS = {
    "lender": {"cuStreamIsCapturing": 2, "cuEventRecord": 1, "cuMemUnmap": 1, "cuMemRelease": 60},
    "asker": {"cuMemGetInfo_v2": 6, "cuDeviceGetUuid_v2": 1, "cuMemCreate": 60, "cuMemMap": 60},
}


@pytest.mark.parametrize("victim", ["lender", "asker"])
def test_either_side_is_killed_at_50_seeded_points(card, victim):
    card.process(live=2400)
    survivor = card.process("lend", idle=16)
    descriptors = survivor("open_descriptors()")
    for seed in range(50):
        chance = random.Random(f"{victim} {seed}")
        function, most = chance.choice(list(KILL_POINTS[victim].items()))
        doom = f"driver().simSignalAt(b'{function}', {chance.randint(1, most)}, signal.SIGKILL)"
        if victim == "lender":
            survivor("millpond.trim()")
            doomed = card.process("lend")
            doomed("churn(), use(1600)")
            doomed(doom)
            survivor.start("fits(1200) and drop()")
            answer(survivor)  # It may look before the dying process has let go.
        else:
            survivor("use(1600)")
            doomed = card.process()
            if most > 16:  # Such a point lies among the pages of the request.
                doomed("churn()")
            doomed(doom)
            doomed.start("fits(1200)")
        doomed.process.join(30)
        assert doomed.process.exitcode == -signal.SIGKILL, (seed, doom)
        assert socket_names(doomed.process.pid) == set()
        survivor("use(1600)")
    eventually(lambda: survivor("open_descriptors()") == descriptors)
    assert card.process()("fits(1600)")
    assert survivor("millpond.trim(), held(), driver().simTakeViolations()")[1:] == (0, 0)


def test_run_passes_the_settings_on(tmp_path):
    (tmp_path / "job.py").write_text("import os; print(os.environ['MILLPOND'])")
    options = ["--lend", "--keep", "1KiB", "--patience=2.5"]
    assert (
        command("run", *options, tmp_path / "job.py").stdout == "on,lend,keep=1024,patience=2.5\n"
    )
    refused = command("run", "--lend", "job.py", status=1, MILLPOND="visible=off")
    assert "need visible=on" in refused.stderr


@pytest.mark.parametrize(
    "arguments",
    [
        {"keep": "lots"},
        {"keep": "50%"},
        {"keep": -1},
        {"patience": -1},
        {"patience": "5"},
        {"lend": "no"},
    ],
)
def test_a_hook_refuses_bad_arguments_before_any_worker_gets_them(arguments):
    with pytest.raises((ValueError, TypeError), match=next(iter(arguments))):
        millpond.ray.setup_hook(**arguments)


def test_the_ray_hook_makes_a_running_worker_lend(card):
    cloudpickle = pytest.importorskip("cloudpickle")
    worker = card.process(idle=3000)
    hook = cloudpickle.dumps(millpond.ray.setup_hook([], lend=True, keep="1GiB"))
    worker("loads(hook)()", loads=pickle.loads, hook=hook)
    assert figures_of(worker)["lendable_bytes"] == (3000 - 1024) << 20


def test_two_dask_workers_finish_a_job_that_fails_without_lending(card):
    pytest.importorskip("distributed")
    source = """
        import distributed, millpond
        from support.cards import use
        options = {"host": "127.0.0.1", "dashboard_address": None, "threads_per_worker": 1}
        with distributed.LocalCluster(n_workers=2, **options) as cluster:
            client = cluster.get_client()
            for lend in (None, True):
                client.register_plugin(millpond.dask.Plugin([], lend=lend))
                for worker in client.scheduler_info()["workers"]:
                    task = client.submit(use, 3000, workers=worker, pure=False)
                    print(type(task.exception()).__name__)
            client.close()
    """
    outcomes = program(source, **card.environment()).stdout.split()
    assert outcomes == ["NoneType", "OutOfMemoryError", "NoneType", "NoneType"]


@pytest.mark.gpu
@pytest.mark.exclusive
def test_two_cupy_workers_of_dask_take_turns_with_most_of_a_real_card():
    pytest.importorskip("distributed")
    source = """
        import distributed, millpond
        def fits():
            import cupy
            try:
                return int(cupy.ones(cupy.cuda.Device().mem_info[1] * 3 // 5, "uint8")[-1]) == 1
            except cupy.cuda.memory.OutOfMemoryError:
                return False
        options = {"host": "127.0.0.1", "dashboard_address": None, "threads_per_worker": 1}
        with distributed.LocalCluster(n_workers=2, **options) as cluster:
            client = cluster.get_client()
            for lend in (None, True):
                client.register_plugin(millpond.dask.Plugin(lend=lend))
                for worker in client.scheduler_info()["workers"]:
                    print(client.submit(fits, workers=worker, pure=False).result())
            client.close()
    """
    assert program(source).stdout.split() == ["True", "False", "True", "True"]
