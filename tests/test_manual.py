"""Every Python example in the README and the manual runs."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
from support import noise, write_zarr

ROOT = Path(__file__).resolve().parents[1]
EXAMPLES = {
    page.name: examples
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if (examples := re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL))
}


@pytest.mark.parametrize("page", EXAMPLES)
def test_the_examples_run(page, request, monkeypatch):
    if "sw.view(" in "".join(EXAMPLES[page]):
        request.getfixturevalue("display")
        monkeypatch.setattr("napari.run", lambda force: None)
    write_zarr("demo/movie.zarr", noise((6, 40, 16, 16)), (1, 20, 16, 16))
    names = {}
    for example in EXAMPLES[page]:
        exec(example, names)
    assert "sw" in names


def test_the_picture_of_seams_is_drawn():
    command = [sys.executable, ROOT / "examples/seams.py", "seams.png"]
    said = subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()
    assert float(said[2]) > 10 > 1e-6 > float(said[-3])
    assert Path("seams.png").stat().st_size
