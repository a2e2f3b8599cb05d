"""The checksum is the standard's, and compiled, whichever library has it."""

import google_crc32c
import imagecodecs
import numpy as np
import pytest
from support import noise

from slabwise.storage import crc32c


def test_it_is_compiled_and_agrees_with_the_library_that_zarr_uses():
    function = crc32c.fastest()
    assert google_crc32c.implementation == "c" or function is not google_crc32c.value
    for size in (0, 1, 9, 4099):
        data = noise(size, "u1").tobytes()
        assert function(data) == function(np.frombuffer(data, "u1")) == google_crc32c.value(data)


def test_a_function_with_other_values_is_not_used(monkeypatch):
    monkeypatch.setattr(google_crc32c, "implementation", "python")
    monkeypatch.setattr(imagecodecs, "isal_crc32c", lambda data: 0, raising=False)
    with pytest.warns(UserWarning, match="pure Python.*upgrade imagecodecs"):
        assert crc32c.fastest.__wrapped__() is google_crc32c.value
