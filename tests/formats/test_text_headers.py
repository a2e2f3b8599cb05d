"""What the headers of NRRD and MetaImage files say about their axes and their values."""

from pathlib import Path

import nibabel
import numpy as np
import pytest
import SimpleITK
import tifffile
from support import assert_same, noise, only_posix

import slabwise as sw

VALUES = noise((5, 4, 2, 3), "u1")
DIRECTIONS = "(1,0,0) (0,2,0) (0,0,3)"


def nrrd(*lines, values=VALUES, name="a.nrrd"):
    sizes = " ".join(map(str, values.shape[::-1]))
    head = ["NRRD0005", "type: uchar", f"dimension: {values.ndim}", f"sizes: {sizes}"]
    text = "\n".join([*head, "encoding: raw", *lines, "", ""])
    Path(name).write_bytes(text.encode() + values.tobytes())
    return name


def metaimage(*lines):
    head = ["ObjectType = Image", "NDims = 3", "DimSize = 3 2 4", "ElementType = MET_UCHAR"]
    text = "\n".join([*head, *lines, "ElementDataFile = LOCAL", ""])
    Path("a.mha").write_bytes(text.encode() + VALUES[0].tobytes())
    return "a.mha"


@pytest.mark.parametrize(
    ("lines", "axes", "spacing"),
    [
        (["kinds: vector space space space", f"space directions: none {DIRECTIONS}"], "zyxc", 3),
        (["kinds: space space space list", f"space directions: {DIRECTIONS} none"], "tzyx", 1),
        (['labels: "time" "" "" ""', f"space directions: none {DIRECTIONS}"], "zyxt", 3),
        (['labels: "x" "y" "channel" "z"', "spacings: 1 1 nan 7"], "zcyx", 7),
        (["kinds: list domain domain time", "spacings: nan 1 1 0.5"], "tyxc", 0.5),
        (["space: RAST", "space directions: (1,0,0,0) (0,1,0,0) (0,0,1,0) (0,0,0,9)"], "tzyx", 9),
    ],
)
def test_nrrd_axes_that_are_not_space(lines, axes, spacing):
    assert_same(a := sw.open(nrrd(*lines)), VALUES)
    assert (a.axes, a.spacing[0]) == (tuple(axes), spacing)
    assert a.spatial_axes == tuple(i for i, name in enumerate(axes) if name in "zyx")


@pytest.mark.parametrize("suffix", ["nrrd", "mha"])
@pytest.mark.parametrize("rank", [4, 5])
def test_itk_images_of_more_than_three_axes(suffix, rank):
    image = SimpleITK.GetImageFromArray(noise((2, 3, 4, 5, 6)[-rank:]), isVector=False)
    image.SetSpacing(range(2, 2 + rank)), image.SetOrigin(range(10, 10 + rank))
    SimpleITK.WriteImage(image, f"a.{suffix}")
    a = sw.open(f"a.{suffix}")
    assert (a.spacing, a.origin) == (image.GetSpacing()[::-1], image.GetOrigin()[::-1])
    assert a.spatial_axes == tuple(range(rank - 3, rank))
    assert a.affine[:3, 3].tolist() == [-10, -11, 12]


@pytest.mark.parametrize("centres", ["", "centers: node node", "centerings: cell cell"])
def test_nrrd_between_minima_and_maxima(centres):
    path = nrrd("axis mins: 10 20", "axis maxs: 16 44", centres or "#", values=VALUES[0, :, 0])
    right = ((8, 3), (20, 10)) if "node" in centres else ((6, 2), (23, 11))
    assert (sw.open(path).spacing, sw.open(path).origin) == right


def test_nrrd_with_a_unit_for_each_coordinate():
    lines = "space: RAS", 'space units: "um" "um" "mm"', "space origin: (500,0,2)"
    a = sw.open(nrrd(*lines, f"space directions: {DIRECTIONS}", values=VALUES[0]))
    assert (a.spacing, a.units) == ((3000, 2, 1), ("micrometer",) * 3)
    np.testing.assert_allclose(a.affine @ [1, 1, 1, 1], [0.501, 0.002, 5, 1])


def test_nrrd_colours_stay_colours():
    values = noise((4, 5, 3), "u1")
    sw.open(nrrd("kinds: domain domain RGB-color", values=values.T)).save("a.tif")
    with tifffile.TiffFile("a.tif") as file:
        assert file.pages[0].photometric == tifffile.PHOTOMETRIC.RGB
        assert_same(file.asarray(), values.transpose(1, 0, 2))


