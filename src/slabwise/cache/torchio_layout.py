"""Arranges a cached image as TorchIO's own reader, which is SimpleITK, would give it."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

from slabwise.cache.entry import Entry
from slabwise.geometry.metadata.placing import LPS_TO_RAS
from slabwise.geometry.regions import box_of, whole

_WIDER = {"uint16": "int32", "uint32": "int64", "uint64": "int64"}


def uses_torchio_2() -> bool:
    """From version 2 on, a reader must return a tensor, and a subject is no dict."""
    return not getattr(sys.modules.get("torchio"), "__version__", "1.").startswith(("0.", "1."))


def tensor_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """PyTorch can hardly compute with unsigned integers of more than eight bits."""
    return np.dtype(_WIDER.get(dtype.name, dtype))


def check_signed(stored: np.dtype[Any], values: NDArray[Any]) -> None:
    """For values that were read into their `tensor_dtype`."""
    if stored == np.uint64 and values.dtype == np.int64 and values.min(initial=0) < 0:
        raise ValueError("it has values from 2**63 on, which no tensor can compute with")


def as_torchio_reads(entry: Entry) -> tuple[NDArray[Any], NDArray[np.float64]]:
    """Channels, x, y and z, and the affine of the last three."""
    about, meta = entry.about, entry.about.meta
    spatial = list(meta.spatial_axes)
    if len(spatial) == 4 and meta.names is None:
        spatial = spatial[1:]
    if len(spatial) not in (2, 3):
        raise ValueError(
            f"TorchIO takes images with 2 or 3 spatial axes, and {about.label} has {len(spatial)}"
        )
    # Only NIfTI, and arrays without names, have x first already.
    is_reversed = meta.axes[spatial[-1]].usual_name == "x"
    order = spatial[::-1] if is_reversed else spatial
    order = [axis for axis in range(len(about.shape)) if axis not in spatial] + order
    is_scaled = about.format.endswith("scaled")
    dtype = np.dtype(np.float32) if is_scaled else tensor_dtype(about.dtype)
    values: Any = np.empty([about.shape[axis] for axis in order], dtype)
    entry.read_into(box_of(whole(about.shape)), values.transpose(np.argsort(order)))
    check_signed(about.dtype, values)
    if dtype.names:
        values = np.stack([values[colour] for colour in dtype.names])
    placed = order[-len(spatial) :]
    if (affine := meta.affine) is None:
        steps = [meta.axes[axis].spacing for axis in placed]
        affine = (LPS_TO_RAS if meta.names else np.eye(4)) @ np.diag([*steps, 1.0, 1.0][:4])
    else:
        columns = [meta.affine_axes.index(axis) for axis in placed]
        affine = affine[:, columns + [n for n in range(4) if n not in columns]]
    return values.reshape(-1, *values.shape[-len(spatial) :], *[1] * (3 - len(spatial))), affine
