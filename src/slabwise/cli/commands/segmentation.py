"""The commands that find distances, split touching objects, and find spots."""

from typing import Annotated

import typer

import slabwise as sw
from slabwise.cli import parameters as p
from slabwise.cli.commands.objects import Threshold, above
from slabwise.cli.saving import saving_command
from slabwise.cli.settings import with_settings
from slabwise.geometry.messages.text import counted, printable
from slabwise.tables.csv_writer import check_target, write_csv


@saving_command
def distance(
    array: sw.Array,
    *,
    threshold: Threshold = None,
    physical: p.Physical = False,
    dtype: Annotated[str, typer.Option(help="float32 or float64.")] = "float32",
) -> sw.Array:
    """Find how far each voxel of a mask is from the background.

    Example: slabwise distance mask.zarr depths.zarr --physical
    """
    mask, sampling = above(array, threshold), "spacing" if physical else None
    depths: sw.Array = sw.distance_transform_edt(mask, sampling, dtype=p.parse_dtype(dtype))
    return depths


@saving_command
def split(
    array: sw.Array,
    *,
    min_distance: Annotated[
        float, typer.Option(help="How many voxels apart two objects' centres are at least.")
    ],
    threshold: Threshold = None,
) -> sw.Array:
    """Number the objects of a mask, and split those that touch.

    Example: slabwise split nuclei.tif labels.zarr --threshold otsu --min-distance 5
    """
    return sw.split_touching(above(array, threshold), min_distance)


@with_settings
def spots(
    source: Annotated[str, typer.Argument(help="The image.")],
    target: Annotated[str, typer.Argument(help="The CSV file to write.")],
    sigma: Annotated[str, typer.Option(help="A spot's sigma in voxels, such as 2 or 1,2,2.")],
    threshold: Annotated[
        float,
        typer.Option("--min-response", "--threshold", help="The least response of the filter."),
    ],
    key: p.Key = None,
    level: p.Level = 0,
    axes: p.Axes = None,
    spatial: p.Spatial = None,
    overwrite: p.Overwrite = False,
    storage_option: p.StorageOption = None,
) -> None:
    """Write the place and the intensity of each bright spot to a CSV file.

    Example: slabwise spots beads.tif spots.csv --sigma 2 --min-response 50
    """
    check_target(target, overwrite)
    image = p.Opening(key, level, axes, spatial, storage_option).open(source)
    table = sw.find_spots(image, p.parse_per_axis("--sigma", sigma), threshold)
    write_csv(table, target)
    print(printable(f"Saved {target}: {counted(len(table), 'spot')}."))
