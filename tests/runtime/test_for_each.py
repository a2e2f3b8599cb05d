"""The one way to call a function on many threads."""

import gc
import threading
import weakref

import numpy as np
import pytest

from slabwise.geometry.tuning import tuning
from slabwise.runtime.threads import Cancelled, for_each

LONG_S = 30


@pytest.fixture(autouse=True)
def _quick_ticks(monkeypatch):
    monkeypatch.setattr(tuning, "tick_s", 0.001)


@pytest.mark.parametrize(
    ("threads", "settings", "caller_works"),
    [
        (1, {}, True),
        (1, {"stop": pytest.fail}, True),
        (3, {}, False),
        (3, {"are_brief": True}, True),
        (1, {"waiting": lambda: None}, False),
        (3, {"are_brief": True, "waiting": lambda: None}, False),
    ],
)
def test_each_item_is_seen_once_on_as_many_threads_as_asked(threads, settings, caller_works):
    together, seen = threading.Barrier(threads, timeout=LONG_S), []

    def note(item):
        together.wait()
        seen.append((item, threading.current_thread()))

    for_each(note, iter(range(12)), threads, **settings)
    items, workers = zip(*seen)
    assert (sorted(items), len(set(workers))) == (list(range(12)), threads)
    assert (threading.current_thread() in workers) == caller_works


def test_the_threads_get_the_caller_s_error_state():
    seen = set()
    with np.errstate(divide="raise"):
        for_each(lambda _: seen.add(np.geterr()["divide"]), range(9), 3)
    assert seen == {"raise"}


@pytest.mark.torch
def test_the_threads_get_the_caller_s_torch_modes():
    import torch

    seen = set()
    with torch.no_grad():
        for_each(lambda _: seen.add(torch.is_grad_enabled()), range(9), 3)
    assert seen == {False}


@pytest.mark.parametrize("are_brief", [False, True])
@pytest.mark.parametrize("later", [Cancelled, KeyError])
def test_the_first_error_stops_the_others_and_is_raised(are_brief, later):
    together, stopped = threading.Barrier(3, timeout=LONG_S), threading.Event()
    stops, ended = [], []

    def work(item):
        together.wait()
        if item == 1:
            raise ValueError("the first")
        ended.append(stopped.wait(LONG_S))
        if item == 2:
            raise later

    with pytest.raises(ValueError, match="the first"):
        for_each(work, range(99), 3, are_brief, stop=lambda: stops.append(stopped.set()))
    assert (len(stops), ended) == (1, [True, True])


def test_a_cancelled_call_hides_no_error_and_never_passes_for_success():
    stopped = threading.Event()

    def work(item):
        if item == "cancelled":
            raise Cancelled
        stopped.wait(LONG_S)
        raise OSError("the cause")

    with pytest.raises(OSError, match="the cause"):
        for_each(work, ["failing", "cancelled"], 2, stop=stopped.set)
    with pytest.raises(Cancelled):
        for_each(work, ["cancelled"], 2)


def test_an_error_from_the_items_is_raised():
    with pytest.raises(ZeroDivisionError):
        for_each(abs, (1 / n for n in (2, 1, 0)), 2)


def test_an_interrupted_caller_leaves_a_stuck_thread_behind(monkeypatch):
    monkeypatch.setattr(tuning, "interrupt_wait_s", 0.01)
    begun, stopped, released, ended = [], threading.Event(), threading.Event(), []

    def work(item):
        begun.append(threading.current_thread())
        ended.append(released.wait(LONG_S))

    def waiting():
        if begun:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        for_each(work, range(9), 1, waiting=waiting, stop=stopped.set)
    assert (stopped.is_set(), ended) == (True, [])
    released.set()
    begun[0].join()
    assert ended == [True]


@pytest.mark.parametrize("are_brief", [False, True])
def test_a_failure_frees_its_arrays_without_the_collector(are_brief):
    together, arrays = threading.Barrier(2, timeout=LONG_S), []

    def work(item):
        values = np.ones(3)
        arrays.append(weakref.ref(values))
        together.wait()
        raise ValueError("failed")

    gc.disable()
    try:
        with pytest.raises(ValueError, match="failed"):
            for_each(work, range(2), 2, are_brief)
        assert [array() for array in arrays] == [None, None]
    finally:
        gc.enable()
