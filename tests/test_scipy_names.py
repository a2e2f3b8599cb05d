"""Each public function of `scipy.ndimage` has its arguments here, or is listed as missing."""

import inspect
import re
from pathlib import Path

import pytest
from scipy import ndimage

import slabwise as sw

PAGE = (Path(__file__).resolve().parents[1] / "docs/reference/departures.md").read_text("utf-8")
# Our histogram is NumPy's.
OURS = {*ndimage.__all__} & {*sw.__all__} - {"histogram"}
WITH_OTHER_ARGUMENTS = {"label", "zoom", "distance_transform_edt"}
# Their order depends on whether the input is labels, and their axes on which are space.
WITH_OPEN_DEFAULTS = {"affine_transform", "rotate", "shift", "map_coordinates"}


def test_the_manual_lists_exactly_the_missing_functions():
    section = PAGE.partition("## Functions of scipy.ndimage that are missing")[2]
    first_cells = " ".join(re.findall(r"^\| (`.*?) \|", section, re.MULTILINE))
    listed = re.findall(r"`(\w+)`", first_cells)
    assert sorted(listed) == sorted({*ndimage.__all__} - OURS)
    assert {*re.findall(r"`sw\.(\w+)`", section)} <= {*sw.__all__}


@pytest.mark.parametrize("name", sorted(OURS - WITH_OTHER_ARGUMENTS))
def test_the_arguments_and_defaults_are_scipy_s(name):
    ours, theirs = (
        [(p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()]
        for function in (getattr(sw, name), getattr(ndimage, name))
    )
    if name in WITH_OPEN_DEFAULTS:
        theirs = [(*own[:2], None) if own[0] in ("order", "axes") else own for own in theirs]
    assert ours == theirs
