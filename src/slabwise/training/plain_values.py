"""Copies a subject's plain values, so that `prepare` and `transform` may change them in place."""

from __future__ import annotations

from typing import Any

import numpy as np

from slabwise.formats.wrapped import library_of


def copied(value: Any) -> Any:
    """Copies lists, tuples, dicts, arrays and tensors at any depth. Other objects are shared."""
    if type(value) in (list, tuple):
        return type(value)(map(copied, value))
    if type(value) is dict:
        return {key: copied(inner) for key, inner in value.items()}
    if isinstance(value, np.ndarray):
        return value.copy()
    return value.clone() if _is_tensor(value) else value


def is_unchanged(value: Any, original: Any) -> bool:
    """Whether `value` still holds what `copied(original)` would. NaN equals NaN."""
    if value is original:
        return True
    if type(value) is not type(original):
        return False
    if type(value) in (list, tuple):
        return len(value) == len(original) and all(map(is_unchanged, value, original))
    if type(value) is dict:
        return list(value) == list(original) and is_unchanged(
            list(value.values()), list(original.values())
        )
    if not (isinstance(value, np.ndarray) or _is_tensor(value)):
        return False
    if (value.shape, value.dtype) != (original.shape, original.dtype):
        return False
    if isinstance(value, np.ndarray):
        return bool(value.tobytes() == original.tobytes())
    return bool(((value == original) | (value.isnan() & original.isnan())).all())


def _is_tensor(value: Any) -> bool:
    return library_of(value) == "torch" and hasattr(value, "clone")
