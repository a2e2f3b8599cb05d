"""`slabwise view`, `slabwise serve`, `slabwise snapshot` and `slabwise movie`."""

import contextlib
import itertools
import math
import sys
from typing import Annotated, Any

import typer

import slabwise as sw
from slabwise.cli import parameters as p
from slabwise.cli.settings import with_settings
from slabwise.geometry.messages.text import printable

Labels = Annotated[str | None, typer.Option(help="A label image to lay over it.")]
At = Annotated[str | None, typer.Option(help="Where to cut, such as t=3,z=20.")]
Projection = Annotated[
    bool, typer.Option("--projection", help="Maximum projections instead of slices.")
]
Limits = Annotated[str | None, typer.Option(help="Black and white, such as 100,900.")]
Follow = Annotated[
    bool, typer.Option("--follow", help="Show the frames of a recording as they arrive.")
]
Size = Annotated[int, typer.Option("--pixels", "--size", help="The picture's longest side.")]


def _opened(source: str, opening: p.Opening) -> Any:
    """A path without flags is left a path, so that an OME-Zarr's own labels are shown with it."""
    from slabwise.viewer.inputs import is_table_path

    options = p.parse_storage_options(opening.storage_option, source)
    has_flags = opening.key or opening.level or opening.axes or opening.spatial or options
    return opening.open(source) if has_flags and not is_table_path(source) else source


def _live_movie(source: str, opening: p.Opening, kind: str | None = None) -> Any:
    """Waits for the first frame of a recording. None if the source is no movie, or cannot grow."""
    from slabwise.array.following import LiveMovie, wait_for_more
    from slabwise.formats.following.arrivals import Arrivals
    from slabwise.formats.following.stores import CannotFollow
    from slabwise.viewer.inputs import is_table_path

    if is_table_path(source):
        return None
    stated = {"axes": opening.axes, "spatial": p.parse_axes(opening.spatial), "kind": kind}
    options = p.parse_storage_options(opening.storage_option, source)
    arrivals = Arrivals(source, opening.key, options)
    try:
        with contextlib.suppress(FileNotFoundError):
            wait_for_more(arrivals, 0)
        if not arrivals.count:
            print(printable(f"Waiting for the first frame of {source}"), file=sys.stderr)
            wait_for_more(arrivals, math.inf)
    except CannotFollow:
        return None
    given = {name: value for name, value in stated.items() if value is not None}
    movie = LiveMovie(arrivals, opening.level, given)
    return movie if movie.array.ndim > 2 else None


def _followed(sources: list[str], labels: str | None, opening: p.Opening) -> dict[str, Any]:
    """A live movie for each source and for the labels, or None for one that cannot grow."""
    found = {source: _live_movie(source, opening) for source in sources}
    if not any(found.values()):
        raise ValueError(
            "--follow needs a movie in a Zarr store, an HDF5 file, or a folder of TIFF files"
        )
    if labels:
        plain = p.Opening(None, 0, None, None, opening.storage_option)
        found[labels] = _live_movie(labels, plain, "labels")
    return found


def _labels(source: str, options: list[str] | None) -> Any:
    return p.open_other("--labels", source, options, kind="labels")


def _place(at: str | None) -> dict[str, int]:
    try:
        pairs = (part.split("=") for part in at.split(",")) if at else ()
        return {name.strip(): int(index) for name, index in pairs}
    except ValueError:
        raise ValueError(f"--at takes positions such as t=3,z=20, not {at!r}") from None


def _limits(text: str | None) -> Any:
    return None if text is None else p.parse_numbers("--limits", text)


@with_settings
def view(
    sources: Annotated[
        list[str], typer.Argument(help="Images, stores, URLs or tables of points, a layer each.")
    ],
    labels: Labels = None,
    key: p.Key = None,
    level: p.Level = 0,
    axes: p.Axes = None,
    spatial: p.Spatial = None,
    storage_option: p.StorageOption = None,
    follow: Follow = False,
) -> None:
    """Open images in napari. Only what is on the screen is read.

    Example: slabwise view movie.zarr spots.csv --labels nuclei.zarr
    """
    opening = p.Opening(key, level, axes, spatial, storage_option)
    live = _followed(sources, labels, opening) if follow else {}
    shown = [live.get(source) or _opened(source, opening) for source in sources]
    overlay = [live.get(labels) or _labels(labels, storage_option)] if labels else []
    sw.view(*shown, *overlay, block=True)


