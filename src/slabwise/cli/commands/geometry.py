"""The commands that deskew a light-sheet stack, and fuse tiles."""

from collections.abc import Callable
from typing import Annotated

import typer

import slabwise as sw
from slabwise.cli import parameters as p
from slabwise.cli.saving import saving_command

Along = Annotated[str, typer.Option(help="The image's axis along which the stage moves: y or x.")]


@saving_command
def deskew(
    open_source: Callable[..., sw.Array],
    *,
    angle: Annotated[float, typer.Option(help="The degrees between the sheet and the scan.")],
    along: Along = "y",
    spacing: p.Spacing = None,
    order: Annotated[
        int | None, typer.Option(help="0 to 5; by default 1, and 0 for labels.")
    ] = None,
    as_labels: p.AsLabels = False,
) -> sw.Array:
    """Put a stage-scanned light-sheet stack on an upright grid. Its z spacing is the stage's step.

    Example: slabwise deskew raw.tif upright.ome.zarr --angle 30 --spacing 0.4,0.1,0.1
    """
    array = open_source(spacing=p.parse_per_axis("--spacing", spacing))
    return sw.deskew(array, angle, along=along, order=order)


@saving_command
def fuse(
    open_tiles: Callable[..., list[sw.Array]],
    *,
    blend: Annotated[str, typer.Option(help="linear, mean, max or first.")] = "linear",
    register: Annotated[
        bool, typer.Option("--register", help="Refine the positions from the overlaps.")
    ] = False,
    flip: Annotated[str, typer.Option(help="The stage's directions to reverse, such as y.")] = "",
    swap_xy: Annotated[
        bool, typer.Option("--swap-xy", help="The stage's x is the image's y.")
    ] = False,
    angle: Annotated[
        float | None, typer.Option(help="Deskew each tile by this angle first.")
    ] = None,
    along: Along = "y",
    spacing: p.Spacing = None,
    as_labels: p.AsLabels = False,
) -> sw.Array:
    """Fuse tiles: a TileConfiguration.txt, a folder, a quoted glob, or a file of many positions.

    Example: slabwise fuse "tiles/*.ome.tif" whole.ome.zarr --register
    """
    tiles = open_tiles(spacing=p.parse_per_axis("--spacing", spacing))
    if angle is not None:
        tiles = [sw.deskew(tile, angle, along=along) for tile in tiles]
    return sw.fuse(tiles, blend=blend, register=register, flip=flip, swap_xy=swap_xy)
