"""The public surface is a promise. `surface.txt` has a line for each name, member and command."""

import inspect
import re
from pathlib import Path

import typer

import slabwise as sw
from slabwise.cache.core import CacheInfo
from slabwise.cli.main import app
from slabwise.formats.leftovers import Leftover

ROOT = Path(__file__).resolve().parents[1]


def signature(function):
    found = inspect.signature(function)
    bare = [p.replace(annotation=p.empty) for p in found.parameters.values()]
    text = str(found.replace(parameters=bare, return_annotation=found.empty))
    return re.sub(r" at 0x\w+", "", text)


def members(name, owner):
    for member in (member for member in dir(owner) if not member.startswith("_")):
        value = inspect.getattr_static(owner, member)
        yield f"{name}.{member}{signature(value) if inspect.isfunction(value) else ''}"


def commands(command, path):
    yield path, command
    for name, inner in sorted(getattr(command, "commands", {}).items()):
        yield from commands(inner, f"{path} {name}")


def surface():
    for name in sorted(sw.__all__):
        value = getattr(sw, name)
        # These two come from functions, and are never constructed by users.
        yield name + ("" if name in ("Array", "Group") else signature(value))
        if inspect.isclass(value):
            yield from members(name, value)
    yield from members("options()", sw.options())
    with sw.counters() as counted:
        yield from members("counters()", counted)
    patches = sw.Patches([{"a": sw.asarray([[1]])}], 1, cache=False)
    for made in patches, sw.LabelSampler("a"), sw.WeightedSampler("a"):
        yield from (f"{type(made).__name__}().{n}" for n in vars(made) if not n.startswith("_"))
    yield from (f"Cache.info().{name}" for name in CacheInfo._fields)
    yield from (f"clean()[0].{name}" for name in Leftover._fields)
    yield from members("label()", type("Added", (), {"count": type(sw.label([1])).count}))
    for path, command in commands(typer.main.get_command(app), "slabwise"):
        yield " ".join([path, *(o for p in command.params for o in (*p.opts, *p.secondary_opts))])


def test_the_surface_is_the_pinned_one():
    assert list(surface()) == (ROOT / "tests/surface.txt").read_text().splitlines()


def test_the_reference_has_every_name_and_each_has_a_docstring():
    listed = re.findall(r"::: slabwise\.(\w+)\n", (ROOT / "docs/reference/api.md").read_text())
    assert sorted(listed) == sorted(sw.__all__) == [n for n in dir(sw) if n[0] != "_"]
    assert [name for name in listed if not getattr(sw, name).__doc__] == []


def test_each_command_s_help_has_an_example():
    for path, command in commands(typer.main.get_command(app), "slabwise"):
        assert hasattr(command, "commands") or f"Example: {path} " in f"{command.help} ", path
