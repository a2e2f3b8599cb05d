import numpy as np
import pytest

from slabwise.runtime.buffers import copy_rows

VALUES = np.random.default_rng(0).integers(0, 200, (70, 60, 50))
CUTS = {
    "inner": np.s_[3:67, 2:58, 5:45],
    "rows reversed": np.s_[3:67, 57:1:-1, 5:45],
    "columns reversed": np.s_[3:67, 2:58, 44:4:-1],
    "one row for all": np.s_[3:4, 2:3, 5:45],
    "one column for all": np.s_[3:67, 2:58, 5:6],
}


@pytest.mark.parametrize("cut", CUTS)
@pytest.mark.parametrize(
    ("given", "wanted"),
    [
        ("u1", "u1"),
        ("?", "?"),
        ("c8", "c8"),
        (">u2", "<u2"),
        ("i4", "f4"),
        ("O", "O"),
        ("U3", "U3"),
    ],
)
def test_copying_rows_is_assigning(cut, given, wanted):
    values = VALUES.astype(given)[CUTS[cut]]
    ours, numpys = np.zeros((2, *VALUES.shape), wanted)
    copy_rows(values, ours[:64, 4:, 10:])
    numpys[:64, 4:, 10:] = values
    np.testing.assert_array_equal(ours, numpys)
