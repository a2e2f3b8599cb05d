"""What Ctrl-C leaves of the model that `predict` was calling."""

import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import slabwise as sw

LONG_S = 30


@pytest.mark.skipif(os.name != "posix", reason="needs signals")
@pytest.mark.parametrize("is_training", [True, False])
def test_ctrl_c_waits_only_for_a_model_whose_mode_must_be_restored(is_training, monkeypatch):
    released, ended = threading.Event(), []

    class Interrupted(torch.nn.Module):
        def forward(self, batch):
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            ended.append(released.wait(LONG_S))
            return batch

    def shutdown(pool, wait, original=ThreadPoolExecutor.shutdown, **settings):
        """The model goes on only once somebody waits for it."""
        if wait:
            released.set()
        original(pool, wait, **settings)

    monkeypatch.setattr(ThreadPoolExecutor, "shutdown", shutdown)
    model = Interrupted().train(is_training)
    scores = sw.predict(np.ones((8, 8)), model, 8, channels=1)
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            scores.compute()
        assert (model.training, bool(ended)) == (is_training, is_training)
    finally:
        released.set()
        signal.signal(signal.SIGINT, handler)
