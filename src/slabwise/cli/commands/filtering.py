"""`slabwise filter`."""

import inspect
from typing import Annotated, Any

import typer

import slabwise as sw
from slabwise.array.wrapping import to_expression
from slabwise.cli import parameters as p
from slabwise.cli.commands.objects import Threshold, above
from slabwise.cli.saving import saving_command
from slabwise.geometry.messages.warning import warn
from slabwise.image.arguments import mixed_axes
from slabwise.image.filter_arguments import neighbours

_DERIVATIVES = (
    *("gaussian_laplace", "gaussian_gradient_magnitude", "laplace", "sobel", "prewitt"),
    "morphological_laplace",
)
_FILTERS = (
    *("gaussian", "uniform", "median", "minimum", "maximum", "rank", "percentile"),
    *_DERIVATIVES,
    *("grey_erosion", "grey_dilation", "grey_opening", "grey_closing"),
    *("white_tophat", "black_tophat", "morphological_gradient"),
    *("binary_erosion", "binary_dilation", "binary_opening", "binary_closing", "binary_fill_holes"),
)
_NEEDED = ("sigma", "size", "rank", "percentile")
_FLAGS = {
    "axis": "--along",
    "axes": "--along",
    "structure": "--connectivity",
    "output": "--dtype",
    "order": "--derivative",
}


def _whole(flag: str, text: str | None) -> Any:
    """Whole numbers: one, several, or some by axis."""

    def whole(value: Any) -> Any:
        if isinstance(value, dict):
            return {axis: whole(own) for axis, own in value.items()}
        if isinstance(value, tuple):
            return tuple(map(whole, value))
        if value is None or not value.is_integer():
            raise ValueError(f"{flag} takes whole numbers, such as 3 or 1,3,3, not {text!r}")
        return int(value)

    return None if text is None else whole(p.parse_per_axis(flag, text))


def _structure(array: sw.Array, axes: Any, connectivity: int) -> Any:
    rank = len(mixed_axes(to_expression(array), axes))
    if not 1 <= connectivity <= rank:
        raise ValueError(
            f"--connectivity must be from 1 (faces) to {rank} (corners), not {connectivity}"
        )
    return neighbours(rank, connectivity)


@saving_command
def filter(
    array: sw.Array,
    *,
    name: Annotated[str, typer.Argument(help=f"One of {', '.join(_FILTERS)}.")],
    sigma: Annotated[
        str | None, typer.Option(help="In voxels: one for all spatial axes, or 1,2,2, or t=2.")
    ] = None,
    size: Annotated[
        str | None, typer.Option(help="The window's edge in voxels: 3, or 1,3,3, or t=5.")
    ] = None,
    rank: Annotated[int | None, typer.Option(help="For rank; 0 is the least value.")] = None,
    percentile: Annotated[float | None, typer.Option(help="For percentile; 0 to 100.")] = None,
    order: Annotated[
        str | None,
        typer.Option(
            "--derivative", "--order", help="For gaussian; SciPy's order, such as 0,0,1 or x=1."
        ),
    ] = None,
    along: Annotated[
        str | None,
        typer.Option(help="The axes to filter, such as y,x; for sobel and prewitt, one axis."),
    ] = None,
    iterations: Annotated[
        int | None, typer.Option(help="For binary filters; 0 repeats until nothing changes.")
    ] = None,
    connectivity: Annotated[
        int | None, typer.Option(help="For binary filters; 1 joins faces, 2 edges, 3 corners.")
    ] = None,
    threshold: Threshold = None,
    mode: Annotated[
        str | None, typer.Option(help="SciPy's mode at the borders; by default reflect.")
    ] = None,
    cval: Annotated[
        float | None, typer.Option(help="The value beyond the borders, if constant.")
    ] = None,
    as_labels: p.AsLabels = False,
    dtype: Annotated[
        str | None, typer.Option(help="The result's type; by default the source's.")
    ] = None,
) -> sw.Array:
    """Apply one of scipy.ndimage's filters, exactly as to the whole array.

    Example: slabwise filter movie.zarr smooth.zarr gaussian --sigma 1,2,2 --dtype float32
    """
    short = name.lower().replace("-", "_").removesuffix("_filter")
    if short not in _FILTERS:
        raise ValueError(f"there is no filter {name!r}; choose from {', '.join(_FILTERS)}")
    function = getattr(sw, f"{short}_filter" if f"{short}_filter" in sw.__all__ else short)
    taken = set(inspect.signature(function).parameters)
    if not short.startswith("binary"):
        # There it means heights, and not which voxels are neighbours.
        taken.discard("structure")
    axes = p.parse_axes(along)
    given = {
        "sigma": p.parse_per_axis("--sigma", sigma),
        "size": _whole("--size", size),
        "rank": rank,
        "percentile": percentile,
        "order": _whole("--derivative", order),
        "axis" if "axis" in taken else "axes": axes,
        "iterations": iterations,
        "structure": connectivity,
        "mode": mode,
        "cval": cval,
        "output": dtype and p.parse_dtype(dtype),
    }
    for keyword, value in given.items():
        flag = _FLAGS.get(keyword, f"--{keyword}")
        if value is not None and keyword not in taken:
            raise ValueError(f"{short} does not take {flag}; leave it out")
        if value is None and keyword in taken and keyword in _NEEDED:
            raise ValueError(f"{short} needs {flag}")
    if connectivity is not None:
        given["structure"] = _structure(array, axes, connectivity)
    settings = {keyword: value for keyword, value in given.items() if value is not None}
    filtered: sw.Array = function(above(array, threshold), **settings)
    if (short in _DERIVATIVES or order) and not dtype and filtered.dtype.kind != "f":
        warn(
            f"the derivative is {filtered.dtype}, in which it may wrap round; give --dtype float32"
        )
    return filtered
