"""CZI, ND2, LIF, Imaris, BigDataViewer, MRC, JPEG and BMP, beyond the conformance suite."""

import multiprocessing
import os
import pickle
import re
import shutil
import struct
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import h5py
import mrcfile
import nd2
import npy2bdv
import numpy as np
import pytest
import tifffile
from makers import MAKERS, write_n5
from microscope_files import write_imaris, write_lif
from PIL import Image
from pylibCZIrw import czi
from support import CORPUS, assert_same, noise, only_posix, require_corpus

import slabwise as sw

VALUES = noise((3, 2, 4, 21, 19))


def real(name):
    require_corpus()
    return str(CORPUS / name)


@pytest.mark.parametrize(
    "name", ["nd2/cluster.nd2", "imaris/volume.ims", "bdv/Hela_full.xml", "plink/some_missing.bed"]
)
def test_formats_without_a_maker_conform(name):
    import psutil

    with sw.counters() as counted:
        a = sw.open(real(name))
    assert counted.chunks_read == 0
    whole = a.compute()
    parts = [np.s_[-1], np.s_[..., 1::3], np.s_[..., [7, 2, 2], 5:9], np.s_[:, :0]]

    def check(part, array=a):
        sw.clear_cache()
        assert_same(array[part], whole[part])

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(check, parts))
    child = multiprocessing.get_context("fork").Process(target=check, args=[...])
    child.start(), check(..., pickle.loads(pickle.dumps(a))), child.join()
    assert child.exitcode == 0
    assert not [file for file in psutil.Process().open_files() if str(CORPUS) in file.path]
    assert_same(sw.Cache("cache")(real(name)), whole)
    with pytest.raises(KeyError, match="no key 'nothing'"):
        sw.open(real(name), "nothing")
    with pytest.raises(IndexError, match="level 9 is out of range"):
        sw.open(real(name), level=9)


@pytest.mark.parametrize(
    ("name", "cut"),
    [
        ("nd2/cluster.nd2", "nd2"),
        ("imaris/volume.ims", "ims"),
        ("imaris/volume.ims", "1.h5"),
        ("bdv/Hela_full.xml", "full.h5"),
        ("bdv/Hela_full.xml", "full.xml"),
    ],
)
@pytest.mark.parametrize("part", [0.001, 0.9, None], ids=["header", "end", "missing"])
def test_a_truncated_or_missing_file_is_named(name, cut, part):
    shutil.copytree(os.path.dirname(real(name)), "copy", copy_function=shutil.copyfile)
    os.chmod("copy", 0o700)
    file = min(Path("copy").glob(f"*{cut}"))
    os.truncate(file, int(part * file.stat().st_size)) if part else file.unlink()
    with pytest.raises((OSError, ValueError), match=re.escape(file.name)):
        sw.open(f"copy/{os.path.basename(name)}").compute()


@pytest.mark.parametrize(
    ("name", "module"),
    [("CZI plain", "pylibCZIrw.czi"), ("LIF", "liffile"), ("MRC plain", "mrcfile.dtypes")],
)
def test_a_missing_extra_is_named(name, module, monkeypatch):
    path = MAKERS[name](VALUES[0, 0])
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ImportError, match=rf"{path} needs .*slabwise\[microscopes\]"):
        sw.open(path)


@pytest.mark.parametrize("name", ["CZI plain", "LIF", "MRC plain"])
@only_posix("Wine does not count the bytes that a process reads")
def test_one_plane_reads_one_plane_s_bytes(name):
    import psutil

    values = noise((30, 256, 256))
    a = sw.open(MAKERS[name](values))
    a[0].compute()
    before = psutil.Process().io_counters().read_chars
    assert_same(a[17], values[17])
    assert psutil.Process().io_counters().read_chars - before < 1.5 * values[0].nbytes


def test_another_package_s_metadata_is_applied_and_its_failure_harms_no_other_file(monkeypatch):
    import toy_reader

    a = sw.open(MAKERS["installed reader"](VALUES[0, 0]))
    assert (a.axes, a.spacing, a.units[0]) == (tuple("zyx"), (2, 0.5, 0.5), "um")
    monkeypatch.setattr(toy_reader.Planes, "read", lambda self, box: np.zeros((1, 1, 1), "u2"))
    with pytest.raises(ValueError, match=r"the toy reader gave uint16 \(1, 1, 1\)"):
        a.compute()
    monkeypatch.setattr(toy_reader, "is_mine", lambda file: 1 / 0)
    tifffile.imwrite("picture.dat", VALUES[0, 0, 0])
    with pytest.warns(UserWarning, match="'toy' fails.*ZeroDivisionError"):
        assert_same(sw.open("picture.dat"), VALUES[0, 0, 0])


