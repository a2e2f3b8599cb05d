"""Jobs that run at the same time share one budget, and never wait for each other for ever."""

import contextvars
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import Chunked, assert_same

import slabwise as sw
from slabwise.geometry.tuning import tuning
from slabwise.runtime import budget

FRAME_BYTES = 2_000_000
MOVIE = np.ones((16, 1000, 2000), "u1")


def movie():
    return sw.asarray(Chunked(MOVIE, (1, 1000, 2000)), axes="tyx")


def brightest(function, frames):
    return int(sw.map_frames(function, frames, dtype="u1").max())


def test_jobs_on_the_users_threads_share_the_budget(monkeypatch):
    monkeypatch.setattr(tuning, "patience_s", 600)
    held, peaks, lazy = [], [], movie()

    def hold(frame):
        held.append(frame.nbytes)
        peaks.append(sum(held))
        time.sleep(0.05)
        held.pop()
        return frame

    with sw.options(memory="16MB"), ThreadPoolExecutor(16) as pool:
        assert list(pool.map(lambda t: brightest(hold, lazy[t : t + 1]), range(16))) == [1] * 16
    assert FRAME_BYTES <= max(peaks) <= 16e6 / 3


def test_jobs_that_fit_together_run_together():
    barrier, lazy = threading.Barrier(4, timeout=60), movie()

    def meet(frame):
        barrier.wait()
        return frame

    with sw.options(memory="200MB"), ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda t: brightest(meet, lazy[t : t + 1]), range(4))) == [1] * 4


@pytest.mark.parametrize("is_hidden", [False, True], ids=["nested", "on the function's thread"])
def test_a_job_inside_a_job_that_holds_the_whole_budget_goes_on(is_hidden, monkeypatch):
    monkeypatch.setattr(tuning, "patience_s", 0.05 if is_hidden else 600)

    def inner():
        return brightest(np.copy, movie()[:2])

    def outer(frame):
        if not is_hidden:
            return frame + inner()
        with ThreadPoolExecutor(1) as pool:
            return frame + pool.submit(contextvars.Context().run, inner).result()

    with sw.options(memory="16MB", workers=4):
        assert_same(sw.map_frames(outer, movie()[:3], dtype="u1"), MOVIE[:3] * 2)


def test_a_small_request_goes_before_a_large_one_that_came_first(monkeypatch):
    monkeypatch.setattr(tuning, "patience_s", 600)
    order, waiting = [], {}

    def ask(size_bytes):
        with budget.Account(1, size_bytes) as account, account.task(waiting[size_bytes].set):
            order.append(size_bytes)

    with (
        sw.options(memory="10MB"),
        ThreadPoolExecutor(2) as pool,
        budget.Account(1, 9_000_000) as account,
        account.task(lambda: None),
    ):
        for size_bytes in (8_000_000, 2_000_000):
            waiting[size_bytes] = threading.Event()
            # Free-threaded Python would otherwise let the thread inherit this task, and not wait.
            pool.submit(contextvars.Context().run, ask, size_bytes)
            assert waiting[size_bytes].wait(60)
    assert order == [2_000_000, 8_000_000]


def test_a_thread_that_outlives_the_task_that_started_it_waits_for_memory(monkeypatch):
    monkeypatch.setattr(tuning, "patience_s", 600)

    def wait():
        raise TimeoutError

    def ask():
        with budget.Account(1, 8_000_000) as account, account.task(wait):
            pass

    with sw.options(memory="10MB"), budget.Account(1, 9_000_000) as account:
        with account.task(lambda: None):
            inherited = contextvars.copy_context()
            inherited.run(ask)
        with account.task(lambda: None), pytest.raises(TimeoutError):
            inherited.run(ask)


def test_a_job_that_fails_gives_its_memory_back(monkeypatch):
    monkeypatch.setattr(tuning, "patience_s", 600)
    with sw.options(memory="16MB"):
        for _ in range(5):
            with pytest.raises(ZeroDivisionError):
                brightest(lambda frame: 1 / 0, movie())
        assert brightest(np.copy, movie()) == 1
    assert budget.held_bytes() == 0
