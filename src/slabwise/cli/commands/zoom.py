"""`slabwise zoom`."""

from typing import Annotated

import typer

import slabwise as sw
from slabwise.cli import parameters as p
from slabwise.cli.saving import saving_command
from slabwise.geometry.messages.warning import warn


@saving_command
def zoom(
    array: sw.Array,
    *,
    factor: Annotated[
        str | None,
        typer.Option(
            "--factor", "--zoom", help="One for all spatial axes, or such as 1,2,2 or z=2."
        ),
    ] = None,
    shape: Annotated[str | None, typer.Option(help="The new shape, such as 64,512,512.")] = None,
    spacing: Annotated[
        str | None,
        typer.Option("--new-spacing", "--spacing", help="The voxel size to come near to."),
    ] = None,
    order: Annotated[
        int | None, typer.Option(help="0 to 5; by default 3, and 0 for labels and masks.")
    ] = None,
    mode: Annotated[
        str, typer.Option(help="SciPy's mode, such as nearest or mirror.")
    ] = "constant",
    cval: Annotated[float, typer.Option(help="The value beyond the borders, if constant.")] = 0,
    grid_mode: Annotated[
        bool, typer.Option("--grid-mode", help="Keep the outer edges, not the end centres.")
    ] = False,
    antialias: Annotated[bool, typer.Option("--antialias", help="Blur before shrinking.")] = False,
    as_labels: p.AsLabels = False,
    dtype: Annotated[str | None, typer.Option(help="The result's type.")] = None,
) -> sw.Array:
    """Enlarge or shrink an array, exactly as scipy.ndimage.zoom does the whole of it.

    Example: slabwise zoom scan.nii.gz big.h5 --factor 2 --target-key up_sampled
    """
    if [factor, shape, spacing].count(None) != 2:
        raise ValueError("give exactly one of --factor, --shape and --new-spacing")
    zoomed = sw.zoom(
        array,
        p.parse_per_axis("--factor", factor),
        shape=p.parse_shape("--shape", shape),
        spacing=p.parse_per_axis("--new-spacing", spacing),
        order=order,
        mode=mode,
        cval=cval,
        grid_mode=grid_mode,
        antialias=antialias,
        dtype=dtype and p.parse_dtype(dtype),
    )
    if array.size and not zoomed.size:
        raise ValueError(
            f"the shape {array.shape} would become {zoomed.shape}, which is empty; give a factor "
            "for each axis, or such as --factor y=0.5,x=0.5"
        )
    if not array.axes and array.ndim > 3 and len((factor or spacing or ",").split(",")) == 1:
        warn(f"all {array.ndim} axes are zoomed; to keep frames or channels, name them with --axes")
    return zoomed
