"""A flag means one thing in all commands, and its other spellings keep working."""

import re
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest
import typer
from support import assert_same, noise

import slabwise as sw
from slabwise.cli.main import app

MANUAL = Path(__file__).resolve().parents[2] / "docs/reference/command.md"
GROUPS = typer.main.get_command(app).commands
COMMANDS = GROUPS | {f"cache {name}": own for name, own in GROUPS["cache"].commands.items()}
OPTIONS = [
    (name, option)
    for name, command in COMMANDS.items()
    for option in command.params
    if option.opts[0].startswith("--")
]
# Commands word the help of these flags differently. Add one only if its meaning is the same in all.
MEANINGS = {
    "--along": "the axes that the operation goes along",
    "--angle": "the angle to deskew by",
    "--connectivity": "which voxels are neighbours",
    "--dtype": "the result's type",
    "--frame": "the one frame of the points that is drawn",
    "--mode": "SciPy's mode at the borders",
    "--order": "the spline's order",
    "--percentiles": "the percentiles to compute",
    "--shape": "the result's shape",
    "--sigma": "a Gaussian's sigma, in voxels",
    "--spacing": "states a voxel size, and resamples nothing",
}
OTHER_SPELLINGS = [
    *(
        (command, "--as-labels", "--labels")
        for command in ("convert", "select", "zoom", "deskew", "fuse", "filter")
    ),
    ("zoom", "--factor", "--zoom"),
    ("zoom", "--new-spacing", "--spacing"),
    ("filter", "--derivative", "--order"),
    ("spots", "--min-response", "--threshold"),
    ("snapshot", "--pixels", "--size"),
    ("movie", "--pixels", "--size"),
    ("cache warm", "--at-once", "--threads"),
]


def run(words):
    app(words.split(), standalone_mode=False)


def test_a_flag_has_one_meaning_and_a_meaning_has_one_flag():
    forms, helps, flags = defaultdict(set), defaultdict(set), defaultdict(set)
    for _, option in OPTIONS:
        forms[option.opts[0]].add((option.is_flag, option.multiple))
        helps[option.opts[0]].add(option.help)
        flags[option.help].add(option.opts[0])
    assert {flag for flag, own in forms.items() if len(own) > 1} == set()
    assert {flag for flag, own in helps.items() if len(own) > 1} == set(MEANINGS)
    assert [own for own in flags.values() if len(own) > 1] == []


def test_the_other_spellings_are_accepted_and_are_in_the_manual():
    accepted = {(name, own.opts[0], other) for name, own in OPTIONS for other in own.opts[1:]}
    table = MANUAL.read_text("utf-8").partition("## Other spellings")[2].partition("##")[0]
    rows = (re.findall(r"`(.+?)`", line) for line in table.splitlines() if "`" in line)
    listed = {(name, flag, other) for *names, flag, other in rows for name in names}
    assert accepted == listed == set(OTHER_SPELLINGS)


@pytest.mark.parametrize(
    ("words", "flag", "other"),
    [
        ("convert a.npy {}.zarr {}", "--as-labels", "--labels"),
        ("select a.npy {}.zarr --take 0=1:3 {}", "--as-labels", "--labels"),
        ("zoom a.npy {}.zarr --factor 2 {}", "--as-labels", "--labels"),
        ("filter a.npy {}.zarr median --size 3 {}", "--as-labels", "--labels"),
        ("deskew a.npy {}.zarr --angle 30 --spacing 2,1,1 {}", "--as-labels", "--labels"),
        ("zoom a.zarr {}.zarr {} 0.5", "--new-spacing", "--spacing"),
        ("filter a.npy {}.zarr gaussian --sigma 1 --dtype float32 {} 1", "--derivative", "--order"),
    ],
)
def test_both_spellings_save_the_same_array(words, flag, other):
    np.save("a.npy", noise((4, 9, 10)) % 300)
    sw.open("a.npy", spacing=(2, 1, 1)).save("a.zarr")
    run(words.format("new", flag))
    run(words.format("old", other))
    new, old = sw.open("new.zarr"), sw.open("old.zarr")
    assert_same(old, new.compute())
    assert old.kind == new.kind == ("labels" if flag == "--as-labels" else "image")


@pytest.mark.parametrize(
    ("words", "suffix", "flag", "other"),
    [
        ("spots a.npy {} --sigma 1 {} 5", ".csv", "--min-response", "--threshold"),
        ("snapshot a.npy {} {} 30", ".png", "--pixels", "--size"),
        ("movie a.npy {} --axes tyx {} 30", ".gif", "--pixels", "--size"),
    ],
)
def test_both_spellings_write_the_same_file(words, suffix, flag, other):
    np.save("a.npy", noise((4, 9, 10)) % 300)
    run(words.format(f"new{suffix}", flag))
    run(words.format(f"old{suffix}", other))
    assert Path(f"old{suffix}").read_bytes() == Path(f"new{suffix}").read_bytes()


@pytest.mark.parametrize("flag", ["--at-once", "--threads"])
def test_both_spellings_reach_the_cache(flag, monkeypatch):
    seen = []
    monkeypatch.setattr(sw.Cache, "warm", lambda self, paths, threads: seen.append(threads))
    run(f"cache warm a.npy --folder cache {flag} 3")
    assert seen == [3]


def test_info_takes_the_spatial_axes(capsys):
    np.save("a.npy", np.zeros((2, 3, 4)))
    run("info a.npy --axes zyx --spatial yx")
    assert "spatial    y, x" in capsys.readouterr().out


@pytest.mark.parametrize("command", ["convert", "select --take variants=0:1"])
@pytest.mark.parametrize(
    "words",
    ["--chunks 1,1,2", "--level 1", "--axes abc", "--spatial 0", "--quality 50", "--resume"],
)
def test_a_group_refuses_the_flags_that_it_would_ignore(command, words):
    Path("a.bed").write_bytes(b"\x6c\x1b\x01\x0b")
    Path("a.bim").write_text("1 a 0 10 A C\n")
    Path("a.fam").write_text("f s1 0 0 0 -9\nf s2 0 0 0 -9\n")
    with pytest.raises(ValueError, match=f"{words.split()[0]} is for one array|cannot be resumed"):
        run(f"{command} a.bed a.vcz {words}")
    assert not Path("a.vcz").exists()
