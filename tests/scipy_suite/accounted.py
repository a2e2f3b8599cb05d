"""The tests of SciPy's that fail on our functions, each because of a departure that we state."""

from typing import NamedTuple


class Row(NamedTuple):
    tests: str
    """A pattern for the tests' names, without their parameters."""
    error: str
    """A pattern for their error. Any other error in those tests is not accounted for."""
    departure: str
    """The words of docs/reference/departures.md that give the reason."""


ACCOUNTED = [
    Row(
        "test_correlate_convolve_axes|test_minmax_nonseparable_axes",
        "give axes in the array's order",
        "`axes` out of order beside a footprint",
    ),
    Row(
        "test_filter_tuple_length_mismatch",
        "DID NOT RAISE",
        "may have an entry for every axis",
    ),
    Row("test_gaussian_filter_float16", "DID NOT RAISE", "float16 is accepted"),
    Row(
        "test_label11_inplace|test_label_output_typed|test_label_output_dtype",
        "labels are int32",
        "`output` can only be int32",
    ),
    Row(
        "test_distance_transform_edt02",
        "does not take distances=",
        "fills no `distances` or `indices` array",
    ),
    Row("test_distance_transform_edt5", "has axes", "need an array that has axes"),
    Row("test_affine_transform2[01]", "matrix has the shape", "keeps the number of axes"),
    Row(
        "test_affine_transform_output_shape",
        "the output has the shape",
        "`output` can only be a dtype",
    ),
    Row(
        "test_zoom_grid_mode_warnings",
        "Regex pattern did not match",
        "Errors and warnings have their own wording",
    ),
]
