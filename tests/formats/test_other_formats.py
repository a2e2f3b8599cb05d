"""N5, npy and npz, files of no known format, and handing arrays to other libraries."""

import gzip
import json
import struct
from pathlib import Path

import numcodecs
import numpy as np
import pytest
import torch
from makers import MAKERS
from support import Untouchable, assert_same, noise, reads_of, stored

import slabwise as sw

VALUES = noise((5, 37, 45))


def test_n5_with_java_s_lz4_blocks_a_short_block_and_a_missing_one():
    Path("a.n5/raw/0").mkdir(parents=True)
    fields = {"dimensions": [4, 6], "blockSize": [4, 3], "dataType": "int16", "who": "me"}
    fields |= {
        "compression": {"type": "lz4"},
        "pixelResolution": {"dimensions": [4, 8], "unit": "nm"},
    }
    Path("a.n5/raw/attributes.json").write_text(json.dumps(fields))
    plain = np.arange(8, dtype=">i2").tobytes()
    packed = numcodecs.LZ4().encode(plain[8:])[4:]
    blocks = [(0x10, plain[:8], 8), (0x20, packed, 8), (0x10, b"", 0)]
    body = b"".join(struct.pack("<8sBiii", b"LZ4Block", m, len(d), n, 0) + d for m, d, n in blocks)
    Path("a.n5/raw/0/0").write_bytes(struct.pack(">HHII", 0, 2, 4, 2) + body)
    expected = np.pad(np.arange(8, dtype="i2").reshape(2, 4), [(0, 4), (0, 0)])
    for a in (sw.open("a.n5"), sw.open("a.n5/raw"), sw.open_group("a.n5")["raw"]):
        assert_same(a, expected)
        assert (a.spacing, a.units[0], a.attrs) == ((8, 4), "nanometer", {"who": "me"})


def test_an_npz_of_several_arrays():
    records = np.zeros(3, [("é日", "f4"), ("b", "U2")])
    with pytest.warns(UserWarning, match="format 3.0"):
        np.savez("a.npz", a=VALUES, records=records, one=np.float32(3), none=np.zeros((0, 2)))
    with pytest.raises(ValueError, match="its keys are 'a', 'records', 'one', 'none'"):
        sw.open("a.npz")
    with np.load("a.npz") as theirs:
        for key, array in sw.open_group("a.npz").items():
            assert_same(array, theirs[key])


@pytest.mark.parametrize(
    "values", [np.array(2.5), np.zeros((0, 3)), np.array(["a", "bé"]), np.array([1], "M8[s]")]
)
def test_npy_round_trips(values):
    assert_same(sw.asarray(values).save("a.npy"), values)
    assert_same(np.load("a.npy"), values)


def test_pickles_are_never_loaded_or_written():
    np.save("a.npy", np.array([{}]))
    with pytest.raises(ValueError, match="pickled Python objects"):
        sw.open("a.npy")
    with pytest.raises(TypeError, match="npy cannot store the dtype object"):
        sw.asarray(np.array([{}])).save("b.npy")


@pytest.mark.parametrize("name", ["TIFF tiles", "HDF5 gzip", "NIfTI gzip", "NRRD raw", "npy c"])
def test_a_file_is_known_by_its_content(name):
    Path(MAKERS[name](VALUES)).rename("misnamed.png")
    assert_same(sw.open("misnamed.png"), VALUES)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        (
            "a.oir",
            b"OLYMPUSRAW",
            "unknown format; slabwise reads Zarr, .*TIFF.*toy.*bioformats2raw",
        ),
        ("a.pgen", b"l\x1b\x10", "plink2 --make-bed"),
        ("a.bed", b"chr1\t5\t9\n", "is not a PLINK file"),
        ("a.tar.gz", gzip.compress(b"text", mtime=0), "unknown format"),
        ("a.tif", b"<html>", "is not a TIFF file"),
        ("a.nii", bytes(400), "is not a NIfTI file"),
        ("a.h5", b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
    ],
)
def test_an_unknown_format_says_so(name, content, message):
    Path(name).write_bytes(content)
    with pytest.raises(ValueError, match=message):
        sw.open(name)


def test_dask_and_torch():
    a = (stored(VALUES, (2, 10, 45)) // 2)[:, ::-1].T
    expected = (VALUES // 2)[:, ::-1].T
    assert_same(a.to_dask().compute(), expected)
    assert_same(a.to_dask(7)[[3, 1], 5:].sum(1).compute(), expected[[3, 1], 5:].sum(1))
    assert_same(torch.as_tensor(a.compute()).numpy(), expected)
    huge = sw.asarray(Untouchable((4000,) * 3, chunks=(50, 100, 100))).to_dask()
    assert all(edge % chunk == 0 for edge, chunk in zip(huge.chunksize, (50, 100, 100)))
    assert 2**24 < 2 * np.prod(huge.chunksize) <= 2**26


def test_xarray_gets_names_and_coordinates_and_reads_only_its_selection():
    a = stored(VALUES, (1, 10, 45)).with_meta(axes="cyx", spacing=0.5, origin=(3, 4), units="mm")
    handed = a.with_meta(channel_names=list("abcde"), attrs={"who": "me"}).to_xarray()
    assert (handed.dims, handed.attrs, handed.y.attrs) == (a.axes, {"who": "me"}, {"units": "mm"})
    part = handed.sel(c="b", y=4)
    assert reads_of(lambda: assert_same(part.values, VALUES[1, 2])) == 1
    assert sw.asarray(handed).origin == (0, 3, 4)
    assert sw.asarray(VALUES).to_xarray().dims == ("dim_0", "dim_1", "dim_2")


def test_comparing_whole_arrays():
    a = sw.asarray(VALUES, axes="zyx")
    assert np.array_equal(a, a.with_meta(axes="xyz"))
    assert not np.array_equal(a, VALUES + 1)
    assert not np.array_equal(a, VALUES[1:])
    assert np.allclose(a, VALUES + 0.1, atol=0.2)
    assert not np.allclose(VALUES + 0.1, a)
