"""What the commands that read and save have in common.

Each declares only what is its own. `saving_command` adds the shared options, so that they are
the same everywhere.
"""

import functools
import inspect
import time
from collections.abc import Callable
from typing import Any

import slabwise as sw
from slabwise.cli import parameters as p
from slabwise.cli.settings import declared, with_settings
from slabwise.formats.paths import InFile, find, is_group
from slabwise.geometry.messages.text import counted, format_bytes, printable
from slabwise.runtime.options import setting
from slabwise.storage.locations import StorageOptions

_TOLD = ("variants", "samples")
_FOR_OPENING = ("key", "level", "axes", "spatial")
_FOR_GROUPS = ("overwrite", "compression", "zarr_format", "storage_options")


def _open_change_save(
    change: functools.partial[Any],
    takes: str,
    are_labels: bool,
    *,
    source: p.Source,
    target: p.Target,
    key: p.Key = None,
    level: p.Level = 0,
    axes: p.Axes = None,
    spatial: p.Spatial = None,
    target_key: p.TargetKey = None,
    overwrite: p.Overwrite = False,
    resume: p.Resume = False,
    resume_anyway: p.ResumeAnyway = False,
    access: p.Access = "auto",
    chunks: p.Chunks = None,
    shards: p.Shards = None,
    compression: p.Compression = "auto",
    zarr_format: p.ZarrFormat = None,
    levels: p.Levels = None,
    ome_version: p.OmeVersion = None,
    quality: p.Quality = None,
    append: p.Append = None,
    into_region: p.Region = None,
    storage_option: p.StorageOption = None,
    explain: p.Explain = False,
) -> None:
    settings: dict[str, Any] = {
        "overwrite": overwrite,
        "resume": "anyway" if resume_anyway else resume,
        "access": access,
        "chunks": p.parse_shape("--chunks", chunks),
        "shards": False if shards == "none" else p.parse_shape("--shards", shards),
        "compression": compression,
        "zarr_format": zarr_format,
        "levels": levels,
        "ome_version": ome_version,
        "quality": quality,
        "append": int(append) if append and append.isdecimal() else append,
        "region": None if into_region is None else p.parse_region(into_region),
        "storage_options": p.parse_storage_options(storage_option, target),
    }
    options = p.parse_storage_options(storage_option, source, target)
    started = time.perf_counter()
    is_update = append is not None or into_region is not None
    if takes == "path":
        result = change(source)
    elif (
        takes == "open_source"
        and target.rstrip("/\\").endswith(".vcz")
        and _holds_fields(source, key, options)
    ):
        if explain or is_update or any(change.keywords.values()):
            raise ValueError(f"{source} is copied as a group; for one array, give --key")
        result = sw.open_group(source, storage_options=options)
        settings = {name: settings[name] for name in _FOR_GROUPS}
    elif takes == "group" and is_group(source, key, options):
        if any(
            [explain, level, levels, ome_version, axes, spatial, chunks, shards, access != "auto"]
        ):
            raise ValueError(
                "--explain, --level, --levels, --ome-version, --axes, --spatial, --access, "
                "--chunks and --shards are for one array, and the source is a group; choose an "
                "array with --key"
            )
        if is_update:
            raise ValueError("a group cannot be changed in place; choose an array with --key")
        if settings["resume"]:
            raise ValueError("a group cannot be resumed; save its large arrays with --key")
        result = change(sw.open_group(source, key, storage_options=options))
        settings = {name: settings[name] for name in _FOR_GROUPS}
    else:
        stated = {"level": level, "axes": axes, "spatial": p.parse_axes(spatial)}
        stated |= {"kind": "labels"} if are_labels else {}
        opener = _open_tiles if takes == "open_tiles" else sw.open
        open_source = functools.partial(opener, source, key, storage_options=options, **stated)
        result = change(open_source if takes in ("open_source", "open_tiles") else open_source())
    if explain:
        print(result.explain(target, target_key, **settings))
        return
    with sw.counters() as work:
        saved = result.save(target, target_key, **settings)
    # Only this process's writes were counted.
    is_counted = not (settings.get("resume") or setting("cluster"))
    stored = f" stored as {format_bytes(work.bytes_written)}" if is_counted else ""
    seconds = time.perf_counter() - started
    print(f"Saved {printable(target)}: {_summary(saved)}{stored}, in {seconds:.1f} s.")


def _holds_fields(source: str, key: str | None, options: StorageOptions) -> bool:
    found = find(source, key, options)
    return isinstance(found, InFile) and found.kind.holds_fields and not found.key


def _open_tiles(source: str, key: str | None, **stated: Any) -> list[sw.Array]:
    from slabwise.image.registration.tile_files import open_tiles

    return open_tiles(source, key, **stated)


def _summary(saved: sw.Array | sw.Group) -> str:
    if isinstance(saved, sw.Array):
        return f"{saved.dtype} {saved.shape}, {format_bytes(saved.nbytes)}"
    sizes = ", ".join(f"{length:,} {name}" for name, length in saved.sizes.items() if name in _TOLD)
    size = format_bytes(sum(array.nbytes for array in saved.values()))
    return f"{counted(len(saved), 'array')}{f' ({sizes})' if sizes else ''}, {size}"


def saving_command(change: Callable[..., Any]) -> Callable[..., None]:
    """Makes a command from a function of an array and of keyword options of its own.

    A function with a second parameter, `open_key`, may get a group. That parameter opens another
    array of the source. A function whose first parameter is `path` opens the source itself. One
    whose first parameter is `open_source` calls that, with further arguments for `sw.open`,
    and `open_tiles` gives a list in the same way. With the flag `labels`, the source is opened
    as labels.
    """
    wanted = inspect.signature(change).parameters
    own = [parameter for parameter in wanted.values() if parameter.kind is parameter.KEYWORD_ONLY]
    shared = list(inspect.signature(_open_change_save).parameters.values())[3:]
    takes = "group" if "open_key" in wanted else next(iter(wanted))
    if takes == "path":
        shared[0] = shared[0].replace(annotation=wanted["path"].annotation)
        shared = [parameter for parameter in shared if parameter.name not in _FOR_OPENING]

    def command(**given: Any) -> None:
        mine = {parameter.name: given.pop(parameter.name) for parameter in own}
        if takes == "group":
            options = p.parse_storage_options(
                given["storage_option"], given["source"], given["target"]
            )
            mine["open_key"] = functools.partial(sw.open, given["source"], storage_options=options)
        are_labels = mine.get("labels") is True
        _open_change_save(functools.partial(change, **mine), takes, are_labels, **given)

    return with_settings(declared(command, change, [*shared[:2], *own, *shared[2:]]))