def test_a_czi_scene_is_the_union_of_its_own_tiles():
    first, second, other = VALUES[0, 0, :3]
    with czi.create_czi("a.czi") as file:
        file.write(first, (-30, -8))
        file.write(second, (0, 2))
        file.write(other, (-15, 0), scene=1)
        file.write_metadata(scale_x=0.5e-6, scale_y=0.5e-6)
    expected = np.zeros((31, 49), "u2")
    expected[:21, :19], expected[10:, 30:] = first, second
    with pytest.raises(ValueError, match="its keys are '0', '1'"):
        sw.open("a.czi")
    assert_same(a := sw.open("a.czi", 0), expected)
    assert (a.spacing, a.origin) == (pytest.approx((0.5, 0.5)), pytest.approx((-4, -15)))
    assert_same(sw.open_group("a.czi")["1"], other)
    expected[8:29, 15:34] = np.maximum(expected[8:29, 15:34], other)
    assert_same(sw.fuse("a.czi", blend="max"), expected)


def test_a_czi_s_axes_channels_and_unfinished_frame():
    with czi.create_czi("a.czi") as file:
        for index in list(np.ndindex(VALUES.shape[:3]))[:-1]:
            file.write(VALUES[index], plane=dict(zip("TCZ", index)))
        file.write_metadata(channel_names={0: "DAPI", 1: "GFP"}, scale_z=2e-6)
    with pytest.warns(UserWarning, match="or has a gap; of its 3 positions along t, the first 2"):
        assert_same(a := sw.open("a.czi"), VALUES[:2])
    assert (a.axes, a.channel_names, a.spacing[2]) == (tuple("tczyx"), ("DAPI", "GFP"), 2)


def test_a_czi_s_colours_are_red_first_and_planes_that_it_lacks_are_told():
    picture = noise((21, 19, 3), "u1")
    with czi.create_czi("a.czi") as file:
        for z in (0, 2):
            file.write(picture[..., ::-1], plane={"Z": z})
    with pytest.warns(UserWarning, match="1 planes of .* were not acquired"):
        assert_same(a := sw.open("a.czi"), np.stack([picture, 0 * picture, picture]))
    assert (a.axes, a.spatial_axes) == (tuple("zyxc"), (0, 1, 2))


def cover(old_shape, new_shape):
    """The library writes every tile at its full size, so one is made to cover more afterwards."""
    data = Path("a.czi").read_bytes()
    for letter, *lengths in zip((b"Y", b"X"), old_shape, new_shape):
        data = data.replace(*(struct.pack("<4sii", letter, 0, n) for n in lengths))
    Path("a.czi").write_bytes(data)


def test_a_czi_at_other_resolutions_is_never_read_wrongly():
    fine, coarse = noise((82, 106)), noise((41, 53))
    with czi.create_czi("a.czi") as file:
        file.write(fine), file.write(coarse, plane={"C": 1})
    cover(coarse.shape, fine.shape)
    with pytest.warns(UserWarning, match=r"the channels \[1\] .* another resolution"):
        assert_same(sw.open("a.czi"), fine)
    cover((82, 106), (328, 106))
    with pytest.raises(ValueError, match=r"no pixels at their full size; .*bioformats2raw"):
        sw.open("a.czi")


def test_a_czi_mosaic_that_lacks_some_tiles_says_so():
    with czi.create_czi("a.czi") as file:
        for left, z in [(0, 0), (0, 1), (19, 0)]:
            file.write(VALUES[0, 0, 0], (left, 0), {"Z": z})
    with pytest.warns(UserWarning, match="1 planes .* fewer tiles"):
        sw.open("a.czi")


def test_bigdataviewer_s_channels_are_one_scene_and_its_registration_scales():
    writer = npy2bdv.BdvWriter("a.h5", ntiles=2, nchannels=2)
    for c, tile in np.ndindex(2, 2):
        moved = np.c_[np.eye(3), (19 * tile, 0, 0)]
        writer.append_view(
            VALUES[tile, c], channel=c, tile=tile, m_affine=moved, calibration=(1, 1, 3.5)
        )
    writer.write_xml(), writer.close()
    assert_same(fused := sw.fuse("a.xml"), np.concatenate(VALUES[:2], -1)[None])
    assert (fused.axes, fused.spacing) == (tuple("tczyx"), (1, 1, 3.5, 1, 1))


