"""Every test and doctest runs in an empty folder, with default settings and an empty cache."""

import collections
import gc
import os
import sys
import zlib

import numpy as np
import pytest
from hypothesis import HealthCheck, settings

import slabwise as sw
from slabwise.geometry.tuning import tuning
from slabwise.kernels.cpu import jit

pytest_plugins = ["servers", "screens", "clusters", "served", "windows"]

# A package with a reader lies there as pip would leave it, for this process and those it starts.
_INSTALLED = os.path.join(os.path.dirname(__file__), "tests", "helpers", "installed")
sys.path.append(_INSTALLED)
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), _INSTALLED]))

_QUIET = {"deadline": None, "database": None, "suppress_health_check": list(HealthCheck)}
settings.register_profile("seeded", max_examples=100, derandomize=True, **_QUIET)
settings.register_profile("long", max_examples=5000, derandomize=False, **_QUIET)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "seeded"))


@pytest.fixture(autouse=True)
def _isolated(tmp_path, tmp_path_factory, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in [name for name in os.environ if name.startswith("SLABWISE_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("SLABWISE_SCRATCH", str(tmp_path_factory.mktemp("scratch")))
    sw.clear_cache()


def pytest_runtest_logfinish():
    """napari collects garbage at each change of a layer. What outlives a test is spared that."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def _without_gil(request, monkeypatch):
    """Python switches the GIL on, and warns, when it imports an extension that may need it."""
    if not request.config.getoption("--require-no-gil"):
        yield
        return
    assert getattr(sys.flags, "gil", None) is None, "PYTHON_GIL or -X gil would hide that"
    # The processes that the test starts then fail at such an import.
    monkeypatch.setenv("PYTHONWARNINGS", "error:The global interpreter lock", prepend=",")
    yield
    assert not getattr(sys, "_is_gil_enabled", lambda: True)(), "the GIL is on"


@pytest.fixture
def small_regions(monkeypatch):
    """Treats small arrays as large ones are treated: many regions, bit masks, inline reductions."""
    monkeypatch.setattr(tuning, "smallest_shared_bytes", 64)
    monkeypatch.setattr(tuning, "listed_positions", 3)
    monkeypatch.setattr(tuning, "gather_cell_size", 48)
    monkeypatch.setattr(tuning, "smallest_scattered_axis", 4)
    monkeypatch.setattr(tuning, "smallest_inline_result", 6)
    with np.errstate(all="ignore"):
        yield


@pytest.fixture
def many_filter_tiles(small_regions, monkeypatch):
    """Filters small arrays as large ones are filtered: in many regions, each in many tiles."""
    monkeypatch.setattr(tuning, "smallest_shared_work", 1)
    monkeypatch.setattr(tuning, "least_regions", 6)
    monkeypatch.setattr(tuning, "filter_line_length", 8)
    monkeypatch.setattr(tuning, "separable_tile_bytes", 2000)
    monkeypatch.setattr(tuning, "footprint_tile_bytes", 64)
    monkeypatch.setattr(tuning, "footprint_halo_ratio", 9)


@pytest.fixture
def in_bulk(monkeypatch):
    """Reads and writes small arrays as large ones are: many chunks at once, in compiled code."""
    monkeypatch.setattr(tuning, "smallest_bulk_size", 1)
    monkeypatch.setattr(jit, "COMPILE_ABOVE_SIZE", 0)


@pytest.fixture(params=["one by one", "in bulk"])
def both_paths(request):
    if request.param == "in bulk":
        request.getfixturevalue("in_bulk")


@pytest.fixture
def small_pieces(monkeypatch):
    """Caches small arrays as large ones are cached: chunk by chunk, as they are used."""
    monkeypatch.setattr(tuning, "cached_at_once_bytes", 1000)
    monkeypatch.setattr(tuning, "smallest_cached_piece_bytes", 1)


def pytest_addoption(parser):
    usual = "opencl" if os.environ.get("CI") else None
    parser.addoption("--require-device", default=usual, help="fail if this device is absent")
    parser.addoption("--require-no-gil", action="store_true", help="fail if the GIL is ever on")
    parser.addoption("--sample-slow", action="store_true", help="run half the cases of slow tests")


def pytest_collection_modifyitems(config, items):
    """The half is chosen by a hash, so it is the same each time and follows no one parameter."""
    if not config.getoption("--sample-slow"):
        return
    cases = collections.defaultdict(list)
    for item in sorted(items, key=lambda item: zlib.crc32(item.nodeid.encode())):
        if item.get_closest_marker("slow"):
            cases[item.function].append(item)
    left_out = {item for own in cases.values() for item in own[1::2]}
    config.hook.pytest_deselected(items=[*left_out])
    items[:] = [item for item in items if item not in left_out]
