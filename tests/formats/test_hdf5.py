"""Any dataset is read, and a save never harms a file's other datasets."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import h5py
import hdf5plugin
import numpy as np
import pytest
from support import Chunked, assert_same, noise, reads_of, run_python, snapshot

import slabwise as sw

RAW = noise((6, 50, 60))


def make(path="a.h5", **settings):
    with h5py.File(path, "w", **settings) as file:
        file.create_dataset("raw", data=RAW, chunks=(2, 25, 30), compression="gzip")
        file["notes/ids"] = np.arange(5)
        file.attrs["study"] = "µ"


def contents(path="a.h5"):
    found = {}
    with h5py.File(path) as file:
        file.visititems(
            lambda k, v: found.update({k: v[...].tobytes()} if isinstance(v, h5py.Dataset) else {})
        )
    return found


UNUSUAL = {
    "scalar": np.array(2.5),
    "empty": np.zeros((0, 3), "i2"),
    "mask": noise((4, 5), "?"),
    "half": noise((4, 5), "f2"),
    "complex": noise((4, 5), "c16"),
    "bytes": np.array([b"a", b"bcd"]),
    "text": np.array(["é", "", "<b>"], "T"),
    "records": np.array([(1, 2.5, b"x")] * 3, [("a", "u1"), ("b", "<f8"), ("c", "S2")]),
}


@pytest.mark.parametrize("name", UNUSUAL)
def test_unusual_datasets_are_read_and_written(name):
    values = UNUSUAL[name]
    with h5py.File("a.h5", "w") as file:
        file["theirs"] = values
    assert_same(sw.open("a.h5"), values)
    assert_same(sw.asarray(values).save("a.h5", "ours"), values)
    with h5py.File("a.h5") as file:
        assert_same(file["ours"][...], file["theirs"][...])


def test_more_kinds_of_dataset():
    with h5py.File("part.h5", "w") as file:
        file["x"] = RAW
    layout = h5py.VirtualLayout((2, *RAW.shape), "u2")
    layout[1] = h5py.VirtualSource("part.h5", "x", RAW.shape)
    with h5py.File("a.mat", "w", userblock_size=512) as file:
        file.create_dataset("vectors", (4,), np.dtype(("f4", (3,))))[...] = np.eye(4, 3)
        file.create_dataset("enum", data=[0, 1], dtype=h5py.enum_dtype({"a": 0, "b": 1}, "i1"))
        file.create_dataset("sparse", (4, 4), "f4", chunks=(2, 2), fillvalue=7)[0, 0] = 1
        file.create_virtual_dataset("virtual", layout)
        file["outside"], file["loop"] = h5py.ExternalLink("part.h5", "x"), h5py.SoftLink("/")
        file["null"] = h5py.Empty("f4")
    group = sw.open_group("a.mat")
    assert list(group) == ["enum", "outside", "sparse", "vectors", "virtual"]
    with h5py.File("a.mat") as file:
        for key, array in group.items():
            assert_same(array, file[key][...])
    assert reads_of(sw.open("a.mat/sparse").compute) == 1
    os.remove("part.h5")
    with pytest.raises(FileNotFoundError, match=r"its part part\.h5 is missing"):
        sw.open("a.mat", "virtual")
    with pytest.raises(ValueError, match=r"a link to part\.h5"):
        sw.open("a.mat", "outside")


def test_keys_groups_and_metadata():
    make()
    with h5py.File("a.h5", "a") as file:
        file["raw"].attrs.update({"element_size_um": [2, 0.5, 0.5], "who": np.bytes_(b"me")})
        file["raw"].attrs["link"] = file["notes"].ref
        file["notes/ids"].make_scale()
        file.create_dataset("score", data=np.ones(5)).dims[0].attach_scale(file["notes/ids"])
    with pytest.raises(ValueError, match="give a key; its keys are 'notes/ids', 'raw', 'score'"):
        sw.open("a.h5")
    assert_same(sw.open("a.h5", "/notes/"), np.arange(5))
    raw = sw.open("a.h5", "/raw")
    assert (raw.spacing, raw.units[0], raw.attrs) == ((2, 0.5, 0.5), "micrometer", {"who": "me"})
    subset = sw.open_group("a.h5").isel(ids=[4, 0]).save("a.zarr")
    assert (subset.attrs, subset["score"].shape) == ({"study": "µ"}, (2,))


def test_what_is_saved_is_plain_hdf5_with_fields_that_others_know():
    attrs = {"n": 3, "list": [1.5, 2.5], "tree": {"a": None}, "mixed": [1, "a"], "nul": "a\0b"}
    a = sw.asarray(RAW, axes="zyx", spacing=(2000, 500, 500), units="nm").with_meta(attrs=attrs)
    assert a.save("a.hdf5", "/a/b", chunks=(3, 64, 64)).attrs == attrs
    with h5py.File("a.hdf5") as file:
        dataset = file["a/b"]
        assert (dataset.chunks, dataset.compression, dataset.shuffle) == ((3, 50, 60), "gzip", True)
        assert [axis.label for axis in dataset.dims] == list("zyx")
        assert dataset.attrs["element_size_um"].tolist() == pytest.approx([2, 0.5, 0.5])
        assert dataset.attrs["n"] == 3


@pytest.mark.parametrize("settings", [{}, {"libver": "latest"}, {"userblock_size": 512}])
def test_saving_beside_the_source_in_its_own_file(settings):
    make(**settings)
    raw, before = sw.open("a.h5", "raw"), contents()
    with sw.options(memory="1MB", workers=2):
        (raw // 2).save("a.h5", "results/half")
        assert_same((raw // 3).save("a.h5", "results/half", overwrite=True), RAW // 3)
    sw.clear_cache()
    assert_same(raw, RAW)
    assert contents() == before | {"results/half": (RAW // 3).tobytes()}
    with h5py.File("a.h5", "a") as file:
        file["more"] = RAW
    assert os.listdir() == ["a.h5"]


def test_a_file_that_h5py_holds_open():
    make()
    with h5py.File("a.h5") as file:
        assert_same((sw.asarray(file["raw"]) + 1).save("a.h5", "next"), RAW + 1)
    with h5py.File("a.h5", "a") as file:
        file["fresh"] = RAW
        assert_same(sw.open("a.h5", "fresh"), RAW)
        with pytest.raises(OSError, match="open for writing; close it first"):
            sw.asarray(RAW).save("a.h5", "other")


def test_what_is_refused_changes_nothing():
    make()
    Path("text.h5").write_text("mine")
    before, a = snapshot(), sw.asarray(RAW)
    with pytest.raises(FileExistsError, match="is a group"):
        a.save("a.h5", "notes", overwrite=True)
    with pytest.raises(ValueError, match="which is not a group"):
        a.save("a.h5", "raw/inner")
    with pytest.raises(FileExistsError, match="not an HDF5 file"):
        a.save("text.h5", overwrite=True)
    for dtype in ("U3", "M8[s]", "O"):
        with pytest.raises(TypeError, match="HDF5 cannot store the dtype"):
            sw.asarray(np.zeros(3, dtype)).save("a.h5", "new")
    assert snapshot() == before


def test_a_failed_or_second_save_leaves_the_file_as_it_was():
    make()
    before = snapshot()

    def save_meanwhile(box):
        if box[0].stop == 40:
            sw.asarray(RAW).save("a.h5", "second")

    source = sw.asarray(Chunked(noise((40, 300, 300)), (1, 300, 300), save_meanwhile))
    with sw.options(memory="8MB", workers=1), pytest.raises(OSError, match="another save"):
        source.save("a.h5", "raw", overwrite=True)
    assert snapshot() == before


@pytest.mark.parametrize("libver", [None, "latest"])
def test_a_kill_leaves_the_other_datasets_and_the_next_save_works(libver):
    make(libver=libver)
    before, size = contents(), os.path.getsize("a.h5")
    code = """
        import os, numpy as np, slabwise as sw
        class Dying:
            shape, dtype, chunks = (40, 300, 300), np.dtype("f8"), (1, 300, 300)
            def __getitem__(self, box):
                if box[0].stop == 40:
                    os.kill(os.getpid(), 9)
                return np.random.random(self.chunks)
        sw.options(memory="16MB", workers=1)
        sw.asarray(Dying()).save("a.h5", "raw", overwrite=True, access="slices")
    """
    assert subprocess.run([sys.executable, "-c", textwrap.dedent(code)]).returncode in (-9, 9)
    assert os.path.getsize("a.h5") > size + 10**6
    assert contents() == before
    sw.asarray(RAW).save("a.h5", "again")
    assert contents() == before | {"again": RAW.tobytes()}
    assert os.path.getsize("a.h5") < 3 * size


def test_a_corrupt_chunk_is_named():
    make()
    with h5py.File("a.h5") as file:
        start = file["raw"].id.get_chunk_info_by_coord((2, 0, 30)).byte_offset
    with open("a.h5", "r+b") as file:
        file.seek(start + 100), file.write(b"rubbish")
    with pytest.raises(OSError, match=r"chunk \(1, 0, 1\) of .*a\.h5/raw is damaged"):
        sw.open("a.h5", "raw").compute()


def test_missing_extras_say_what_to_install():
    with h5py.File("a.h5", "w") as file:
        file.create_dataset("rare", data=RAW, **hdf5plugin.Bitshuffle())
        file.create_dataset("common", data=RAW, **hdf5plugin.Blosc())
    Path("a.dcm").write_bytes(bytes(128) + b"DICM")
    result = run_python("""
        import sys, slabwise as sw
        sys.modules.update(dict.fromkeys(["hdf5plugin", "pydicom", "s3fs", "dask", "xarray"]))
        a = sw.open("a.h5", "common")
        a.compute()
        opens = [lambda p=p: sw.open(p) for p in ("a.h5/rare", "a.dcm", "s3://bucket/a.zarr")]
        for call in (*opens, a.to_dask, a.to_xarray):
            try:
                call()
            except ImportError as error:
                print(str(error).rpartition("pip install ")[2])
    """)
    extras = ("hdf5plugin", "dicom", "s3", "dask", "xarray")
    assert result.stdout.split() == [f"'slabwise[{extra}]'" for extra in extras]


def test_values_that_hdf5_would_read_as_zeros_raise():
    layout = h5py.VirtualLayout(RAW.shape, "u2")
    layout[...] = h5py.VirtualSource("part.h5", "gone", RAW.shape)
    make("part.h5")
    with h5py.File("a.h5", "w") as file:
        file.create_virtual_dataset("virtual", layout)
        file.create_dataset("outside", data=RAW, external="a.raw")
    assert_same(sw.open("a.h5/outside"), RAW)
    os.truncate("a.raw", 100)
    with pytest.raises(OSError, match=r"a\.raw, which .* is truncated"):
        sw.open("a.h5/outside")
    with pytest.raises(FileNotFoundError, match="lacks 'gone'"):
        sw.open("a.h5/virtual")


def test_fiji_s_voxel_size_is_z_y_x_and_wins_over_our_record():
    sw.asarray(RAW, axes="xyz", spacing=(1, 2, 3), units="um").save("a.h5/raw")
    with h5py.File("a.h5", "a") as file:
        assert file["raw"].attrs["element_size_um"].tolist() == [3, 2, 1]
        file["raw"].attrs["element_size_um"] = [9, 2, 1]
        file.create_dataset("channels", data=RAW[None]).attrs["element_size_um"] = [9, 2, 1]
    assert sw.open("a.h5", "raw").spacing == (1, 2, 9)
    assert sw.open("a.h5", "channels").spacing == (1, 9, 2, 1)
