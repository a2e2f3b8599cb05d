"""Leaves saves unfinished after two of their frames. Run it here, with the release 8d0ac98."""

import contextlib
from pathlib import Path

import numpy as np

import slabwise as sw

# In memory, since a source on disk counts by its path and its modification times.
VALUES = (np.arange(5 * 6 * 8).reshape(5, 6, 8) * 37 % 251 + 1).astype("u2")
LAYOUT = {"chunks": (1, 6, 8), "shards": False, "resume": True}


def save(name, **meta):
    """Begins or resumes the save to that name."""
    movie = sw.asarray(VALUES, **{"axes": "tyx", "spacing": (30, 0.5, 0.5)} | meta)
    if name == "windowed.ome.zarr":
        return sw.window(movie, 20, 200).save(name, levels=2, **LAYOUT)
    if name == "wells.zarr":
        # That release took the wells for space, and so mixed them.
        plate = sw.asarray(VALUES, axes=["well", "y", "x"], **meta)
        return sw.maximum_filter(plate, 3).save(name, **LAYOUT)
    if name == "capitals.zarr":
        # That release took T for depth, and so gave its chunks several planes.
        planes = np.broadcast_to(np.arange(1, 49, dtype="u1")[:, None, None], (48, 512, 512))
        return sw.asarray(planes, axes=list("TYX")).save(name, shards=False, resume=True)
    if name == "functions.zarr":
        mapped = sw.map_overlap(np.square, sw.map_frames(np.sort, movie), halo=1)
        return sw.predict(mapped, np.negative, (6, 8), blend="constant")[:, 0].save(name, **LAYOUT)
    smooth = sw.gaussian_filter(movie[:, ::-1] * 2, 1)
    return sw.label(smooth > smooth.mean()).save(name, **LAYOUT)


def add_and_stop(record, name, receipt):
    add(record, name, receipt)
    if len(record._arrays[name]) == 2:
        raise KeyboardInterrupt


if __name__ == "__main__":
    # The release's own modules, which later versions lack.
    from slabwise.engine.resuming import Record

    from slabwise.engine import batches

    add = Record.add
    Record.add, batches._SMALLEST_BATCH_BYTES = add_and_stop, 1
    for stem in ("windowed.ome", "wells", "capitals", "functions", "labels"):
        name = f"{stem}.zarr"
        with sw.options(workers=1), contextlib.suppress(KeyboardInterrupt):
            save(name)
        assert not Path(name).exists()
