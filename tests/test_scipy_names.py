"""Each public function of `scipy.ndimage` has its arguments here, or is listed as missing."""

import inspect
import re
from pathlib import Path

import pytest
from scipy import ndimage

import slabwise as sw

PAGE = (Path(__file__).resolve().parents[1] / "docs/departures.md").read_text("utf-8")
GEOMETRIC = {
    *("affine_transform", "rotate", "shift", "map_coordinates"),
    *("spline_filter", "spline_filter1d"),
}
# Our histogram is NumPy's.
OURS = {*ndimage.__all__} & {*sw.__all__} - {"histogram"}
WITH_OTHER_ARGUMENTS = {"label", "zoom", "distance_transform_edt"}


def test_the_manual_lists_exactly_the_missing_functions():
    section = PAGE.partition("## Functions of scipy.ndimage that are missing")[2]
    first_cells = " ".join(re.findall(r"^\| (`.*?) \|", section, re.MULTILINE))
    listed = re.findall(r"`(\w+)`", first_cells)
    assert sorted(listed) == sorted({*ndimage.__all__} - OURS - GEOMETRIC)
    assert {*re.findall(r"`sw\.(\w+)`", section)} <= {*sw.__all__, *GEOMETRIC}


@pytest.mark.parametrize("name", sorted(OURS - WITH_OTHER_ARGUMENTS - GEOMETRIC))
def test_the_arguments_and_defaults_are_scipy_s(name):
    ours, theirs = (
        [(p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()]
        for function in (getattr(sw, name), getattr(ndimage, name))
    )
    assert ours == theirs
