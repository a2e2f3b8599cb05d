"""NIfTI, NRRD, MetaImage and DICOM agree with nibabel and ITK on values and on space."""

import os
from pathlib import Path

import imagecodecs
import nibabel
import numpy as np
import pydicom
import pytest
import SimpleITK
from makers import dicom_slice, write_dicom
from pydicom import uid
from support import assert_same, noise

import slabwise as sw

VALUES = noise((5, 6, 7), "i2") // 32
TURN = np.array([[0, -0.6, 0.8], [0, 0.8, 0.6], [-1, 0, 0]])


def itk_affine(image):
    """From our z, y, x to RAS."""
    corner, *ends = (
        np.multiply(image.TransformIndexToPhysicalPoint(index), (-1, -1, 1))
        for index in [(0, 0, 0), (0, 0, 1), (0, 1, 0), (1, 0, 0)]
    )
    return np.vstack([np.transpose([*(end - corner for end in ends), corner]), (0, 0, 0, 1)])


@pytest.mark.parametrize("suffix", ["nrrd", "nhdr", "mha", "mhd"])
@pytest.mark.parametrize("has_channels", [False, True])
def test_an_oblique_scan_lies_where_itk_puts_it_also_as_nifti(suffix, has_channels):
    values = np.stack([VALUES, -VALUES], -1) if has_channels else VALUES
    image = SimpleITK.GetImageFromArray(values, isVector=has_channels)
    image.SetSpacing((0.5, 1, 3)), image.SetOrigin((4, 5, 6)), image.SetDirection(TURN.ravel())
    # On Windows, ITK takes a name to be in the old code page.
    name = f"{'a' if os.name == 'nt' else 'ä'} b.{suffix}"
    SimpleITK.WriteImage(image, name)
    assert_same(a := sw.open(name), values)
    assert a.axes == tuple("zyxc"[: values.ndim])
    assert a.spacing[:3] == pytest.approx((3, 1, 0.5))
    np.testing.assert_allclose(a.affine, itk_affine(image), atol=1e-9)
    (a[..., 0] if has_channels else a).save("a.nii.gz")
    theirs = SimpleITK.ReadImage("a.nii.gz")
    assert_same(SimpleITK.GetArrayFromImage(theirs), VALUES)
    np.testing.assert_allclose(itk_affine(theirs), a.affine, atol=1e-5)


def test_a_header_behind_a_link_finds_the_values_beside_the_link():
    SimpleITK.WriteImage(SimpleITK.GetImageFromArray(VALUES), "a.mhd")
    os.mkdir("objects"), os.rename("a.mhd", "objects/1f3c"), os.symlink("objects/1f3c", "a.mhd")
    assert_same(sw.open("a.mhd"), VALUES)
    os.remove("a.raw")
    with pytest.raises(FileNotFoundError, match=r"a\.raw does not exist"):
        sw.open("a.mhd")


@pytest.mark.parametrize(
    ("fields", "data", "message"),
    [
        ("type: uchar\nsizes: 3\nencoding: ascii", "1 2 300", "not uint8 values"),
        ("type: uchar\nsizes: 3\nencoding: ascii", "1 x 3", "not uint8 values"),
        ("type: short\nsizes: 3\nencoding: raw", "123456", "lacks the field 'endian'"),
        ("type: block\nsizes: 3\nencoding: raw", "123", "is not a number"),
        ("type: uchar\nsizes: -3\nencoding: raw", "123", "declares the shape"),
        ("type: uchar\nsizes: 3\nencoding: zip", "123", "the encoding 'zip'"),
        ("type: uchar\nsizes: 9999999999999\nencoding: gzip", "123", "cannot inflate to"),
        ("type: uchar\nsizes: 3\nencoding: raw\ndata file: LIST\na\nb", "", "a file of its own"),
        (f"type: uchar\nsizes: {'1 ' * 40}\nencoding: raw", "1", "the limit is 32"),
    ],
)
def test_broken_nrrd(fields, data, message):
    Path("a.nrrd").write_text(f"NRRD0004\ndimension: 1\n{fields}\n\n{data}")
    with pytest.raises((ValueError, OSError), match=message):
        sw.open("a.nrrd").compute()


