"""One command on a folder of files."""

import os
from pathlib import Path

import numpy as np
import zarr
from command import slabwise
from microscope_files import write_lif
from support import assert_same, noise, snapshot

import slabwise as sw
from slabwise.formats.paths import keys_to_choose

VALUES = noise((3, 8, 9))


def test_it_goes_past_a_bad_file_and_skips_what_is_finished():
    os.mkdir("raw")
    for name in ("a.1", "c {t}"):
        np.save(f"raw/{name}.npy", VALUES)
    Path("raw/b.npy").write_text("broken")
    command = "convert", "raw/*.npy", "out/{name}.ome.zarr"
    said = slabwise(*command, status=1)
    assert "b.npy failed: " in said
    assert_same(sw.open("out/c _t_.ome.zarr"), VALUES)
    assert_same(sw.open("out/a.1.ome.zarr"), VALUES)
    before = snapshot("out/a.1.ome.zarr")
    np.save("raw/b.npy", VALUES + 1), os.remove("raw/c {t}.npy")
    assert slabwise(*command).endswith("1 done, 1 skipped as finished, 0 failed.\n")
    assert snapshot("out/a.1.ome.zarr") == before
    assert_same(sw.open("out/b.ome.zarr"), VALUES + 1)


def test_a_scene_s_name_stays_in_the_folder_and_no_two_share_a_target():
    names = ["tiles/..up", "A:1", "A?1"]
    write_lif("odd.lif", dict.fromkeys(("../../up", ".."), (VALUES, "ZYX")))
    write_lif("plate.lif", {name: (VALUES + n, "ZYX") for n, name in enumerate(names)})
    said = slabwise("window", "*.lif", "out/{name}/{scene}.npy", "--low=0", "--high=9", status=1)
    assert said.count("several sources or scenes would be saved as out/plate/A_1.npy") == 2
    assert sorted(map(str, Path().rglob("*.npy"))) == [
        "out/odd/0.npy",
        "out/odd/1.npy",
        "out/plate/tiles_..up.npy",
    ]


def test_other_options_get_the_name_too():
    for name in ("labels", "raw"):
        sw.asarray(VALUES % 2 if name == "labels" else VALUES).save(f"{name}/a.npy")
    slabwise("measure", "labels/*.npy", "{name}.csv", "--image", "raw/{name}.npy")
    assert str(VALUES[VALUES % 2 == 1].max()) in Path("a.csv").read_text()


def test_all_the_scenes_of_a_large_store_are_listed():
    group = zarr.open_group("many.zarr")
    for number in range(103):
        group.create_array(str(number), shape=1, dtype="u1")
    assert sorted(map(int, keys_to_choose("many.zarr", None))) == list(range(103))


def test_a_series_of_pictures_is_finished_only_if_it_is_there():
    os.mkdir("frames")
    for name in "ab":
        sw.asarray(VALUES, axes="zyx").save(f"{name}.h5")
    assert "b.h5 failed" in slabwise("convert", "*.h5", "frames/{name}_{z}.png", status=1)
    assert_same(sw.open("frames/a_{z}.png"), VALUES)
