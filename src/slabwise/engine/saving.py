"""Streams an expression into a writer, and leaves the old target whole unless that succeeds."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path

from slabwise.engine.jobs import Job
from slabwise.engine.needs import Needs
from slabwise.engine.sinks import Output, Streamed
from slabwise.formats.writer import Writer
from slabwise.geometry.layouts import FILE_CHUNK_BYTES
from slabwise.geometry.regions import box_of
from slabwise.graph.node import Node
from slabwise.graph.sources import readers_of

_GRACE_CHUNKS = 8


def job_of_save(node: Node, writer: Writer) -> Job:
    # The layout never depends on the budget, so a tiny budget must not forbid our own layouts.
    grace_bytes = min(_GRACE_CHUNKS * writer.encoding_bytes // 2, _GRACE_CHUNKS * FILE_CHUNK_BYTES)
    needs = Needs(writer.chunks, writer.bytes_per_value, writer.encoding_bytes, grace_bytes)
    sink = Streamed(lambda region, values, run: writer.write(box_of(region), values[0], run))
    return Job([Output((node,), needs, sink)])


def save_node(node: Node, writer: Writer, label: str | None = None) -> None:
    refuse_own_source([node], writer.path)
    label = label or f"saving {os.path.basename(writer.path)}"
    try:
        writer.begin()
        job_of_save(node, writer).run(label)
        for sequel in writer.sequels():
            save_node(sequel.node, sequel.writer, f"{label}, {sequel.name}")
        writer.commit()
    finally:
        writer.abort()


def refuse_own_source(nodes: Sequence[Node], target_path: str) -> None:
    target = Path(target_path)
    for name in (path for reader in readers_of(nodes) for path in reader.paths):
        path = Path(name)
        # `samefile` sees through a file system that ignores case.
        is_same = target.exists() and path.exists() and target.samefile(path)
        if is_same or path.is_relative_to(target) or target.is_relative_to(path):
            raise ValueError(
                f"cannot save to {target_path}, because the expression reads {name}; "
                "save under another name, or call .persist() first"
            )
