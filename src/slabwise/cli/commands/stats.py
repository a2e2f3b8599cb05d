"""`slabwise stats`: an array's range, mean, spread and percentiles."""

import json
import math
from typing import Annotated, Any

import numpy as np
import typer

import slabwise as sw
from slabwise.array.statistics.percentiles import compute_percentiles, frame_axes
from slabwise.cli import parameters as p
from slabwise.cli.settings import with_settings
from slabwise.geometry.messages.text import printable
from slabwise.geometry.messages.warning import ignoring_warnings


@with_settings
def stats(
    source: p.Source,
    key: p.Key = None,
    level: p.Level = 0,
    axes: p.Axes = None,
    per: p.Per = None,
    percentiles: Annotated[
        str, typer.Option(help="Which percentiles to show, or none.")
    ] = "1,50,99",
    as_json: Annotated[bool, typer.Option("--json", help="Print a list of records.")] = False,
    storage_option: p.StorageOption = None,
) -> None:
    """Show exact statistics of the finite values, and count the others.

    Example: slabwise stats movie.zarr --per t
    """
    q = () if percentiles == "none" else p.parse_numbers("--percentiles", percentiles)
    if not all(0 <= share <= 100 for share in q):
        raise ValueError(f"--percentiles must lie between 0 and 100, not {percentiles}")
    array = p.Opening(key, level, axes, None, storage_option).open(source)
    rows = _rows(array, p.parse_axes(per), q)
    if as_json:
        plain = [{k: v if math.isfinite(v) else None for k, v in row.items()} for row in rows]
        print(json.dumps(plain, indent=2))
        return
    table = [list(map(printable, rows[0])), *([_shown(v) for v in row.values()] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*table)]
    for line in table:
        print("  ".join(map(str.rjust, line, widths)))


def _shown(value: float) -> str:
    return str(value) if isinstance(value, int) else f"{value:.7g}"


def _rows(array: Any, per: Any, q: tuple[float, ...]) -> list[dict[str, Any]]:
    if array.dtype.kind not in "biuf":
        raise TypeError(f"statistics need real numbers, and the array holds {array.dtype}")
    if not array.size:
        raise ValueError(f"the array is empty: its shape is {array.shape}")
    array = array.astype("u1") if array.dtype == bool else array
    over = frame_axes(array._expression, per)
    size = math.prod(array.shape[axis] for axis in over)
    finite = np.where(np.isfinite(array), array, np.nan) if array.dtype.kind == "f" else array
    lazy = {
        "min": np.nanmin(finite, over),
        "max": np.nanmax(finite, over),
        "mean": np.nanmean(finite, over, float if array.dtype.kind == "f" else None),
        "std": np.nanstd(finite, over, float),
    }
    if array.dtype.kind == "f":
        lazy["nonfinite"] = np.count_nonzero(np.isnan(finite), over)
    # A frame without a finite value shows as nan, which needs no warning besides.
    with ignoring_warnings(RuntimeWarning):
        columns = dict(zip(lazy, sw.compute(*lazy.values())))
        if q:
            found = compute_percentiles(array._expression.node, over, q, "nonfinite").squeeze(over)
            columns |= {f"p{share:.15g}": found[..., i] for i, share in enumerate(q)}
    names = array.axes or (None,) * array.ndim
    frames = [names[i] or f"axis_{i}" for i in range(array.ndim) if i not in over]
    return [
        {**dict(zip(frames, at)), "count": size, **{k: v[at].item() for k, v in columns.items()}}
        for at in np.ndindex(columns["min"].shape)
    ]
