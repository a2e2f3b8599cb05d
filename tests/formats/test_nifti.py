"""What a NIfTI header says beside its values, and what a saved one cannot hold."""

import warnings
from pathlib import Path

import nibabel
import numpy as np
import pytest
import SimpleITK
import tifffile
from support import assert_same, noise

import slabwise as sw

VALUES = noise((4, 5, 6), "i2")
SCANNER = np.diag([2.0, 3, 4, 1])


def write(values=VALUES, sform=SCANNER, qform=SCANNER, codes=(1, 1), **fields):
    header = nibabel.Nifti1Header()
    header.set_data_dtype(values.dtype), header.set_data_shape(values.shape)
    header.set_qform(qform, codes[1]), header.set_sform(sform, codes[0])
    for name, value in fields.items():
        header[name] = value
    nibabel.Nifti1Image(values, None, header).to_filename("in.nii")
    return "in.nii"


def told_once(words, work):
    with pytest.warns(UserWarning, match=words) as told:
        result = work()
    assert len(told) == 1
    return result


def moved(affine):
    return affine + np.outer([9, 0, 0, 0], [0, 0, 0, 1])


@pytest.mark.parametrize(
    ("sform", "words"),
    [
        (np.eye(4), r"pass spacing=\(2.0, 3.0, 4.0\)"),
        (SCANNER * [-1, 1, 1, 1], "mirror each other"),
        (moved(SCANNER), "disagree"),
    ],
)
def test_a_header_that_contradicts_itself_is_said_with_a_remedy_that_works(sform, words):
    path = write(sform=sform)
    assert_same((a := told_once(words, lambda: sw.open(path))).affine, sform)
    if "spacing" in words:
        assert_same(sw.open(path, spacing=(2, 3, 4)).affine, SCANNER)
    else:
        assert_same(a.with_meta(affine=nibabel.load(path).get_qform()).affine, SCANNER)


def test_an_sform_for_a_template_may_differ_and_a_flat_one_yields_to_the_qform():
    assert_same(sw.open(write(sform=moved(SCANNER), codes=(4, 1))).affine, moved(SCANNER))
    path = write(sform=np.diag([2, 3, 0, 1]))
    assert_same(told_once("its qform is used", lambda: sw.open(path)).affine, SCANNER)


def test_only_the_first_three_of_seven_axes_are_space():
    values = noise((4, 5, 6, 2, 3, 2, 3))
    a = sw.open(write(values, pixdim=[1, 2, 3, 4, 5, 1, 0.5, 1]))
    assert (a.spatial_axes, a.spacing) == ((0, 1, 2), (2, 3, 4, 5, 1, 0.5, 1))
    saved = told_once("SimpleITK reads up to 5", lambda: a.save("a.nii.gz"))
    assert_same(saved, values)
    assert saved.spacing == a.spacing


@pytest.mark.parametrize("code", [1002, 1003])
def test_labels_stay_labels(code):
    assert sw.open(write(intent_code=code)).save("a.nii").kind == "labels"


def test_an_intent_ends_with_what_it_describes():
    def intent(array):
        array.save("a.nii", overwrite=True)
        return nibabel.load("a.nii").header.get_intent()[:2]

    scores = sw.open(write(intent_code=3, intent_p1=12))
    assert (intent(scores[1:]), intent(scores * 2)) == (("t test", (12,)), ("none", ()))
    field = sw.open(write(noise((4, 5, 6, 1, 3), "f4"), intent_code=1006))
    assert (intent(field / 2)[0], intent(field[..., 0, 0])[0]) == ("displacement vector", "none")


@pytest.mark.parametrize("fields", ["RGB", "RGBA"])
def test_packed_colours_get_an_axis_where_they_cannot_stay_packed(fields):
    values = noise((4, 5, 6, len(fields)), "u1")
    packed = values.view([(name, "u1") for name in fields])[..., 0]
    a = sw.open(write(packed))
    assert_same(a.save("a.nii"), packed)
    assert_same(a.save("a.ome.zarr"), values.T)
    assert a.save("a.tif").spacing == (4, 3, 2, 1)
    with tifffile.TiffFile("a.tif") as file:
        assert file.pages[0].photometric == tifffile.PHOTOMETRIC.RGB
        assert_same(file.asarray(), values.transpose(2, 1, 0, 3))


def test_colour_survives_nifti():
    values = noise((4, 5, 6, 3))
    tifffile.imwrite("in.tif", values, photometric="rgb", metadata={"axes": "ZYXS"})
    sw.open("in.tif").save("a.nii")[:, :, :, 0].save("out.tif")
    assert_same(SimpleITK.GetArrayFromImage(SimpleITK.ReadImage("a.nii")), values)
    with tifffile.TiffFile("out.tif") as file:
        assert file.pages[0].photometric == tifffile.PHOTOMETRIC.RGB


