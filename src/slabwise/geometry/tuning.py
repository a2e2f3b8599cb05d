"""The sizes and shares that decide how work is cut up. No answer depends on them.

They stand in one object, so that a test can make a small array behave like a large one.
"""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(slots=True)
class Tuning:
    # Planning and running.

    smallest_task_bytes: int = 2**20
    """A task of a save that resumes or runs on a cluster is not made smaller than this."""
    task_bytes: int = 2**28
    """A task is made larger than this only where that saves much reading."""

    # Threads.

    tick_s: float = 0.1
    """How often a thread that waits for others shows their progress."""
    interrupt_wait_s: float = 0.5
    """How long Ctrl-C waits for a thread that is stuck in a slow call."""
    prefetched_steps: int = 2
    """How many planes the viewer prefetches in the direction in which a slider moves."""
    prefetch_pause_s: float = 0.25
    """After this long without a step, it prefetches the neighbours on every slider too."""
    prefetched_plane_share: float = 1 / 32
    """A plane that takes more of the budget than this is not prefetched."""

    # Operations.

    # Formats, the cache on disk, training and viewing.


tuning = Tuning()