def test_nrrd_in_hexadecimal_with_fields_of_its_own():
    fields = "type: ushort\ndimension: 1\nsizes: 2\nendian: big\nencoding: hex\nline skip: 1"
    Path("a.nrrd").write_text(f"NRRD0004\n{fields}\nwho:=José: me\n\nskip\n00ff\n0100", "utf-8")
    assert_same(a := sw.open("a.nrrd"), np.array([255, 256], "u2"))
    assert a.attrs == {"who": "José: me"}


@pytest.mark.parametrize("dtype", ["u1", "i2", "i4", "f4"])
@pytest.mark.parametrize("scaling", [(0.1, 3.3), (2, 0), (1, -1024), (1, 0), (np.nan, np.nan)])
@pytest.mark.parametrize("name", ["a.nii", "a.nii.gz"])
def test_nifti_scales_as_nibabel_does(dtype, scaling, name):
    image = nibabel.Nifti1Image(noise((5, 6, 7), dtype), np.eye(4))
    image.header.set_slope_inter(*scaling)
    image.to_filename(name)
    assert_same(sw.open(name), np.asarray(nibabel.load(name, mmap=False).dataobj))


def test_what_nibabel_sees_of_a_saved_movie():
    movie = sw.asarray(noise((2, 3, 4, 5)), axes="tzyx", spacing=(2, 300, 100, 50))
    movie = movie.with_meta(units=("min", "nm", "nm", "nm"), origin=(0, 600, 0, 100))
    saved = movie.save("a.nii")
    theirs = nibabel.load("a.nii", mmap=False)
    assert_same(np.asarray(theirs.dataobj), movie.compute().T)
    assert theirs.header.get_zooms() == pytest.approx((0.05, 0.1, 0.3, 120))
    assert theirs.header.get_xyzt_units() == ("micron", "sec")
    np.testing.assert_allclose(theirs.get_qform(), theirs.get_sform(), atol=1e-6)
    assert saved.origin == pytest.approx((0.1, 0, 0.6, 0))


def test_other_shapes_and_spaces_in_nifti():
    assert sw.asarray(noise((2, 4, 5)), axes="cyx").save("a.nii").shape == (5, 4, 1, 1, 2)
    with pytest.warns(UserWarning, match="needs NIfTI-2"):
        assert_same(sw.asarray(noise((40_000, 2))).save("b.nii.gz"), noise((40_000, 2)))
    assert isinstance(nibabel.load("b.nii.gz"), nibabel.Nifti2Image)
    image = nibabel.Nifti1Image(VALUES, None)
    image.set_sform(sheared := np.triu(np.ones((4, 4))), "mni")
    image.to_filename("c.nii")
    with pytest.warns(UserWarning, match="not at right angles"):
        plane = sw.open("c.nii")[:, 2].save("d.nii")
    assert_same(plane, VALUES[:, 2:3])
    assert_same(plane.affine[:, 3], sheared @ (0, 2, 0, 1))
    header = nibabel.load("d.nii").header
    assert (header["sform_code"], header["qform_code"]) == (4, 0)


@pytest.mark.parametrize("dtype", ["?", "f2", "U2", "M8[s]"])
def test_a_dtype_that_nifti_cannot_hold_raises(dtype):
    with pytest.raises(TypeError, match="NIfTI cannot store the dtype"):
        sw.asarray(np.zeros((2, 2), dtype)).save("a.nii.gz")


def test_dicom_is_sorted_placed_and_rescaled_as_in_itk():
    write_dicom(VALUES, "ct", RescaleSlope=2, RescaleIntercept=-1024, BitsStored=12)
    Path("ct/README").write_text("notes"), Path("ct/preview.png").write_text("")
    assert_same(a := sw.open("ct"), VALUES * 2 - 1024)
    theirs = SimpleITK.ReadImage(SimpleITK.ImageSeriesReader.GetGDCMSeriesFileNames("ct"))
    np.testing.assert_array_equal(a.compute(), SimpleITK.GetArrayFromImage(theirs))
    np.testing.assert_allclose(a.affine, itk_affine(theirs))
    assert (a.spacing, a.origin, a.attrs) == ((2, 0.5, 0.25), (0, 20, 10), {"Modality": "CT"})


