"""What to write here, for names that users bring from other libraries."""

from __future__ import annotations

from collections.abc import Mapping

_SAVE = "use a.save(path)"
OF_ARRAYS = {
    **dict.fromkeys(("to_zarr", "to_hdf5", "store", "tofile"), _SAVE),
    **dict.fromkeys(("values", "numpy", "get_fdata", "load"), "use a.compute()"),
    **{name: f"use sw.{name}(a, ...)" for name in ("zoom", "window", "label", "map_overlap")},
    "rechunk": "chunks are chosen for you; to shape a stored layout, use a.save(path, chunks=...)",
    "map_blocks": "use sw.map_overlap or sw.map_frames",
    "isel": "use a.oindex[...], or a group's isel",
}
OF_THE_PACKAGE = {
    **dict.fromkeys(("imread", "load", "from_zarr", "open_zarr", "read"), "use sw.open(path)"),
    **dict.fromkeys(("from_array", "array", "from_dask"), "use sw.asarray(x)"),
    **dict.fromkeys(("save", "imwrite", "to_zarr"), _SAVE),
    **dict.fromkeys(("regionprops", "regionprops_table"), "use sw.measure"),
    **dict.fromkeys(("rescale", "resize"), "use sw.zoom"),
}


def missing(owner: str, name: str, remedies: Mapping[str, str]) -> AttributeError:
    remedy = f"; {remedies[name]}" if name in remedies else ""
    return AttributeError(f"{owner} has no attribute {name!r}{remedy}")
