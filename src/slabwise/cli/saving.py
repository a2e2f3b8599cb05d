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

_SUMMARIZED_AXES = ("variants", "samples")
_FOR_OPENING = ("key", "level", "axes", "spatial")
_FOR_GROUPS = ("overwrite", "compression", "zarr_format", "storage_options")


def _open_change_save(
    change: functools.partial[Any],
    takes: str,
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
    """Its keyword parameters are the shared options. `saving_command` explains `takes`."""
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
        "append": None if append is None else p.parse_axis(append),
        "region": None if into_region is None else p.parse_region(into_region),
        "storage_options": p.parse_storage_options(storage_option, target),
    }
    options = p.parse_storage_options(storage_option, source, target)
    started = time.perf_counter()
    stated = {"level": level, "axes": axes, "spatial": p.parse_axes(spatial)}
    if takes == "path":
        result = change(source)
    elif takes == "open_source" and _is_vcf_copy(source, key, target, options):
        if any(change.keywords.values()):
            raise ValueError(f"{source} is copied as a group; for one array, give --key")
        settings = _for_group(settings, stated, explain)
        result = sw.open_group(source, storage_options=options)
    elif takes == "group" and is_group(source, key, options):
        settings = _for_group(settings, stated, explain)
        result = change(sw.open_group(source, key, storage_options=options))
    else:
        stated |= {"kind": "labels"} if change.keywords.get("as_labels") else {}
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


def _for_group(settings: dict[str, Any], stated: dict[str, Any], explain: bool) -> dict[str, Any]:
    """The settings that `Group.save` takes. A flag that it would ignore is refused."""
    if settings["append"] is not None or settings["region"] is not None:
        raise ValueError("a group cannot be changed in place; choose an array with --key")
    if settings["resume"]:
        raise ValueError("a group cannot be resumed; save its large arrays with --key")
    given = {
        "--explain": explain,
        "--level": stated["level"],
        "--axes": stated["axes"],
        "--spatial": stated["spatial"] is not None,
        "--access": settings["access"] != "auto",
        "--chunks": settings["chunks"],
        "--shards": settings["shards"] is not None,
        "--levels": settings["levels"],
        "--ome-version": settings["ome_version"],
        "--quality": settings["quality"],
    }
    if flags := [flag for flag, value in given.items() if value]:
        raise ValueError(
            f"{', '.join(flags)} {'is' if len(flags) == 1 else 'are'} for one array, and the "
            "source is a group; choose an array with --key"
        )
    return {name: settings[name] for name in _FOR_GROUPS}


def _is_vcf_copy(source: str, key: str | None, target: str, options: StorageOptions) -> bool:
    """Whether all the fields of a genotype file are to be saved as a VCF Zarr."""
    if not target.rstrip("/\\").endswith(".vcz"):
        return False
    found = find(source, key, options)
    return isinstance(found, InFile) and found.kind.holds_fields and not found.key


def _open_tiles(source: str, key: str | None, **stated: Any) -> list[sw.Array]:
    from slabwise.image.registration.tile_files import open_tiles

    return open_tiles(source, key, **stated)


def _summary(saved: sw.Array | sw.Group) -> str:
    if isinstance(saved, sw.Array):
        return f"{saved.dtype} {saved.shape}, {format_bytes(saved.nbytes)}"
    sizes = ", ".join(
        f"{length:,} {name}" for name, length in saved.sizes.items() if name in _SUMMARIZED_AXES
    )
    size = format_bytes(sum(array.nbytes for array in saved.values()))
    return f"{counted(len(saved), 'array')}{f' ({sizes})' if sizes else ''}, {size}"


def _keyword_only(function: Callable[..., Any]) -> list[inspect.Parameter]:
    parameters = inspect.signature(function).parameters.values()
    return [parameter for parameter in parameters if parameter.kind is parameter.KEYWORD_ONLY]


def saving_command(change: Callable[..., Any]) -> Callable[..., None]:
    """Makes a command from a function of an array and of keyword options of its own.

    A function with a second parameter, `open_key`, may get a group. That parameter opens another
    array of the source. A function whose first parameter is `path` opens the source itself. One
    whose first parameter is `open_source` calls that, with further arguments for `sw.open`,
    and `open_tiles` gives a list in the same way. With `as_labels`, the source is opened
    as labels.
    """
    wanted = inspect.signature(change).parameters
    own = _keyword_only(change)
    shared = _keyword_only(_open_change_save)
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
        _open_change_save(functools.partial(change, **mine), takes, **given)

    return with_settings(declared(command, change, [*shared[:2], *own, *shared[2:]]))