def test_each_slice_has_its_own_scale_and_a_tilt_is_a_shear():
    for z, plane in enumerate(VALUES):
        dataset = dicom_slice(plane, (0, z, 2 * z), RescaleSlope=0.5 + z, RescaleIntercept=0)
        dataset.save_as(f"{z}.dcm", enforce_file_format=True)
    assert_same(a := sw.open("*.dcm"), VALUES * (0.5 + np.arange(5))[:, None, None])
    assert a.affine[:3, 0].tolist() == [0, -1, 2]
    backwards = sw.open([f"{z}.dcm" for z in (4, 3, 2)])
    assert_same(backwards, a[:1:-1].compute())
    np.testing.assert_allclose(backwards.affine, a[:1:-1].affine)


def test_dicom_geometry_is_never_guessed():
    write_dicom(VALUES, "gap", heights=[0, 2, 4, 8, 10])
    with pytest.warns(UserWarning, match="not evenly spaced .* near .*1IM10"):
        a = sw.open("gap")
    assert_same(a, VALUES)
    assert (a.affine, a.units[0]) == (None, None)
    write_dicom(VALUES, "copy", heights=[0, 2, 2, 4, 6])
    with pytest.raises(ValueError, match="more slices at some positions"):
        sw.open("copy")
    dicom_slice(VALUES[0, 1:], (0, 0, 9)).save_as("gap/odd", enforce_file_format=True)
    with pytest.raises(ValueError, match=r"odd holds int16 \(5, 7\)"):
        sw.open("gap")


def test_a_folder_of_several_series_needs_a_key():
    write_dicom(VALUES, "all")
    write_dicom(VALUES[:2] + 1, "all", SeriesInstanceUID="1.2.4", SeriesNumber=7)
    with pytest.raises(ValueError, match="give a key; its keys are '1', '7'"):
        sw.open("all")
    assert_same(sw.open("all", 7), VALUES[:2] + 1)
    assert_same(sw.open("all", "1.2.3"), VALUES)


@pytest.mark.parametrize("dtype", ["u1", "u2", "i2"])
@pytest.mark.parametrize("syntax", [uid.JPEGLosslessSV1, uid.JPEGLSLossless, uid.JPEG2000Lossless])
def test_lossless_jpeg_frames(syntax, dtype):
    values = noise((3, 40, 50), dtype)
    encode = {
        uid.JPEGLosslessSV1: lambda p: imagecodecs.jpeg8_encode(
            p.view(dtype.replace("i", "u")), lossless=True, bitspersample=8 * p.itemsize
        ),
        uid.JPEGLSLossless: lambda p: imagecodecs.jpegls_encode(p.view(dtype.replace("i", "u"))),
        uid.JPEG2000Lossless: lambda p: imagecodecs.jpeg2k_encode(p, codecformat="j2k"),
    }[syntax]
    dataset = dicom_slice(values, (0, 0, 0), syntax, GridFrameOffsetVector=[0, 3, 6])
    dataset.PixelData = pydicom.encaps.encapsulate([bytes(encode(plane)) for plane in values])
    dataset.save_as("a.dcm", enforce_file_format=True)
    assert_same(a := sw.open("a.dcm"), values)
    assert a.spacing[0] == 3


def test_lossy_colour_jpeg_is_decoded_as_pydicom_does():
    dataset = dicom_slice(VALUES[0], (0, 0, 0))
    picture = np.broadcast_to(np.array([200, 30, 90], "u1"), (16, 24, 3))
    dataset.set_pixel_data(picture, "RGB", 8)
    dataset.PixelData = pydicom.encaps.encapsulate([imagecodecs.jpeg8_encode(picture.copy())])
    dataset.PhotometricInterpretation = "YBR_FULL_422"
    dataset.file_meta.TransferSyntaxUID = uid.JPEGBaseline8Bit
    dataset.save_as("a.dcm", enforce_file_format=True)
    assert_same(sw.open("a.dcm")[0], pydicom.dcmread("a.dcm").pixel_array)


def test_itk_sees_our_vectors_and_pixel_sizes_and_we_see_its():
    vectors = sw.asarray(np.stack([VALUES] * 3, -1), axes="zyxc", spacing=0.001, units="mm")
    vectors.save("a.nii").save("b.nii")
    assert SimpleITK.ReadImage("b.nii").GetNumberOfComponentsPerPixel() == 3
    vectors[0, ..., 0].save("a.tif")
    SimpleITK.WriteImage(SimpleITK.ReadImage("a.tif"), "b.tif")
    assert sw.open("b.tif").spacing == pytest.approx((1, 1))
    assert sw.open("b.tif").units == ("micrometer",) * 2
