"""Spells the remedy in a message as its reader would type it: as an argument, or as a flag.

A message asks for the spelling while it is being built, so errors and warnings hold plain text:

    raise FileExistsError(f"{target} exists; pass {spelled('overwrite')} to replace it")
"""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator, Mapping
from contextvars import ContextVar

# Each remedy's spelling in Python, and on the command line. Braces take `spelled`'s values.
_REMEDIES = {
    "access": ("access", "--access"),
    "anonymous": ('storage_options={"anon": True}', "--storage-option anon=true"),
    "append": ("append=", "--append"),
    "axes": (".with_meta(axes=...)", "--axes"),
    "axes on opening": ("axes=", "--axes"),
    "chunks": ("chunks", "--chunks"),
    "column": ("columns={{{0!r}: {1!r}}}", "--column {0}={1}"),
    "columns": ("columns={'y': ..., 'x': ...}", "--column y=... --column x=..."),
    "coords": ('coords="{}"', "--coords {}"),
    "cpu": ('device="cpu"', "--device cpu"),
    "drop missing": ('sw.read_points(path, missing="drop")', "--drop-missing"),
    "flip or swap": ("flip= or swap_xy=", "--flip or --swap-xy"),
    "frame": ("frame=", "--frame"),
    "id offset": ("id_offset={}", "--id-offset {}"),
    "key": ("a key", "--key"),
    "levels": ("levels", "--levels"),
    "like": ("a `like`", "a --like image"),
    "list spatial": (
        "open the array with spatial={0} or use .with_meta(spatial=...)",
        "give --spatial {1}",
    ),
    "memory": ("sw.options(memory=...)", "--memory"),
    "no column": ("columns={{{0!r}: None}}", "--column {0}="),
    "ome_version": ("ome_version", "--ome-version"),
    "or drop affine": (". If they are wrong, use .with_meta(axes=..., affine=None)", ""),
    "or persist": (", or call .persist() first", ""),
    "or transpose": ("; to reorder them, leave it out and transpose", ", and reorders nothing"),
    "overwrite": ("overwrite=True", "--overwrite"),
    "port": ("port=", "--port"),
    "quality": ("quality", "--quality"),
    "register": ("register=True", "--register"),
    "resume": ("resume=True", "--resume"),
    "resume anyway": ('resume="anyway"', "--resume-anyway"),
    "scratch": ("sw.options(scratch=...)", "--scratch"),
    "shards": ("shards", "--shards"),
    "sheet": ("sheet=", "--sheet"),
    "snapshot": ("sw.snapshot(array, path)", "slabwise snapshot SOURCE PICTURE.png"),
    "spacing": (".with_meta(spacing=...)", "slabwise convert --spacing"),
    "spacing flag": (".with_meta(spacing=...)", "--spacing"),
    "spatial": (".with_meta(spatial=...)", "--spatial"),
    "target key": ("a key", "--target-key"),
    "units": (".with_meta(units=...)", "slabwise convert --units"),
    "zarr_format": ("zarr_format", "--zarr-format"),
}
ARGUMENTS = {remedy: python for remedy, (python, _) in _REMEDIES.items()}
FLAGS = {remedy: flag for remedy, (_, flag) in _REMEDIES.items()}

_spellings: ContextVar[Mapping[str, str]] = ContextVar("spellings", default=ARGUMENTS)


def spelled(remedy: str, *values: object) -> str:
    """How the user would type a remedy.

    >>> print(spelled("coords", "world"))
    coords="world"
    >>> with spelling(FLAGS):
    ...     print(spelled("coords", "world"))
    --coords world
    """
    template = _spellings.get()[remedy]
    return template.format(*values) if values else template


def spellings_for_command(flags: set[str]) -> dict[str, str]:
    """The spellings for a command that has these flags. No message names a flag that it lacks."""
    return {
        remedy: text
        for remedy, text in FLAGS.items()
        if text.startswith("slabwise ") or flags.issuperset(re.findall(r"--[a-z-]+", text))
    }


def spellings_in_force() -> dict[str, str]:
    """What to pass to `spelling` in another process, such as a cluster's worker."""
    return dict(_spellings.get())


@contextlib.contextmanager
def spelling(changes: Mapping[str, str]) -> Iterator[None]:
    """Changes how remedies are spelled, in this thread and in the jobs that it starts."""
    token = _spellings.set({**_spellings.get(), **changes})
    try:
        yield
    finally:
        _spellings.reset(token)