@with_settings
def serve(
    sources: Annotated[
        list[str], typer.Argument(help="Images, stores, URLs, genotype files or tables.")
    ],
    labels: Labels = None,
    host: Annotated[
        str, typer.Option(help="Where to listen. Only loopback keeps other machines out.")
    ] = "127.0.0.1",
    port: Annotated[int, typer.Option(help="The port; 0 takes any free one.")] = 0,
    key: p.Key = None,
    level: p.Level = 0,
    axes: p.Axes = None,
    spatial: p.Spatial = None,
    storage_option: p.StorageOption = None,
    follow: Follow = False,
) -> None:
    """Show images, genotypes and tables in a browser. It prints the link, and needs no display.

    Example: slabwise serve movie.zarr cells.csv --labels nuclei.zarr
    """
    from slabwise.formats.paths import is_group
    from slabwise.server.serving import serve_all
    from slabwise.viewer.inputs import is_table_path, stem

    named: dict[str, Any] = {}
    opening = p.Opening(key, level, axes, spatial, storage_option)
    live = _followed(sources, labels, opening) if follow else {}

    def add(source: str, value: Any) -> None:
        choices = (f"{stem(source)} {number}" for number in itertools.count(2))
        named[next(n for n in itertools.chain([stem(source)], choices) if n not in named)] = value

    for source in sources:
        options = p.parse_storage_options(storage_option, source)
        if live.get(source):
            add(source, live[source])
        elif not is_table_path(source) and is_group(source, key, options):
            add(source, sw.open_group(source, key, storage_options=options))
        else:
            add(source, _opened(source, opening))
    if labels:
        add(labels, live.get(labels) or _labels(labels, storage_option))
    serve_all((), named, host, port, waits=True)


@with_settings
def snapshot(
    source: p.Source,
    picture: Annotated[str, typer.Argument(help="Where to draw; ends in .png.")],
    labels: Labels = None,
    at: At = None,
    projection: Projection = False,
    limits: Limits = None,
    size: Size = 512,
    key: p.Key = None,
    level: p.Level = 0,
    axes: p.Axes = None,
    spatial: p.Spatial = None,
    overwrite: p.Overwrite = False,
    storage_option: p.StorageOption = None,
) -> None:
    """Draw three orthogonal slices as a PNG. It needs no display.

    Example: slabwise snapshot scan.nii.gz scan.png --labels seg.nii.gz
    """
    path = sw.snapshot(
        _opened(source, p.Opening(key, level, axes, spatial, storage_option)),
        picture,
        labels=_labels(labels, storage_option) if labels else None,
        at=_place(at),
        projection=projection,
        limits=_limits(limits),
        size=size,
        overwrite=overwrite,
    )
    print(printable(f"Drew {path}"))


@with_settings
def movie(
    source: p.Source,
    target: Annotated[str, typer.Argument(help="Where to save; ends in .mp4 or .gif.")],
    along: Annotated[str, typer.Option(help="The axis that the frames go along.")] = "t",
    fps: Annotated[float, typer.Option(help="Frames per second.")] = 10,
    labels: Labels = None,
    at: At = None,
    projection: Projection = False,
    limits: Limits = None,
    size: Size = 512,
    key: p.Key = None,
    level: p.Level = 0,
    axes: p.Axes = None,
    spatial: p.Spatial = None,
    overwrite: p.Overwrite = False,
    storage_option: p.StorageOption = None,
) -> None:
    """Draw a movie with a scale bar and time stamps. It needs no display.

    Example: slabwise movie embryo.czi embryo.mp4 --projection
    """
    path = sw.save_movie(
        _opened(source, p.Opening(key, level, axes, spatial, storage_option)),
        target,
        along=along,
        fps=fps,
        labels=_labels(labels, storage_option) if labels else None,
        at=_place(at),
        projection=projection,
        limits=_limits(limits),
        size=size,
        overwrite=overwrite,
    )
    print(printable(f"Drew {path}"))
