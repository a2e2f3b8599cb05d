"""Calls the user's model for `predict` and `map_tiles`, and leaves it as it was found."""

from __future__ import annotations

import contextlib
import functools
import itertools
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextvars import ContextVar, copy_context
from typing import Any

import numpy as np

from slabwise.geometry.tuning import tuning
from slabwise.graph.node import Run, Values
from slabwise.runtime.process_local import ProcessLocal
from slabwise.runtime.torch_modes import TorchModes


class _Turns:
    """Lets one thread at a time use a model, or any module that two models share."""

    def __init__(self) -> None:
        self._mine = ContextVar[tuple[set[int], ...]]("mine", default=())
        self._in_use: set[int] = set()
        self._changed = threading.Condition()

    @contextlib.contextmanager
    def using(self, parts: Iterable[object]) -> Iterator[None]:
        # A model may itself call `predict` on a part of itself, and must not wait for that part.
        wanted = set(map(id, parts)).difference(*self._mine.get())
        with self._changed:
            self._changed.wait_for(lambda: self._in_use.isdisjoint(wanted))
            self._in_use |= wanted
        token = self._mine.set((*self._mine.get(), wanted))
        try:
            yield
        finally:
            self._mine.reset(token)
            with self._changed:
                self._in_use -= wanted
                # A thread that the model started may have inherited our context.
                wanted.clear()
                self._changed.notify_all()


_turns = ProcessLocal(_Turns)


class ModelThread:
    """The one thread on which a job calls its models.

    Ctrl-C cannot stop a call that is running there, and waits for it only if it `must_finish`.
    That is for a model in training mode, whose flags are off until the call ends. Restoring them
    sooner would let the rest of the call change its batch statistics.

    `for_each` and `Prefetcher` cannot do this: all workers hand their batches to the same thread
    for the whole job, and none of that work may be dropped.
    """

    def __init__(self) -> None:
        self._thread, self.must_finish = ThreadPoolExecutor(1, "slabwise"), False

    def __enter__(self) -> ModelThread:
        # If Ctrl-C interrupts a pool while it starts a thread, it never waits for that thread.
        self.call(lambda: None)
        return self

    def __exit__(self, *exception: object) -> None:
        self._thread.shutdown(wait=self.must_finish, cancel_futures=True)

    def submit(self, function: Callable[[], None]) -> Future[None]:
        """It runs with the caller's context variables."""
        return self._thread.submit(copy_context().run, function)

    def call(self, function: Callable[..., None], *arguments: object) -> None:
        future = self.submit(functools.partial(function, *arguments))
        # A wait without a time limit can miss Ctrl-C, and on Windows always does.
        while not wait([future], tuning.tick_s).done:
            pass
        future.result()


def model_thread(run: Run) -> ModelThread:
    """The job's `ModelThread`, which starts when it is first asked for."""
    return run.shared(ModelThread, ModelThread)


def training_modules(model: Any) -> list[Any]:
    """The parts of a `torch.nn.Module` that are in training mode. Other models have none."""
    torch = sys.modules.get("torch")
    if not (torch and isinstance(model, torch.nn.Module)):
        return []
    return [module for module in model.modules() if module.training]


def answer_of(model: Callable[[Any], Any], batch: Values, modes: TorchModes) -> Any:
    """A `torch.nn.Module` gets a tensor, and a returned tensor becomes NumPy's."""
    torch = sys.modules.get("torch")
    with modes.entered():
        if torch and isinstance(model, torch.nn.Module):
            with _turns.get().using(model.modules()), _evaluating(model), torch.no_grad():
                held = itertools.chain(model.parameters(), model.buffers())
                device = getattr(next(held, None), "device", "cpu")
                result = model(torch.from_numpy(batch).to(device))
        else:
            with _turns.get().using([getattr(model, "__self__", model)]):
                result = model(batch)
    if torch and isinstance(result, torch.Tensor):
        return result.detach().float().cpu().numpy()
    return result


def call_model(model: Callable[[Any], Any], batch: Values, modes: TorchModes) -> Values:
    """`answer_of`, with a check that the answer differs from the batch only in its channels."""
    result = answer_of(model, batch, modes)
    if not hasattr(result, "shape"):
        raise TypeError(f"the model must return one array, not {type(result).__name__}")
    shape = tuple(result.shape)
    if len(shape) != batch.ndim or shape[0] != len(batch) or shape[2:] != batch.shape[2:]:
        raise ValueError(
            f"the model was given the shape {batch.shape} and returned {shape}; "
            "it may change only the number of channels, so keep that axis and pad "
            "convolutions. To change the size of an array, use sw.zoom"
        )
    return np.asarray(result)


@contextlib.contextmanager
def _evaluating(model: Any) -> Iterator[None]:
    """Turns training mode off, since dropout and batch statistics make answers vary by batch."""
    training = training_modules(model)
    try:
        for module in training:
            module.training = False
        yield
    finally:
        for module in training:
            module.training = True
