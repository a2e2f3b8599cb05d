"""Saving, persisting and explaining an expression."""

from __future__ import annotations

import math
import os
from dataclasses import replace
from typing import Any

import numpy as np

from slabwise.array.expression import Expression
from slabwise.array.saving import updating
from slabwise.array.saving.colours import with_colour_axis
from slabwise.array.wrapping import from_reader
from slabwise.engine.computing import goal_into
from slabwise.engine.explain import explain as explain_job
from slabwise.engine.run.jobs import run_passes
from slabwise.engine.save.batches import InBatches
from slabwise.engine.save.saving import goal_of_save, save_node
from slabwise.formats.container import Opened
from slabwise.formats.paths import Request
from slabwise.formats.targets import holds_only_numbers, updatable, writer_for
from slabwise.formats.updating import Updatable
from slabwise.formats.writer import OtherLayout, SaveRequest, Writer
from slabwise.geometry.grids import regular_grid
from slabwise.geometry.layouts import SHARDED_CHUNK_BYTES, choose_chunks
from slabwise.geometry.metadata import acquired
from slabwise.geometry.metadata.space import Meta
from slabwise.graph.barriers.passes import Constraints, Context, Materialize, Passes
from slabwise.graph.node import Node, natural_grid
from slabwise.graph.nodes.sources import blank
from slabwise.runtime.buffers import item_bytes
from slabwise.runtime.options import setting
from slabwise.storage.locations import PathLike, StorageOptions
from slabwise.storage.locks import sharing_lock, write_lock


def request_for(array: Expression, **settings: Any) -> SaveRequest:
    meta = acquired.to_attrs(array.meta)
    return SaveRequest(array.shape, array.dtype, meta, natural_grid([array.node]), **settings)


def _writer(
    array: Expression,
    target: PathLike,
    key: str | None,
    storage_options: StorageOptions = None,
    **settings: Any,
) -> Writer:
    request = request_for(array, **settings)
    return writer_for(target, key, request, storage_options)


def _storable(array: Expression, target: PathLike) -> Expression:
    return with_colour_axis(array) if array.dtype.names and holds_only_numbers(target) else array


def save(
    array: Expression,
    target: PathLike,
    key: str | None,
    append: Any = None,
    region: Any = None,
    **settings: Any,
) -> Expression:
    array = _storable(array, target)
    if append is None and region is None:
        reader, meta = _save_whole(array, target, key, settings)
    elif append is None:
        place = _place(target, key, append, region, settings)
        opened = _existing(place)
        reader, meta = updating.run(
            *updating.replacing(array, place, from_reader(*opened), region), opened
        )
    else:
        place = _place(target, key, append, region, settings)
        with write_lock(place.locked_path), sharing_lock(place.locked_path):
            reader, meta = append_to(place, place.open(), array, append, target, key, settings)
    if reader.format.startswith("Zarr"):
        # A viewer finds the coarser levels through it.
        reader.request = Request.of(target, key, 0, settings.get("storage_options"))
    return from_reader(reader, meta)


def _save_whole(
    array: Expression, target: PathLike, key: str | None, settings: dict[str, Any]
) -> Opened:
    writer = _writer(array, target, key, **settings)
    try:
        save_node(array.node, writer, resume=settings.get("resume", False))
    except OtherLayout:
        writer = _writer(array, target, key, **settings, has_first_layout=True)
        save_node(array.node, writer, resume=settings["resume"])
    return writer.reopen()


def _place(
    target: PathLike, key: str | None, append: Any, region: Any, settings: dict[str, Any]
) -> Updatable:
    """The stored array to update. Raises for the settings that an update cannot follow."""
    if append is not None and region is not None:
        raise ValueError("give either append or region, and not both")
    if isinstance(append, bool):
        raise TypeError(f'append names the axis that grows, as in append="t", and is not {append}')
    given = {name: value for name, value in settings.items() if name != "storage_options"}
    request = SaveRequest((), np.dtype(bool), Meta(()), (), **given)
    request.refuse("an append or a region", "overwrite", "resume")
    if region is not None:
        layout = "chunks", "shards", "access", "compression", "zarr_format", "levels", "ome_version"
        request.refuse("a region of an array that exists", *layout, "quality")
    return updatable(target, key, settings.get("storage_options"))


def _existing(place: Updatable) -> Opened:
    if (opened := place.open()) is None:
        raise FileNotFoundError(
            f"{place.path} does not exist; make it first, with sw.zeros(shape, dtype).save(...)"
        )
    return opened


def append_to(
    place: Updatable,
    opened: Opened | None,
    array: Expression,
    axis: Any,
    target: PathLike,
    key: str | None,
    settings: dict[str, Any],
) -> Opened:
    """Appends to the `opened` store, or begins one. The caller must share the write lock."""
    if opened:
        return updating.run(*updating.appending(array, place, from_reader(*opened), axis), opened)
    array, number = updating.first_part(array, axis)
    return _save_whole(array, target, key, settings | {"growing_axis": number})


def _bare(array: Expression) -> Expression:
    """The array with only the metadata that shapes a layout. Attributes may not be storable."""
    return replace(array, meta=Meta(array.meta.without_affine().axes))


def persist(array: Expression) -> Expression:
    if not array.node.size:
        return replace(array, node=blank(array.shape, array.dtype))
    itemsize, grid = item_bytes(array.dtype), natural_grid([array.node])
    chunks = choose_chunks(array.shape, itemsize, array.meta, "auto", SHARDED_CHUNK_BYTES, grid)
    # The chunks never depend on the budget, so a tiny budget must not forbid them.
    constraints = Constraints(chunks, grace_bytes=8 * math.prod(chunks) * itemsize)

    def passes(inputs: list[Node], context: Context) -> Passes[Node]:
        blocks = regular_grid(array.shape, chunks)
        stored: Node = yield Materialize(inputs, blocks, constraints=constraints)
        return stored

    node = run_passes([array.node], passes, "persisting")
    node.reader.name, node.reader.is_counted = "a persisted array", True
    return replace(array, node=node)


def explain(
    array: Expression,
    target: PathLike | None,
    key: str | None,
    append: Any = None,
    region: Any = None,
    **settings: Any,
) -> str:
    if target is not None:
        array = _storable(array, target)
        if append is not None or region is not None:
            place = _place(target, key, append, region, settings)
            if opened := (_existing(place) if append is None else place.open()):
                plan = updating.replacing if append is None else updating.appending
                array, update = plan(
                    array, place, from_reader(*opened), region if append is None else append
                )
                if update is None:
                    return explain(array, None, None)
                goal = goal_of_save(update.padded(array.node), update)
                return explain_job(goal, update.describe(), True)
            array, settings["growing_axis"] = updating.first_part(array, append)
        writer = _writer(array, target, key, **settings)
        resumes, batches = bool(settings.get("resume")), None
        if writer.file_shape is not None and (resumes or setting("cluster")):
            batches = InBatches(array.shape, writer.file_shape)
        goal = goal_of_save(array.node, writer, batches)
        return explain_job(goal, writer.describe(), True, resumes)
    try:
        layout = _writer(
            _bare(array), os.path.join(setting("scratch"), "a.zarr"), None, **settings
        ).describe()
    except TypeError as error:
        layout = str(error)
    return explain_job(goal_into(array.node, np.empty(0)), layout, False)
