"""The commands that lead from points to labels to a table."""

import os
from typing import Annotated, Any

import typer

import slabwise as sw
from slabwise.cli import parameters as p
from slabwise.cli.saving import saving_command
from slabwise.cli.settings import with_settings
from slabwise.geometry.messages.remedies import spelling
from slabwise.geometry.messages.text import counted, printable
from slabwise.image.objects.balls import coords_of_file
from slabwise.tables.csv_writer import check_target, write_csv
from slabwise.tables.joining import with_centroid_unit, with_points
from slabwise.tables.tables import Points, read_with_texts

Ids = Annotated[str | None, typer.Option(help="The table's column of ids, or rows to number them.")]
IdOffset = Annotated[int, typer.Option(help="Added to each id; 1 if they start at 0.")]
Column = Annotated[
    list[str] | None,
    typer.Option(metavar="ROLE=NAME", help="The column for z, y, x or frame, such as x=XM."),
]
SheetName = Annotated[str | None, typer.Option(help="The sheet of an xlsx file.")]
DropMissing = Annotated[
    bool, typer.Option("--drop-missing", help="Skip rows without a coordinate.")
]
Threshold = Annotated[
    str | None, typer.Option(help="Take the values above this number, or above otsu.")
]


def above(array: sw.Array, threshold: str | None) -> Any:
    """The mask that --threshold asks for."""
    if threshold is None:
        return array
    if threshold.lower() == "otsu":
        return array > sw.threshold_otsu(array)
    try:
        return array > float(threshold)
    except ValueError:
        raise ValueError(f"--threshold takes a number or otsu, not {threshold!r}") from None


def _columns_by_role(columns: list[str] | None) -> dict[str, str | None]:
    """Parses --column. A role with no name after it, as in "z=", gets None."""
    pairs = (text.partition("=") for text in columns or ())
    return {role.strip(): name or None for role, _, name in pairs}


def _points(
    path: str, columns: list[str] | None, sheet: str | None, drop_missing: bool, image: Any
) -> Points:
    missing, axes = "drop" if drop_missing else "raise", getattr(image, "axes", None) or "zyx"
    return read_with_texts(path, _columns_by_role(columns), sheet, missing, axes)


@saving_command
def balls(
    path: Annotated[
        str, typer.Argument(help="A table of points: CSV, TSV, xlsx, fcsv or TrackMate XML.")
    ],
    *,
    shape: Annotated[str | None, typer.Option(help="The image's, such as 20,1024,1024.")] = None,
    like: Annotated[str | None, typer.Option(help="An image whose grid to use.")] = None,
    radius: Annotated[str, typer.Option(help="A number, one per axis, or a column.")] = "5",
    ids: Ids = None,
    id_offset: IdOffset = 0,
    frame: Annotated[int | None, typer.Option(help="Draw only this frame.")] = None,
    spacing: Annotated[
        str | None, typer.Option(help="The voxel size, and the radius's unit.")
    ] = None,
    coords: Annotated[
        str, typer.Option(help="voxel; world, for physical units; ras or lps, by the affine.")
    ] = "voxel",
    column: Column = None,
    drop_missing: DropMissing = False,
    sheet: SheetName = None,
) -> sw.Array:
    """Draw a ball round each point of a table, as a mask or with the points' ids.

    Example: slabwise balls spots.csv labels.zarr --shape 20,1024,1024 --radius 5 --ids rows
    """
    is_number = radius.strip("([ ")[:1] in tuple("0123456789.-")
    image = p.open_other("--like", like) if like else None
    table = _points(path, column, sheet, drop_missing, image).table
    return sw.balls(
        table,
        p.parse_shape("--shape", shape),
        p.parse_per_axis("--radius", radius) if is_number else radius,
        like=image,
        frame=frame,
        ids=ids == "rows" or ids,
        id_offset=id_offset,
        spacing=p.parse_per_axis("--spacing", spacing),
        coords=coords_of_file(table, coords),
        columns={role: name for role, name in _columns_by_role(column).items() if name is None},
    )


@saving_command
def label(
    array: sw.Array,
    *,
    connectivity: Annotated[int, typer.Option(help="1 joins faces, 2 edges, 3 corners.")] = 1,
    threshold: Threshold = None,
    by_value: Annotated[bool, typer.Option("--by-value", help="Join only equal values.")] = False,
    min_size: Annotated[int | None, typer.Option(help="Drop objects with fewer voxels.")] = None,
) -> sw.Array:
    """Number the connected objects of a mask, exactly as scipy.ndimage.label does.

    Example: slabwise label nuclei.tif labels.zarr --threshold otsu --min-size 50
    """
    labels = sw.label(above(array, threshold), connectivity, by_value=by_value)
    return sw.keep_labels(labels, min_size=min_size, relabel=True) if min_size else labels


@with_settings
def measure(
    source: Annotated[str, typer.Argument(help="The labels.")],
    target: Annotated[str, typer.Argument(help="The CSV file to write.")],
    image: Annotated[
        str | None, typer.Option(help="The image whose intensities to measure.")
    ] = None,
    key: p.Key = None,
    image_key: Annotated[
        str | None, typer.Option(help="The array, if --image holds several.")
    ] = None,
    level: p.Level = 0,
    axes: p.Axes = None,
    spatial: p.Spatial = None,
    properties: Annotated[str | None, typer.Option(help="Such as area,intensity_mean.")] = None,
    physical: p.Physical = False,
    points: Annotated[
        str | None,
        typer.Option(help="The table that the labels were drawn from, to add to each row."),
    ] = None,
    ids: Ids = None,
    id_offset: IdOffset = 0,
    frame: Annotated[
        int | None, typer.Option(help="The one frame of --points that was drawn.")
    ] = None,
    column: Column = None,
    drop_missing: DropMissing = False,
    sheet: SheetName = None,
    overwrite: p.Overwrite = False,
    storage_option: p.StorageOption = None,
) -> None:
    """Write each label's size, place and intensity to a CSV file.

    Example: slabwise measure labels.zarr table.csv --image movie.zarr
    """
    check_target(target, overwrite)
    if points and not ids:
        raise ValueError("--points needs the --ids and --id-offset that the labels were drawn with")
    if points and os.path.exists(target) and os.path.samefile(points, target):
        raise ValueError(f"cannot save to {target}, because it is the table of points")
    labels = p.Opening(key, level, axes, spatial, storage_option).open(source, kind="labels")
    own = _points(points, column, sheet, drop_missing, labels) if points else None
    values = None
    if image:
        with spelling({"key": "--image-key"}):
            values = p.Opening(image_key, level, None, None, storage_option).open(image)
    names = None if properties is None else properties.replace(",", " ").split()
    table = with_centroid_unit(sw.measure(labels, values, properties=names, physical=physical))
    if own is not None:
        table = with_points(table, own, ids == "rows" or ids, id_offset, frame)
    write_csv(table, target)
    print(printable(f"Saved {target}: {counted(len(table), 'row')}."))
