"""The commands that read one array and save another.

Each declares only what is its own. `saving_command` adds the shared options, so that they are
the same everywhere.
"""

import functools
import inspect
import time
from collections.abc import Callable
from typing import Annotated, Any

import typer

import slabwise as sw
from slabwise.cli import parameters as p
from slabwise.geometry.text import format_bytes, printable


def _open_change_save(
    change: Callable[[sw.Array], sw.Array],
    *,
    source: p.Source,
    target: p.Target,
    key: p.Key = None,
    level: p.Level = 0,
    axes: p.Axes = None,
    target_key: p.TargetKey = None,
    overwrite: p.Overwrite = False,
    access: p.Access = "auto",
    chunks: p.Chunks = None,
    shards: p.Shards = None,
    compression: p.Compression = "auto",
    zarr_format: p.ZarrFormat = None,
    explain: p.Explain = False,
    memory: p.Memory = None,
    workers: p.Workers = None,
    scratch: p.Scratch = None,
    progress: p.Progress = None,
) -> None:
    settings: dict[str, Any] = {
        "overwrite": overwrite,
        "access": access,
        "chunks": p.parse_shape("--chunks", chunks),
        "shards": False if shards == "none" else p.parse_shape("--shards", shards),
        "compression": compression,
        "zarr_format": zarr_format,
    }
    with sw.options(memory=memory, workers=workers, scratch=scratch, progress=progress):
        started = time.perf_counter()
        result = change(sw.open(source, key, level=level, axes=axes))
        if explain:
            print(result.explain(target, target_key, **settings))
            return
        with sw.counters() as counted:
            saved = result.save(target, target_key, **settings)
    print(
        f"Saved {printable(target)}: {saved.dtype} {saved.shape}, {format_bytes(saved.nbytes)} "
        f"stored as {format_bytes(counted.bytes_written)}, "
        f"in {time.perf_counter() - started:.1f} s."
    )


def saving_command(change: Callable[..., sw.Array]) -> Callable[..., None]:
    """Makes a command from a function of an array and of options of its own."""
    own = list(inspect.signature(change).parameters.values())[1:]
    shared = list(inspect.signature(_open_change_save).parameters.values())[1:]

    def command(**given: Any) -> None:
        mine = {parameter.name: given.pop(parameter.name) for parameter in own}
        _open_change_save(functools.partial(change, **mine), **given)

    parameters = [*shared[:2], *own, *shared[2:]]
    command.__name__, command.__doc__ = change.__name__, change.__doc__
    command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return command


@saving_command
def convert(array: sw.Array) -> sw.Array:
    """Copy an array into a layout that is fast to read.

    Example: slabwise convert movie.zarr fast.zarr --axes tzyx
    """
    return array


@saving_command
def window(
    array: sw.Array,
    *,
    low: Annotated[float, typer.Option(help="This value, and all below it, become black.")],
    high: Annotated[float, typer.Option(help="This value, and all above it, become white.")],
    dtype: Annotated[str, typer.Option(help="The result's type; floats go from 0 to 1.")] = "uint8",
) -> sw.Array:
    """Clip intensities and scale them for viewing.

    Example: slabwise window movie.zarr shown.zarr --low 100 --high 1000
    """
    return sw.window(array, low, high, dtype=dtype)
