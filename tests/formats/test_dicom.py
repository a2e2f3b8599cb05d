"""DICOM files as scanners write them: what tells frames apart, and what their values mean."""

import gzip
import os
import struct
import tracemalloc
import warnings
import zlib
from concurrent.futures import ThreadPoolExecutor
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

AXIAL = [1, 0, 0, 0, 1, 0]
PLANE = noise((6, 8), "u1")


def item(**fields):
    dataset = pydicom.Dataset()
    dataset.update(fields)
    return dataset


def write(path, values, z=None, **fields):
    """Without `z` it states no place, and no pixel size unless `fields` do."""
    dataset = dicom_slice(values, (0, 0, z or 0))
    if z is None:
        del dataset.ImagePositionPatient, dataset.ImageOrientationPatient, dataset.PixelSpacing
    dataset.update(fields)
    Path(path).parent.mkdir(exist_ok=True)
    dataset.save_as(path, enforce_file_format=True)
    return path


def write_enhanced(path, values, heights, groups, **fields):
    shared = item(
        PlaneOrientationSequence=[item(ImageOrientationPatient=AXIAL)],
        PixelMeasuresSequence=[item(PixelSpacing=[0.5, 0.25], SpacingBetweenSlices=2)],
    )
    own = [
        item(PlanePositionSequence=[item(ImagePositionPatient=[0, 0, z])], **each)
        for z, each in zip(heights, groups)
    ]
    fields |= {"SharedFunctionalGroupsSequence": [shared], "PerFrameFunctionalGroupsSequence": own}
    return write(path, values, **fields)


def shuffled(*counts):
    return np.random.default_rng(0).permutation(list(np.ndindex(*counts))).tolist()


@pytest.mark.parametrize(
    ("axis", "step", "keyword", "marks"),
    [
        ("echo", 1, "EchoTime", [5, 12, 19]),
        ("echo", 1, "EchoNumbers", [1, 2, 3]),
        ("inversion", 1, "InversionTime", [90, 400, 1200]),
        ("flip_angle", 1, "FlipAngle", [2, 9, 15]),
        ("voltage", 1, "KVP", [80, 100, 140]),
        ("diffusion", 1, "DiffusionBValue", [0, 500, 1000]),
        ("diffusion", 1, "DiffusionGradientOrientation", [[0, 0, 1], [0, 1, 0], [1, 0, 0]]),
        ("part", 1, "ImageType", [["ORIGINAL", "PRIMARY", part] for part in "MPR"]),
        ("t", 1, "TemporalPositionIdentifier", [1, 2, 3]),
        ("t", 40, "TriggerTime", [0, 40, 80]),
        ("t", 6000, "FrameReferenceTime", [3000, 9000, 15000]),
    ],
)
def test_slices_at_one_position_are_sorted_by_what_they_differ_in(axis, step, keyword, marks):
    values = noise((3, 4, 6, 8), "u2")
    for number, (i, z) in enumerate(shuffled(3, 4)):
        write(f"s/{number}.dcm", values[i, z], 2 * z, InstanceNumber=z, **{keyword: marks[i]})
    assert_same(a := sw.open("s"), values)
    assert (a.axes, a.spatial_axes) == ((axis, *"zyx"), (1, 2, 3))
    assert a.spacing == (step, 2, 0.5, 0.25)
    assert a[:, 0].spatial_axes == (1, 2)


@pytest.mark.parametrize(
    ("axis", "step", "fields"),
    [
        ("echo", 1, lambda i, z: {"EchoTime": [80, 20, 40][i]}),
        ("echo", 1, lambda i, z: {"EchoTime": [80, 20, 40][i], "EchoNumbers": i + 1}),
        ("inversion", 1, lambda i, z: {"InversionTime": [900, 100, 400][i] + z}),
        ("voltage", 1, lambda i, z: {"KVP": 120 - 20 * i}),
        ("t", 40, lambda i, z: {"TriggerTime": 40 * i, "AcquisitionTime": f"12000{(i + z) % 3}"}),
        ("t", 40, lambda i, z: {"TriggerTime": 40 * i, "EchoTime": [2.31, 2.3, 2.32][i]}),
    ],
)
def test_repeats_keep_the_order_that_the_scanner_meant(axis, step, fields):
    values = noise((3, 4, 6, 8), "u2")
    for number, (i, z) in enumerate(shuffled(3, 4)):
        write(f"s/{number}.dcm", values[i, z], 2 * z, InstanceNumber=4 * i + z, **fields(i, z))
    assert_same(a := sw.open("s"), values)
    assert (a.axes[0], a.spacing[0]) == (axis, step)


