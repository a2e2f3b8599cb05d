"""Every example in the README and the manual runs."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from command import slabwise
from support import noise, write_zarr

ROOT = Path(__file__).resolve().parents[1]
EXAMPLES = {
    page.name: examples
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if (examples := re.findall(r"```(python|sh)\n(.*?)```", page.read_text("utf-8"), re.DOTALL))
}


@pytest.mark.parametrize("page", EXAMPLES)
def test_the_examples_run(page, request, monkeypatch):
    if "sw.view(" in str(EXAMPLES[page]):
        request.getfixturevalue("display")
        monkeypatch.setattr("napari.run", lambda force: None)
    write_zarr("demo/movie.zarr", noise((6, 40, 16, 16)), (1, 20, 16, 16))
    write_zarr("demo/genotypes.zarr", noise((2000, 20, 2), "u1") % 3, (500, 10, 2))
    names, ran = {}, 0
    for language, example in EXAMPLES[page]:
        if language == "python":
            exec(example, names)
            ran += 1
        # CI itself runs the lines that start with `make`.
        for line in re.findall("^slabwise (.*)", example, re.MULTILINE):
            slabwise(*shlex.split(line, comments=True))
            ran += 1
    assert ran
    if page == "how-it-works.md":
        *_, shown = re.findall(r"```text\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)
        assert shown in names["plan"]


def test_the_picture_of_seams_is_drawn():
    command = [sys.executable, ROOT / "examples/seams.py", "seams.png"]
    said = subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()
    assert float(said[2]) > 10 > 1e-6 > float(said[-3])
    assert Path("seams.png").stat().st_size
