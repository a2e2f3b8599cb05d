"""Process-wide settings: what the user set, else the environment, else a default."""

from __future__ import annotations

import contextlib
import contextvars
import functools
import operator
import os
import re
import tempfile
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from slabwise.geometry.messages.text import format_bytes, parse_bytes
from slabwise.runtime import machine
from slabwise.runtime.process_local import after_fork

DEFAULT_MEMORY_BYTES = 4 * 10**9
DEFAULT_BYTES_PER_CORE = 5 * 10**8
MAX_WORKERS = 1024
DEVICE_NAME = re.compile(r"cpu|auto|(opencl|cuda)(?::([^,]+))?(,float32)?")
_SWITCHES = {"1": True, "true": True, "on": True, "0": False, "false": False, "off": False}


def _workers(value: Any) -> int:
    try:
        workers = int(value) if isinstance(value, str) else operator.index(value)
    except (TypeError, ValueError):
        workers = 0
    if not 1 <= workers <= MAX_WORKERS:
        raise ValueError(f"{value!r} is not a whole number from 1 to {MAX_WORKERS}")
    return workers


def _device(value: Any) -> str:
    name = re.sub(r"\s*([:,])\s*", r"\1", str(value).strip().lower())
    if not DEVICE_NAME.fullmatch(name):
        raise ValueError(
            f"{value!r} is not cpu, auto, opencl or cuda, with perhaps a number or a part of a "
            "model's name, as in opencl:1 or opencl:radeon"
        )
    return name


def _progress(value: Any) -> bool | str:
    word = str(value).strip().lower()
    if word != "auto" and word not in _SWITCHES:
        raise ValueError(f"{value!r} is not True, False or 'auto'")
    return _SWITCHES.get(word, word)


def _scratch(value: Any) -> str:
    return os.path.abspath(os.path.expanduser(os.fsdecode(value)))


def _cluster(value: Any) -> Any:
    """False for none."""
    if value is False or (isinstance(value, str) and value.strip().lower() == "none"):
        return False
    if not (isinstance(value, str) or hasattr(value, "submit")):
        if address := getattr(value, "scheduler_address", None):
            return address
        raise ValueError(f"{value!r} is neither a distributed.Client nor a scheduler's address")
    return value


def _default_memory() -> int:
    wanted = max(DEFAULT_MEMORY_BYTES, DEFAULT_BYTES_PER_CORE * machine.usable_cores())
    return min(machine.total_memory_bytes() // 4, wanted)


@functools.cache
def _default_scratch() -> str:
    folder = tempfile.gettempdir()
    # A spill into RAM would defeat its purpose.
    if machine.is_in_memory(folder) and os.access("/var/tmp", os.W_OK):
        return "/var/tmp"
    return folder


_SETTINGS: dict[str, tuple[Callable[[Any], Any], Callable[[], Any]]] = {
    "memory": (parse_bytes, _default_memory),
    "workers": (_workers, machine.usable_cores),
    "device": (_device, lambda: "cpu"),
    "cluster": (_cluster, lambda: False),
    "scratch": (_scratch, _default_scratch),
    "progress": (_progress, lambda: "auto"),
}
_layers: dict[weakref.ref[Options], Mapping[str, Any]] = {}
"""What each call of `options` has set, oldest first. The newest that has a setting decides it."""
_overrides = contextvars.ContextVar[Mapping[str, Any] | None]("overrides", default=None)


def _leave_cluster() -> None:
    """A forked child has a copy of the client, but not the thread that serves it."""
    Options({"cluster": False})


after_fork(_leave_cluster)


def parsed(name: str, value: Any, origin: str) -> Any:
    try:
        return _SETTINGS[name][0](value)
    except ValueError as error:
        raise ValueError(f"{origin}: {error}") from None


@contextlib.contextmanager
def overriding(settings: Mapping[str, Any]) -> Iterator[None]:
    """For this thread and its jobs only."""
    token = _overrides.set({**(_overrides.get() or {}), **settings})
    try:
        yield
    finally:
        _overrides.reset(token)


def sharers() -> int:
    """On a cluster's worker, how many tasks each have the budget that `setting` gives."""
    return int((_overrides.get() or {}).get("sharers", 1))


def _chosen(name: str) -> Any:
    """None if no call of `options` that is in force has set it."""
    for layer in reversed(_layers.copy().values()):
        if name in layer:
            return layer[name]
    return None


def _drop_hidden_layers() -> None:
    """A call whose `Options` is gone can begin no block, so it hides the older ones for good."""
    hidden: set[str] = set()
    for owner, layer in reversed(_layers.copy().items()):
        if layer.keys() <= hidden:
            _layers.pop(owner, None)
        # The second test is for a block that another thread has ended since the copy was made.
        elif owner() is None and owner in _layers:
            hidden.update(layer)


def is_chosen(name: str) -> bool:
    return _chosen(name) is not None or bool(os.environ.get(f"SLABWISE_{name.upper()}"))


def setting(name: str) -> Any:
    if (own := _overrides.get()) and name in own:
        return own[name]
    if (chosen := _chosen(name)) is not None:
        return chosen
    variable = f"SLABWISE_{name.upper()}"
    if text := os.environ.get(variable):
        return parsed(name, text, variable)
    return _SETTINGS[name][1]()


class Options:
    """Shows the settings in force, and at the end of a `with` block removes its own."""

    def __init__(self, changes: Mapping[str, Any]) -> None:
        if changes:
            _drop_hidden_layers()
            _layers[weakref.ref(self)] = changes

    def __enter__(self) -> Options:
        return self

    def __exit__(self, *exception: object) -> None:
        _layers.pop(weakref.ref(self), None)

    @property
    def memory(self) -> int:
        return int(setting("memory"))

    @property
    def workers(self) -> int:
        return int(setting("workers"))

    @property
    def device(self) -> str:
        return str(setting("device"))

    @property
    def cluster(self) -> Any:
        return setting("cluster") or None

    @property
    def scratch(self) -> str:
        return str(setting("scratch"))

    @property
    def progress(self) -> bool | str:
        return _progress(setting("progress"))

    def __repr__(self) -> str:
        return (
            f"options(memory={format_bytes(self.memory)!r}, workers={self.workers}, "
            f"device={self.device!r}, cluster={self.cluster!r}, "
            f"scratch={self.scratch!r}, progress={self.progress!r})"
        )
