"""h5py fails in several ways when it is asked for a chunk that is not there."""

from types import SimpleNamespace

import h5py
import pytest

from slabwise.formats.hdf5.filters import stored_chunk
from slabwise.storage.files import Damaged


@pytest.mark.parametrize("kind", [OSError, MemoryError, SystemError])
def test_only_the_index_decides_that_a_chunk_is_absent(kind):
    def fail(corner):
        raise kind("from h5py")

    with h5py.File("a.h5", "w") as file:
        dataset = file.create_dataset("data", (4,), "u1", chunks=(2,))
        asking = dataset.id.get_chunk_info_by_coord
        failing = SimpleNamespace(
            id=SimpleNamespace(read_direct_chunk=fail, get_chunk_info_by_coord=asking)
        )
        assert stored_chunk(failing, (0,)) is None
        dataset[:2] = 1
        with pytest.raises(MemoryError if kind is MemoryError else Damaged, match="from h5py"):
            stored_chunk(failing, (0,))