def test_a_segmentation_of_3d_slicer_is_labels_and_its_segments_end_with_its_values():
    assert sw.open(nrrd(name="a.seg.nrrd")).kind == "labels"
    a = sw.open(nrrd("Segment0_ID:=liver", "Segment0_LabelValue:=7", "who:=me"))
    assert (a.kind, a[1:].attrs["Segment0_LabelValue"]) == ("labels", "7")
    assert (a > 0).attrs == {"who": "me"}


def test_quantised_nrrd_values_are_said():
    with pytest.warns(UserWarning, match="quantised from between -1 and 3"):
        a = sw.open(nrrd("old min: -1", "old max: 3"))
    assert_same(a, VALUES)
    assert a.attrs == {"calibration": {"slope": 1 / 64, "intercept": -1 + 1 / 128}}
    assert (a / 64).attrs == {}


def test_a_measurement_frame_is_said_if_there_are_components():
    lines = "space: LPS", "measurement frame: (0,1,0) (-1,0,0) (0,0,1)"
    with pytest.warns(UserWarning, match="left in their own frame"):
        a = sw.open(nrrd(*lines, f"space directions: none {DIRECTIONS}"))
    assert a.attrs["measurement frame"][0] == [0, 1, 0]
    assert not sw.open(nrrd(*lines, f"space directions: {DIRECTIONS}", values=VALUES[0])).attrs


def test_nrrd_with_very_many_axes_is_refused_before_they_are_described():
    Path("a.nrrd").write_text(f"NRRD0004\ntype: uchar\nsizes: {'1 ' * 50_000}\nencoding: raw\n\n1")
    with pytest.raises(ValueError, match="it has 50,000 axes, and the limit is 32"):
        sw.open("a.nrrd")


@pytest.mark.parametrize(("unit", "size_mm"), [("um", 0.001), ("cm", 10), ("?", 1)])
def test_metaimage_units(unit, size_mm):
    a = sw.open(metaimage(f"DistanceUnits = {unit}", "ElementSpacing = 1 2 3", "Offset = 4 5 6"))
    assert (a.spacing, a.origin) == (pytest.approx((3, 2, 1)), pytest.approx((6, 5, 4)))
    np.testing.assert_allclose((a.affine @ [1, 1, 1, 1])[:3], np.multiply([-5, -7, 9], size_mm))


def test_metaimage_with_two_spellings_of_a_field_is_read_as_itk_reads_it():
    path = metaimage("Origin = 1 2 3", "Position = 7 8 9", "Offset = 4 5 6")
    assert sw.open(path).origin == SimpleITK.ReadImage(path).GetOrigin()[::-1]


def test_the_frames_of_a_tracked_ultrasound_recording_are_time():
    assert sw.open(metaimage("Seq_Frame0000_Timestamp = 12.5")).axes == ("t", "y", "x")


@pytest.mark.parametrize("line", ["ElementToIntensityFunctionSlope", "AnatomicalOrientation"])
def test_what_metaimage_states_in_vain_is_said(line):
    with pytest.warns(UserWarning, match=line):
        a = sw.open(metaimage(f"{line} = {'2' if 'Slope' in line else 'LPI'}"))
    assert_same(a, VALUES[0])


@only_posix("SimpleITK crashes under Wine when it writes this header")
def test_a_scale_that_itk_has_applied_is_not_asked_for_again():
    image = nibabel.Nifti1Image(VALUES[0], np.eye(4))
    image.header.set_slope_inter(2, 5)
    image.to_filename("a.nii")
    SimpleITK.WriteImage(SimpleITK.ReadImage("a.nii"), "a.mha")
    a = sw.open("a.mha")
    assert a.attrs["scl_slope"] == "2"
    assert_same(a.save("b.nii"), VALUES[0].astype("f4") * 2 + 5)


def test_a_comment_in_another_code_page_does_no_harm():
    header = "NRRD0004\n# 頭部、造影\ntype: uint8\ndimension: 1\nsizes: 3\nencoding: raw\n\n"
    with open("a.nrrd", "wb") as file:
        file.write(header.encode("shift_jis") + bytes([1, 2, 3]))
    assert sw.open("a.nrrd").compute().tolist() == [1, 2, 3]
