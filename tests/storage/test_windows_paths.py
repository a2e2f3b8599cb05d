"""Paths as Windows has them. `make test-windows` runs these, and other systems only some."""

import os
import sys
from pathlib import Path

import pytest
from support import assert_same, noise, run_python

import slabwise as sw

VALUES = noise((4, 20, 30))
NAMES = ["a.zarr", "a.ome.zarr", "a.h5", "a.tif", "a.nii.gz", "a.npy", "a.zarr.zip"]
on_windows = pytest.mark.skipif(sys.platform != "win32", reason="only Windows has such paths")


@pytest.mark.filterwarnings("ignore:taking the axes")
@pytest.mark.parametrize("name", NAMES)
def test_spaces_and_other_scripts(name):
    path = Path("My Données 資料", "папка (2)", name)
    sw.asarray(VALUES).save(path)
    assert_same(sw.asarray(VALUES + 1).save(str(path), overwrite=True), VALUES + 1)
    assert_same(sw.Cache("caché 資料")(path), VALUES + 1)


@on_windows
def test_drives_and_both_slashes():
    sw.asarray(VALUES).save("in\\a.zarr", "group\\b")
    for number, plane in enumerate(VALUES):
        sw.asarray(plane).save(f"in\\t{number}.tif")
    folder = Path("in").absolute()
    for path in (
        f"{folder}\\a.zarr\\group\\b",
        f"{folder.as_posix()}/a.zarr/group/b/",
        f"{folder.drive.lower()}in\\A.ZARR/group/b",
        f"\\\\?\\{folder}\\a.zarr\\group\\b",
        (folder / "a.zarr" / "group" / "b").as_uri(),
        f"{folder}\\t*.tif",
        f"{folder}\\t{{t}}.tif",
    ):
        assert_same(sw.open(path), VALUES)
    with pytest.raises(FileNotFoundError, match="Q:"):
        sw.open("Q:\\a.zarr")
    with pytest.raises(OSError, match="Q:"):
        sw.asarray(VALUES).save("Q:\\data\\a.zarr")


@on_windows
@pytest.mark.parametrize("key", ["CON", "a/nul", "aux.txt", "COM1", "chr1:5", "what?", "a.", "b "])
def test_a_reserved_name_is_refused_as_a_folder_and_kept_in_hdf5(key):
    with pytest.raises(ValueError, match="Windows cannot store a file or a folder named"):
        sw.asarray(VALUES).save("a.zarr", key)
    assert not os.listdir()
    assert_same(sw.asarray(VALUES).save("a.h5", key), VALUES)


@on_windows
@pytest.mark.parametrize("name", ["nul.npy", "con.zarr", "scan:1.tif", "prn/a.h5"])
def test_a_reserved_name_is_refused_as_a_target(name):
    with pytest.raises(ValueError, match="Windows cannot store a file or a folder named"):
        sw.asarray(VALUES).save(name)
    assert not os.listdir()


LONG = """
import ntpath, os, sys, numpy as np, slabwise as sw

def final_name(path, usual=ntpath._getfinalpathname):
    try:
        return usual(path)
    except OSError as error:
        # Wine's buffer is too short for a long path, where Windows gives it.
        if error.winerror != 234:
            raise
        return path

ntpath._getfinalpathname = final_name

def as_windows_does(event, arguments):
    # Wine takes paths of any length.
    if event in ("open", "os.mkdir", "os.rename", "os.remove", "os.scandir", "os.listdir"):
        for path in arguments[: 2 if event == "os.rename" else 1]:
            if isinstance(path, str) and len(path) > 259 and not path.startswith("\\\\\\\\?\\\\"):
                raise FileNotFoundError(2, "The system cannot find the path", path)

sys.addaudithook(as_windows_does)
values = np.arange(2400, dtype="u2").reshape(4, 20, 30)
for length in (135, 245, 300):
    folder = os.path.abspath("x" * 100 + "/" + "y" * 200)[:length].rstrip("\\\\") + str(length)
    for name in sys.argv[1:]:
        path = os.path.join(folder, name)
        sw.asarray(values).save(path)
        sw.asarray(values + 1).save(path, overwrite=True, resume=name.endswith("zarr"))
        assert np.array_equal(sw.open(path), values + 1), path
        assert np.array_equal(sw.Cache(os.path.join(folder, "cache"))(path), values + 1), path
    stack = [sw.asarray(own).save(f"{folder}/t{t}.npy") for t, own in enumerate(values)]
    assert np.array_equal(sw.open(f"{folder}/t*.npy"), values)
    try:
        sw.open(f"{folder}/a.zarr").save(f"{folder}/a.zarr", overwrite=True)
    except ValueError as error:
        print("refused", "the expression reads" in str(error))
"""


@on_windows
def test_long_paths():
    assert run_python(LONG, *NAMES).stdout == "refused True\n" * 3


def test_a_console_that_lacks_a_name_s_characters_gets_escapes(monkeypatch):
    sw.asarray(VALUES).save("資料.npy")
    monkeypatch.setenv("PYTHONIOENCODING", "cp1252")
    script = "from slabwise.__main__ import main; main()"
    assert "\\u8cc7\\u6599.npy" in run_python(script, "info", "資料.npy").stdout