@pytest.mark.filterwarnings("ignore:.*position repeats")
def test_a_scan_may_run_past_midnight():
    values, times = noise((3, 4, 6, 8), "u2"), ["235958", "000000", "000002"]
    for number, (i, z) in enumerate(shuffled(3, 4)):
        write(f"s/{number}.dcm", values[i, z], 2 * z, AcquisitionTime=times[i])
    assert_same(a := sw.open("s"), values)
    assert a.spacing[0] == 2000


def test_diffusion_keeps_the_order_of_acquisition_and_siemens_b_values_count():
    values = noise((4, 2, 6, 8), "u2")
    for i, z in np.ndindex(4, 2):
        dataset = dicom_slice(values[i, z], (0, 0, z), InstanceNumber=2 * i + z)
        block = dataset.private_block(0x19, "SIEMENS MR HEADER", create=True)
        block.add_new(0x0C, "IS", [0, 1000, 0, 500][i])
        dataset.save_as(f"{-i}{z}.dcm", enforce_file_format=True)
    assert_same(a := sw.open("*.dcm"), values)
    assert a.axes[0] == "diffusion"


def test_time_and_echoes_of_an_enhanced_file_each_get_an_axis():
    values, cells = noise((3, 2, 4, 6, 8), "u2"), shuffled(3, 2, 4)
    groups = [
        {
            "TemporalPositionSequence": [item(TemporalPositionTimeOffset=1.5 * t)],
            "MREchoSequence": [item(EffectiveEchoTime=10.0 + echo)],
            "PixelValueTransformationSequence": [item(RescaleSlope=1 + z, RescaleIntercept=0.5)],
        }
        for t, echo, z in cells
    ]
    write_enhanced("a.dcm", values[*np.transpose(cells)], [2 * z for *_, z in cells], groups)
    assert_same(a := sw.open("a.dcm"), values * np.arange(1, 5).reshape(4, 1, 1) + 0.5)
    assert (a.axes, a.spacing[0], a.units[0]) == (("t", "echo", *"zyx"), 1500, "millisecond")