def test_lif_images_of_one_name_are_both_there():
    write_lif("a.lif", {"one": (VALUES[0, 0], "ZYX"), "two": (VALUES[0, 1], "ZYX")})
    data = Path("a.lif").read_bytes()
    Path("a.lif").write_bytes(data.replace(*(n.encode("utf-16-le") for n in ('"two"', '"one"'))))
    assert_same(np.stack(list(sw.open_group("a.lif").values())), VALUES[0])


def test_an_nd2_without_its_frames_times():
    path = patched_nd2("cluster", (b"CustomData|AcqTimesCache!", b"CustomData|AcqTimesGone_!"))
    assert_same(sw.open(path), nd2.imread(path))


@pytest.mark.parametrize("factor", [2, 3])
def test_a_czi_s_pyramid_is_its_levels(factor):
    fine, coarse = noise((41 * factor, 53 * factor)), noise((41, 53), seed=1)
    with czi.create_czi("a.czi") as file:
        file.write(fine), file.write(coarse)
        file.write_metadata(scale_x=1e-6, scale_y=1e-6)
    cover(coarse.shape, fine.shape)
    assert_same(sw.open("a.czi"), fine)
    assert_same(level := sw.open("a.czi", level=1), coarse)
    assert (level.spacing[0], level.origin[0]) == pytest.approx((factor, (factor - 1) / 2))


def patched_nd2(name, *changes):
    data = Path(real(f"nd2/{name}.nd2")).read_bytes()
    for old, new in changes:
        assert old in data
        data = data.replace(old, new)
    Path("a.nd2").write_bytes(data)
    return "a.nd2"


def nd2_field(name, value):
    return f"{name}\0".encode("utf-16-le") + struct.pack("<I", value)


def test_an_nd2_of_odd_width_has_padded_rows():
    whole = nd2.imread(real("nd2/example-timelapse.nd2"))
    path = patched_nd2("example-timelapse", (nd2_field("uiWidth", 64), nd2_field("uiWidth", 63)))
    assert_same(a := sw.open(path), whole[..., :63])
    assert (a.axes, a.spacing[0]) == (tuple("tyx"), pytest.approx(0.5, 0.01))


def test_an_nd2_that_was_stopped_gives_its_whole_frames_and_no_zeros():
    path = patched_nd2("cluster", (b"ImageDataSeq|27!", b"UnusedChunks|27!"))
    with pytest.warns(UserWarning, match="of its 3 positions along t, the first 2 are whole"):
        assert_same(sw.open(path), nd2.imread(real("nd2/cluster.nd2"))[:2])


@pytest.mark.parametrize("letters", ["TCZYX", "TZCYX"])
def test_a_lif_s_channels_lie_outside_or_inside_z(letters):
    write_lif("a.lif", {"first": (VALUES[0, 0], "ZYX"), "Series 2": (VALUES, letters)})
    assert_same(a := sw.open("a.lif", "Series 2"), VALUES)
    assert_same(sw.open("a.lif/first"), VALUES[0, 0])
    assert (a.axes, a.channel_names[1]) == (tuple(letters.lower()), "dye 1")
    assert a.spacing == pytest.approx([1 if letter == "C" else 2 for letter in letters])


def test_a_lif_of_padded_rows_of_blue_green_and_red():
    stored = noise((2, 21, 20, 3), "u1").copy()
    write_lif("a.lif", {"colours": (stored[:, :, :19], "ZYXS")})
    assert_same(a := sw.open("a.lif"), stored[:, :, :19, ::-1])
    assert_same(a[1, 3:, 5:, :2], stored[1, 3:, 5:19, :0:-1])


def test_a_lif_that_was_stopped_and_one_with_entities():
    write_lif("a.lif", {"movie": (VALUES, "TCZYX")}, missing_bytes=2)
    with pytest.warns(UserWarning, match="the first 2 are whole"):
        assert_same(sw.open("a.lif"), VALUES[:2])
    write_lif("b.lif", {"movie": (VALUES, "TCZYX")}, prologue='<!DOCTYPE a [<!ENTITY b "c">]>')
    with pytest.raises(ValueError, match=r"b\.lif .* entities"):
        sw.open("b.lif")


