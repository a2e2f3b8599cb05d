"""`slabwise clean`."""

from typing import Annotated

import typer

import slabwise as sw
from slabwise.cli import parameters as p
from slabwise.geometry.messages.text import format_bytes, printable


def clean(
    path: Annotated[str, typer.Argument(help="A save's target, or a folder to search.")] = ".",
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only list them.")] = False,
    resumable: Annotated[
        bool, typer.Option("--resumable", help="Also remove saves that could be resumed.")
    ] = False,
    storage_option: p.StorageOption = None,
) -> None:
    """Remove what killed saves have left.

    Example: slabwise clean results --dry-run
    """
    options = p.parse_storage_options(storage_option, path)
    found = sw.clean(path, dry_run=dry_run, resumable=resumable, storage_options=options)
    for leftover in found:
        verb = "Kept" if leftover.kept else "Would remove" if dry_run else "Removed"
        reason = f", because {leftover.kept}" if leftover.kept else ""
        print(f"{verb} {printable(leftover.path)} ({format_bytes(leftover.size_bytes)}){reason}.")
    if not found:
        print("No save has left anything there.")
