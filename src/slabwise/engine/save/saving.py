"""Streams an expression into a writer, and leaves the old target whole unless that succeeds."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from slabwise.engine.computing import goal_of
from slabwise.engine.run.activities import Goal
from slabwise.engine.run.jobs import Job
from slabwise.engine.run.runner import Runner
from slabwise.engine.run.sinks import Sink, Streamed
from slabwise.engine.save.batches import InBatches
from slabwise.engine.save.room import check_room
from slabwise.formats.writer import ManifestEntry, Writer
from slabwise.geometry.layouts import FILE_CHUNK_BYTES
from slabwise.geometry.messages.remedies import spelled
from slabwise.geometry.regions import Region, box_of, whole
from slabwise.graph.barriers.passes import Constraints
from slabwise.graph.node import Node, Run, Values
from slabwise.graph.nodes.sources import is_blank, readers_of
from slabwise.runtime.options import setting
from slabwise.storage.locations import plain

if TYPE_CHECKING:
    from slabwise.engine.save.checkpoint import Checkpoint

_GRACE_CHUNKS = 8


def goal_of_save(node: Node, writer: Writer, batches: InBatches | None = None) -> Goal:
    """Without `batches`, the regions are written by this process as they come."""
    # The layout never depends on the budget, so a tiny budget must not forbid our own layouts.
    grace_bytes = min(_GRACE_CHUNKS * writer.encoding_bytes // 2, _GRACE_CHUNKS * FILE_CHUNK_BYTES)
    constraints = Constraints(
        writer.chunks, writer.bytes_per_value, writer.encoding_bytes, grace_bytes
    )

    def write(region: Region, values: Sequence[Values], run: Run) -> None:
        writer.write(box_of(region), values[0], run)

    def sink(ready: Node) -> Sink:
        return batches.sink(ready, constraints) if batches else Streamed(ready, constraints, write)

    return goal_of(node, sink)


def save_node(
    node: Node, writer: Writer, label: str | None = None, resume: bool | str = False
) -> None:
    refuse_own_source([node], writer.path)
    check_room(writer.path, [(node, writer)], bool(resume))
    label = label or f"saving {os.path.basename(writer.path)}"
    try:
        writer.begin()
        checkpoint = None
        if resume:
            from slabwise.engine.save.checkpoint import Checkpoint

            checkpoint = Checkpoint(node, writer, resume)
        has_chunks = not (is_blank(node) and writer.leaves_out_zeros)
        if has_chunks:
            _write(node, writer, label, checkpoint, "0")
        for number, level in enumerate(writer.pyramid_levels(), 1):
            level.writer.begin()
            if has_chunks:
                _write(level.node, level.writer, f"{label}, {level.name}", checkpoint, str(number))
            level.writer.commit()
        writer.commit()
    finally:
        writer.abort()


def _write(
    node: Node, writer: Writer, label: str, checkpoint: Checkpoint | None, name: str
) -> None:
    """Saves one array, which the checkpoint knows by `name`."""
    if not (checkpoint or setting("cluster")) or (files := writer.in_batches()) is None:
        Job(Runner(label)).run([goal_of_save(node, writer)])
        return

    def receive(entry: ManifestEntry) -> None:
        writer.receive(entry)
        if checkpoint:
            checkpoint.add(name, entry)

    done = checkpoint.finished(name, files) if checkpoint else []
    for entry in done:
        writer.receive(entry)
    batches = InBatches(node.shape, files.file_shape, files, done, receive)
    folder = writer.state_folder()
    if not node.size or batches.has(whole(node.shape)):
        return
    # The coarser levels of a pyramid have no barriers.
    journal = checkpoint.journal(folder) if checkpoint and folder and name == "0" else None
    try:
        runner = Runner(label, resumes=bool(checkpoint), journal=journal, draft=folder)
        Job(runner).run([goal_of_save(node, writer, batches)])
    except MemoryError:
        # The journal would hold the next run to this budget.
        if journal:
            journal.discard()
        raise
    finally:
        # On a full disk, the first error is the one to report.
        with contextlib.suppress(OSError):
            if checkpoint:
                checkpoint.write()


def refuse_own_source(nodes: Sequence[Node], target_path: str, can_persist: bool = True) -> None:
    target = Path(plain(target_path))
    for name in (path for reader in readers_of(nodes) for path in reader.paths):
        path = Path(plain(name))
        # `samefile` sees through a file system that ignores case.
        is_same = target.exists() and path.exists() and target.samefile(path)
        if is_same or path.is_relative_to(target) or target.is_relative_to(path):
            raise ValueError(
                f"cannot save to {target_path}, because the expression reads {name}; "
                f"save under another name{spelled('or persist') if can_persist else ''}"
            )
