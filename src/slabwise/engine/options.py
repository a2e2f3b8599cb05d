"""The public `options`."""

from __future__ import annotations

import os
from typing import Any

from slabwise.kernels.devices import choosing
from slabwise.runtime.options import Options, parsed


def options(
    *,
    memory: str | float | None = None,
    workers: int | None = None,
    device: str | None = None,
    cluster: Any = None,
    scratch: str | os.PathLike[str] | None = None,
    progress: bool | str | None = None,
) -> Options:
    """Changes settings for the whole process: from now on, or for a `with` block.

    `memory` is the working memory, caches included and `compute`'s result excluded. `workers` is
    the most threads to use. `device` is "cpu", "opencl" or "cuda", or one of several such as
    "opencl:1"; one that is absent raises. "auto" takes a GPU that passes its check, and otherwise
    the CPU. `cluster` is a `distributed.Client`, a scheduler's address, or False. `scratch` is the
    folder for spills and `persist`. `progress` is True, False, or "auto" for a bar on a terminal or
    in a notebook only. Settings that are never set come from `SLABWISE_MEMORY`, `SLABWISE_WORKERS`
    and so on, or suit the machine.

    >>> import slabwise as sw
    >>> with sw.options(memory="512MB", workers=2) as now:
    ...     now.memory
    512000000
    """
    given = {
        "memory": memory,
        "workers": workers,
        "scratch": scratch,
        "progress": progress,
        "device": device,
        "cluster": cluster,
    }
    changes = {name: parsed(name, v, name) for name, v in given.items() if v is not None}
    choosing.device_named(changes.get("device", "cpu"))
    return Options(changes)
