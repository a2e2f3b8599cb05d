"""The voxel size, position, order and meaning that each maker's TIFF states."""

import json
import os
import struct
from pathlib import Path

import numpy as np
import ome_types
import pytest
import tifffile
from instruments import write_fluoview, write_lsm, write_micro_manager, write_scanimage, write_stk
from support import assert_same, noise

import slabwise as sw

PLANE, VOLUME = noise((6, 8)), noise((5, 6, 8))
UM = "micrometer"


def text_tag(code, text):
    return {"extratags": [(code, "s", 0, text, True)]}


def metaseries(state):
    fields = {"state": ("bool", state), "x": ("float", 0.25), "y": ("float", 0.5)}
    props = "".join(
        f'<prop id="spatial-calibration-{name}" type="{kind}" value="{value}"/>'
        for name, (kind, value) in (fields | {"units": ("string", "um")}).items()
    )
    description = f"<MetaData><PlaneInfo>{props}</PlaneInfo></MetaData>"
    return {"description": description, "software": "MetaSeries"}


SCN = (
    '<scn xmlns="leica"><collection><image><pixels><dimension ifd="0"/></pixels>'
    '<view sizeX="2000" sizeY="3000"/></image></collection></scn>'
)
APERIO = "Aperio Image Library\n8x6|AppMag = 40|MPP = 0.252"
QPI = "<Q><ScanProfile><PixelSizeMicrons>0.5</PixelSizeMicrons></ScanProfile></Q>"
ZEISS = "0\r\nAP_IMAGE_PIXEL_SIZE\r\nImage Pixel Size = 2.5 nm\r\n"
BIF = b'<iScan ScanRes="0.25"/>'


@pytest.mark.parametrize(
    ("settings", "spacing"),
    [
        ({"description": APERIO, "tile": (16, 16)}, (0.252, 0.252)),
        (text_tag(34682, "[Scan]\nPixelWidth=4e-009\nPixelHeight=3e-009\n"), (0.003, 0.004)),
        (text_tag(34118, ZEISS), (0.0025, 0.0025)),
        (text_tag(51123, json.dumps({"PixelSizeUm": 0.65})), (0.65, 0.65)),
        (metaseries("on"), (0.5, 0.25)),
        ({"description": SCN}, (0.5, 0.25)),
        ({"description": QPI, "software": "PerkinElmer-QPI"}, (0.5, 0.5)),
        ({"software": "Ventana", "extratags": [(700, "B", len(BIF), BIF, True)]}, (0.25, 0.25)),
        ({"resolution": (100, 200), "resolutionunit": "CENTIMETER"}, (50, 100)),
        ({"resolution": (2, 4), "resolutionunit": "MICROMETER"}, (0.25, 0.5)),
        (
            {"description": "ImageJ=1.5\nunit=um\n", "resolution": (4e4, 2e4), "resolutionunit": 3},
            (0.5, 0.25),
        ),
    ],
)
def test_pixel_sizes(settings, spacing):
    tifffile.imwrite("a.tif", PLANE, metadata=None, **settings)
    assert_same(a := sw.open("a.tif"), PLANE)
    assert (a.spacing, a.units) == (spacing, (UM, UM))


@pytest.mark.parametrize(
    "settings",
    [
        {"resolution": (118.11, 118.11), "resolutionunit": "CENTIMETER"},
        {"resolution": (37.8, 37.8), "resolutionunit": "CENTIMETER"},
        {"resolution": (1, 1), "resolutionunit": "CENTIMETER"},
        {"resolution": (130, 130), "resolutionunit": "INCH"},
        {"resolution": (300, 300), "description": "ImageJ=1.5\nunit=inch\n"},
        metaseries("off"),
        text_tag(34682, "[Beam]\nHV=5000\n"),
    ],
)
def test_what_is_no_pixel_size(settings):
    tifffile.imwrite("a.tif", PLANE, metadata=None, **settings)
    a = sw.open("a.tif")
    assert a.spacing == (1, 1)
    assert not any(a.units or ())


def test_a_slide_s_thumbnail_does_not_get_the_slide_s_pixel_size():
    settings = {"description": "Aperio Image Library\n|MPP = 0.5", "metadata": None}
    with tifffile.TiffWriter("a.svs") as tiff:
        tiff.write(noise((64, 64)), tile=(16, 16), **settings)
        tiff.write(noise((8, 8)), **settings)
        tiff.write(noise((16, 16)), tile=(16, 16), **settings)
    assert sw.open("a.svs", level=1).spacing == (2, 2)
    assert sw.open("a.svs", 1).spacing == (1, 1)


