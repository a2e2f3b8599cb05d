"""Resampling agrees with SciPy and ITK, and reorienting with nibabel."""

import itertools

import nibabel
import numpy as np
import pytest
import SimpleITK
from scipy import ndimage
from scipy.spatial.transform import Rotation
from support import Chunked, Untouchable, assert_close, assert_same, noise

import slabwise as sw
from slabwise.geometry.interpolation.sampling import MODES

VALUES = noise((14, 17, 20), "f8")


def affine(angles=(0, 0, 0), steps=(1, 1, 1), corner=(0, 0, 0)):
    turn = Rotation.from_euler("xyz", angles, degrees=True).as_matrix()
    return nibabel.affines.from_matvec(turn * steps, corner)


def grid(shape, matrix):
    return sw.asarray(Untouchable(shape)).with_meta(affine=matrix)


SOURCE = affine((10, 0, 5), (2, 1.5, 1), (1, 2, 3))
TARGETS = {
    "oblique": affine((25, -30, 12), (1.1, 1.3, 1.7), (-3.3, 4.1, -6.2)),
    "parallel": SOURCE @ affine((0, 0, 0), (0.71, 2.33, 1), (-4.213, -3.117, 2)),
    "turned": SOURCE @ affine((90, 0, 180), (0.83, 1.21, 0.9), (17.313, -2.217, -1.113)),
}


@pytest.mark.parametrize("order", range(6))
@pytest.mark.parametrize("mode", [mode for mode in MODES if mode != "wrap"])
@pytest.mark.parametrize("target", TARGETS)
def test_any_grid_equals_scipy(order, mode, target, small_regions):
    matrix, shape = TARGETS[target], (22, 12, 19)
    a = sw.asarray(Chunked(VALUES, (5, 6, 7))).with_meta(affine=SOURCE)
    options = {"order": order, "mode": mode, "cval": 7.5}
    result = sw.resample(a, like=grid(shape, matrix), **options)
    voxels = np.linalg.solve(SOURCE, matrix)
    expected = ndimage.affine_transform(VALUES, voxels, output_shape=shape, **options)
    # Twelve voxels outside, SciPy's padding ends, and what is left of its spline is cut off.
    slack = 1e5 if order > 1 and mode in ("nearest", "grid-constant") else 1
    assert_close(whole := result.compute(), expected, slack * np.ptp(VALUES))
    assert_same(result.affine, matrix)
    with sw.options(memory="2MB", workers=3):
        assert_same(result[3:, ::-3, [9, 2, 18]], whole[3:, ::-3, [9, 2, 18]])


@pytest.mark.parametrize("dtype", ["?", "u1", "i2", "i8", "f2", "f4", "c8"])
def test_oblique_dtypes(dtype):
    values = noise(VALUES.shape, dtype)
    a, like = sw.asarray(values).with_meta(affine=SOURCE), grid((9, 9, 9), TARGETS["oblique"])
    voxels = np.linalg.solve(SOURCE, like.affine)
    numbers = np.arange(values.size).reshape(values.shape)
    picked = ndimage.affine_transform(numbers, voxels, 0, like.shape, order=0, mode="nearest")
    assert_same(sw.resample(a, like=like, order=0), values.ravel()[picked])
    if dtype in ("u1", "i2", "f4"):
        expected = ndimage.affine_transform(values, voxels, 0, like.shape, float, 1, "nearest")
        assert_close(sw.resample(a, like=like), expected, np.ptp(expected))


def test_a_spacing_is_exact_and_agrees_with_itk():
    image = SimpleITK.GetImageFromArray(VALUES)
    image.SetSpacing((0.7, 0.9, 2.5)), image.SetOrigin((4, 5, 6))
    SimpleITK.WriteImage(image, "a.mha")
    result = sw.resample(a := sw.open("a.mha"), spacing=1.1)
    assert (result.spacing, result.shape) == ((1.1,) * 3, (32, 14, 13))
    centres = [x.affine @ (*(np.subtract(x.shape, 1) / 2), 1) for x in (a, result)]
    np.testing.assert_allclose(*centres)
    result.save("b.nii")
    theirs = SimpleITK.Resample(
        image, SimpleITK.ReadImage("b.nii"), useNearestNeighborExtrapolator=True
    )
    np.testing.assert_allclose(result.compute(), SimpleITK.GetArrayFromImage(theirs), atol=1e-3)


