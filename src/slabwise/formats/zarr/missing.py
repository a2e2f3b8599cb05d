"""Keeps what xarray takes for "missing" when an array goes into another version of Zarr.

In version 2 that is the fill value. In version 3 it is the attribute `_FillValue`, in which a
float is the base64 of its eight bytes.
"""

from __future__ import annotations

import base64
import contextlib
from dataclasses import replace
from typing import Any

import numpy as np

from slabwise.geometry.metadata.space import Fill, Meta

_ATTRIBUTE = "_FillValue"


def for_version(meta: Meta, dtype: np.dtype[Any], source: int | None, target: int) -> Meta:
    """`source` is None for another format."""
    if source == target:
        return meta
    attrs, missing = dict(meta.attrs), _missing_value(meta, dtype, source)
    if target == 3 and missing is not None and (_ATTRIBUTE in attrs or not np.isnan(missing)):
        text = base64.b64encode(missing.astype("<f8").tobytes()).decode()
        attrs[_ATTRIBUTE] = text if dtype.kind == "f" else missing.item()
    elif target == 2 and missing is not None:
        del attrs[_ATTRIBUTE]
        return replace(meta, attrs=attrs, fill_value=missing)
    elif target == 2 and _is_zero(meta.fill_value):
        return replace(meta, fill_value=Fill.NULL)
    return replace(meta, attrs=attrs)


def _missing_value(meta: Meta, dtype: np.dtype[Any], source: int | None) -> Any:
    value = meta.attrs.get(_ATTRIBUTE)
    if source == 2 and meta.names and meta.fill_value is not Fill.NULL:
        value = meta.fill_value
    with contextlib.suppress(TypeError, ValueError, OverflowError):
        if isinstance(value, str):
            value = np.frombuffer(base64.b64decode(value), "<f8")
        if value is not None and dtype.kind in "iuf":
            return np.array(value, dtype).reshape(())
    return None


def _is_zero(fill_value: Any) -> bool:
    return fill_value is not Fill.NULL and not fill_value and str(fill_value) != "-0.0"
