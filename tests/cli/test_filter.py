"""`slabwise filter`. All but the first test call it in this process, which is quicker."""

import numpy as np
import pytest
from command import slabwise
from scipy import ndimage
from support import assert_same, noise

import slabwise as sw
from slabwise.cli.main import app

VALUES = noise((3, 9, 10)) % 300
SPACE = {"axes": (1, 2)}


@pytest.fixture(autouse=True)
def _source():
    np.save("a.npy", VALUES)


def filtered(words):
    app(["filter", "a.npy", "b.zarr", "--axes", "tyx", *words.split()], standalone_mode=False)
    return sw.open("b.zarr")


def test_a_gaussian_is_saved_with_the_usual_flags():
    flags = ["--sigma", "1,2", "--dtype", "float32", "--axes", "tyx", "--chunks", "1,5,5"]
    assert "Saved b.zarr" in slabwise("filter", "a.npy", "b.zarr", "gaussian", *flags)
    saved = sw.open("b.zarr")
    assert_same(saved, ndimage.gaussian_filter(VALUES, (0, 1, 2), output="f4"))
    assert saved.axes == tuple("tyx")


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("median_filter --size 3", ndimage.median_filter(VALUES, 3, **SPACE)),
        ("maximum --size t=2", ndimage.maximum_filter1d(VALUES, 2, 0)),
        ("rank --rank -2 --size 2,3", ndimage.rank_filter(VALUES, -2, (2, 3), **SPACE)),
        (
            "percentile --percentile 20 --size 5 --along x --mode constant --cval 9",
            ndimage.percentile_filter(VALUES, 20, (1, 1, 5), mode="constant", cval=9),
        ),
        ("black-tophat --size 3", ndimage.black_tophat(VALUES, 3, **SPACE)),
        ("sobel --along y --dtype int16", [ndimage.sobel(frame, 0, "i2") for frame in VALUES]),
        (
            "gaussian --sigma 1 --order x=1 --dtype float64",
            ndimage.gaussian_filter(VALUES, 1, (0, 1), "f8", **SPACE),
        ),
        (
            "binary_dilation --threshold 290 --connectivity 2 --iterations 2",
            ndimage.binary_dilation(VALUES > 290, np.ones((1, 3, 3)), 2),
        ),
    ],
    ids=lambda value: value.split()[0] if isinstance(value, str) else "",
)
def test_each_flag_reaches_the_filter(words, expected):
    assert_same(filtered(words), expected)


def test_a_derivative_of_integers_warns():
    with pytest.warns(UserWarning, match="uint16, in which it may wrap round; give --dtype"):
        assert_same(filtered("laplace"), ndimage.laplace(VALUES, **SPACE))


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("open", "there is no filter 'open'; choose from gaussian, "),
        ("gaussian", "gaussian needs --sigma"),
        ("rank --size 3", "rank needs --rank"),
        ("median --size 3 --sigma 1", "median does not take --sigma"),
        ("grey_erosion --size 3 --connectivity 1", "does not take --connectivity"),
        ("median --size 2.5", "--size takes whole numbers"),
        ("binary_opening --connectivity 3", r"from 1 \(faces\) to 2"),
        ("uniform --size 3 --labels", "never averaged"),
    ],
)
def test_what_is_refused(words, message):
    with pytest.raises(ValueError, match=message):
        filtered(words)