def test_confocal_stacks():
    write_lsm("a.lsm", VOLUME, VoxelSizeX=2e-7, VoxelSizeY=3e-7, VoxelSizeZ=1.5e-6)
    write_stk("a.stk", VOLUME, z_step=150, pixel_size=20)
    steps = [("X", 8, 0, 0.2, "um"), ("Y", 6, 0, 0.3, "um"), ("Z", 5, 0, 1.5, "um")]
    write_fluoview("a.tif", VOLUME, steps)
    for name, height in (("a.lsm", 0.3), ("a.stk", 0.2), ("a.tif", 0.3)):
        assert_same(a := sw.open(name), VOLUME)
        assert (a.axes, a.spacing, a.units) == (tuple("zyx"), (1.5, height, 0.2), (UM,) * 3)


def test_imagej_s_fields_in_tifffile_s_own_description():
    fields = {"axes": "ZYX", "spacing": 3, "unit": "um"}
    tifffile.imwrite("a.tif", VOLUME, resolution=(2, 4), metadata=fields)
    assert sw.open("a.tif").spacing == (3, 0.25, 0.5)


def test_a_geotiff():
    keys = [1, 1, 0, 2, 1024, 0, 1, 1, 3076, 0, 1, 9001]
    gdal = '<GDALMetadata><Item name="SCALE" role="scale">0.1</Item></GDALMetadata>'
    tags = [(34735, "H", 12, keys), (33550, "d", 3, (30, 10, 0)), (42113, "s", 0, "9")]
    tags += [(33922, "d", 6, (0, 0, 0, 1000, 500, 0)), (42112, "s", 0, gdal)]
    tifffile.imwrite("a.tif", PLANE, metadata=None, extratags=tags)
    with pytest.warns(UserWarning, match=r"a \* 0.1 \+ 0"):
        a = sw.open("a.tif")
    assert (a.spacing, a.origin, a.units) == ((-10, 30), (495, 1015), ("meter", "meter"))
    assert a.attrs == {"nodata": 9, "scale_factor": 0.1}


RUN = noise((3, 2, 4, 2, 6, 8))
"""By frame, position, slice and channel, as they are taken."""
SUMMARY = {"Frames": 3, "Slices": 4, "Channels": 2, "ChNames": ["DAPI", "GFP"], "Prefix": "run"}
SUMMARY |= {"z-step_um": 2.5, "Interval_ms": 200}


def taken(positions):
    places = np.ndindex(RUN.shape[:4])
    return {(c, z, t, p): RUN[t, p, z, c] for t, p, z, c in places if p in positions}


def test_micro_manager():
    plane = {"PixelSizeUm": 0.5, "XPositionUm": 10, "YPositionUm": -20, "ZPositionUm": 3}
    write_micro_manager("run_MMStack.ome.tif", taken([0]), SUMMARY, plane)
    assert_same(a := sw.open("run_MMStack.ome.tif"), tifffile.imread("run_MMStack.ome.tif"))
    assert (a.spacing, a.origin) == ((200, 1, 2.5, 0.5, 0.5), (0, 0, 3, -20, 10))
    assert (a.units, a.channel_names) == (("millisecond", None, UM, UM, UM), ("DAPI", "GFP"))
    write_micro_manager("run_MMStack.ome.tif", taken([0]), SUMMARY, {"PixelSizeUm": 0})
    assert sw.open("run_MMStack.ome.tif").spacing[-2:] == (1, 1)


def test_a_folder_with_one_micro_manager_file_is_a_stack_of_one():
    write_micro_manager("run_MMStack.ome.tif", taken([0]), SUMMARY)
    for source in (".", "*.tif"):
        assert_same(sw.open(source), tifffile.imread("run_MMStack.ome.tif")[None])


def test_micro_manager_s_positions_in_a_file_each():
    os.mkdir("run")
    for p in range(2):
        summary = SUMMARY | {"Positions": 2}
        write_micro_manager(f"run/run_MMStack_Pos{p}.ome.tif", taken([p]), summary)
    for source in ("run", "run/*.tif", "run/run_MMStack_Pos1.ome.tif"):
        assert_same(a := sw.open(source), RUN.transpose(0, 1, 3, 2, 4, 5))
        assert a.spatial_axes == (3, 4, 5)
    assert_same(sw.open("run/run_MMStack_Pos{position}.ome.tif"), RUN.transpose(1, 0, 3, 2, 4, 5))


