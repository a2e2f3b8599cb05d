"""Folders, globs, lists and patterns, with files as people leave them."""

import contextlib
import os
from pathlib import Path

import nibabel
import numpy as np
import pytest
import tifffile
from makers import write_ome_files
from PIL import Image
from support import assert_same, noise, only_posix

import slabwise as sw

VALUES = noise((12, 6, 7))


def write(path, plane):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    tifffile.imwrite(path, plane, photometric="minisblack")


@pytest.mark.parametrize(
    "form",
    ["{}", "{}/", "~/{}", "{}/*.TIF", "{}/*.tif", "{}/Z[0-9]*", "**/Z?*.tif", "{}/Z{{z}}.TIF"],
)
def test_a_folder_as_people_leave_it(form, monkeypatch):
    monkeypatch.setenv("HOME", os.getcwd()), monkeypatch.setenv("USERPROFILE", os.getcwd())
    folder = "séance [2] (día 1)"
    for z, plane in enumerate(VALUES, 1):
        write(f"{folder}/Z{z}.{'tif' if z == 5 else 'TIF'}", plane)
        Path(folder, f"._Z{z}.TIF").write_bytes(b"\0\5\x16\7")
    for name in ("Thumbs.db", ".DS_Store", "notes.txt", "all.zip"):
        Path(folder, name).write_text("no image")
    Path(folder, "results").mkdir()
    a = sw.open(form.format(folder))
    assert_same(a, VALUES)
    assert a.axes == ("z" if "z}" in form else None, "y", "x")


@only_posix("no name on Windows has a star")
def test_brackets_and_braces_in_a_name_are_text():
    for z in range(3):
        write(f"img[1] {z}.tif", VALUES[z])
    write("img1 0.tif", VALUES[5]), write("a{t}*.tif", VALUES[6])
    assert_same(sw.open("img[1] *.tif"), VALUES[:3])
    assert_same(sw.open("a{t}*.tif"), VALUES[6])


def test_a_list_keeps_its_order_and_may_mix_formats():
    write("b.tif", VALUES[0]), np.save("a.npy", VALUES[1]), Image.fromarray(VALUES[2]).save("c.png")
    assert_same(sw.open(["b.tif", Path("a.npy"), "c.png", "b.tif"]), VALUES[[0, 1, 2, 0]])
    assert_same(sw.open(("c.png",)), VALUES[2:3])
    with pytest.raises(ValueError, match=r"several formats, such as 'a\.npy' and 'b\.tif'"):
        sw.open(".")
    with pytest.raises(ValueError, match="empty"):
        sw.open([])


def test_a_pattern_names_its_axes():
    movie = VALUES.reshape(3, 2, 2, 6, 7)
    for t, c, z in np.ndindex(3, 2, 2):
        write(f"t{t + 9}/emb_t{t + 9:03}_{['DAPI', 'GFP'][c]}_z{z}.tif", movie[t, c, z])
    a = sw.open("t{t}/emb_t{t}_{c}_z{z}.tif")
    assert_same(a, movie)
    assert (a.axes, a.channel_names) == (tuple("tczyx"), ("DAPI", "GFP"))


@pytest.mark.parametrize(
    ("removed", "named"), [("t01_c1", "t01_c1"), ("t02_c1", "t02_c1"), ("t01_*", "t01_c0")]
)
def test_a_gap_in_a_pattern_names_the_file(removed, named):
    for t, c in np.ndindex(3, 2):
        write(f"t{t:02}_c{c}.tif", VALUES[0])
    for path in Path().glob(f"{removed}.tif"):
        path.unlink()
    with pytest.raises(FileNotFoundError, match=rf"gap .*[/\\]{named}.tif is missing"):
        sw.open("t{t}_c{c}.tif")


def test_other_faults_of_a_pattern():
    write("t1.tif", VALUES[0]), write("t01.tif", VALUES[0]), write("far1.tif", VALUES[0])
    write("far999999999999.tif", VALUES[0])
    with pytest.raises(ValueError, match="the same place"):
        sw.open("t{t}.tif")
    with pytest.raises(FileNotFoundError, match=r"far2\.tif is missing"):
        sw.open("far{t}.tif")
    with pytest.raises(ValueError, match="the axis 'y', which each file has"):
        sw.open("t0{y}.tif")
    with pytest.raises(FileNotFoundError, match="no file matches"):
        sw.open("*.png")


@pytest.mark.parametrize("odd", [VALUES[0, 1:], VALUES[0].view("i2")], ids=["shape", "dtype"])
@pytest.mark.parametrize("count", [3, 50])
def test_a_slice_that_differs_is_named(odd, count):
    for z in range(count):
        write(f"z/{z}.tif", odd if z == count - 2 else VALUES[0])
    with pytest.raises(ValueError, match=rf"z.{count - 2}\.tif holds .*, but .*z.0\.tif holds"):
        sw.open("z").compute()