def test_a_lif_s_tiles_fuse_by_their_stage_positions():
    whole = VALUES[0, 0, 0]
    tiles = np.stack([whole[:, :12], whole[:, 7:]])
    places = "".join(f'<Tile PosX="0" PosY="{-2e-6 * left}"/>' for left in (0, 7))
    scan = f'<Attachment Name="TileScanInfo" FlipX="1" FlipY="0" SwapXY="1">{places}</Attachment>'
    write_lif("a.lif", {"scan": (tiles, "MYX", scan)})
    assert_same(a := sw.open("a.lif"), tiles)
    assert (a.axes[0], a.spatial_axes) == ("tile", (1, 2))
    assert_same(sw.fuse("a.lif"), whole)
    single = scan.replace(places, '<Tile PosX="0" PosY="-24e-6"/>')
    write_lif("b.lif", {"scan": (tiles, "MYX", scan), "one": (tiles[0].copy(), "YX", single)})
    assert_same(sw.fuse("b.lif/scan"), whole)
    assert sw.open("b.lif", "one").origin == pytest.approx((0, 24))
    assert sw.fuse("b.lif").shape == (21, 24)


def test_imaris_is_cropped_and_its_step_is_its_extent_over_its_size():
    write_imaris("a.ims", VALUES, (10, 7, 5))
    assert_same(a := sw.open("a.ims"), VALUES)
    assert a.spacing == (60, 1, 10 / 4, 7 / 21, 5 / 19)
    assert (a.origin[2], a.units[2], a.channel_names) == (11.25, "micrometer", ("dye 0", "dye 1"))
    assert_same(coarse := sw.open("a.ims", level=1), VALUES[..., ::2, ::2])
    assert coarse.spacing[3:] == (7 / 11, 5 / 10)
    assert sw.open("a.ims", "DataSet/ResolutionLevel 0/TimePoint 0/Channel 0/Data").shape == (
        8,
        24,
        24,
    )
    with h5py.File("a.ims", "a") as file:
        del file["DataSet/ResolutionLevel 0/TimePoint 2/Channel 1"]
    with pytest.warns(UserWarning, match="stopped early"):
        assert_same(sw.open("a.ims"), VALUES[:2])


def write_bdv(matrices):
    writer = npy2bdv.BdvWriter(
        "a.h5", ntiles=2, subsamp=((1, 1, 1), (1, 2, 2)), blockdim=((2, 4, 4),)
    )
    sizes = {"voxel_size_xyz": (0.5, 0.5, 2), "voxel_units": "um", "calibration": (1, 1, 4)}
    for t, tile in np.ndindex(VALUES.shape[:2]):
        values = VALUES[t, tile, :, :20, :18]
        writer.append_view(values, time=t, tile=tile, m_affine=matrices[tile], **sizes)
    writer.write_xml(), writer.close()
    return VALUES[..., :20, :18]


def test_bigdataviewer_s_setups_levels_and_places():
    values = write_bdv([np.eye(4)[:3], np.c_[np.eye(3), (18, 0, 0)]])
    assert_same(a := sw.open("a.xml", 1), values[:, 1])
    assert (a.spacing, a.origin, a.units[1]) == ((1, 2, 0.5, 0.5), (0, 0, 0, 9), "micrometer")
    coarse = sw.open("a.xml", 1, level=1)
    assert (coarse.shape, coarse.origin) == ((3, 4, 10, 9), (0, 0, 0.25, 9.25))
    assert_same(sw.fuse("a.xml"), np.concatenate([values[:, 0], values[:, 1]], -1))
    assert sw.snapshot("a.xml/0", "a.png")


def test_bigdataviewer_s_int16_is_signed_only_where_that_is_stated():
    values = write_bdv([np.eye(4)[:3], np.array([[1, 0, 1, 0], [0, 1, 0, 0], [0, 0, 1, 0]])])
    with h5py.File("a.h5", "a") as file:
        assert file["t00000/s00/0/cells"].dtype == "i2"
        file["s00"].attrs["dataType"] = "int16"
    assert_same(sw.open("a.xml", 0), values[:, 0].view("i2"))
    assert_same(sw.open("a.h5", "t00000/s00/0/cells"), values[0, 0].view("i2"))
    with pytest.warns(UserWarning, match="stores uint16 as int16"):
        sw.open("a.h5", "t00000/s01/0/cells")
    assert_same(sheared := sw.open("a.xml", 1), values[:, 1])
    # One slice further is 2 micrometres along z, and as much along x.
    np.testing.assert_allclose(sheared.affine[:3, 0], (2e-3, 0, 2e-3))


