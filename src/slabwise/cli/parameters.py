"""The arguments and options that the commands share.

A flag has one meaning in all commands. Where an option lists several spellings, the first is the
documented one, and the others are kept for scripts that use them.
"""

from __future__ import annotations

import json
import operator
from typing import Annotated, Any, NamedTuple

import typer

import slabwise as sw
from slabwise.geometry.messages.remedies import spelling
from slabwise.storage.locations import StorageOptions, is_url

_DTYPES = (
    *(f"{kind}{bits}" for kind in ("uint", "int") for bits in (8, 16, 32, 64)),
    *("float16", "float32", "float64"),
)

Source = Annotated[
    str,
    typer.Argument(help="A file, a store, a URL, a folder of images, or a quoted glob or pattern."),
]
Target = Annotated[
    str,
    typer.Argument(
        help="Where to save; ends in .zarr, .ome.zarr, .ozx, .h5, .tif, .ij.tif, .nii, .nii.gz, "
        ".mrc, .png or .npy. With {name} or {scene} in it, each file of a glob is saved apart."
    ),
]
StorageOption = Annotated[
    list[str] | None,
    typer.Option(metavar="NAME=VALUE", help="For URLs: an option of fsspec's, such as anon=true."),
]
Key = Annotated[str | None, typer.Option(help="The array or image, if the source holds several.")]
Level = Annotated[int, typer.Option(help="The source's pyramid level; 0 is the finest.")]
Axes = Annotated[str | None, typer.Option(help="Names for the source's axes, such as tzyx.")]
Spatial = Annotated[
    str | None, typer.Option(help="The source's axes that are space, such as yx or 1,2.")
]
AsLabels = Annotated[
    bool,
    typer.Option(
        "--as-labels", "--labels", help="The source's values are labels, so they are never blended."
    ),
]
Spacing = Annotated[
    str | None, typer.Option(help="State the voxel size, such as 2,0.3,0.3 or t=30.")
]
Physical = Annotated[bool, typer.Option("--physical", help="Use the spacing.")]
Per = Annotated[
    str | None, typer.Option(help="Treat each position on these axes apart, such as t.")
]
TargetKey = Annotated[
    str | None, typer.Option(help="Save under this key, in a Zarr group or an HDF5 file.")
]
Overwrite = Annotated[
    bool, typer.Option("--overwrite", help="Replace the target, once the new one is complete.")
]
Access = Annotated[
    str, typer.Option(help="How the result will be read: auto, slices, blocks or series.")
]
Chunks = Annotated[str | None, typer.Option(help="A chunk shape of your own, such as 1,64,64,64.")]
Shards = Annotated[str | None, typer.Option(help="A shard shape of your own, or none.")]
Compression = Annotated[str, typer.Option(help="auto, zstd, lz4, gzip, none, or for TIFF jpeg.")]
ZarrFormat = Annotated[int | None, typer.Option(help="3 (the default) or 2.")]
OmeVersion = Annotated[str | None, typer.Option(help="Of OME-Zarr: 0.5 (the default) or 0.6.")]
Levels = Annotated[int | None, typer.Option(help="How many levels an .ome.zarr or a .tif has.")]
Quality = Annotated[int | None, typer.Option(help="Of JPEG, from 1 to 100; by default 90.")]
Append = Annotated[str | None, typer.Option(help="Add to the target's end along this axis.")]
Region = Annotated[str | None, typer.Option(help="Replace this part of it, such as 4:8,:,0:512.")]
Explain = Annotated[bool, typer.Option("--explain", help="Show the plan, and write nothing.")]
Memory = Annotated[str | None, typer.Option(help="The memory budget, such as 512MB.")]
Workers = Annotated[int | None, typer.Option(help="The most threads to use.")]
Device = Annotated[
    str | None, typer.Option(help="cpu, auto, opencl, cuda, or a name from `slabwise devices`.")
]
Cluster = Annotated[
    str | None, typer.Option(help="A Dask scheduler's address, or its scheduler.json.")
]
Resume = Annotated[
    bool, typer.Option("--resume", help="Record what is finished, and go on from an earlier run.")
]
ResumeAnyway = Annotated[
    bool, typer.Option("--resume-anyway", help="Resume although the job or its sources changed.")
]
Scratch = Annotated[str | None, typer.Option(help="The folder for temporary data.")]
Progress = Annotated[
    bool | None,
    typer.Option("--progress/--no-progress", help="By default, shown only on a terminal."),
]