def test_a_plane_of_a_long_series_opens_few_files(monkeypatch):
    for z in range(100):
        write(f"z/{z}.tif", VALUES[z % 12])
    opened, real = set(), tifffile.TiffFile
    monkeypatch.setattr(tifffile, "TiffFile", lambda f, **k: opened.add(f.name) or real(f, **k))
    assert_same(sw.open("z")[70], VALUES[10])
    assert {Path(name).name for name in opened} == {"0.tif", "70.tif"}


def test_scans_keep_an_affine_only_if_they_share_it():
    for t, shift in enumerate([0, 0, 5]):
        affine = nibabel.affines.from_matvec(np.diag([1, 2, 3]), [shift, 0, 0])
        nibabel.Nifti1Image(VALUES + t, affine).to_filename(f"{t}.nii.gz")
    same = sw.open(["0.nii.gz", "1.nii.gz"], axes="txyz")
    assert_same(same, np.stack([VALUES, VALUES + 1]))
    assert_same(same.affine, np.diag([1.0, 2, 3, 1]))
    with pytest.warns(UserWarning, match=r"2\.nii\.gz lies elsewhere"):
        assert sw.open("{t}.nii.gz").affine is None


def test_the_files_of_one_ome_tiff():
    write_ome_files(VALUES, "ome/0.ome.tif")
    for source in ("ome", "ome/*.tif", "ome/7.ome.tif"):
        assert_same(a := sw.open(source), VALUES)
        assert (a.axes, a.spacing) == (tuple("zyx"), (3, 1, 1))
    with pytest.warns(UserWarning, match="gap"):
        assert_same(sw.open("ome/1*.tif"), VALUES[[1, 10, 11]])
    os.remove("ome/4.ome.tif")
    for source in ("ome", "ome/0.ome.tif"):
        with pytest.raises(FileNotFoundError, match=r"4\.ome\.tif does not exist"):
            sw.open(source)


def test_what_lies_among_the_files_is_never_taken_for_them():
    for z in range(-1, 2):
        write(f"z{z}_c1.tif", VALUES[z]), write(f"z{z}_c1_mask.tif", VALUES[5])
    Path("attributes.json").write_text("{}")
    assert_same(sw.open("z{z}_c{c}.tif"), VALUES[[-1, 0, 1], None])
    assert len(sw.open(".")) == 6
    Path("one.dcm").write_bytes(bytes(128) + b"DICM")
    with pytest.raises(ValueError, match="several formats"):
        sw.open(".")


def test_files_that_differ_in_voxel_size_state_none():
    for z in range(2):
        sw.asarray(VALUES[z], axes="yx", spacing=(1 + z, 3), units="µm").save(f"{z}.tif")
    with pytest.warns(UserWarning, match="another voxel size"):
        assert sw.open(".").units == (None, None, "µm")


def test_a_replaced_store_in_a_stack_is_read_anew():
    for number in range(3):
        sw.asarray(np.full((4, 4), number)).save(f"t{number}.zarr")
    stack = sw.open([f"t{number}.zarr" for number in range(3)])
    assert int(stack.max()) == 2
    sw.asarray(np.full((4, 4), 9)).save("t1.zarr", overwrite=True)
    assert (int(stack.max()), stack[:, 0, 0].compute().tolist()) == (9, [0, 9, 2])


@pytest.mark.parametrize(
    ("names", "before"),
    [
        ("z0 z1 z3 z4", "z1"),
        ("z10 z20 z40", "z20"),
        ("a7_z0 a7_z1 a7_z2 a7_z90 a7_z91 overview", "a7_z2"),
        ("t0_z0 t0_z1 t1_z1 t2_z0 t2_z1", "t0_z1"),
        ("t0_z0 t0_z1 t1_z0 t1_z1 t3_z0 t3_z1", "t1_z1"),
        ("dapi_0 dapi_1 dapi_2 gfp_0 gfp_2", "gfp_0"),
        ("2024-01-30 2024-01-31 2024-02-02 2024-02-03", "2024-01-31"),
        ("i_1258 i_1259 i_1300 i_1302", "i_1300"),
        ("s1_3F2A9C s2_AB12CD s4_9E8F7A s5_1B2C3D s6_FFEE01", "s2_AB12CD"),
        ("c0_s0_7 c0_s1_90 c0_s3_250 c1_s0_8 c1_s1_91 c1_s3_251", "c1_s1_91"),
        ("c0_s0_7 c0_s1_90 c0_s2_170 c1_s0_8 c1_s1_91 c1_s2_171", None),
        ("2024-01-30 2024-01-31 2024-02-01 2024-02-02", None),
        ("20231230 20231231 20240101 20240102", None),
        ("i_1258 i_1259 i_1300 i_1301", None),
        ("12h58m 12h59m 13h00m 13h01m", None),
        ("z0 z5 z10", None),
        ("w405 w488 w561 w640", None),
        ("0_100ms 1_200ms 2_400ms", None),
        ("1_ctrl 2_drug 3_ctrl 4_ctrl", None),
        ("z0.5 z1.0 z1.5 z2.0", None),
    ],
)
def test_a_gap_in_a_numbered_series_is_said(names, before):
    paths = [f"scan/{name}.tif" for name in names.split()]
    for path, plane in zip(paths, VALUES):
        write(path, plane)
    for source in ("scan", "scan/*.tif"):
        said = pytest.warns(UserWarning, match=f"missing after .*{before}.tif")
        with said if before else contextlib.nullcontext():
            assert len(sw.open(source)) == len(paths)
    assert_same(sw.open(paths), VALUES[: len(paths)])