def test_bigdataviewer_with_n5_and_with_entities():
    for t in (0, 2):
        write_n5(VALUES[t, 0], "stage", type="gzip")
        os.renames("stage/raw", f"a.n5/setup0/timepoint{t}/s0")
    Path("a.n5/setup0/attributes.json").write_text('{"downsamplingFactors": [[1, 1, 1]]}')
    text = (
        '<SpimData><SequenceDescription><ImageLoader format="bdv.n5"><n5>a.n5</n5></ImageLoader>'
        "<ViewSetups><ViewSetup><id>0</id></ViewSetup></ViewSetups>"
        '<Timepoints type="pattern"><integerpattern>0-2:2</integerpattern></Timepoints>'
        "</SequenceDescription></SpimData>"
    )
    Path("a.xml").write_text(text)
    assert_same(sw.open("a.xml"), VALUES[::2, 0])
    Path("b.xml").write_text('<!DOCTYPE a [<!ENTITY b "c">]>' + text)
    with pytest.raises(ValueError, match=r"b\.xml .*EntitiesForbidden"):
        sw.open("b.xml")


def test_an_mrc_s_values_and_starts_follow_its_axis_map_and_its_cell_and_origin_do_not():
    with mrcfile.new("a.mrc", VALUES[0, 0]) as file:
        file.header.mapc, file.header.maps = 3, 1
        file.header.mx, file.header.mz = 4, 19
        file.voxel_size, file.nstart = (1, 2, 3), (10, 20, 30)
    a = sw.open("a.mrc")
    assert (a.axes, a.spacing, a.origin) == (tuple("xyz"), (1, 2, 3), (30, 40, 30))
    with mrcfile.open("a.mrc", "r+") as file:
        file.header.origin = (5, 6, 7)
    assert sw.open("a.mrc").origin == (5, 6, 7)


@pytest.mark.parametrize(("flags", "dtype", "origin"), [(0, "u1", -5), (1, "i1", -5), (5, "i1", 5)])
def test_imod_s_flags_say_whether_bytes_are_signed(flags, dtype, origin):
    values = noise((3, 4, 5), dtype)
    with mrcfile.new("a.rec", values.view("i1")) as file:
        file.header.origin = (5, 5, 5)
    with open("a.rec", "r+b") as file:
        file.seek(152), file.write(struct.pack("<ii", 1146047817, flags))
    assert_same(a := sw.open("a.rec"), values)
    assert a.origin[0] == origin


@pytest.mark.parametrize("suffix", ["bmp", "jpg"])
@pytest.mark.parametrize("mode", ["L", "RGB", "1"])
def test_stacks_of_pictures_as_micro_ct_scanners_write_them(suffix, mode):
    os.mkdir("scan")
    names = [f"scan/bone_rec{z:08}.{suffix}" for z in range(3)]
    for name, plane in zip(names, noise((3, 21, 19, 3), "u1")):
        Image.fromarray(plane).convert(mode).save(name)
    Image.new("L", (5, 5)).save("scan/bone_rec_spr.bmp")
    Path("scan/bone_rec.log").write_text("[System]")
    expected = []
    for name in names:
        with Image.open(name) as picture:
            expected.append(np.array(picture))
    assert_same(sw.open("scan"), np.stack(expected))
    os.truncate(names[1], os.path.getsize(names[1]) * 3 // 4)
    with pytest.raises(OSError, match=f"{os.path.basename(names[1])} is damaged"):
        sw.open("scan").compute()


def test_previews_and_originals_beside_tiffs_are_passed_over():
    path = MAKERS["folder tif"](VALUES[0, 0])
    Image.new("L", (5, 5)).save(f"{path}/preview.jpg")
    Path(path, "original.czi").touch(), Path(path, "notes.xml").touch()
    assert_same(sw.open(path), VALUES[0, 0])
    for z in range(9):
        Image.new("L", (5, 5)).save(f"{path}/slice{z}.jpg")
    with pytest.warns(UserWarning, match="also holds 10 JPEG files"):
        sw.open(path)
