"""What HDF5, Zarr, N5 and PNG files state beside their values is applied or named."""

import json
import struct
from pathlib import Path

import h5py
import numpy as np
import pytest
import zarr
from PIL import Image
from support import assert_same, noise

import slabwise as sw

VOLUME = noise((4, 6, 8))


def write_hdf5(attrs, values=VOLUME, name="a.h5"):
    with h5py.File(name, "w") as file:
        file.create_dataset("raw", data=values).attrs.update(attrs)
    return name


def write_zarr(attrs):
    zarr.open_group("a.zarr", mode="w").create_array("raw", data=VOLUME, attributes=attrs)
    return "a.zarr"


def write_n5(group, **levels):
    layout = {"dimensions": [8, 6, 4], "blockSize": [8, 6, 4], "dataType": "uint8"}
    for name, attrs in {"": group, **{key: layout | own for key, own in levels.items()}}.items():
        Path("a.n5", name).mkdir(parents=True, exist_ok=True)
        Path("a.n5", name, "attributes.json").write_text(json.dumps(attrs))
    return "a.n5"


WRITERS = [write_hdf5, write_zarr, lambda attrs: write_n5({}, raw=attrs)]


@pytest.mark.parametrize("write", WRITERS)
@pytest.mark.parametrize(("name", "remedy"), [("voxel_size", "spacing"), ("translation", "origin")])
def test_an_attribute_of_the_grid_is_named_until_the_user_gives_that(write, name, remedy):
    path = write({name: [40, 4, 4]})
    for opening in (lambda: sw.open(path), lambda: sw.open_group(path)["raw"]):
        with pytest.warns(UserWarning, match=rf"{name}=\[40, 4, 4\].*give {remedy}=") as said:
            a = opening()
        assert (len(said), a.spacing, a.origin) == (1, (1, 1, 1), (0, 0, 0))
    assert a.save("copy.zarr").attrs == {name: [40, 4, 4]}
    for change in ({remedy: 1}, {remedy: 0.5}, {"affine": np.eye(4)}):
        assert a.with_meta(**change).attrs == {}
    assert sw.open(path, **{remedy: (40, 4, 4)}).attrs == {}


@pytest.mark.parametrize(
    "attrs",
    [
        {"voxel_size": "40,4,4"},
        {"pixelSize": "0.3 um"},
        {"spacing_um": [1, 2, 2]},
        {"PhysicalSizeX": 0.2},
        {"um_per_px": 0.5},
    ],
)
def test_other_spellings_of_a_voxel_size_are_named_and_go_stale(attrs):
    with pytest.warns(UserWarning, match="give spacing="):
        a = sw.open(write_zarr(attrs))
    assert (a[1:].attrs, a[:, 2::2].attrs) == (attrs, {})


@pytest.mark.parametrize("group", ["/", "scan"])
def test_a_voxel_size_above_an_hdf5_dataset_is_named(group):
    with h5py.File("a.h5", "w") as file:
        file["scan/raw"] = VOLUME
        file["/"].attrs["element_size_um"] = file[group].attrs["element_size_um"] = [2, 1, 1]
    with pytest.warns(UserWarning, match="element_size_um=.*give spacing=") as said:
        sw.open("a.h5")
    assert (len(said), sw.open("a.h5", spacing=2).spacing) == (1, (2, 2, 2))


@pytest.mark.parametrize(
    "attrs",
    [{"resolution": [1, 1, 1], "offset": [0, 0, 0]}, {"origin": "Oslo"}, {"transform": ["log"]}],
)
def test_attributes_that_place_nothing_are_not_named(attrs):
    assert sw.open(write_zarr(attrs)).attrs == attrs


@pytest.mark.parametrize("write", WRITERS)
def test_packed_values_are_said(write):
    with pytest.warns(UserWarning, match=r"a \* 0.5 \+ 3"):
        a = sw.open(write({"scale_factor": [0.5], "add_offset": 3}))
    assert (a * 0.5 + 3).attrs == {}


def test_the_files_of_a_stack_say_it_once():
    for number in range(40):
        write_hdf5({"resolution": [40, 4, 4]}, name=f"{number}.h5")
    with pytest.warns(UserWarning, match="resolution") as said:
        sw.open("*.h5").compute()
    assert len(said) == 1
    assert_same(sw.open("*.h5", spacing=2), np.stack([VOLUME] * 40))


def test_ilastik_s_steps():
    tags = [{"key": key, "resolution": step} for key, step in zip("zyx", (0, 2.5, 3))]
    a = sw.open(write_hdf5({"axistags": json.dumps({"axes": tags})}))
    assert (a.axes, a.spacing) == (tuple("zyx"), (1, 2.5, 3))


