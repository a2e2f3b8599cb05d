"""Real public files, written by many tools, have their known values and geometry."""

import contextlib
import hashlib
import json
import tarfile

import numpy as np
import pytest
import zarr
from support import CORPUS, require_corpus

import slabwise as sw

UNITS = {"micron": "micrometer", "\\u00B5m": "micrometer", "mm": "millimeter", "sec": "second"}


def each_entry(*formats, listing="expected.json"):
    entries = [None]
    if CORPUS.is_dir():
        arrays = json.loads((CORPUS / listing).read_text())["arrays"]
        entries = [entry for entry in arrays if entry["format"] in formats or not formats]
        assert {entry["format"] for entry in entries} >= set(formats)
    return pytest.mark.parametrize(
        "entry", entries, ids=lambda e: e and f"{e['path']}:{e.get('inner', e.get('key'))}"
    )


@pytest.fixture(scope="module")
def locate(tmp_path_factory):
    folder = tmp_path_factory.mktemp("corpus")

    def path_of(name):
        require_corpus()
        if not name.endswith(".tar.gz"):
            return CORPUS / name
        unpacked = folder / name.rpartition("/")[2].removesuffix(".tar.gz")
        if not unpacked.exists():
            with tarfile.open(CORPUS / name) as archive:
                archive.extractall(folder, filter="data")
        return unpacked

    return path_of


def digest(values):
    if values.dtype.kind in "TO":
        text = json.dumps(values.ravel().tolist(), ensure_ascii=False, separators=(",", ":"))
        return hashlib.sha256(text.encode()).hexdigest()
    return hashlib.sha256(values.reshape(-1).view("u1")).hexdigest()


@each_entry("zarr_v2", "zarr_v3", "ome_zarr", "vcf_zarr")
def test_zarr(entry, locate):
    require_corpus()
    a = sw.open(locate(entry["path"]), entry["inner"])
    if entry["inner"] == "nested_legacy":
        # zarr misses these chunks. It finds the same ones in "nested", which states its separator.
        entry = entry | {"sha256": digest(zarr.open_array(locate(entry["path"]) / "nested")[...])}
    assert a.shape == tuple(entry["shape"])
    assert entry["dtype"] == "str" or a.dtype == np.dtype(entry["dtype"])
    assert digest(a.compute()) == entry["sha256"]
    if "axes" in entry:
        assert a.axes == tuple(axis["name"] for axis in entry["axes"])
        assert a.units == tuple(axis.get("unit") for axis in entry["axes"])
        assert a.spacing == tuple(entry["scale"])
        assert a.origin == tuple(entry.get("translation", [0] * a.ndim))
    elif "dimension_names" in entry:
        assert a.axes == tuple(entry["dimension_names"])


def checked(entry, locate):
    require_corpus()
    a = sw.open(locate(entry["path"]), entry["inner"])
    dtype = entry["dtype"] if isinstance(entry["dtype"], str) else list(map(tuple, entry["dtype"]))
    values = a.compute()
    if entry["format"] == "dicom" and values.dtype.kind in "iu":
        values = values.astype(dtype, casting="safe")
    if entry["format"] == "n5":
        assert digest(values) == entry["sha256_axes_reversed"]
        values = np.ascontiguousarray(values.T)
    assert (values.shape, values.dtype) == (tuple(entry["shape"]), np.dtype(dtype))
    assert digest(values) == entry["sha256"]
    return a


@each_entry("n5", "npy", "hdf5")
def test_containers(entry, locate):
    is_packed = entry and entry["path"] == "hdf5/small.mnc" and entry["inner"].endswith("/image")
    with pytest.warns(UserWarning, match="image-min") if is_packed else contextlib.nullcontext():
        a = checked(entry, locate)
    if "axes" in entry:
        assert a.axes == tuple(name[0] for name in entry["axes"])
    if "spacing" in entry:
        assert a.spacing == pytest.approx(entry["spacing"])


def test_an_n5_pyramid(locate):
    a = sw.open(locate("n5/segmentation.n5.tar.gz"), level=1)
    assert (a.shape, a.axes) == ((128,) * 3, ("z", "y", "x"))
    assert (a.spacing, a.origin) == ((10,) * 3, (2.5,) * 3)


def test_minc_lies_where_nibabel_puts_it(locate):
    import nibabel

    path = locate("hdf5/small.mnc")
    with pytest.warns(UserWarning, match="packed values"):
        found = sw.open(path, "minc-2.0/image/0/image").affine
    np.testing.assert_allclose(found, nibabel.load(path).affine, atol=1e-9)


@each_entry("tiff", "tiff_folder")
def test_tiff(entry, locate):
    a = checked(entry, locate)
    assert a.axes == tuple({"S": "c", "I": None}.get(n, n.lower()) for n in entry["axes"])
    for name, step in entry.get("spacing", {}).items():
        if name.lower() in a.axes:
            assert a.spacing[a.axes.index(name.lower())] == pytest.approx(step, rel=1e-12)
    assert a.units[a.axes.index("x")] == UNITS.get(entry.get("unit"))


