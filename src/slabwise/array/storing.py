"""Saving, persisting and explaining an expression."""

from __future__ import annotations

import os
from dataclasses import replace
from typing import Any

import numpy as np

from slabwise.array.colours import with_colour_axis
from slabwise.array.expression import Expression
from slabwise.array.wrapping import from_reader
from slabwise.engine.computing import output_into
from slabwise.engine.explain import explain as explain_job
from slabwise.engine.run.jobs import Job
from slabwise.engine.save.saving import job_of_save, save_node
from slabwise.formats.paths import Request
from slabwise.formats.targets import holds_only_numbers, writer_for
from slabwise.formats.writer import OtherLayout, SaveRequest, Writer
from slabwise.geometry.space import Meta
from slabwise.graph.node import natural_grid
from slabwise.runtime.options import setting
from slabwise.storage.locations import PathLike, StorageOptions
from slabwise.storage.scratch import ScratchFolder


def request_for(array: Expression, **settings: Any) -> SaveRequest:
    return SaveRequest(array.shape, array.dtype, array.meta, natural_grid([array.node]), **settings)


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


def save(array: Expression, target: PathLike, key: str | None, **settings: Any) -> Expression:
    array = _storable(array, target)
    writer = _writer(array, target, key, **settings)
    try:
        save_node(array.node, writer, resume=settings.get("resume", False))
    except OtherLayout:
        writer = _writer(array, target, key, **settings, has_first_layout=True)
        save_node(array.node, writer, resume=settings["resume"])
    reader, meta = writer.reopen()
    if reader.format.startswith("Zarr"):
        # A viewer finds the coarser levels through it.
        reader.request = Request.of(target, key, 0, settings.get("storage_options"))
    return from_reader(reader, meta)


def _bare(array: Expression) -> Expression:
    """With only the metadata that shapes a layout, since attributes may not be storable."""
    return replace(array, meta=Meta(array.meta.without_affine().axes))


def persist(array: Expression) -> Expression:
    folder = ScratchFolder()
    try:
        writer = _writer(
            _bare(array), os.path.join(folder.path, "persisted.zarr"), None, compression="lz4"
        )
        save_node(array.node, writer, "persisting")
    except BaseException:
        folder.remove()
        raise
    reader = writer.reopen()[0]
    reader.keepsake = folder
    return from_reader(reader, array.meta)


def explain(array: Expression, target: PathLike | None, key: str | None, **settings: Any) -> str:
    if target is not None:
        array = _storable(array, target)
        writer = _writer(array, target, key, **settings)
        return explain_job(array.node, job_of_save(array.node, writer), writer.describe(), True)
    try:
        layout = _writer(
            _bare(array), os.path.join(setting("scratch"), "a.zarr"), None, **settings
        ).describe()
    except TypeError as error:
        layout = str(error)
    job = Job([output_into(array.node, np.empty(0))])
    return explain_job(array.node, job, layout, False)