@pytest.mark.parametrize(
    ("meta", "words", "shape"),
    [
        ({"axes": "well,y,x"}, r"loses \['well'\]", (6, 5, 1, 4)),
        ({"axes": "cyx", "channel_names": list("abcd")}, r"loses \['a', ", (6, 5, 1, 1, 4)),
        ({"axes": "zyx", "spatial": "yx"}, r"open it with spatial=\(0, 1\)", (6, 5, 4)),
        ({"axes": "tyx", "units": ("K", "um", "um")}, "the unit 'K'", (6, 5, 1, 4)),
        ({"attrs": {"DoseGridScaling": 0.01}}, "without DoseGridScaling", (4, 5, 6)),
    ],
)
def test_what_nifti_cannot_hold_is_said(meta, words, shape):
    saved = told_once(words, lambda: sw.asarray(VALUES).with_meta(**meta).save("a.nii"))
    assert_same(saved, (VALUES.T if "axes" in meta else VALUES).reshape(shape))


def test_a_scale_is_worth_a_word_only_while_it_holds():
    dose = sw.asarray(VALUES).with_meta(attrs={"DoseGridScaling": 0.01, "add_offset": "0.00"})
    told_once("the scale in attrs", lambda: dose.save("a.npy"))
    (dose * 0.01).save("a.nii")
    dose.with_meta(attrs={"DoseGridScaling": 1.0, "add_offset": np.zeros(1)}).save("b.nii")


@pytest.mark.parametrize(
    ("shape", "affine"), [((2**15, 1, 1), np.eye(4)), ((2, 2, 2), np.triu(np.ones((4, 4))))]
)
def test_itk_does_refuse_what_we_say_it_will(shape, affine):
    a = sw.asarray(noise(shape)).with_meta(affine=affine)
    assert_same(told_once("ITK and SimpleITK", lambda: a.save("a.nii")).affine, affine)
    with pytest.raises(RuntimeError):
        SimpleITK.ReadImage("a.nii")


def test_a_sheared_scan_on_an_upright_grid_is_one_that_itk_reads():
    tilted = sw.asarray(VALUES, axes="xyz").with_meta(affine=np.triu(np.ones((4, 4))))
    upright = sw.asarray(np.zeros((9, 9, 9)), axes="xyz").with_meta(affine=np.eye(4))
    saved = sw.resample(tilted, like=upright, order=0).save("a.nii")
    assert saved[1 + 1 + 2 + 3, 1 + 2 + 3, 1 + 3].compute() == VALUES[1, 2, 3]
    assert SimpleITK.ReadImage("a.nii").GetSize() == (9, 9, 9)


def test_a_warning_that_is_an_error_leaves_no_file():
    with warnings.catch_warnings(action="error"), pytest.raises(UserWarning):
        sw.asarray(VALUES, axes="well,y,x").save("a.nii.gz")
    assert not list(Path().iterdir())


@pytest.mark.parametrize(
    ("name", "make"),
    [
        ("a.hdr", nibabel.AnalyzeImage),
        ("a.img", nibabel.Spm2AnalyzeImage),
        ("a.mgz", nibabel.MGHImage),
    ],
)
def test_relatives_of_nifti_lie_where_nibabel_puts_them(name, make):
    make(VALUES, SCANNER).to_filename(name)
    assert_same(a := sw.open(name), VALUES)
    assert a.axes[:3] == tuple("xyz")
    np.testing.assert_allclose(a.affine, nibabel.load(name).affine, atol=1e-4)


def test_analyze_with_spm_s_scale():
    nibabel.Spm2AnalyzeImage(VALUES / 7, np.eye(4), dtype="i2").to_filename("a.hdr")
    assert_same(sw.open("a.hdr"), nibabel.load("a.hdr").get_fdata())


@pytest.mark.parametrize("kind", ["series", "scalars", "labels"])
def test_cifti(kind):
    from nibabel import cifti2

    rows = {
        "series": cifti2.SeriesAxis(4, 0.72, 3),
        "scalars": cifti2.ScalarAxis(list("abc")),
        "labels": cifti2.LabelAxis(list("abc"), {0: ("none", (0, 0, 0, 0))}),
    }[kind]
    cortex = cifti2.BrainModelAxis.from_mask(np.ones(7, bool), "CortexLeft")
    cifti2.Cifti2Image(noise((3, 7), "i4"), (rows, cortex)).to_filename("a.dtseries.nii")
    assert_same(a := sw.open("a.dtseries.nii"), np.asarray(nibabel.load("a.dtseries.nii").dataobj))
    assert (a.spatial_axes, a.kind == "labels") == ((), kind == "labels")
    if kind == "series":
        assert (a.axes, a.spacing[0], a.origin[0]) == (("t", "grayordinate"), 0.72, 4)
    else:
        assert a.channel_names == tuple("abc")


def test_the_notes_that_macos_leaves_are_named_as_such():
    Path("._a.nii").write_bytes(b"\0\5\26\7".ljust(4096, b"\0"))
    with pytest.raises(ValueError, match="macOS's notes"):
        sw.open("._a.nii")
