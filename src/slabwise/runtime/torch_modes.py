"""Carries PyTorch's `autocast`, `no_grad` and `inference_mode` to the threads that do the work.

They belong to the thread that entered them. Without this, a user's function would see them only if
its job happened to have one region, which the calling thread fills itself.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from typing import NamedTuple

_DEVICE_TYPES = ("cpu", "cuda", "mps", "xpu")

Autocasts = tuple[tuple[str, str], ...]
"""Pairs of a device type and a dtype's name, such as ("cuda", "float16")."""


class TorchModes(NamedTuple):
    """The PyTorch modes of one thread, which `entered` puts in force in another."""

    autocasts: Autocasts = ()
    no_grad: bool = False
    inference_mode: bool = False

    @classmethod
    def of_this_thread(cls) -> TorchModes:
        torch = sys.modules.get("torch")
        # Another thread may be in the middle of importing it.
        if torch is None or not hasattr(torch, "autocast"):
            return cls()
        autocasts = tuple(
            (device, str(torch.get_autocast_dtype(device)).removeprefix("torch."))
            for device in _DEVICE_TYPES
            if torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
        )
        return cls(autocasts, not torch.is_grad_enabled(), torch.is_inference_mode_enabled())

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if any(self):
                import torch

                stack.enter_context(torch.inference_mode(self.inference_mode))
                stack.enter_context(torch.set_grad_enabled(not self.no_grad))
                for device, dtype in self.autocasts:
                    stack.enter_context(torch.autocast(device, getattr(torch, dtype)))
            yield