@pytest.mark.parametrize("dtype", ["c8", "c16"])
@pytest.mark.parametrize("layout", [{}, {"chunks": (2, 3, 4), "compression": "gzip"}])
def test_matlab_s_complex_numbers(dtype, layout):
    values = (VOLUME + 1j * VOLUME[::-1]).astype(dtype)
    fields = values.view([(name, values.real.dtype) for name in ("real", "imag")])
    with h5py.File("a.h5", "w") as file:
        file.create_dataset("v", data=fields, **layout).attrs["MATLAB_class"] = "double"
        file["plain"] = fields
    assert_same(sw.open("a.h5", "v")[:, 1:, 2:5], values[:, 1:, 2:5])
    assert sw.open("a.h5", "plain").dtype == fields.dtype


@pytest.mark.parametrize("name", ["scales", "downsamplingFactors"])
def test_n5_factors_that_the_group_lists(name):
    path = write_n5({"resolution": [4, 4, 40], name: [[1, 1, 1], [2, 2, 1]]}, s0={}, s1={}, s2={})
    assert sw.open(path).spacing == (40, 4, 4)
    level = sw.open(path, level=1)
    assert (level.spacing, level.origin) == ((40, 8, 8), (0, 2, 2))
    with pytest.warns(UserWarning, match="without downsamplingFactors"):
        assert sw.open(path, level=2).spacing == (1, 1, 1)


def test_an_n5_resolution_that_does_not_fit_is_named():
    with pytest.warns(UserWarning, match=r"resolution=\[4, 4\]"):
        sw.open(write_n5({}, raw={"resolution": [4, 4]}))


@pytest.mark.parametrize(("kind", "spatial"), [("lifetime", (1, 2)), ("space", (0, 1, 2))])
def test_the_type_of_an_ome_zarr_axis_says_whether_it_is_space(kind, spatial):
    axes = [{"name": "h", "type": kind}, *({"name": name, "type": "space"} for name in "yx")]
    image = {"multiscales": [{"axes": axes, "datasets": [{"path": "0"}]}], "image-label": {}}
    zarr.open_group("a.zarr", attributes={"ome": image}).create_array("0", data=VOLUME)
    a = sw.open("a.zarr")
    assert (a.spatial_axes, a.kind) == (spatial, "labels")
    assert sw.zoom(a, 2).save("b.zarr").spatial_axes == spatial


CLASSES = noise((3, 6, 8), "u1") % 4
COLOURS = noise((4, 3), "u1")


@pytest.mark.parametrize("settings", [{}, {"bits": 2}, {"transparency": 0}])
def test_labels_are_the_indices_of_a_png_with_a_palette(settings):
    Path("masks").mkdir()
    for z, plane in enumerate(CLASSES):
        picture = Image.fromarray(plane)
        picture.putpalette(COLOURS.tobytes())
        picture.save(f"masks/{z}.png", **settings)
    assert_same(sw.open("masks/0.png")[..., :3], COLOURS[CLASSES[0]])
    assert_same(a := sw.open("masks/0.png", kind="labels"), CLASSES[0])
    assert a.attrs["palette"] == COLOURS.tolist()
    for source in ("masks", "masks/*", "masks/{z}.png", sorted(Path("masks").iterdir())):
        assert_same(sw.open(source, kind="labels"), CLASSES)
    subject = {"image": "masks/1.png", "seg": "masks/1.png"}
    patch = sw.Patches([subject], (6, 8), labels=["seg"])[0]
    np.testing.assert_array_equal(patch["seg"], CLASSES[1:2])
    assert patch["image"].shape[0] >= 3
    Path("cut.png").write_bytes(Path("masks/0.png").read_bytes()[:-30])
    with pytest.raises(OSError, match=r"cut\.png is damaged"):
        sw.open("cut.png", kind="labels").compute()


@pytest.mark.parametrize(
    ("dots", "spacing"), [((50_800, 25_400), (1, 0.5)), ((72, 72), (1, 1)), ((220, 220), (1, 1))]
)
def test_a_png_s_pixel_size(dots, spacing):
    Image.fromarray(CLASSES[0]).save("a.png", dpi=dots)
    assert sw.open("a.png").spacing == spacing


def test_what_a_png_states_and_is_not_applied():
    first, *others = map(Image.fromarray, CLASSES)
    first.save("a.png", save_all=True, append_images=others)
    with pytest.warns(UserWarning, match="3 frames"):
        assert_same(sw.open("a.png"), CLASSES[0])
    first.save("a.png", exif=b"MM\0*" + struct.pack(">IHHHIHHI", 8, 1, 274, 3, 1, 6, 0, 0))
    with pytest.warns(UserWarning, match="orientation 6"):
        assert_same(sw.open("a.png"), CLASSES[0])
    for broken in (b"MM\0*\0\0\0\x08\0\5", b"nonsense", b"MM"):
        first.save("a.png", exif=broken)
        assert_same(sw.open("a.png"), CLASSES[0])
