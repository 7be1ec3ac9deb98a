import gc

import pytest

import millpond
from millpond import devices

millpond.install()


def pytest_collection_modifyitems(items):
    has_gpu = devices.has_gpu()
    for item in items:
        if item.get_closest_marker("gpu") and not has_gpu:
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))


@pytest.fixture(params=["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture
def fresh_pool():
    """No garbage or idle memory from earlier tests, and no limit left for later ones."""
    gc.collect()
    millpond.trim()
    millpond.reset_peaks()
    yield
    millpond.set_limit(None)
