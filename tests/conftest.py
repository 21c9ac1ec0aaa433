import gc
from pathlib import Path

import jax
import pytest


@pytest.fixture(autouse=True)
def release_compiled_functions():
    """Each compiled function holds hundreds of memory maps, and Linux allows about 65,000."""
    yield
    maps = Path("/proc/self/maps")
    if maps.exists() and maps.read_bytes().count(b"\n") > 40_000:
        jax.clear_caches()
        gc.collect()


@pytest.fixture
def float64():
    with jax.enable_x64(True):
        yield


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("long_by_sampler") and item.callspec.params["method"] == "auto":
            item.add_marker(pytest.mark.long)