def test_an_aperio_slide(locate):
    a = sw.open(locate("svs/cmu_small_region.svs"))
    assert (a.shape, a.axes, a.spatial_axes) == ((2967, 2220, 3), tuple("yxc"), (0, 1))
    assert (a.spacing, a.units[0]) == ((0.499, 0.499, 1), "micrometer")


@each_entry("nifti")
def test_nifti(entry, locate):
    a = checked(entry, locate)
    assert a.axes == tuple("xyzt"[: a.ndim])
    assert a.spacing == pytest.approx(entry["spacing"], rel=1e-5)
    assert a.units[0] == UNITS.get(entry["units"][0])
    np.testing.assert_allclose(a.affine, entry["affine"], atol=1e-6)
    saved = a.save("copy.nii.gz")
    assert (digest(saved.compute()), saved.axes) == (entry["sha256"], a.axes)
    np.testing.assert_allclose(saved.affine, entry["affine"], atol=1e-4)


@each_entry("nrrd", "metaimage", "dicom")
def test_what_itk_reads(entry, locate):
    if entry and "warning" in entry:
        assert entry["path"] in ("dicom/ge_fmri_001", "dicom/pydicom_98892003_MR700")
        return
    is_dose = entry and entry["path"] == "dicom/rtdose.dcm"
    with pytest.warns(UserWarning, match="dose scale") if is_dose else contextlib.nullcontext():
        a = checked(entry, locate)
    if "spacing_xyz" in entry:
        rank = len(entry["spacing_xyz"])
        assert a.axes[:rank] == tuple("zyx"[-rank:])
        assert a.spacing[:rank] == pytest.approx(entry["spacing_xyz"][::-1], rel=1e-4)
        lps = (np.diag([-1, -1, 1, 1]) @ a.affine)[:rank, [*range(rank)[::-1], 3]]
        np.testing.assert_allclose(lps, entry["affine_lps"][:rank], atol=2e-3)


def test_a_dicom_time_series_matches_its_nifti(locate):
    with pytest.warns(UserWarning, match="repeats 2 times"):
        series = sw.open(locate("dicom/ge_fmri_001"))
    truth = sw.open(locate("nifti/ge_fmri_001_ground_truth.nii.gz"))
    assert series.axes == tuple("tzyx")
    np.testing.assert_array_equal(series.T, truth)
    np.testing.assert_allclose(series.T.affine, truth.affine, atol=1e-3)


def test_dicom_slices_of_differing_orientation_get_no_geometry(locate):
    folder = locate("dicom/pydicom_98892003_MR700")
    with pytest.raises(ValueError, match=r"not one volume: .* differs in orientation"):
        sw.open(folder)
    with pytest.warns(UserWarning, match="no affine"):
        stacked = sw.open(sorted(folder.iterdir()))
    assert (stacked.shape, stacked.affine) == ((7, 16, 16), None)


@pytest.mark.parametrize("version", ["0.4", "0.5"])
def test_images_open_without_a_key_and_labels_by_theirs(version, locate):
    path = locate(f"ome_zarr/zarr_java_v{version}.ome.zarr")
    assert (sw.open(path).shape, sw.open(path).kind) == ((1, 2, 8, 16, 16), "image")
    assert sw.open(path).channel_names == ("DAPI", "GFP")
    assert sw.open(path, level=1).shape == (1, 2, 4, 8, 8)
    assert sw.open(path, "labels/nuclei").kind == sw.open(path / "labels/nuclei").kind == "labels"
    with pytest.raises(IndexError, match="levels 0 to 1"):
        sw.open(path, level=2)


def test_plates_and_series(locate):
    assert sw.open(locate("ome_zarr/zarr_java_v0.5_hcs.ome.zarr"), "A/1/0").ndim == 5
    with pytest.raises(ValueError, match="its keys are '0', '1'"):
        sw.open(locate("ome_zarr/fiji_bf2raw_v5.ome.zarr"))


@each_entry(listing="expected_more.json")
def test_instruments_and_genotypes(entry, locate):
    require_corpus()
    unapplied = {"mrc/EMD-3001.map": "94.326", "ome_zarr_06/dev1_mapAxis.zarr": "mapAxis"}
    text = unapplied.get(entry["path"])
    with pytest.warns(UserWarning, match=text) if text else contextlib.nullcontext():
        a = sw.open(locate(entry["path"]), entry.get("key"), level=entry.get("level", 0))
    assert (a.shape, a.dtype) == (tuple(entry["shape"]), entry["dtype"])
    assert digest(a.compute()) == entry["sha256"]
    assert list(a.axes or [None] * a.ndim) == entry["axes"]
    for name, step in entry.get("spacing", {}).items():
        assert a.spacing[a.axes.index(name)] == pytest.approx(step, rel=1e-9)
        assert a.units[a.axes.index(name)] == entry["unit"]
    if "c" in entry["axes"] and "channel_names" in entry:
        assert list(a.channel_names) == entry["channel_names"]
    if "affine" in entry:
        np.testing.assert_allclose(a.affine, entry["affine"])
