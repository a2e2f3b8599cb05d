"""Any call is safe from any thread, and leaves the process and the user's model as they were."""

import contextvars
import itertools
import os
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from support import Chunked, assert_same, noise, run_python

import slabwise as sw
from slabwise.geometry.messages.warning import ignoring_warnings
from slabwise.geometry.tuning import tuning
from slabwise.runtime import options
from slabwise.runtime.threads import for_each

VALUES = noise((12, 16, 16), "f4")


@pytest.fixture(autouse=True)
def _many_regions(small_regions, monkeypatch):
    monkeypatch.setattr(tuning, "smallest_shared_work", 1)


def movie():
    return sw.asarray(Chunked(VALUES, (1, 16, 16)), axes="tyx")


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_options_blocks_end_in_any_order(order):
    with sw.options(workers=9):
        running = {n: sw.options(workers=n + 1, memory=f"{n + 1}GB").__enter__() for n in range(3)}
        for number in order:
            running.pop(number).__exit__()
            assert sw.options().workers == max(running, default=8) + 1
    assert not options.is_chosen("memory")


def test_a_plain_call_outlasts_the_block_that_it_was_made_in(monkeypatch):
    monkeypatch.setattr(options, "_layers", {})
    with sw.options(workers=3, memory="1GB"):
        for workers in range(1, 500):
            sw.options(workers=workers)
        assert len(options._layers) <= 3
        with sw.options(workers=7):
            assert sw.options().workers == 7
    assert (sw.options().workers, options.is_chosen("memory")) == (499, False)


def test_numpy_s_error_state_reaches_models_and_the_threads_that_wait():
    states = []
    scores = sw.predict(movie(), lambda b: states.append(np.geterr()) or b, 16, channels=1)
    with np.errstate(divide="raise"):
        scores.compute()
        for_each(lambda _: states.append(np.geterr()), range(9), 3)
    assert {state["divide"] for state in states} == {"raise"}


def test_warnings_are_ignored_in_a_thread_s_own_jobs_and_nowhere_else():
    noisy = sw.map_frames(lambda frame: warnings.warn("noise", stacklevel=1) or frame, movie())
    before = list(warnings.filters)
    outside = contextvars.copy_context()
    with ThreadPoolExecutor(1) as other, ignoring_warnings(UserWarning):
        assert_same(noisy, VALUES)
        assert isinstance(other.submit(outside.run, noisy.compute).exception(), UserWarning)
    assert warnings.filters == before


def test_a_search_of_the_filters_gives_no_other_thread_a_turn():
    events = []
    with ignoring_warnings(UserWarning):
        sys.setprofile(lambda frame, event, detail: events.append(event))
        warnings.warn("noise", stacklevel=1)
        sys.setprofile(None)
    assert "call" not in events


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_child_that_is_forked_during_a_remote_read_collects_garbage(web):
    Path("a.h5").write_bytes(b"any")
    code = """
        import gc, os, sys
        from slabwise.storage.remote.connection import Connection
        from slabwise.storage.remote.store import RemoteFile, RemoteStore

        store = RemoteStore(sys.argv[1], Connection(sys.argv[1], None))
        with RemoteFile(store, "a.h5").holding_a_lock():
            assert not gc.isenabled()
            if not (child := os.fork()):
                os._exit(0 if gc.isenabled() else 1)
        assert gc.isenabled() and os.waitpid(child, 0)[1] == 0
    """
    run_python(code, web.url)


def test_work_on_many_threads_leaves_the_process_as_it_was():
    run_python("""
        import gc, logging, os, random, signal, sys, threading, warnings
        from concurrent.futures import ThreadPoolExecutor
        import slabwise as sw

        def work(name):
            # The first uses, and so the imports, happen on all threads at once.
            with sw.options(workers=2, memory="50MB"), sw.counters():
                values = [[[number % 7 for number in range(40)]] * 30] * 5
                saved = sw.asarray(values, axes="zyx").astype("u2").save(name, overwrite=True)
                smooth = sw.map_overlap(abs, sw.zoom(sw.open(name), 2, order=1), halo=1)
                assert len(sw.measure(sw.label(smooth > smooth.mean()), smooth)) == 6
                try:
                    sw.map_frames(lambda frame: 1 / 0, saved, per=0).compute()
                except ZeroDivisionError:
                    return
                raise AssertionError("the function was to fail")

        def work_at_once():
            kinds = "zarr", "ome.zarr", "h5", "tif", "npy", "nii.gz"
            with ThreadPoolExecutor(len(kinds)) as pool:
                list(pool.map(work, [f"a.{kind}" for kind in kinds]))

        def state():
            import numpy as np
            return [
                gc.isenabled(), gc.get_threshold(), os.getcwd(), repr(sw.options()),
                signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM),
                logging.root.level, list(logging.root.handlers), sys.stdout, sys.stderr,
                warnings.showwarning, random.getstate(),
                np.geterr(), np.random.get_state()[1].tolist(), dict(os.environ),
            ]

        before = state()
        work_at_once()
        # Libraries add warnings filters of their own when they are imported.
        before.append(list(warnings.filters))
        sys.setswitchinterval(1e-5)
        work_at_once()
        for old, new in zip(before, [*state(), warnings.filters]):
            assert old == new, (old, new)
    """)
