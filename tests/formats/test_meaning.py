"""Place, kind, ids and attributes stay true in real work, and SciPy's spelling is understood."""

import dask.array
import numpy as np
import pandas as pd
import pytest
import tifffile
from scipy import ndimage
from support import assert_same, noise

import slabwise as sw

VALUES = noise((4, 6, 8))
AFFINE = np.array([[0, 0, -0.5, 10], [0, 0.5, 0, -20], [2, 0, 0, 5], [0, 0, 0, 1]])
LARGE = 2**53 + 1


def volume(**more):
    meta = {"axes": "zyx", "spacing": (2, 0.5, 0.5), "origin": (5, 6, 7), "units": "mm"}
    return sw.asarray(VALUES, **meta, **more)


def place(a):
    return a.axes, a.spacing, a.origin, a.units, None if a.affine is None else a.affine.tolist()


@pytest.mark.parametrize("foreign", [np.asarray, np.ndarray.tolist, dask.array.from_array])
def test_a_plain_operand_erases_neither_place_nor_kind(foreign):
    labels = volume(kind="labels").with_meta(affine=AFFINE)
    plain, mask = foreign(np.ones_like(VALUES)), foreign(VALUES > 9)
    results = [np.where(mask, labels, plain), np.where(labels > 9, plain, labels), labels * mask]
    results += [labels + plain, np.concatenate([labels, plain])[:4]]
    results += [np.concatenate([plain, plain, labels], "y")[:, 12:]]
    for result in results:
        assert (place(result), result.kind) == (place(labels), "labels")
    assert place(np.stack([plain, labels])[1]) == place(labels)


def test_plain_values_make_no_labels_of_their_own():
    labels, image = volume(kind="labels"), volume()
    assert np.where(labels, VALUES, 0).kind == np.where(labels, image, 0).kind == "image"
    assert np.where(image, labels, 0).kind == "labels"
    assert np.concatenate([labels, VALUES / 2]).kind == (labels * (VALUES / 2)).kind == "image"


def test_like_gives_place_and_kind():
    labels = volume(kind="labels", spatial="yx").with_meta(affine=AFFINE, attrs={"a": 1})
    same = sw.asarray(VALUES, like=labels)
    assert (place(same), same.kind, same.attrs) == (place(labels), "labels", {})
    assert same.spatial_axes == (1, 2)
    assert sw.asarray(VALUES / 2, like=labels).kind == "image"
    assert sw.asarray(VALUES, like=labels, kind="image", origin=0).origin == (5, 0, 0)


def test_like_covers_the_same_extent():
    scan = volume().with_meta(affine=AFFINE)
    expected = sw.zoom(scan, shape=(2, 18, 4), grid_mode=True, mode="nearest")
    assert place(sw.asarray(np.zeros((2, 18, 4)), like=scan)) == place(expected)


def test_like_doubts_a_result_that_looks_transposed():
    with pytest.warns(UserWarning, match="transposed"):
        sw.asarray(VALUES.T, like=volume())
    assert place(sw.asarray(VALUES.T, axes="xyz", like=volume())) == place(volume().T)


def test_like_finds_the_axes_of_a_result_with_fewer_or_more():
    movie = sw.asarray(np.zeros((5, 2, 6, 8)), axes="tcyx", spacing=(30, 1, 2, 3))
    movie = movie.with_meta(channel_names=["a", "b"])

    def found(shape, **more):
        result = sw.asarray(np.zeros(shape), like=movie, **more)
        return "".join(result.axes), result.spacing, result.channel_names

    assert found((5, 2, 6, 8)) == ("tcyx", (30, 1, 2, 3), ("a", "b"))
    assert found((5, 3, 3, 8)) == ("tcyx", (30, 1, 4, 3), None)
    assert found((5, 6, 8)) == ("tyx", (30, 2, 3), None)
    assert found((6, 8)) == ("yx", (2, 3), None)
    assert found((8, 6, 2), axes="xyc") == ("xyc", (3, 2, 1), ("a", "b"))
    assert sw.asarray(np.zeros((3, 4, 6, 8)), axes="czyx", like=volume()).origin == (0, 5, 6, 7)
    with pytest.raises(ValueError, match="axes="):
        found((8,))