@pytest.mark.parametrize(("count", "said"), [(19, "only the 2 whole steps"), (16, "2 of the 3")])
def test_a_micro_manager_run_that_was_stopped(count, said):
    write_micro_manager("run_MMStack.ome.tif", dict(list(taken([0]).items())[:count]), SUMMARY)
    with pytest.warns(UserWarning, match=said):
        a = sw.open("run_MMStack.ome.tif")
    assert_same(a.transpose([a.axes.index(name) for name in "tzcyx"]), RUN[:2, 0])


def test_a_micro_manager_run_with_a_hole_is_refused():
    planes = taken([0])
    del planes[0, 0, 0, 0], planes[1, 3, 2, 0]
    write_micro_manager("run_MMStack.ome.tif", planes, SUMMARY)
    with pytest.raises(OSError, match="lacks 2 of 24 planes"):
        sw.open("run_MMStack.ome.tif")


SCAN = {
    "hChannels.channelSave": "[1;3]",
    "hChannels.channelName": "{'green' 'blue' 'red'}",
    "hRoiManager.imagingFovUm": "[-8 -3;8 -3;8 3;-8 3]",
    "hRoiManager.scanFrameRate": 20,
    "hRoiManager.scanVolumeRate": 5,
    "hStackManager.stackZStepSize": 4,
}
PAGES = noise((24, 6, 8), "i2")


@pytest.mark.parametrize(
    ("slices", "frames", "is_fast", "axes", "shape", "steps"),
    [
        (1, 500, "false", "tc", (12, 2), (0.05, 1)),
        (4, 3, "false", "ztc", (4, 3, 2), (4, 0.05, 1)),
        (4, 1, "true", "tzc", (3, 4, 2), (0.2, 4, 1)),
    ],
)
def test_scanimage(slices, frames, is_fast, axes, shape, steps):
    stack = {"hStackManager.numSlices": slices, "hStackManager.framesPerSlice": frames}
    write_scanimage("a.tif", PAGES, SCAN | stack | {"hFastZ.enable": is_fast})
    assert_same(a := sw.open("a.tif"), PAGES.reshape(*shape, 6, 8))
    assert (a.axes, a.spacing) == ((*axes, "y", "x"), (*steps, 1, 2))
    assert a.channel_names == ("green", "red")


def test_scanimage_s_flyback_and_last_volume_are_said():
    stack = {"hStackManager.numSlices": 4, "hFastZ.numFramesPerVolume": 5, "hFastZ.enable": "true"}
    write_scanimage("a.tif", PAGES, SCAN | stack)
    with pytest.warns(UserWarning, match="flyback"), pytest.warns(UserWarning, match="2 whole"):
        assert_same(sw.open("a.tif"), PAGES[:20].reshape(2, 5, 2, 6, 8))


def write_volumes(mode, frames=2, stored=6, averaged=1):
    stack = {"actualNumSlices": 3, "framesPerSlice": frames, "stackMode": f"'{mode}'"}
    stack["numFramesPerVolumeWithFlyback"] = stored
    settings = {f"hStackManager.{name}": value for name, value in stack.items()}
    write_scanimage("a.tif", PAGES, SCAN | settings | {"hScan2D.logAverageFactor": averaged})
    return sw.open("a.tif")


@pytest.mark.parametrize("mode", ["slow", "fast"])
def test_scanimage_s_volumes_and_repeats_never_lie_along_z(mode):
    assert_same(a := write_volumes(mode), PAGES.reshape(2, 3, 2, 2, 6, 8))
    assert (a.axes, a.spatial_axes) == (("t", "z", "frame", "c", "y", "x"), (1, 4, 5))
    assert_same(write_volumes(mode, averaged=2), PAGES.reshape(4, 3, 2, 6, 8))


def test_scanimage_s_flyback_after_repeated_frames_is_left_out():
    with pytest.warns(UserWarning, match="flyback.*left out"):
        a = write_volumes("fast", frames=3, stored=12)
    assert_same(a, PAGES[:18].reshape(3, 3, 2, 6, 8))
    assert_same(write_volumes("fast", frames=100, stored=3), PAGES.reshape(4, 3, 2, 6, 8))


@pytest.mark.parametrize("settings", [("slow", "Inf"), ("fast", 2, 7, 2)])
def test_scanimage_s_slices_that_cannot_be_told_apart(settings):
    with pytest.warns(UserWarning, match="do not tell its slices apart"):
        assert_same(a := write_volumes(*settings), PAGES.reshape(12, 2, 6, 8))
    assert a.spatial_axes == (2, 3)


