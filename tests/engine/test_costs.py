"""A part of a file costs about its own bytes, and a compressed stream is inflated once."""

import itertools
import os
import sys
import time
from pathlib import Path

import h5py
import nibabel
import numpy as np
import pytest
import tifffile
from support import assert_same, noise

import slabwise as sw
from slabwise.graph.nodes.sources import Source

HUGE = (1000, 1000, 1000)
PLANE_BYTES = 2_000_000


def bytes_from_the_system():
    return int(Path("/proc/self/io").read_text().split("rchar:")[1].split()[0])


def sparse_hdf5(path):
    with h5py.File(path, "w") as file:
        file.create_dataset("raw", HUGE, "u2", fill_time="never")[-1, -1, -1] = 1


def sparse_nifti(path):
    header = nibabel.Nifti1Header()
    header.set_data_shape(HUGE), header.set_data_dtype("u2"), header.set_data_offset(352)
    Path(path).write_bytes(header.binaryblock)
    os.truncate(path, 352 + 1000 * PLANE_BYTES)


@pytest.mark.skipif(sys.platform != "linux", reason="counts what Linux reads")
@pytest.mark.parametrize(
    ("name", "make", "key"),
    [
        ("a.tif", lambda p: tifffile.imwrite(p, shape=HUGE, dtype="u2"), 500),
        ("a.ome.tif", lambda p: tifffile.imwrite(p, shape=HUGE, dtype="u2"), 500),
        ("b.tif", lambda p: tifffile.imwrite(p, shape=HUGE, dtype="u2", imagej=True), 500),
        ("a.h5", sparse_hdf5, 500),
        ("a.nii", sparse_nifti, np.s_[..., 500]),
        ("a.nii", sparse_nifti, np.s_[:, 500]),
        ("a.npy", lambda p: np.lib.format.open_memmap(p, "w+", "u2", HUGE), 500),
    ],
)
def test_one_plane_of_2_gb_reads_about_one_plane(name, make, key):
    make(name)
    sw.open(name)[0, 0, 0].compute()
    before = bytes_from_the_system()
    with sw.counters() as counted:
        assert not sw.open(name)[key].compute().any()
    assert PLANE_BYTES <= counted.bytes_read < 1.1 * PLANE_BYTES
    assert bytes_from_the_system() - before < 1.5 * PLANE_BYTES


JOBS = {
    "compute": lambda a: a.compute(),
    "zarr": lambda a: a.save("out.zarr"),
    "series": lambda a: a.save("out.zarr", access="series"),
    "blocks in HDF5": lambda a: a.save("out.h5", access="blocks"),
    "npy": lambda a: a.save("out.npy"),
    "nifti": lambda a: a.save("out.nii.gz"),
    "flipped": lambda a: np.flip(a).save("out.zarr"),
    "mean": lambda a: a.mean(-1).compute(),
}


@pytest.mark.parametrize("job", JOBS)
@pytest.mark.parametrize(
    ("shape", "memory"),
    [
        ((128, 128, 768), "20MB"),
        ((64, 64, 32, 96), "20MB"),
        ((256, 192, 64, 4), "20MB"),
        ((64, 64, 32, 96), "1GB"),
    ],
)
@pytest.mark.filterwarnings("ignore:an npy file holds only values")
@pytest.mark.slow
def test_a_nii_gz_is_inflated_once(job, shape, memory):
    values = noise(shape) // 4096
    sw.asarray(values).save("a.nii.gz")
    with sw.options(memory=memory, workers=3), sw.counters() as counted:
        result = JOBS[job](sw.open("a.nii.gz"))
    assert counted.bytes_read == os.path.getsize("a.nii.gz")
    expected = {"flipped": np.flip, "mean": lambda v: v.mean(-1)}.get(job, np.asarray)(values)
    assert_same(result, expected)


@pytest.mark.parametrize("fails", [False, True])
def test_a_stream_is_inflated_once_although_a_worker_is_held_up(fails, monkeypatch):
    values = noise((128, 128, 768)) // 4096
    sw.asarray(values).save("a.nii.gz")
    fill, calls = Source.fill, itertools.count()

    def held_up(*arguments):
        if next(calls) == 1:
            time.sleep(1)
            if fails:
                raise ZeroDivisionError
        return fill(*arguments)

    monkeypatch.setattr(Source, "fill", held_up)
    with sw.options(memory="20MB", workers=3), sw.counters() as counted:
        if fails:
            with pytest.raises(ZeroDivisionError):
                sw.open("a.nii.gz").compute()
            return
        assert_same(sw.open("a.nii.gz").compute(), values)
    assert counted.bytes_read == os.path.getsize("a.nii.gz")


def test_scrolling_back_through_a_stream_does_not_start_it_again_each_time():
    values = noise((128, 128, 768)) // 4096
    a = sw.asarray(values).save("a.nii.gz")
    with sw.options(memory="6MB"), sw.counters() as counted:
        for z in range(767, 0, -48):
            sw.clear_cache()
            assert_same(a[..., z], values[..., z])
    assert counted.bytes_read < 5 * os.path.getsize("a.nii.gz")


def test_a_flipped_bit_in_a_stream_is_found():
    sw.asarray(noise((64, 64, 64))).save("a.nii.gz")
    data = bytearray(Path("a.nii.gz").read_bytes())
    data[len(data) // 2] ^= 1
    Path("a.nii.gz").write_bytes(data)
    with pytest.raises(OSError, match=r"a\.nii\.gz is damaged"):
        sw.open("a.nii.gz").compute()


@pytest.mark.parametrize("memory", ["16MB", "64MB"])
def test_a_transposing_save_of_a_plain_file_reads_it_few_times(memory):
    np.save("a.npy", values := noise((64, 256, 1024)))
    with sw.options(memory=memory, workers=2), sw.counters() as counted:
        saved = sw.open("a.npy").save("a.nii")
    assert counted.bytes_read <= 3 * values.nbytes
    assert_same(saved, values)