def test_a_mask_without_a_place_is_not_put_in_a_corner():
    slide = sw.asarray(np.zeros((16, 32)), axes="yx", spacing=0.5, origin=100, units="um")
    mask = noise((4, 8), bool)
    with pytest.warns(UserWarning, match=r"no spacing.*extent.*like="):
        large = sw.resample(mask, like=slide)
    assert_same(large, mask.repeat(4, 0).repeat(4, 1))
    assert_same(sw.resample(large.compute(), like=slide), large.compute())
    assert_same(sw.resample(sw.asarray(mask, like=slide), like=slide), large.compute())
    with pytest.warns(UserWarning, match="`like` has no spacing"):
        assert_same(sw.resample(large, like=mask), mask)
    with pytest.warns(UserWarning, match="of size 1"):
        sw.resample(mask, like=np.zeros((16, 32)))


def test_an_affine_sets_the_spacing_that_it_implies():
    plain = sw.asarray(VALUES)
    assert plain.with_meta(affine=AFFINE).spacing == (2, 0.5, 0.5)
    assert plain.with_meta(affine=AFFINE, units="um").spacing == (2000, 500, 500)
    assert plain.with_meta(affine=AFFINE, spacing=3).spacing == (3, 3, 3)
    assert volume()[::-1].with_meta(affine=AFFINE).spacing == (-2, 0.5, 0.5)
    assert sw.resample(plain.with_meta(affine=AFFINE), spacing=0.5).shape == (16, 6, 8)


def test_a_sheared_voxel_has_the_volume_of_its_affine():
    sheared = AFFINE + np.outer([0, 1, 0, 0], [1, 0, 0, 0])
    ones = np.ones(VALUES.shape, int)
    scan = sw.asarray(ones).with_meta(affine=sheared)
    for table in sw.measure(scan, physical=True), sw.measure(ones, scan, physical=True):
        assert table["area"][0] == pytest.approx(ones.size * abs(np.linalg.det(sheared)))


def test_attributes_of_the_values_end_when_those_change():
    packed = volume().with_meta(attrs={"scale_factor": 0.1, "units": "K", "note": "a"})
    same = [
        packed[1:],
        packed.T,
        packed.astype("f4"),
        np.pad(packed, 1),
        sw.zoom(packed, 2, order=0),
    ]
    same += [np.concatenate([packed, packed]), packed.persist()]
    assert [a.attrs for a in same] == [packed.attrs] * len(same)
    other = packed.with_meta(attrs={"scale_factor": 0.2})
    changed = [packed * 0.1, packed > 3, packed.astype("u1"), packed.sum(0), np.ones_like(packed)]
    changed += [sw.zoom(packed, 2), sw.gaussian_filter(packed, 1), sw.window(packed, 0, 9)]
    changed += [sw.resample(packed, spacing=1), np.concatenate([packed, other])]
    assert [a.attrs for a in changed] == [{"note": "a"}] * len(changed)


def test_attributes_of_the_grid_end_when_that_changes():
    a = volume().with_meta(attrs={"voxel_size": [2, 0.5, 0.5], "offset": [5, 6, 7]})
    assert (a + 1).attrs == sw.median_filter(a, 3).attrs == a[:2].attrs == a.attrs
    for moved in a[1:], np.pad(a, 1), a.with_meta(origin=0), np.concatenate([VALUES, a]):
        assert list(moved.attrs) == ["voxel_size"]
    regridded = [a[::2], a.T, a[0], a.max("z"), a[VALUES > 9], sw.zoom(a, 2)]
    regridded += [sw.resample(a, like=a[::2]), sw.asarray(a, like=a[::2]), volume()[1:] + a[:-1]]
    assert [b.attrs for b in regridded] == [{}] * len(regridded)
    assert list(a.with_meta(spacing=1).attrs) == ["offset"]


