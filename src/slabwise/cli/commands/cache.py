"""`slabwise cache`: looks at, fills and empties the cache that training reads from."""

import glob
import os
from typing import Annotated

import typer

import slabwise as sw
from slabwise.cli.settings import with_settings
from slabwise.formats import kinds
from slabwise.formats.paths import InFiles, find
from slabwise.geometry.messages.remedies import spelling
from slabwise.geometry.messages.text import format_bytes, printable
from slabwise.storage.locations import is_url

app = typer.Typer(
    help="Look at, fill or empty the cache on local disk.\n\nExample: slabwise cache info",
    no_args_is_help=True,
    rich_markup_mode=None,
)
Folder = Annotated[
    str | None, typer.Option(help="By default SLABWISE_CACHE, or your own in the scratch folder.")
]


def _existing(folder: str | None) -> "sw.Cache":
    if folder is not None and not os.path.isdir(os.path.expanduser(folder)):
        raise FileNotFoundError(f"there is no folder {folder}")
    return sw.Cache(folder)


def _summary(cache: "sw.Cache") -> str:
    found = cache.info()
    entries = "1 entry" if found.entries == 1 else f"{found.entries:,} entries"
    return printable(f"{entries}, {format_bytes(found.size)}, in {found.folder}")


def _volumes_in(path: str) -> list[str]:
    """A folder of planes is one image, and a folder of volumes is many."""
    if (
        is_url(path)
        or not os.path.isdir(path)
        or not isinstance(found := find(path, None), InFiles)
    ):
        return [path]
    kind = kinds.kind_by_name(os.path.basename(found.listing.paths[0]))
    is_planes = kind is None or kind.is_a_plane
    return [path] if is_planes else found.listing.paths


@app.command()
def info(folder: Folder = None) -> None:
    """Show how much the cache holds.

    Example: slabwise cache info --folder /scratch/cache
    """
    print(_summary(_existing(folder)))


@app.command()
@with_settings
def warm(
    sources: Annotated[
        list[str], typer.Argument(help="Files, stores or URLs. Each match of a glob is one entry.")
    ],
    folder: Folder = None,
    max_size: Annotated[str | None, typer.Option(help="The cache's limit, such as 200GB.")] = None,
    compress: Annotated[bool, typer.Option("--compress", help="Trade speed for room.")] = False,
    threads: Annotated[
        int, typer.Option("--at-once", "--threads", help="How many sources to fetch at once.")
    ] = 8,
) -> None:
    """Fetch images into the cache before training needs them.

    Example: slabwise cache warm data/*.nii.gz --folder /scratch/cache
    """
    paths = []
    for source in sources:
        is_literal = is_url(source) or os.path.exists(source)
        paths += [source] if is_literal else sorted(glob.glob(source, recursive=True)) or [source]
    paths = [member for path in paths for member in _volumes_in(path)]
    cache = sw.Cache(folder, max_size=max_size, compress=compress)
    with spelling({"key": "PATH/KEY"}):
        cache.warm(paths, threads=threads)
    print(_summary(cache))


@app.command()
def clear(folder: Folder = None) -> None:
    """Remove the cache's entries, and nothing else in its folder.

    Example: slabwise cache clear --folder /scratch/cache
    """
    cache = _existing(folder)
    before = _summary(cache)
    cache.clear()
    print(f"Removed {before}")