def test_the_same_grid_and_a_crop_of_it_are_exact():
    a = sw.asarray(values := noise((14, 17, 20), "i8")).with_meta(affine=TARGETS["oblique"])
    stored = a.with_meta(affine=a.affine.astype("f4"))
    assert_same(sw.resample(a, like=stored, order=3), values)
    assert_same(sw.resample(a, like=a[2:9, ::-2, 5].T), values[2:9, ::-2, 5].T)


def test_frames_stay_and_a_plane_can_be_cut_obliquely():
    movie = sw.asarray(np.stack([VALUES, -VALUES], -1), axes="xyzt").with_meta(affine=SOURCE)
    like = grid((5, 6, 7), TARGETS["oblique"]).with_meta(axes="zyx")
    result, one = sw.resample(movie, like=like), sw.resample(movie[..., 0], like=like).compute()
    assert result.axes == tuple("zyxt")
    assert_same(result, np.stack([one, -one], -1))
    np.testing.assert_allclose(
        sw.resample(movie, like=like[2]).compute()[..., 0], one[2], atol=1e-9
    )


def test_without_affines_axes_go_by_name_and_units_are_converted():
    a = sw.asarray(
        np.add.outer(np.arange(9.0), 100 * np.arange(9)), axes="yx", spacing=2, units="µm"
    )
    like = sw.asarray(np.zeros((3, 2)), axes="xy", spacing=(1000, 500), units="nm")
    result = sw.resample(a, like=like.with_meta(origin=(2000, 0)))
    assert_same(result, np.add.outer([100, 150, 200], [0, 0.25]))
    assert (result.axes, result.units) == (("x", "y"), ("nm", "nm"))


def test_bad_arguments():
    a = sw.asarray(VALUES)
    for arguments, message in [
        ({}, "exactly one of"),
        ({"spacing": 0}, "positive"),
        ({"like": grid((2, 2, 2), SOURCE)}, "only `like` has an affine"),
        ({"like": np.zeros((2, 2))}, "3 spatial axes, and `like` has 2"),
    ]:
        with pytest.raises(ValueError, match=message):
            sw.resample(a, **arguments)
    with pytest.raises(ValueError, match="and an affine"):
        sw.reorient(a)
    with pytest.raises(ValueError, match="one each of"):
        sw.reorient(a.with_meta(affine=SOURCE), "RLS")


@pytest.mark.parametrize("angles", list(itertools.product((10, 100), (-170, 80), (5, -85))))
@pytest.mark.parametrize("to", ["RAS", "LPS", "PIR"])
def test_reorienting_is_nibabel_s_and_survives_saving(angles, to):
    image = nibabel.Nifti1Image(VALUES, affine(angles, (1, 2, 3), (4, 5, 6)))
    image.to_filename("a.nii")
    turns = nibabel.orientations
    theirs = image.as_reoriented(
        turns.ornt_transform(turns.io_orientation(image.affine), turns.axcodes2ornt(to))
    )
    result = sw.reorient(sw.open("a.nii"), to)
    for mine in (result, result.save("b.nii")):
        assert_same(mine, np.asarray(theirs.dataobj))
        np.testing.assert_allclose(mine.affine, theirs.affine, atol=1e-4)
        assert mine.spacing == pytest.approx(theirs.header.get_zooms())


def test_a_single_slice_is_turned_too():
    turned = sw.reorient(sw.asarray(np.ones((4, 4, 1))).with_meta(affine=np.eye(4)), "LPI")
    assert nibabel.aff2axcodes(turned.affine) == tuple("LPI")
