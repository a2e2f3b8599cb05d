"""The commands that change one array and save it."""

from collections.abc import Callable
from typing import Annotated, Any

import typer

import slabwise as sw
from slabwise.cli import parameters as p
from slabwise.cli.saving import saving_command


@saving_command
def convert(
    open_source: Callable[..., sw.Array],
    *,
    spacing: p.Spacing = None,
    units: Annotated[str | None, typer.Option(help="Its unit, such as um.")] = None,
    dtype: Annotated[str | None, typer.Option(help="Cast to this type, as NumPy does.")] = None,
    as_labels: p.AsLabels = False,
) -> sw.Array:
    """Copy an array into another format, or into a layout that is fast to read.

    Example: slabwise convert "scan/emb_t{t}_z{z}.tif" movie.zarr --spacing 2,0.3,0.3 --units um
    """
    kind = "labels" if as_labels else None
    array = open_source(spacing=p.parse_per_axis("--spacing", spacing), units=units)
    return sw.asarray(array.astype(p.parse_dtype(dtype)), kind=kind) if dtype else array


@saving_command
def window(
    array: sw.Array,
    *,
    low: Annotated[
        float | None, typer.Option(help="This and below become black; by default the minimum.")
    ] = None,
    high: Annotated[
        float | None, typer.Option(help="This and above become white; by default the maximum.")
    ] = None,
    percentiles: Annotated[
        str | None, typer.Option(help="Take the bounds from percentiles, such as 1,99.8.")
    ] = None,
    per: p.Per = None,
    dtype: Annotated[str, typer.Option(help="The result's type; floats go from 0 to 1.")] = "uint8",
) -> sw.Array:
    """Clip intensities and scale them for viewing.

    Example: slabwise window movie.zarr shown.zarr --low 100 --high 1000
    """
    if low is not None and low == high:
        raise ValueError(f"--low and --high are both {low:g}, which would make all black")
    pair: Any = percentiles and p.parse_numbers("--percentiles", percentiles)
    frames = p.parse_axes(per)
    return sw.window(array, low, high, percentiles=pair, per=frames, dtype=p.parse_dtype(dtype))
