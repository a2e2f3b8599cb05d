"""Refuses a save that cannot fit its disk, before anything is written."""

from __future__ import annotations

import errno
import os
import random
import shutil
from collections.abc import Sequence

from slabwise.engine.computing import compute_nodes
from slabwise.formats.writer import Writer
from slabwise.geometry.messages.text import format_bytes
from slabwise.graph.node import Node
from slabwise.graph.nodes.view import part_of
from slabwise.storage.locations import is_url
from slabwise.storage.staging import resumable_beside

_SAMPLES = 64
_MARGIN = 1.25
"""Of an array that fits, at most one chunk in 1.25 can be this much larger than its share of the
disk. The chance that all 64 samples are such chunks is below one in a million."""


def check_room(path: str, saves: Sequence[tuple[Node, Writer]], resumes: bool = False) -> None:
    """Computes nothing unless the arrays that go into `path` would not fit uncompressed."""
    if is_url(path) or (resumes and os.path.exists(resumable_beside(path))):
        return
    folder = path
    while not os.path.isdir(folder) and folder != os.path.dirname(folder):
        folder = os.path.dirname(folder)
    disk = shutil.disk_usage(folder)
    plain = [writer.copies * node.nbytes for node, writer in saves]
    needed = total = sum(plain)
    # Some network file systems report no size at all.
    if needed <= disk.free or not disk.total:
        return
    if all(writer.size_depends_on_values for _, writer in saves):
        room = _MARGIN * disk.free
        needed = sum(
            _least_estimate(node, writer, room * size / total)
            for (node, writer), size in zip(saves, plain)
            if size
        )
        if needed <= room:
            return
    raise OSError(
        errno.ENOSPC,
        f"cannot save {path}: it needs about {format_bytes(needed)}, and the disk has "
        f"{format_bytes(disk.free)} free; make room, save it elsewhere, or save a part of it",
    )


def _least_estimate(node: Node, writer: Writer, enough_bytes: float) -> int:
    """The room needed if all chunks compressed as the best of a sample does.

    It stops at the first chunk that compresses well enough.
    """
    draw, estimates = random.Random(0), dict[tuple[int, ...], int]()
    for _ in range(_SAMPLES):
        corner = tuple(draw.randrange(n) // e * e for n, e in zip(node.shape, writer.chunks))
        if corner not in estimates:
            edges = zip(corner, writer.chunks, node.shape)
            part = part_of(node, tuple(slice(start, min(start + e, n)) for start, e, n in edges))
            stored = writer.stored_bytes(compute_nodes([part])[0])
            estimates[corner] = writer.copies * stored * node.size // part.size
            if estimates[corner] <= enough_bytes:
                break
    return min(estimates.values())