@pytest.mark.parametrize(
    "names",
    [
        "z0 z0.25 z0.5 z0.75 z1 z1.25",
        "tilt_-6 tilt_-3 tilt_0 tilt_3 tilt_6",
        "t0_z-0.5 t0_z0 t0_z0.5 t1_z-0.5 t1_z0 t1_z0.5",
        "img-1 img-2 img-3 overview1",
        "img-0.25 img-0.5 img-0.75",
        "v1.1 v1.2 v1.3 v1.4 v1.5 v1.6 v1.7 v1.8 v1.9 v1.10 v1.11",
        "a1.2.9 a1.2.10 a1.2.11",
    ],
)
def test_negative_and_decimal_numbers_sort_by_value_and_versions_do_not(names):
    for name, plane in zip(names.split(), VALUES):
        write(f"scan/{name}.tif", plane)
    for source in ("scan", "scan/*.tif"):
        assert_same(sw.open(source), VALUES[: len(names.split())])


def test_numbers_that_may_be_decimals_or_versions_are_said():
    for name, plane in zip(["0.2", "0.5", "0.25"], VALUES):
        write(f"{name}.tif", plane)
    with pytest.warns(UserWarning, match=r"0\.5\.tif before .*0\.25\.tif.*as a list"):
        assert_same(sw.open("."), VALUES[:3])


@pytest.mark.parametrize(("count", "odd"), [(3, 1), (40, 39), (40, 20)])
def test_a_stack_keeps_a_calibration_that_its_files_share(count, odd):
    def calibrate(z, slope):
        fields = {"cf": 0, "c0": 5, "c1": slope}
        tifffile.imwrite(f"{z}.tif", VALUES[0], imagej=True, metadata=fields)

    for z in range(count):
        calibrate(z, 2)
    with pytest.warns(UserWarning, match="packed"):
        assert sw.open(".").attrs["calibration"]["coefficients"] == [5, 2]
    calibrate(odd, 3)
    other = pytest.warns(UserWarning, match=rf"{odd}\.tif has another calibration")
    with pytest.warns(UserWarning, match="packed"), other:
        (a := sw.open(".")).compute()
    # The file in the middle of a long series is not opened until it is read.
    assert bool(a.attrs) == (odd == 20)


def test_many_tiles_of_which_the_first_lies_at_zero_are_no_volume():
    for i in range(40):
        fields = {"unit": "um", "xorigin": f"{-7 * i:04}"}
        tifffile.imwrite(f"{i}.tif", VALUES[0], imagej=True, resolution=(2, 2), metadata=fields)
    assert sw.open(".").spatial_axes == (1, 2)


@pytest.mark.parametrize("source", [".", "*.tif", "**/*.tif", "*z{z}.tif", "**/*z{z}.tif"])
def test_macos_s_extra_files_are_no_data(source):
    for z, plane in enumerate(VALUES[:3]):
        for path in (f"z{z}.tif", f"._z{z}.tif", f"__MACOSX/z{z}.tif"):
            write(path, plane)
    assert_same(sw.open(source), VALUES[:3])


@pytest.mark.parametrize("count", [3, 40])
@pytest.mark.parametrize(("step", "spatial", "x"), [(0.01, (0, 1, 2), 9), (6, (1, 2), 0)])
def test_files_that_lie_side_by_side_are_no_volume(count, step, spatial, x):
    for i in range(count):
        place = {"PositionX": [9 + i * step], "PositionY": [5]}
        fields = {"PhysicalSizeX": 1, "PhysicalSizeY": 1, "Plane": place}
        tifffile.imwrite(f"{i}.ome.tif", VALUES[0], metadata=fields)
    a = sw.open("*.tif")
    assert (a.spatial_axes, a.origin) == (spatial, (0, 5, x))
