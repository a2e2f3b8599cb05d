"""Any call is safe from any thread, and leaves the process and the user's model as they were."""

import itertools
import os
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from support import Chunked, assert_same, noise, run_python

import slabwise as sw
from slabwise.geometry.tuning import tuning
from slabwise.geometry.warning import ignoring_warnings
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


class Watched(torch.nn.Module):
    """Notes how many threads are in it at once, and fails if it is told to."""

    def __init__(self):
        super().__init__()
        self.inside, self.most_at_once, self.fails = [], 0, False

    def forward(self, batch):
        self.inside.append(1)
        # Long enough in torch, without the GIL, for another thread to come in if it may.
        torch.ones(200, 200).matmul(torch.ones(200, 200))
        self.most_at_once = max(self.most_at_once, len(self.inside))
        self.inside.pop()
        if self.fails:
            raise RuntimeError("out of memory")
        return batch


def test_models_that_share_a_module_take_turns_and_keep_their_flags():
    shared = torch.nn.Sequential(Watched(), torch.nn.BatchNorm2d(1), torch.nn.Dropout())
    frozen = torch.nn.Dropout().eval()
    models = [shared, shared, torch.nn.Sequential(shared, frozen), torch.nn.Sequential(*shared)]
    arrays = [sw.predict(movie(), model, 8) for model in models]
    with ThreadPoolExecutor(4) as pool:
        for found in pool.map(np.asarray, arrays):
            np.testing.assert_allclose(found[:, 0], VALUES, 1e-4)
    shared[0].fails = True
    with pytest.raises(RuntimeError, match="out of memory"):
        arrays[2].compute()
    assert (shared[0].most_at_once, int(shared[1].num_batches_tracked)) == (1, 0)
    assert [module.training for module in models[2].modules()] == [True] * 5 + [False]


def test_the_methods_of_one_object_take_turns():
    model = Watched()
    arrays = [sw.predict(movie(), model.forward, 8) for _ in range(4)]
    with ThreadPoolExecutor(4) as pool:
        for found in pool.map(np.asarray, arrays):
            np.testing.assert_allclose(found[:, 0], VALUES, 1e-4)
    assert model.most_at_once == 1


def test_a_model_may_call_predict_on_a_part_of_itself():
    class Tiled(torch.nn.Sequential):
        def forward(self, batch):
            return sw.predict(batch[0].numpy(), self[0], (8, 8)).compute()[None]

    found = sw.predict(movie(), Tiled(torch.nn.Dropout()), 16)
    np.testing.assert_allclose(found[:, 0], VALUES, 1e-5)


def test_torch_s_modes_reach_functions_and_models():
    seen, weights = set(), torch.eye(16, requires_grad=True)

    def product(values):
        result = torch.from_numpy(values) @ weights
        seen.add((result.dtype, result.requires_grad, threading.current_thread().name[:8]))
        return result.detach().float().numpy()

    def modes_of(array):
        seen.clear()
        with sw.options(workers=2):
            array.compute()
        return seen

    mapped, predicted = sw.map_frames(product, movie()), sw.predict(movie(), product, 16)
    with torch.autocast("cpu", torch.bfloat16):
        written_inside = sw.predict(movie(), product, 16)
        with torch.no_grad():
            assert modes_of(mapped) == {(torch.bfloat16, False, "slabwise")}
            assert modes_of(predicted) == {(torch.bfloat16, False, "slabwise")}
    assert modes_of(written_inside) == {(torch.bfloat16, True, "slabwise")}
    assert modes_of(predicted) == {(torch.float32, True, "slabwise")}
    with torch.inference_mode():
        assert modes_of(mapped) == {(torch.float32, False, "slabwise")}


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
    with ThreadPoolExecutor(1) as other, ignoring_warnings(UserWarning):
        assert_same(noisy, VALUES)
        assert isinstance(other.submit(noisy.compute).exception(), UserWarning)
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