class Opening(NamedTuple):
    """The flags that say how to open a source, as the user typed them."""

    key: str | None
    level: int
    axes: str | None
    spatial: str | None
    storage_option: list[str] | None

    def open(self, source: str, **stated: Any) -> sw.Array:
        """`stated` holds further arguments for `sw.open`."""
        return sw.open(
            source,
            self.key,
            level=self.level,
            axes=self.axes,
            spatial=parse_axes(self.spatial),
            storage_options=parse_storage_options(self.storage_option, source),
            **stated,
        )


def open_other(flag: str, path: str, options: list[str] | None = None, **stated: Any) -> Any:
    """Opens the array that `flag` names. Its key follows its path, since --key is the source's."""
    with spelling({"key": f"{flag} {path.rstrip('/')}/KEY"}):
        return sw.open(path, storage_options=parse_storage_options(options, path), **stated)


def parse_shape(flag: str, text: str | None) -> int | tuple[int, ...] | None:
    if text is None or (text == "auto" and flag != "--shape"):
        return None
    try:
        edges = tuple(map(int, text.strip("()[] ").replace("x", ",").replace(",", " ").split()))
    except ValueError:
        raise ValueError(f"{flag} takes whole numbers such as 1,64,64,64, not {text!r}") from None
    return edges[0] if len(edges) == 1 else edges


def parse_storage_options(texts: list[str] | None, path: str, other: str = "") -> StorageOptions:
    """The options for `path`, or None if they are not meant for it. A value is JSON, or else text.

    They are meant only for a URL. If `path` is an HTTP source and the target `other` is a URL too,
    they are meant for the target alone.
    """
    options = {}
    for text in texts or ():
        name, separator, value = text.partition("=")
        if not (name and separator):
            raise ValueError("--storage-option needs NAME=VALUE, such as anon=true")
        try:
            options[name] = json.loads(value.lower() if value in ("True", "False") else value)
        except ValueError:
            options[name] = value
    are_for_other = other and is_url(other) and path.lower().startswith("http")
    return options if is_url(path) and not are_for_other else None


def parse_dtype(text: str) -> str:
    """Only full names, since NumPy's "u8" means eight bytes and users mean eight bits."""
    if text.lower() not in _DTYPES:
        raise ValueError(f"--dtype must be one of {', '.join(_DTYPES)}, not {text!r}")
    return text.lower()


def parse_numbers(flag: str, text: str) -> tuple[float, ...]:
    try:
        return tuple(map(float, text.strip("()[] ").replace(",", " ").split()))
    except ValueError:
        raise ValueError(f"{flag} takes numbers separated by commas, not {text!r}") from None


def parse_per_axis(flag: str, text: str | None) -> Any:
    """One number, several, or some by axis, as in y=2,x=2."""
    if text and "=" in text:
        pairs = (part.partition("=") for part in text.split(","))
        return {parse_axis(axis): parse_per_axis(flag, number) for axis, _, number in pairs}
    numbers = None if text is None else parse_numbers(flag, text)
    return numbers[0] if numbers and len(numbers) == 1 else numbers


def parse_axis(text: str) -> int | str:
    return int(text) if text.strip().removeprefix("-").isdecimal() else text.strip()


def parse_axes(text: str | None) -> Any:
    """One axis or several, by name or number."""
    if text is None:
        return None
    axes = [parse_axis(part) for part in text.split(",")]
    return axes[0] if len(axes) == 1 else axes


def parse_region(text: str) -> tuple[int | slice, ...]:
    try:
        ends = [
            [int(end) if end.strip() else None for end in own.split(":")] for own in text.split(",")
        ]
        return tuple(slice(*own) if len(own) > 1 else operator.index(own[0]) for own in ends)  # type: ignore[arg-type]
    except (TypeError, ValueError):
        raise ValueError(f"--into-region takes a part such as 4:8,:,0:512, not {text!r}") from None