@pytest.mark.parametrize("dtype", ["int64", "uint64"])
@pytest.mark.filterwarnings("ignore:.*the identity as its affine")
def test_large_ids_stay_exact(dtype):
    small = noise((6, 8), "u1") % 4
    ids = np.array([0, LARGE - 1, LARGE, np.iinfo(dtype).max - 1], dtype)
    labels = sw.asarray(ids[small], kind="labels").with_meta(affine=np.eye(4))
    turned = labels.with_meta(
        affine=[[0.8, 0.6, 0, 0], [-0.6, 0.8, 0, 2], [0, 0, 1, 0], np.eye(4)[3]]
    )
    for work in (
        lambda a: sw.zoom(a, 1.5),
        lambda a: sw.resample(a, like=turned),
        lambda a: sw.median_filter(a, 3),
        lambda a: sw.median_filter(a, 3, mode="constant"),
        lambda a: sw.grey_dilation(a, 3),
        lambda a: sw.minimum_filter(a, footprint=np.eye(3)),
    ):
        assert_same(work(labels), ids[work(sw.asarray(small, like=labels)).compute()])
    assert sw.measure(labels)["label"].tolist() == ids[1:].tolist()
    for wanted in (
        [LARGE, 2**63 + 5, -1],
        {LARGE},
        np.array([LARGE]),
        pd.Series([LARGE], dtype="UInt64"),
    ):
        for more in {}, {"min_size": 1}:
            assert_same(sw.keep_labels(labels, wanted, **more), ids[np.where(small == 2, 2, 0)])
    assert_same(np.isin(labels, [LARGE, 2**63 + 5]), small == 2)
    with pytest.raises(ValueError, match="not exact in float64"):
        sw.keep_labels(labels, [float(LARGE)])


@pytest.mark.parametrize("name", ["maximum_filter", "minimum_filter", "median_filter"])
@pytest.mark.parametrize("element", [{"size": 3}, {"footprint": np.eye(3, dtype=bool)}])
def test_a_large_id_as_the_border_stays_exact(name, element):
    ids, small = LARGE + np.arange(-2, 3), noise((6, 7), "uint8") % 5
    result = getattr(sw, name)(ids[small], mode="constant", cval=LARGE, **element)
    assert_same(result, ids[getattr(ndimage, name)(small, mode="constant", cval=2, **element)])


def test_a_plain_seed_grows_in_the_frames_of_its_mask():
    mask = sw.asarray(np.ones((2, 5, 5), bool), axes="tyx", spacing=(1, 0.5, 0.5))
    seed = np.zeros(mask.shape, bool)
    seed[0, 2, 2] = True
    grown = sw.binary_dilation(seed, mask=mask)
    assert (grown.axes, grown.spacing) == (mask.axes, mask.spacing)
    assert_same(grown, np.stack([ndimage.binary_dilation(frame) for frame in seed]))


def test_calls_in_scipy_s_spelling():
    zoomed = ndimage.zoom(VALUES, 2, np.float64, 1, "nearest")
    np.testing.assert_allclose(sw.zoom(VALUES, 2, np.float64, 1, "nearest"), zoomed)
    np.testing.assert_allclose(
        sw.zoom(input=VALUES, zoom=2, output=float, order=1), zoomed, atol=1e-6
    )
    mask = VALUES > 40_000
    for rank in 1, 2, 3:
        structure = ndimage.generate_binary_structure(3, rank)
        expected = ndimage.label(mask, structure)[0]
        assert_same(sw.label(input=mask, structure=structure, output=np.int32), expected)
    structure[0] = structure[2] = False
    assert_same(sw.label(mask, structure=structure), ndimage.label(mask, structure)[0])
    assert sw.threshold_otsu(image=VALUES) == sw.threshold_otsu(VALUES)


@pytest.mark.parametrize(
    ("call", "advice"),
    [
        (lambda a: sw.zoom(a, 2, output=np.empty(3)), "use the result"),
        (lambda a: sw.zoom(a, 2, chunks=8), r"save\(path, chunks="),
        (lambda a: sw.zoom(a, 2, anti_aliasing=True), "antialias="),
        (lambda a: sw.label(a, output="u2"), "astype"),
        (lambda a: sw.label(a, np.ones((3, 3, 3))), "structure="),
        (lambda a: sw.label(a, structure=np.arange(27).reshape(3, 3, 3) % 5), "faces, edges"),
        (lambda a: sw.label(a, return_num=True), "count"),
        (lambda a: sw.resample(a, spacing=1, output="f4"), "astype"),
        (lambda a: sw.median_filter(a, 3, order=1), "it takes size=, footprint="),
        (lambda a: sw.median_filter(a, kernel_size=3), "use size="),
        (lambda a: sw.binary_erosion(a, footprint=np.ones(3)), "use structure="),
        (lambda a: sw.measure(input=a, labels=a), "use image="),
        (lambda a: sw.zoom(a, scale=2), "use zoom="),
        (lambda a: sw.gaussian_filter(a, 1, channel_axis=0), "'c'"),
        (lambda a: sw.gaussian_laplace(a, 1, order=1), "truncate="),
        (lambda a: sw.gaussian_gradient_magnitude(a, 1, chunks=4), "chunks are chosen"),
        (lambda a: sw.open("a.zarr", mode="r"), "only read"),
        (lambda a: sw.open("a.zarr", chunks="auto"), "chunks are chosen"),
        (lambda a: sw.asarray(a, chunks=4), "chunks are chosen"),
        (lambda a: a.save("a.zarr", mode="w"), "overwrite=True"),
        (lambda a: a.compute(scheduler="threads"), "sw.options"),
    ],
)
def test_what_is_spelt_otherwise_here_says_how(call, advice):
    with pytest.raises((TypeError, ValueError), match=advice):
        call(volume())