def test_old_scanimage():
    state = "state.acq.numberOfChannelsSave=2\nstate.acq.numberOfZSlices=1\nstate.acq.frameRate=4"
    with tifffile.TiffWriter("a.tif") as tiff:
        for page in PAGES:
            tiff.write(page, description=state, metadata=None, contiguous=False)
    assert_same(a := sw.open("a.tif"), PAGES.reshape(12, 2, 6, 8))
    assert (a.axes, a.spacing[0]) == (tuple("tcyx"), 0.25)


@pytest.mark.parametrize("letter", "RMPHEALV")
@pytest.mark.parametrize("name", ["a.tif", "a.ome.tif"])
def test_axes_that_are_not_space(letter, name):
    if name == "a.ome.tif" and letter in "MLV":
        letter = "Q"
    tifffile.imwrite(name, VOLUME, metadata={"axes": f"{letter}YX"})
    assert sw.open(name).spatial_axes == sw.open(name).save("b.tif").spatial_axes == (1, 2)


def test_a_user_s_own_letters_stay_space():
    tifffile.imwrite("a.tif", VOLUME, metadata={"axes": "DHW"})
    assert sw.open("a.tif").spatial_axes == (0, 1, 2)


def write_placed(unit, depths, **stated):
    planes = {"PositionX": [2.0] * 5, "PositionXUnit": [unit] * 5, "PositionZ": depths}
    tifffile.imwrite(
        "a.ome.tif",
        VOLUME,
        metadata={"axes": "ZYX", "PhysicalSizeX": 0.5, "Plane": planes, **stated},
    )
    return sw.open("a.ome.tif")


def test_ome_s_planes_give_the_origin_and_a_missing_step():
    a = write_placed("mm", [7, 9, 11, 13, 15])
    assert (a.spacing, a.origin, a.attrs) == ((2, 1, 0.5), (7, 0, 2000), {})


@pytest.mark.parametrize(
    ("depths", "stated", "problem"),
    [
        ([50, 48, 46, 44, 42], {}, "stage_position.*descend"),
        ([0, -2, -4, -6, -8], {}, "descend"),
        ([7, 9, 11, 13, 25], {}, "unevenly"),
        ([0, 5, 10, 15, 20], {"PhysicalSizeZ": 1}, "5 apart"),
    ],
)
def test_depths_that_z_does_not_show_are_said_once(depths, stated, problem):
    with pytest.warns(UserWarning, match=problem) as said:
        a = write_placed("mm", depths, **stated)
    assert (len(said), a.spacing[0]) == (1, 2 if "descend" in problem else 1)
    sw.open("a.ome.tif", spacing=(3, 1, 1)), a.save("b.ome.tif")
    assert ("PositionZ" in tifffile.tiffcomment("b.ome.tif")) == bool(a.origin[0])


def test_depths_that_agree_or_stand_still_are_not_said():
    assert write_placed("mm", [7] * 5, PhysicalSizeZ=3).spacing[0] == 3
    in_nm = {"PhysicalSizeZ": 2000, "PhysicalSizeZUnit": "nm"}
    assert write_placed("mm", [7, 9, 11.1, 13, 15], **in_nm).spacing[0] == 2000


def test_a_position_that_cannot_be_an_origin_is_an_attribute():
    with pytest.warns(UserWarning, match="stage_position.*give origin="):
        a = write_placed("reference frame", [15, 13, 11, 9, 7])
    assert (a.origin, a.attrs) == ((0, 0, 0), {"stage_position": {"z": 15, "x": 2}})
    assert a[1:].attrs == {}


def test_the_origin_is_written_where_bio_formats_looks():
    a = sw.asarray(VOLUME, axes="zyx", spacing=(2, 1, 0.5), units="nm").with_meta(origin=(1, 2, 3))
    assert a.save("a.ome.tif").origin == (1, 2, 3)
    planes = ome_types.from_tiff("a.ome.tif", validate=True).images[0].pixels.planes
    assert [(p.position_z, p.position_y, p.position_x) for p in planes] == [
        (1 + 2 * z, 2, 3) for z in range(5)
    ]
    assert planes[0].position_x_unit.value == "nm"
    moved = tifffile.tiffcomment("a.ome.tif").replace('PositionX="3.0"', 'PositionX="9"')
    tifffile.tiffcomment("a.ome.tif", moved)
    assert sw.open("a.ome.tif").origin == (1, 2, 9)


def test_wells_and_labels_survive_a_save():
    a = sw.asarray(noise((2, 3, 6, 8)), axes="well,field,y,x", spacing=0.5, kind="labels")
    saved = a.save("a.tif")
    assert (saved.axes, saved.spatial_axes, saved.kind) == (a.axes, (2, 3), "labels")
    assert sw.asarray(VOLUME, axes="zyx", spatial="yx").save("b.tif").spatial_axes == (1, 2)


