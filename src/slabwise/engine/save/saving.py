"""Streams an expression into a writer, and leaves the old target whole unless that succeeds."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from slabwise.engine.plan.constraints import Constraints
from slabwise.engine.run.jobs import Job
from slabwise.engine.run.sinks import Output, Streamed
from slabwise.engine.save.batches import save_batches
from slabwise.engine.save.room import check_room
from slabwise.formats.writer import ManifestEntry, Writer
from slabwise.geometry.layouts import FILE_CHUNK_BYTES
from slabwise.geometry.regions import box_of
from slabwise.geometry.remedies import spelled
from slabwise.graph.node import Node
from slabwise.graph.sources import readers_of
from slabwise.runtime.options import setting

if TYPE_CHECKING:
    from slabwise.engine.save.checkpoint import Checkpoint

_GRACE_CHUNKS = 8


def _needs_of(writer: Writer) -> Constraints:
    # The layout never depends on the budget, so a tiny budget must not forbid our own layouts.
    grace_bytes = min(_GRACE_CHUNKS * writer.encoding_bytes // 2, _GRACE_CHUNKS * FILE_CHUNK_BYTES)
    return Constraints(writer.chunks, writer.bytes_per_value, writer.encoding_bytes, grace_bytes)


def job_of_save(node: Node, writer: Writer) -> Job:
    sink = Streamed(lambda region, values, run: writer.write(box_of(region), values[0], run))
    return Job([Output((node,), _needs_of(writer), sink)])


def save_node(
    node: Node, writer: Writer, label: str | None = None, resume: bool | str = False
) -> None:
    refuse_own_source([node], writer.path)
    check_room(writer.path, [(node, writer)], bool(resume))
    label = label or f"saving {os.path.basename(writer.path)}"
    try:
        writer.begin()
        record = None
        if resume:
            from slabwise.engine.save.checkpoint import Checkpoint

            record = Checkpoint(node, writer, resume)
        _write(node, writer, label, record, "0")
        for number, level in enumerate(writer.pyramid_levels(), 1):
            level.writer.begin()
            _write(level.node, level.writer, f"{label}, {level.name}", record, str(number))
            level.writer.commit()
        writer.commit()
    finally:
        writer.abort()


def _write(node: Node, writer: Writer, label: str, record: Checkpoint | None, name: str) -> None:
    batches = writer.in_batches() if record or setting("cluster") else None
    if batches is None:
        job_of_save(node, writer).run(label)
        return

    def receive(entry: ManifestEntry) -> None:
        writer.receive(entry)
        if record:
            record.add(name, entry)

    done = record.finished(name, batches) if record else []
    for entry in done:
        writer.receive(entry)
    try:
        save_batches(node, batches, _needs_of(writer), label, done, receive)
    finally:
        # On a full disk, the first error is the one to report.
        with contextlib.suppress(OSError):
            if record:
                record.write()


def refuse_own_source(nodes: Sequence[Node], target_path: str, can_persist: bool = True) -> None:
    target = Path(target_path)
    for name in (path for reader in readers_of(nodes) for path in reader.paths):
        path = Path(name)
        # `samefile` sees through a file system that ignores case.
        is_same = target.exists() and path.exists() and target.samefile(path)
        if is_same or path.is_relative_to(target) or target.is_relative_to(path):
            raise ValueError(
                f"cannot save to {target_path}, because the expression reads {name}; "
                f"save under another name{spelled('or persist') if can_persist else ''}"
            )