def test_labels_are_not_taken_for_scipy_s_pair():
    with pytest.raises(ValueError, match=r"labels\.count"):
        _labels, _count = sw.label(VALUES)
    with pytest.warns(UserWarning, match=r"labels\.count"):
        first, second = sw.label(VALUES[:2])
    assert_same(np.stack([first, second]), np.stack(list(sw.label(VALUES[:2]))))


@pytest.mark.parametrize("order", [0, 1])
@pytest.mark.parametrize("mode", ["reflect", "constant", "wrap"])
def test_a_kernel_far_wider_than_the_image_gives_scipy_s_bits(order, mode):
    values = noise((5, 3, 7), "f8")
    expected = ndimage.gaussian_filter(values, 400, order, mode=mode)
    assert_same(sw.gaussian_filter(values, 400, order, mode=mode), expected)


def test_an_affine_sets_the_origin_that_a_file_would_give():
    placed = volume().with_meta(affine=AFFINE)
    np.testing.assert_allclose(placed.origin, placed.save("a.nii").origin[::-1], rtol=1e-6)
    assert placed.with_meta(affine=np.eye(4)).origin == (0, 0, 0)
    assert placed.with_meta(affine=np.eye(4), origin=1).origin == (1, 1, 1)


def test_an_offset_attribute_ends_when_values_are_put_in_front():
    a = sw.asarray(VALUES).with_meta(attrs={"offset": [40, 0, 0]})
    assert np.concatenate([a, VALUES]).attrs == a.attrs
    assert not np.concatenate([VALUES, a]).attrs


def field_on_the_stage(path, z, y, x):
    planes = {"PositionZ": z + 2.0 * np.arange(4), "PositionY": [y] * 4, "PositionX": [x] * 4}
    planes = {name: list(map(float, values)) for name, values in planes.items()}
    planes |= {f"{name}Unit": ["µm"] * 4 for name in planes}
    sizes = {"PhysicalSizeX": 0.5, "PhysicalSizeY": 0.5, "PhysicalSizeZ": 2.0}
    metadata = {"axes": "ZYX", **sizes, "Plane": planes}
    tifffile.imwrite(path, noise((4, 16, 16)), metadata=metadata, photometric="minisblack")
    return sw.open(path)


def test_a_mask_without_the_stage_position_lies_on_its_image():
    image = field_on_the_stage("a.ome.tif", 50, 2000, 1000)
    mask = sw.asarray(noise((4, 8, 8), bool), axes="zyx", spacing=(2, 1, 1), units="um")
    plain = image.with_meta(origin=0)
    with pytest.warns(UserWarning, match="same field"):
        fine, coarse = sw.resample(mask, like=image), sw.resample(image, like=mask)
    assert_same(fine, sw.resample(mask, like=plain).compute())
    assert_same(coarse, sw.resample(plain, like=mask).compute())
    assert fine.origin == image.origin == (50, 2000, 1000)
    for other in image[:, 4:], image.save("a.zarr"):
        with pytest.warns(UserWarning, match="placed by their origins"):
            sw.resample(mask, like=other)


def test_tiles_that_overlap_go_by_their_origins_even_if_one_is_zero():
    left, right = field_on_the_stage("a.ome.tif", 0, 0, 0), field_on_the_stage("b.ome.tif", 0, 0, 6)
    with pytest.warns(UserWarning, match="placed by their origins"):
        assert_same(sw.resample(right, like=left)[..., 12:], right[..., :4].compute())


def test_a_spacing_in_another_unit_does_not_move_the_origin():
    assert volume().with_meta(spacing=(2000, 500, 500), units="um").origin == (5000, 6000, 7000)
    assert volume().with_meta(units="um").origin == (5, 6, 7)
