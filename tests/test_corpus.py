"""Real public files, written by many tools, have their known values and geometry."""

import contextlib
import hashlib
import json
import tarfile

import numpy as np
import pytest
from support import CORPUS, require_corpus

import slabwise as sw

FORMATS = ("zarr_v2", "zarr_v3", "ome_zarr", "vcf_zarr")


def _entries():
    if not CORPUS.is_dir():
        return [None]
    arrays = json.loads((CORPUS / "expected.json").read_text())["arrays"]
    return [entry for entry in arrays if entry["format"] in FORMATS]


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


@pytest.mark.parametrize("entry", _entries(), ids=lambda e: e and f"{e['path']}:{e['inner']}")
def test_values_and_geometry(entry, locate):
    require_corpus()
    with (
        pytest.warns(UserWarning, match="reads as empty")
        if "warning" in entry
        else contextlib.nullcontext()
    ):
        a = sw.open(locate(entry["path"]), entry["inner"])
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