def test_what_does_not_make_one_volume_is_said():
    values = noise((4, 6, 8), "u2")
    for z, plane in enumerate(values):
        write(f"echoes/{z}.dcm", plane, z, EchoTime=[5, 5, 20, 20][z])
        write(f"twice/{z}.dcm", plane, z // 2)
        write(f"moved/{z}.dcm", plane, 0, ImagePositionPatient=[z, 0, 0], TriggerTime=z)
    with pytest.warns(UserWarning, match="differ in echo"):
        assert_same(sw.open("echoes"), values)
    with pytest.warns(UserWarning, match="repeat their positions"):
        assert sw.open(sorted(Path("twice").iterdir())).spatial_axes == (1, 2)
    with pytest.warns(UserWarning, match="lie in different places"):
        assert sw.open("moved").affine is None
    stacks = [{"FrameContentSequence": [item(StackID=name)]} for name in "1122"]
    with pytest.warns(UserWarning, match="several stacks"):
        assert_same(sw.open(write_enhanced("a.dcm", values, [0, 5, 1, 6], stacks)), values)


@pytest.mark.parametrize(
    ("fields", "axis", "step"),
    [
        ({"FrameTime": 40, "FrameIncrementPointer": 0x00181063}, "t", 40),
        ({"FrameTimeVector": [0, 25, 25, 25]}, "t", 25),
        ({"Modality": "XA"}, "t", 1),
        ({"AngularViewVector": [1, 2, 3, 4], "FrameIncrementPointer": 0x00540090}, "angle", 1),
        ({"DetectorVector": [1, 2, 3, 4]}, "detector", 1),
        ({"SliceLocationVector": [0, 3, 6, 9]}, "z", 3),
        ({"SpacingBetweenSlices": 1.5}, "z", 1.5),
    ],
)
def test_the_axis_along_frames_without_positions(fields, axis, step):
    values = noise((4, 6, 8), "u1")
    assert_same(a := sw.open(write("a.dcm", values, **fields)), values)
    assert (a.axes, a.spacing[0]) == ((axis, "y", "x"), step)
    assert (0 in a.spatial_axes) == (axis == "z")


@pytest.mark.parametrize(
    ("keyword", "marks"),
    [
        ("AcquisitionNumber", [2, 10]),
        ("RepetitionTime", [500, 2000]),
        ("ConvolutionKernel", ["B30f", "B70f"]),
        ("ImageType", [["DERIVED", "PRIMARY", word] for word in ("ADC", "TRACEW")]),
    ],
)
def test_volumes_that_share_their_instance_numbers_are_not_mixed(keyword, marks):
    values = noise((2, 4, 6, 8), "u2")
    for number, (i, z) in enumerate(shuffled(2, 4)):
        write(f"s/{number}.dcm", values[i, z], z, InstanceNumber=z, **{keyword: marks[i]})
    with pytest.warns(UserWarning, match="repeats 2 times"):
        assert_same(sw.open("s"), values)


@pytest.mark.parametrize(
    ("z", "fields", "message"),
    [
        (None, {"SliceThickness": 3}, "SliceThickness or SliceLocation"),
        (None, {"SliceLocation": 0}, "SliceThickness or SliceLocation"),
        (2, {"PixelSpacing": [0, 0]}, "states no pixel spacing"),
        (2, {"ImageOrientationPatient": [0] * 6}, "do not all state a position"),
    ],
)
def test_slices_whose_step_is_not_known_are_said(z, fields, message):
    values = noise((3, 6, 8), "u2")
    for i, plane in enumerate(values):
        write(f"s/{i}.dcm", plane, z and z * i, InstanceNumber=i, **fields)
    with pytest.warns(UserWarning, match=message):
        assert_same(a := sw.open("s"), values)
    assert (a.affine, a.units[0], a.spatial_axes) == (None, None, (0, 1, 2))


@pytest.mark.parametrize(("modality", "spatial"), [("DX", (1, 2)), ("CT", (0, 1, 2))])
def test_radiographs_are_not_the_slices_of_a_volume(modality, spatial):
    write("s/1.dcm", PLANE, Modality=modality), write("s/2.dcm", PLANE, Modality=modality)
    assert sw.open("s").spatial_axes == spatial


def test_uneven_frame_times_are_said_unless_a_spacing_is_given():
    write("a.dcm", noise((3, 6, 8), "u1"), FrameTimeVector=[0, 20, 90])
    with pytest.warns(UserWarning, match="from 20 to 90 ms apart"):
        assert sw.open("a.dcm").units[0] is None
    assert sw.open("a.dcm", spacing=(55, 1, 1)).spacing[0] == 55


def test_nuclear_medicine():
    values = noise((2, 2, 3, 6, 8), "u2")
    windows, detectors, views = (np.indices((2, 2, 3)).reshape(3, -1) + 1).tolist()
    vectors = {"EnergyWindowVector": windows, "DetectorVector": detectors}
    a = sw.open(write("a.dcm", values.reshape(12, 6, 8), AngularViewVector=views, **vectors))
    assert_same(a, values)
    assert (a.axes[:3], a.spatial_axes) == (("energy_window", "detector", "angle"), (3, 4))
    detector = item(ImagePositionPatient=[0, 0, 50], ImageOrientationPatient=AXIAL)
    place = {"DetectorInformationSequence": [detector], "SpacingBetweenSlices": -4}
    place |= {"PixelSpacing": [4, 4], "SliceVector": views[:6], "TimeSlotVector": detectors[:6]}
    assert_same(gated := sw.open(write("b.dcm", values[0].reshape(6, 6, 8), **place)), values[0])
    assert (gated.axes, gated.affine[2].tolist()) == (tuple("tzyx"), [-4, 0, 0, 50])


@pytest.mark.parametrize("cells", [[(2, 4), (0, 0), (0, 1), (2, 1)], [(0, 0), (0, 4), (0, 2)]])
def test_a_segmentation_is_labels_with_zeros_where_it_leaves_frames_out(cells):
    frames, count = noise((len(cells), 3, 5), "u1") % 2, max(cells)[0] + 1
    groups = [
        {"SegmentIdentificationSequence": [item(ReferencedSegmentNumber=segment + 1)]}
        for segment, _ in cells
    ]
    fields = {"BitsAllocated": 1, "BitsStored": 1, "HighBit": 0, "SegmentationType": "BINARY"}
    fields["PixelData"] = np.packbits(frames, bitorder="little").tobytes()
    fields["SegmentSequence"] = [item(SegmentNumber=n + 1) for n in range(count)]
    a = sw.open(write_enhanced("a.dcm", frames, [10 + 2 * z for _, z in cells], groups, **fields))
    expected = np.zeros((count, 5, 3, 5), "u1")
    expected[*np.transpose(cells)] = frames
    assert_same(a, expected.squeeze())
    assert (a.kind, a.affine[2].tolist(), len(a.spatial_axes)) == ("labels", [2, 0, 0, 10], 3)


def write_slide(path, picture, spacing, order=None, kind="VOLUME"):
    """`picture` is z, y, x. With `order`, only those tiles are stored, with their places."""
    depth, height, width = picture.shape
    padded = np.pad(picture, [(0, 0), (0, -height % 4), (0, -width % 4)])
    cells = order or list(np.ndindex(depth, padded.shape[1] // 4, padded.shape[2] // 4))
    tiles = np.array([padded[z, 4 * y :, 4 * x :][:4, :4] for z, y, x in cells])
    fields = {"TotalPixelMatrixRows": height, "TotalPixelMatrixColumns": width}
    fields |= {"TotalPixelMatrixFocalPlanes": depth, "PixelSpacing": [spacing] * 2}
    places = [
        item(
            ZOffsetInSlideCoordinateSystem=z,
            RowPositionInTotalImagePixelMatrix=4 * y + 1,
            ColumnPositionInTotalImagePixelMatrix=4 * x + 1,
        )
        for z, y, x in order or []
    ]
    own = [item(PlanePositionSlideSequence=[place]) for place in places]
    fields |= {"PerFrameFunctionalGroupsSequence": own, "ImageType": ["ORIGINAL", "PRIMARY", kind]}
    return write(path, tiles, **fields)


def test_the_tiles_of_a_slide_are_joined_and_its_files_are_levels():
    picture = noise((2, 10, 14), "u1")
    write_slide("slide/a.dcm", picture[:, ::2, ::2], 0.5)
    write_slide("slide/b.dcm", picture, 0.25)
    write_slide("slide/c.dcm", noise((1, 20, 20), "u1"), 1, kind="LABEL")
    assert_same(sw.open("slide"), picture)
    assert_same(coarse := sw.open("slide", level=1), picture[:, ::2, ::2])
    assert (coarse.spacing[1:], coarse.origin[1:]) == ((0.5, 0.5), (0.125, 0.125))
    assert_same(sw.open(write_slide("a.dcm", picture, 1, shuffled(2, 3, 4))), picture)
    with pytest.warns(UserWarning, match="do not fill a grid"):
        sparse = sw.open(write_slide("b.dcm", picture, 1, shuffled(2, 3, 4)[:12]))
    assert (sparse.shape, sparse.spatial_axes) == ((12, 4, 4), (1, 2))


def test_siemens_mosaics_are_unpacked_as_nibabel_does():
    with warnings.catch_warnings(action="ignore"):
        from nibabel.nicom import dicomwrappers
    samples = Path(nibabel.__file__).parent / "nicom/tests/data"
    theirs = []
    for b_value in (0, 1000):
        dataset = pydicom.dcmread(gzip.open(samples / f"siemens_dwi_{b_value}.dcm.gz"))  # noqa: SIM115
        dataset.PixelData = ((noise((896, 896), "u2") + b_value) % 4096).tobytes()
        dataset.save_as(f"{b_value}.dcm")
        theirs.append(dicomwrappers.wrapper_from_data(dataset))
    volumes = np.array([np.moveaxis(each.get_unscaled_data(), -1, 0) for each in theirs])
    assert_same(a := sw.open("*.dcm"), volumes)
    assert_same(sw.open("0.dcm"), volumes[0])
    assert a.axes == ("diffusion", *"zyx")
    expected = np.diag([-1, -1, 1, 1]) @ theirs[0].affine[:, [2, 0, 1, 3]]
    np.testing.assert_allclose(a.affine, expected, atol=1e-3)
    with pytest.warns(UserWarning, match="left side by side"):
        a = sw.open(write("b.dcm", PLANE, 0, ImageType=["ORIGINAL", "PRIMARY", "MOSAIC"]))
    assert (a.axes, a.affine) == (tuple("tyx"), None)


def test_files_that_are_no_slices_are_passed_over_but_a_cut_slice_is_not():
    write_dicom(values := noise((3, 6, 8), "u2"), "s")
    write("s/scout", PLANE[:4], 0, ImageType=["ORIGINAL", "PRIMARY", "LOCALIZER"])
    private = dicom_slice(PLANE, (0, 0, 0), SOPClassUID="1.3.46.670589.11.0.0.12.2")
    del private.PixelData
    private.save_as("s/XX_1", enforce_file_format=True)
    Path("s/._1IM0").write_bytes(b"\0\5\26\7" + bytes(200))
    assert_same(sw.open("s"), values)
    assert_same(sw.open(["s/1IM0", "s/._1IM0", "s/1IM7"]), values[:2])
    assert_same(sw.open("s/scout")[0], PLANE[:4])
    with pytest.raises(ValueError, match="holds no image"):
        sw.open("s/XX_1")
    write("s/XX_2", PLANE, 0, SOPClassUID=private.SOPClassUID)
    with pytest.raises(OSError, match="XX_1 is damaged"):
        sw.open("s")


def region(step_cm, unit_x=3):
    units = {"PhysicalUnitsXDirection": unit_x, "PhysicalUnitsYDirection": 3}
    return item(PhysicalDeltaX=step_cm, PhysicalDeltaY=2 * step_cm, **units)


def test_pixel_sizes_that_are_stated_elsewhere():
    write("a.dcm", PLANE, ImagerPixelSpacing=[0.2, 0.1], SOPClassUID="1.2.840.10008.5.1.4.1.1.1.1")
    assert sw.open("a.dcm").spacing[1:] == SimpleITK.ReadImage("a.dcm").GetSpacing()[1::-1]
    a = sw.open(write("b.dcm", PLANE, SequenceOfUltrasoundRegions=[region(0.05), region(0.05)]))
    assert (a.spacing[1:], a.units[1]) == ((1, 0.5), "millimeter")
    a = sw.open(write("c.dcm", PLANE, PixelAspectRatio=[3, 2]))
    assert (a.spacing[1:], a.units[1]) == ((1.5, 1), None)
    write("d.dcm", PLANE, SequenceOfUltrasoundRegions=[region(0.05), region(0.01, unit_x=4)])
    write("e/1.dcm", PLANE, PixelSpacing=[1, 1]), write("e/2.dcm", PLANE, PixelSpacing=[2, 2])
    for path, message in [("d.dcm", "ultrasound regions"), ("e", "differ in pixel spacing")]:
        with pytest.warns(UserWarning, match=message):
            assert sw.open(path).units[1] is None


SHADES = noise((3, 256), "u2")
PALETTE = {"PhotometricInterpretation": "PALETTE COLOR"}
for name, shades in zip(["Red", "Green", "Blue"], SHADES):
    PALETTE[f"{name}PaletteColorLookupTableDescriptor"] = [256, 0, 16]
    PALETTE[f"{name}PaletteColorLookupTableData"] = shades.tobytes()
LINE = [item(RealWorldValueSlope=0.5, RealWorldValueIntercept=3.0)]


@pytest.mark.parametrize(
    ("fields", "message", "attrs"),
    [
        (PALETTE, "indices into a palette", {"palette": SHADES.T.tolist()}),
        ({"PhotometricInterpretation": "MONOCHROME1"}, "meant to be white", {}),
        ({"ModalityLUTSequence": [item(ModalityLUTType="OD")]}, "lookup table", {}),
        (
            {"RealWorldValueMappingSequence": LINE},
            "real-world values",
            {"calibration": {"slope": 0.5, "intercept": 3, "unit": None}},
        ),
    ],
)
def test_a_meaning_that_is_not_applied_is_said_once_for_a_series(fields, message, attrs):
    write_dicom(values := noise((3, 6, 8), "u1"), "s", **fields)
    with pytest.warns(UserWarning, match=message) as said:
        assert_same(a := sw.open("s"), values)
    assert len(said) == 1
    assert {name: a.attrs[name] for name in attrs} == attrs
    assert (a * 2).attrs == {"Modality": "CT"}


def test_a_real_world_map_that_repeats_the_rescaling_is_not_worth_a_word():
    write("a.dcm", PLANE, RescaleSlope=0.5, RescaleIntercept=3, RealWorldValueMappingSequence=LINE)
    assert_same(sw.open("a.dcm")[0], PLANE * 0.5 + 3)


@pytest.mark.parametrize(
    ("fields", "name", "value"),
    [
        ({"DoseGridScaling": 0.5}, "DoseGridScaling", 0.5),
        ({"SegmentationType": "FRACTIONAL"}, "calibration", {"slope": 1 / 255}),
    ],
)
def test_a_scale_that_is_not_applied_is_said(fields, name, value):
    write("a.dcm", PLANE, 0, **fields)
    with pytest.warns(UserWarning, match=f"multiply by .*attrs..{name}"):
        a = sw.open("a.dcm")
    assert a.attrs[name] == value
    assert_same(np.squeeze(a), PLANE)


def test_doses_of_different_scales_are_scaled():
    write("s/0.dcm", PLANE, 0, DoseGridScaling=0.5), write("s/1.dcm", PLANE, 1, DoseGridScaling=2)
    with pytest.warns(UserWarning, match="differ in DoseGridScaling"):
        assert_same(a := sw.open("s"), np.array([PLANE * 0.5, PLANE * 2.0]))
    assert "DoseGridScaling" not in a.attrs


def write_compressed(frames, syntax, **fields):
    dataset = dicom_slice(PLANE, (0, 0, 0), **fields)
    dataset.PixelData = pydicom.encaps.encapsulate(frames, has_bot=False)
    dataset.file_meta.TransferSyntaxUID = syntax
    dataset.save_as("a.dcm", enforce_file_format=True)


def with_bytes(data, marker, distance, new):
    start = (data := bytes(data)).index(marker) + distance
    return data[:start] + new + data[start + len(new) :]


JPEG = imagecodecs.jpeg8_encode(PLANE)
JPEG_2000 = imagecodecs.jpeg2k_encode(PLANE, codecformat="j2k")
RLE_HEADER = struct.pack("<16I", 1, 64, *[0] * 14)


@pytest.mark.parametrize(
    ("syntax", "frame", "fields", "message"),
    [
        (uid.JPEGBaseline8Bit, with_bytes(JPEG, b"\xff\xc0", 5, b"\x7f" * 4), {}, "the shape"),
        (uid.JPEGBaseline8Bit, JPEG, {"Rows": 8, "Columns": 6}, "the shape"),
        (uid.JPEGBaseline8Bit, JPEG + bytes(10**5), {"NumberOfFrames": 10**5}, "has only 1"),
        (uid.JPEG2000, with_bytes(JPEG_2000, b"\xff\x51", 6, b"\0\0\x7f\0" * 2), {}, "the shape"),
        (uid.JPEG2000, b"\0\0\0\x0cjP  " + bytes(60), {}, "not JPEG 2000"),
        (uid.RLELossless, RLE_HEADER + b"\x81\0" * 10**5, {}, "cannot take"),
        (uid.RLELossless, RLE_HEADER + b"\x81\0", {"Rows": 30000, "Columns": 30000}, "truncated"),
    ],
    ids=range(7),
)
def test_the_size_that_a_frame_claims_is_checked_first(syntax, frame, fields, message):
    write_compressed([frame], syntax, **fields)
    with pytest.raises(OSError, match=f"a.dcm is damaged.*{message}"):
        sw.open("a.dcm").compute()


def test_a_deflated_file_is_inflated_only_as_far_as_its_pixels():
    write_dicom(PLANE[None], "s", syntax=uid.DeflatedExplicitVRLittleEndian)
    assert_same(sw.open("s")[0], PLANE)
    data = Path("s/1IM0").read_bytes()
    start = 144 + int.from_bytes(data[140:144], "little")
    content = zlib.decompress(data[start:], -15) + bytes(2**26)
    Path("a.dcm").write_bytes(data[:start] + zlib.compress(content, 1, wbits=-15))
    tracemalloc.start()
    try:
        assert_same(sw.open("a.dcm")[0], PLANE)
        assert tracemalloc.get_traced_memory()[1] < 2**23
    finally:
        tracemalloc.stop()


def test_values_that_bend_the_standard_leave_no_trace_from_any_thread():
    write("a.dcm", PLANE, 0, EchoTime=777.5, SeriesInstanceUID="1.2.345")
    data = Path("a.dcm").read_bytes().replace(b"777.5", b"later").replace(b"1.2.345", b"1.2.0_5")
    Path("a.dcm").write_bytes(data)
    assert_same(sw.open("a.dcm")[0], PLANE)
    before, path = list(warnings.filters), os.path.abspath("a.dcm")
    with ThreadPoolExecutor(4) as pool:
        planes = list(pool.map(lambda _: sw.open(path).compute()[0], range(40)))
    assert_same(np.array(planes), np.array([PLANE] * 40))
    assert warnings.filters == before
