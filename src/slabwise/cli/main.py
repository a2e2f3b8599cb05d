"""The command's entry point. Every expected failure ends in one message and a non-zero status."""

from __future__ import annotations

import atexit
import gc
import io
import os
import signal
import sys
import warnings
from typing import Annotated, Any

import typer

import slabwise
from slabwise.cli.commands import (
    cache,
    clean,
    demo,
    devices,
    filtering,
    geometry,
    info,
    objects,
    segmentation,
    select,
    stats,
    transform,
    viewing,
    zoom,
)
from slabwise.cli.failures import EXPECTED, message_of
from slabwise.geometry.messages.remedies import spelling, spellings_for_command

_ALLOCATIONS_PER_COLLECTION = 50_000
_signals: list[int] = []
"""The signals that have asked the command to stop."""

app = typer.Typer(
    help="NumPy's answers on arrays and images larger than memory.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (
    info.info,
    stats.stats,
    transform.convert,
    transform.window,
    zoom.zoom,
    geometry.deskew,
    geometry.fuse,
    filtering.filter,
    objects.balls,
    objects.label,
    segmentation.distance,
    segmentation.split,
    segmentation.spots,
    objects.measure,
    select.select,
    viewing.view,
    viewing.serve,
    viewing.snapshot,
    viewing.movie,
    clean.clean,
    devices.devices,
    demo.demo,
):
    app.command()(command)
app.add_typer(cache.app, name="cache")


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"slabwise {slabwise.__version__}")
        raise typer.Exit


def _flags_of(command: Any) -> set[str]:
    """A command's flags, or for a group such as `cache` those of all its commands."""
    own = {flag for parameter in command.params for flag in parameter.opts}
    return own.union(*map(_flags_of, getattr(command, "commands", {}).values()))


@app.callback()
def _common(
    context: typer.Context,
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    """Holds the options that come before a command."""
    group: Any = context.command
    flags = _flags_of(group.commands[context.invoked_subcommand])
    context.with_resource(spelling(spellings_for_command(flags)))


def _show_warning(message: Any, *details: Any, **more: Any) -> None:
    print(f"slabwise: warning: {message_of(message)}", file=sys.stderr)


def _stop(number: int, frame: Any) -> None:
    """Ends the work by an exception, so that what is unfinished is removed."""
    is_repeated = number in _signals
    _signals.append(number)
    if number == signal.SIGINT:
        raise KeyboardInterrupt
    # `timeout` signals twice, which must not cut the cleaning short.
    if not is_repeated:
        sys.exit(128 + number)


def main() -> None:
    # Looking for garbage among numba's and pandas' objects, as they are imported and again at the
    # exit, took a third of a small job's time.
    gc.set_threshold(_ALLOCATIONS_PER_COLLECTION)
    atexit.register(gc.freeze)
    warnings.showwarning = _show_warning
    # A pipe on Windows has an old code page, which lacks most characters of most names.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        signal.signal(signal.SIGTERM, _stop)
        if signal.getsignal(signal.SIGINT) != signal.SIG_IGN:
            signal.signal(signal.SIGINT, _stop)
        app(prog_name="slabwise")
    except BaseException as error:
        # A library that is interrupted while it is imported may raise any error instead.
        if _signals:
            sys.exit(128 + _signals[0])
        if not isinstance(error, EXPECTED) or os.environ.get("SLABWISE_DEBUG"):
            raise
        print(f"slabwise: {message_of(error)}", file=sys.stderr)
        sys.exit(1)
