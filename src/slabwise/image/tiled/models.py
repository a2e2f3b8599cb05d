"""Calls the user's model for `predict`, and leaves it as it was found."""

from __future__ import annotations

import contextlib
import itertools
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from typing import Any

import numpy as np

from slabwise.graph.node import Values
from slabwise.runtime.process_local import ProcessLocal
from slabwise.runtime.torch_modes import TorchModes


class _Turns:
    """Lets one thread at a time use a model, or any module that two models share."""

    def __init__(self) -> None:
        self._mine = ContextVar[frozenset[int]]("mine", default=frozenset())
        self._in_use: set[int] = set()
        self._changed = threading.Condition()

    @contextlib.contextmanager
    def using(self, parts: Iterable[object]) -> Iterator[None]:
        # A model may itself call `predict` on a part of itself, and must not wait for that part.
        wanted = frozenset(map(id, parts)) - self._mine.get()
        with self._changed:
            self._changed.wait_for(lambda: self._in_use.isdisjoint(wanted))
            self._in_use |= wanted
        token = self._mine.set(self._mine.get() | wanted)
        try:
            yield
        finally:
            self._mine.reset(token)
            with self._changed:
                self._in_use -= wanted
                self._changed.notify_all()


_turns = ProcessLocal(_Turns)


def call_model(model: Callable[[Any], Any], batch: Values, modes: TorchModes) -> Values:
    """Takes and gives NumPy batches. A `torch.nn.Module` gets a tensor on its own device."""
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
        result = result.detach().float().cpu().numpy()
    if not hasattr(result, "shape"):
        raise TypeError(f"the model must return one array, not {type(result).__name__}")
    if len(result.shape) != batch.ndim or (len(result), *result.shape[2:]) != (
        len(batch),
        *batch.shape[2:],
    ):
        raise ValueError(
            f"the model was given the shape {batch.shape} and returned {tuple(result.shape)}; "
            "it may change only the number of channels, so keep that axis and pad "
            "convolutions. To change the size of an array, use sw.zoom"
        )
    return np.asarray(result)


@contextlib.contextmanager
def _evaluating(model: Any) -> Iterator[None]:
    """Dropout and batch statistics would make a value depend on its batch."""
    training = [module for module in model.modules() if module.training]
    try:
        for module in training:
            module.training = False
        yield
    finally:
        for module in training:
            module.training = True