def test_an_ome_tiff_that_was_copied_reads_its_own_planes():
    def write(name, values):
        tifffile.imwrite(name, values, ome=True, metadata={"axes": "ZYX", "PhysicalSizeZ": 2})
        xml = tifffile.tiffcomment(name).replace(" UUID=", " Old=")
        own = 'PlaneCount="5"><UUID FileName="old.ome.tif">urn:uuid:1</UUID></TiffData>'
        tifffile.tiffcomment(name, xml.replace('PlaneCount="5"/>', own).encode())

    write("old.ome.tif", VOLUME), write("new.ome.tif", VOLUME + 1)
    assert_same(a := sw.open("new.ome.tif"), VOLUME + 1)
    assert (a.axes, a.spacing[0]) == (tuple("zyx"), 2)


@pytest.mark.parametrize("compression", [None, "zlib"])
@pytest.mark.parametrize("shape", [(4, 6, 8), (3, 2, 6, 8), (2, 6, 8, 3)])
def test_frames_that_were_appended(shape, compression):
    values = noise(shape, "u1")
    for frame in values:
        tifffile.imwrite("a.tif", frame, append=True, compression=compression)
    assert_same(sw.open("a.tif"), values)
    assert_same(sw.open("a.tif", 1), values[1])


@pytest.mark.parametrize("orientation", range(2, 9))
def test_an_orientation_s_remedy_makes_it_upright(orientation):
    from PIL import Image, ImageOps

    tifffile.imwrite("a.tif", PLANE, extratags=[(274, "H", 1, orientation)], metadata=None)
    with pytest.warns(UserWarning, match=f"orientation {orientation}") as said:
        assert_same(a := sw.open("a.tif"), PLANE)
    remedy = str(said[0].message).partition("upright, ")[2]
    flipped = remedy.partition("swap")[0].partition("(")[0].replace(",", " ").split()
    a = np.flip(a, [i for i, name in enumerate("yx") if name in flipped])
    picture = Image.fromarray(PLANE)
    picture.getexif()[274] = orientation
    assert_same(a.T if "swap " in remedy else a, np.asarray(ImageOps.exif_transpose(picture)))


@pytest.mark.parametrize(
    ("settings", "said", "attribute"),
    [
        ({"photometric": "miniswhite"}, "low values are white", "photometric_interpretation"),
        ({"imagej": True, "metadata": {"cf": 0, "c0": -5, "c1": 2}}, r"2 \+ -5", "calibration"),
        ({"imagej": True, "metadata": {"cf": 4, "c0": 1, "c1": 2}}, "function", "calibration"),
    ],
)
def test_a_meaning_of_the_values_is_said(settings, said, attribute):
    tifffile.imwrite("a.tif", PLANE, **settings)
    with pytest.warns(UserWarning, match=said):
        assert_same(a := sw.open("a.tif"), PLANE)
    assert list(a.attrs) == [attribute]


@pytest.mark.parametrize("kind", [None, "labels"])
def test_a_palette_is_an_attribute(kind):
    colours, classes = noise((3, 256)), noise((6, 8), "u1")
    tifffile.imwrite("a.tif", classes, colormap=colours)
    assert_same(a := sw.open("a.tif", kind=kind), classes)
    assert a.attrs["palette"] == colours.T.tolist()


def test_ndtiff():
    os.mkdir("run")
    summary = json.dumps({"PixelSize_um": 0.5}).encode().ljust(40)
    planes = {(0, z, 0, 0): plane for z, plane in enumerate(VOLUME)}
    write_micro_manager(path := Path("run/a_NDTiffStack.tif"), planes, {"Pad": " " * 80})
    data = bytearray(path.read_bytes())
    data[8:68] = struct.pack("<5I", 483729, 3, 0, 2355492, 40) + summary
    path.write_bytes(data)
    with tifffile.TiffFile(path) as tiff, open("run/NDTiff.index", "wb") as index:
        for number, page in enumerate(tiff.pages):
            for text in (json.dumps({"position": number}), path.name):
                index.write(struct.pack("<I", len(text)) + text.encode())
            index.write(struct.pack("<8I", page.dataoffsets[0], 8, 6, 1, 0, 0, 0, 0))
    assert_same(sw.open("run"), VOLUME[None])
    assert_same(a := sw.open(path), VOLUME)
    assert (a.spatial_axes, a.spacing) == ((1, 2), (1, 0.5, 0.5))
