import contextlib
import gc
import json
import signal
import sys

import pytest

import millpond
from millpond.base import devices
from millpond.cli import main
from support.cards import Card
from support.machines import Machine

millpond.install()
# A shell starts background jobs with Ctrl-C ignored, and some tests send it.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_modifyitems(items):
    has_gpu = devices.has_gpu()
    for item in items:
        if item.get_closest_marker("gpu") and not has_gpu:
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))
    items.sort(key=is_allowed_to_start_jax)


def is_allowed_to_start_jax(item):
    """Once started, XLA queries its streams every 5 s, which would ruin a later test's capture."""
    return item.get_closest_marker("starts_jax") is not None


def has_jax_started():
    bridge = sys.modules.get("jax._src.xla_bridge")
    return bridge is not None and bridge.backends_are_initialized()


@pytest.fixture(autouse=True)
def only_marked_tests_start_jax(request):
    had_started = has_jax_started()
    yield
    assert has_jax_started() == had_started or is_allowed_to_start_jax(request.node)


@pytest.fixture(params=["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture
def simulated():
    """Runs programs on two simulated GPUs."""
    return Machine(is_simulated=True)


@pytest.fixture(params=["simulated", pytest.param("gpu", marks=pytest.mark.gpu)])
def machine(request):
    return Machine(is_simulated=request.param == "simulated")


@pytest.fixture
def fresh_pool():
    """No garbage or idle memory from earlier tests, and no limit left for later ones."""
    gc.collect()
    millpond.trim()
    millpond.reset_peaks()
    yield
    millpond.set_limit(None)


@pytest.fixture
def replay(tmp_path, capsys):
    """Replay a file of this content. Gives the result, or else the one line of the error."""

    def run(content, *options, name="trace.csv"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        status = main(["replay", str(tmp_path / name), "--json", *options])
        output, errors = capsys.readouterr()
        if status == 0:
            return json.loads(output)
        assert errors.count("\n") == 1, errors
        return errors

    return run


@pytest.fixture
def card(tmp_path):
    with contextlib.closing(Card(tmp_path)) as card:
        yield card
