"""Streams an expression into a writer, and leaves the old target whole unless that succeeds."""

from __future__ import annotations

import os
from pathlib import Path

from slabwise.engine.planner import Needs
from slabwise.engine.sinks import Streamed
from slabwise.engine.stages import Stages, make_stages
from slabwise.formats.writer import Writer
from slabwise.geometry.layouts import FILE_CHUNK_BYTES
from slabwise.geometry.regions import box_of
from slabwise.graph.buffers import item_bytes
from slabwise.graph.node import Node
from slabwise.graph.sources import readers_of

_GRACE_CHUNKS = 8


def stages_of_save(node: Node, writer: Writer) -> Stages:
    # The layout never depends on the budget, so a tiny budget must not forbid our own layouts.
    grace_bytes = min(_GRACE_CHUNKS * writer.encoding_bytes // 2, _GRACE_CHUNKS * FILE_CHUNK_BYTES)
    needs = Needs(writer.chunks, item_bytes(node.dtype), writer.encoding_bytes, grace_bytes)
    return make_stages([node], needs)


def save_node(node: Node, writer: Writer, label: str | None = None) -> None:
    _refuse_own_source(node, Path(writer.path))
    sink = Streamed(
        node.dtype, lambda region, values, run: writer.write(box_of(region), values, run)
    )
    try:
        writer.begin()
        stages = stages_of_save(node, writer)
        stages.run([sink], label or f"saving {os.path.basename(writer.path)}")
        writer.commit()
    finally:
        writer.abort()


def _refuse_own_source(node: Node, target: Path) -> None:
    for path in (Path(path) for reader in readers_of([node]) for path in reader.paths):
        # `samefile` sees through a file system that ignores case.
        is_same = target.exists() and path.exists() and target.samefile(path)
        if is_same or path.is_relative_to(target) or target.is_relative_to(path):
            raise ValueError(
                f"cannot save to {target}, because the expression reads {path}; "
                "save under another name, or call .persist() first"
            )
