"""Each private part of another library that we use. A failure names the part and its adapter."""

import dataclasses
import importlib
import inspect
import io
import re
import tomllib
from pathlib import Path

import numpy as np
import openpyxl
import pytest

import slabwise as sw
from slabwise.kernels.cpu import jit

ADAPTERS = {
    "napari": "viewer/napari_patches.py",
    "nd2": "formats/microscopes/nd2.py",
    "numba": "kernels/cpu/compiler.py",
    "openpyxl": "tables/workbooks.py",
    "s3fs": "storage/remote/connection.py",
    "zarr": "formats/wrapped.py",
    "multiprocessing": "training/counts.py",
    "warnings": "geometry/messages/warning.py",
}
PRIVATE_NAMES = {
    "napari": "_thumbnail_level _level_materializer _slicing_state _layer_slicer _force_sync "
    "_multiscale_data _get_properties _reset_editable _refresh_caches_from_region "
    "_partial_labels_refresh _updated_slice _save_history",
    "nd2": "_rdr _frame_offsets",
    "numba": "_nrt global_compiler_lock _get_compiled_object llvm_func_name",
    "openpyxl": "WorkSheetParser _get_source _shared_strings _date_formats _timedelta_formats",
    "s3fs": "_error_wrapper version_id_kw _call_s3",
    "zarr": "zarr.core",
    "multiprocessing": "get_spawning_popen",
    "warnings": "_get_filters",
}


def assert_has(library, owner, *names):
    for name in names:
        assert hasattr(owner, name), f"{library} has lost {name}; mend {ADAPTERS[library]}"


def test_each_library_has_one_adapter_and_an_upper_bound():
    root = Path(sw.__file__).parent
    texts = {p.relative_to(root).as_posix(): p.read_text("utf-8") for p in root.rglob("*.py")}
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    required = [*project["dependencies"], *extras["view"], *extras["s3"], *extras["microscopes"]]
    for library, adapter in ADAPTERS.items():
        for name in PRIVATE_NAMES[library].split():
            used = re.compile(rf"{re.escape(name)}(?<!\w{re.escape(name)})\b")
            assert [path for path, text in texts.items() if used.search(text)] == [adapter], name
    bounded = {re.match(r"\w+", line)[0] for line in required if "<" in line}
    assert bounded == ADAPTERS.keys() - {"multiprocessing", "warnings"}


@pytest.mark.parametrize(
    ("module", "names"),
    [
        ("numba.core.compiler_lock", "global_compiler_lock"),
        ("openpyxl.worksheet._reader", "WorkSheetParser"),
        ("s3fs.core", "_error_wrapper version_id_kw"),
        ("zarr.core.sync", "sync"),
        ("multiprocessing.context", "get_spawning_popen"),
    ],
)
def test_a_private_import(module, names):
    assert_has(module.partition(".")[0], importlib.import_module(module), *names.split())


def test_numbas_object_code_and_its_convention_for_calls(monkeypatch, tmp_path):
    def allocate(length):
        return len(np.empty(length))

    def fields(values, number, out):
        out[0], out[1], out[2] = values.size, values.itemsize, values[1, 2] * number
        out[3], out[4], out[5] = values.shape[1], values.strides[0], values.strides[1]
        return len(values)

    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    with pytest.raises(Exception, match=r"NRT required|No implementation of function"):
        jit.compiled(allocate, "int64")
    kernel = jit.compiled(fields, ("int16", 2, "A", False), "float64", ("int64", 1, "C", True))
    values, out = np.arange(24, dtype="i2").reshape(4, 6)[::-1, ::2], np.zeros(6, "i8")
    assert (kernel(values, 0.5, out), *out) == (4, 12, 2, 8, 3, -12, 4), ADAPTERS["numba"]


def test_the_private_members_of_an_openpyxl_sheet():
    file = io.BytesIO()
    openpyxl.Workbook().save(file)
    book = openpyxl.load_workbook(file, read_only=True)
    assert_has("openpyxl", book, "_date_formats", "_timedelta_formats")
    assert_has("openpyxl", book.active, "_get_source", "_shared_strings")


def test_the_private_members_of_an_s3fs_file_system():
    import s3fs

    assert_has("s3fs", s3fs.S3FileSystem, "_call_s3")
    assert inspect.iscoroutinefunction(s3fs.S3FileSystem._call_s3)


def test_the_private_members_of_napari(display):
    """The adapter assigns to most of these, which would succeed even if napari had lost them."""
    pytest.importorskip("napari")
    from napari.components import ViewerModel
    from napari.layers._scalar_field._slice import _ScalarFieldSliceRequest
    from napari.utils._proxies import PublicOnlyProxy

    viewer, levels = ViewerModel(), [np.zeros((4, 4), "u1"), np.zeros((2, 2), "u1")]
    assert_has("napari", PublicOnlyProxy(viewer), "__wrapped__")
    assert_has("napari", viewer, "_layer_slicer")
    assert_has("napari", viewer._layer_slicer, "_force_sync")
    for layer in (viewer.add_image(levels), viewer.add_labels(levels)):
        assert_has("napari", layer, "_thumbnail_level", "_level_materializer", "_slicing_state")
        assert_has("napari", layer._slicing_state, "_make_slice_request_internal")
    assert_has("napari", layer, "_data", "_get_properties", "_reset_editable", "_save_history")
    assert_has("napari", layer, "_refresh_caches_from_region", "_partial_labels_refresh")
    assert_has("napari", layer, "_updated_slice")
    fields = {field.name for field in dataclasses.fields(_ScalarFieldSliceRequest)}
    assert {"data_level", "data_slice", "level_shapes", "slice_input"} <= fields
