"""Fixtures for the devices. Under oclgrind, a test also fails for whatever that reports."""

import os
import re

import pytest
from on_device import NAMES, Spy

from slabwise.kernels.devices import session

# The union-find reads and shortens paths without atomics, which `runs.c` shows to be safe.
_INTENDED = re.compile(r"data race.*Kernel: (unite|finish)\b", re.S)


@pytest.fixture(params=NAMES)
def on(request, monkeypatch):
    return Spy(request.param, monkeypatch)


@pytest.fixture(params=[name for name in NAMES if not name.endswith("float32")])
def on_float64(request, monkeypatch):
    return Spy(request.param, monkeypatch)


@pytest.fixture
def first(monkeypatch):
    if not NAMES:
        pytest.skip("no device")
    return Spy(NAMES[0], monkeypatch)


@pytest.fixture
def reports(request, monkeypatch):
    """Gives what oclgrind has reported since the last call."""
    if "OCLGRIND_DATA_RACES" not in os.environ:
        return list

    def exact(own, size_bytes):
        return session._Block(own._queue.allocate(max(size_bytes, 1)), size_bytes)

    # A buffer that is larger than its array would hide an access beyond the end.
    monkeypatch.setattr(session.Session, "_take", exact)
    # Each of its contexts would begin a log file anew, so its reports are taken from stderr.
    captured = request.getfixturevalue("capfd")

    def new_ones():
        found = re.split(r"\n(?=\S)", captured.readouterr().err)
        return [own for own in found if own.strip() and not _INTENDED.search(own)]

    return new_ones


@pytest.fixture(autouse=True)
def _without_reports(reports):
    yield
    assert reports()[:1] == []
