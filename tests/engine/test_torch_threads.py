"""PyTorch's models and modes are safe on the threads of a job."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from support import Chunked, noise

import slabwise as sw
from slabwise.geometry.tuning import tuning

VALUES = noise((12, 16, 16), "f4")


@pytest.fixture(autouse=True)
def _many_regions(small_regions, monkeypatch):
    monkeypatch.setattr(tuning, "smallest_shared_work", 1)


def movie():
    return sw.asarray(Chunked(VALUES, (1, 16, 16)), axes="tyx")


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
