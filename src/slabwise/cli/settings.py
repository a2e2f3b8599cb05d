"""Gives each command that computes the options of `sw.options`, and a way to run on many files."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import slabwise as sw
from slabwise.cli import parameters as p
from slabwise.cli.batches import run_batch, target_name

Command = Callable[..., None]

_SETTINGS = {
    "memory": p.Memory,
    "workers": p.Workers,
    "device": p.Device,
    "cluster": p.Cluster,
    "scratch": p.Scratch,
    "progress": p.Progress,
}


def declared(command: Command, model: Any, parameters: Sequence[inspect.Parameter]) -> Command:
    """`command` as Typer is to see it: with these parameters, and `model`'s name and help."""
    command.__name__, command.__doc__ = model.__name__, model.__doc__
    command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return command


def with_settings(own: Command) -> Command:
    def command(**given: Any) -> None:
        with sw.options(**{name: given.pop(name) for name in _SETTINGS}):
            if target := target_name(given):
                run_batch(own, given, target)
            else:
                own(**given)

    added = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=kind)
        for name, kind in _SETTINGS.items()
    ]
    return declared(command, own, [*inspect.signature(own).parameters.values(), *added])
