"""Messages spell their remedies as arguments in Python, and as flags in the command."""

import ast
import re
from pathlib import Path

import h5py
import numpy as np
import pytest
import typer
from command import slabwise

import slabwise as sw
from slabwise.cli.main import _flags_of, app
from slabwise.geometry.messages.remedies import FLAGS, spelled, spelling, spellings_for_command
from slabwise.runtime.threads import for_each

SOURCES = sorted(Path(sw.__file__).parent.rglob("*.py"))
FLAG = re.compile(r"(?<![\w-])--[a-z][a-z-]*")
COMMANDS = typer.main.get_command(app).commands
FLAGS_OF = {name: _flags_of(command) for name, command in COMMANDS.items()}


def test_each_flag_that_a_message_names_exists():
    known = set().union(*FLAGS_OF.values(), ["--version", "--help", "--no-progress"])
    # These are bio2zarr's and plink2's.
    known |= {"--worker-processes", "--no-version", "--export", "--make-bed"}
    for path in (path for path in SOURCES if path.parent.name != "devices"):
        assert set(FLAG.findall(path.read_text("utf-8"))) <= known, path
    for text in FLAGS.values():
        if text.startswith("slabwise "):
            assert set(FLAG.findall(text)) <= FLAGS_OF[text.split()[1]], text


def test_each_remedy_that_a_message_asks_for_has_spellings():
    texts = (path.read_text("utf-8") for path in SOURCES)
    asked = {
        call.args[0].value
        for text in texts
        if "spelled(" in text
        for call in ast.walk(ast.parse(text))
        if isinstance(call, ast.Call) and getattr(call.func, "id", None) == "spelled"
        if isinstance(call.args[0], ast.Constant)
    }
    assert {"overwrite", "memory"} <= asked <= FLAGS.keys()


def test_a_spelling_reaches_the_threads_of_a_job_and_ends_with_its_block():
    seen = []
    with spelling(FLAGS):
        for_each(lambda _: seen.append(spelled("memory")), range(8), 4)
    assert seen == ["--memory"] * 8
    assert spelled("memory") == "sw.options(memory=...)"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("convert a.npy zarr_format.npy", "zarr_format.npy exists; pass --overwrite"),
        ("convert a.npy metadata.npy --zarr-format 2", "--zarr-format does not apply"),
        ("measure a.npy a.csv --image two.h5", "so give --image-key; its keys"),
        ("balls points.csv a.zarr --like two.h5", "so give --like two.h5/KEY; its keys"),
        ("balls points.csv a.zarr --shape 4,4 --ids id", "pass --id-offset 1"),
        ("cache warm two.h5 --folder cache", "so give PATH/KEY; its keys"),
    ],
)
def test_the_command_names_its_own_flags_and_leaves_paths_alone(arguments, message):
    for name in ("a.npy", "zarr_format.npy"):
        np.save(name, np.ones((4, 4), "u1"))
    with h5py.File("two.h5", "w") as file:
        file["a"] = file["b"] = np.ones((4, 4))
    Path("points.csv").write_text("id,y,x\n0,1,1\n")
    said = slabwise(*arguments.split(), status=1)
    assert message in said
    assert set(FLAG.findall(said)) <= FLAGS_OF[arguments.split()[0]]


def test_a_remedy_whose_flag_a_command_lacks_stays_in_python():
    for name, expected in (("balls", "--sheet"), ("view", "sheet=")):
        with spelling(spellings_for_command(FLAGS_OF[name])):
            assert spelled("sheet") == expected
            assert spelled("units") == "slabwise convert --units"
