"""Errors that say what to write instead of a name or keyword from another library.

For example, `sw.open(path, chunks=64)` is answered with how to choose chunks when saving.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, ParamSpec, TypeVar

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")

_SAVE = "use a.save(path)"
_CHUNKS = "chunks are chosen for you; to shape a stored layout, use a.save(path, chunks=...)"
OF_ARRAYS = {
    **dict.fromkeys(("to_zarr", "to_hdf5", "store", "tofile"), _SAVE),
    **dict.fromkeys(("values", "numpy", "get_fdata", "load"), "use a.compute()"),
    **{name: f"use sw.{name}(a, ...)" for name in ("zoom", "window", "label", "map_overlap")},
    "rechunk": _CHUNKS,
    "map_blocks": "use sw.map_overlap or sw.map_frames",
}
OF_THE_PACKAGE = {
    **dict.fromkeys(("imread", "load", "from_zarr", "open_zarr", "read"), "use sw.open(path)"),
    **dict.fromkeys(("from_array", "array", "from_dask"), "use sw.asarray(x)"),
    **dict.fromkeys(("save", "imwrite", "to_zarr"), _SAVE),
    **dict.fromkeys(("regionprops", "regionprops_table"), "use sw.measure"),
    **dict.fromkeys(("rescale", "resize"), "use sw.zoom"),
    **dict.fromkeys(("block_reduce", "downscale_local_mean", "coarsen"), "use sw.downscale"),
    **dict.fromkeys(("stitch", "mosaic"), "use sw.fuse"),
    "phase_cross_correlation": "use sw.find_shifts",
    "warp": "use sw.map_coordinates",
    "sum": "use a.sum() for NumPy's, and sw.sum_labels for SciPy's",
    **{
        name: f"use np.{name} for NumPy's, and sw.measure(labels, image) for SciPy's"
        for name in ("mean", "minimum", "maximum")
    },
    "median": "use sw.percentile(a, 50) for NumPy's, and sw.measure(labels, image) for SciPy's",
    **dict.fromkeys(
        ("generate_binary_structure", "iterate_structure"), "a structure is small, so use SciPy's"
    ),
}

_FIRST_ARGUMENT = ("input", "image")
"""SciPy's and scikit-image's names for the array."""
_OF_KEYWORDS: dict[str, str | tuple[str, ...]] = {
    "chunks chunksize blocksize": _CHUNKS,
    "output out": "use the result, and .astype(dtype) for another dtype",
    "scheduler num_workers": "use sw.options(workers=...)",
    "component dataset series": "use key=",
    "dims dimension_names": "use axes=",
    "compressor compressors": "use compression=",
    "channel_axis": "name that axis 'c' with .with_meta(axes=...), and it is left alone",
    "preserve_range": "values are never rescaled, so leave it out",
    "anti_aliasing": "use sw.zoom(..., antialias=True)",
    "output_shape": "use sw.zoom(..., shape=...)",
    "intensity_image": "use image=",
    "return_num": "the number of labels is the result's .count",
    "depth": "use halo=",
    "footprint selem structure": ("footprint", "structure"),
    "kernel_size ksize window_size": ("size",),
    "scale factor scale_factor": ("zoom",),
    "axcodes orientation": ("to",),
    "voxel_size pixdim resolution sampling": ("spacing",),
    "kernel": ("weights", "footprint", "structure"),
    "input": ("image",),
    "axis": ("axes",),
    "axes": ("axis",),
    "dtype": ("output",),
    "boundary": ("mode",),
    "open: mode": "sources are only read; write with a.save(path)",
    "open_group: mode": "sources are only read; write with a.save(path, key)",
    "save: mode": "use overwrite=True to replace a target, and key= to add to a group",
    "asarray: dtype": "use sw.asarray(x).astype(dtype)",
    "read_points: sheet_name": "use sheet=",
    "read_points: sep delimiter decimal encoding header skiprows": (
        "it is found from the file, so leave it out"
    ),
    "distance_transform_edt: distances indices": "arrays are immutable, so use the result",
    "map_overlap: boundary": "use mode=, with SciPy's names, and cval=",
    "map_overlap: meta": "use dtype=",
    "map_overlap: trim": "the halo is always cut off, so return the whole block",
    "map_frames: axis axes": "use per= for the axes that count frames",
    "predict: roi_size": "use size=",
    "predict: sw_batch_size": "use batch_size=",
    "predict: predictor": "use model=",
    "predict: mode": "use blend=",
    "predict: device": "move the model there with model.to(device), and its batches follow",
    "resample: zoom": "use sw.zoom for a factor",
    "warm: num_workers": "use threads=",
    "Patches: patch_size roi_size spatial_size": "use size=",
    "Patches: samples_per_volume num_samples": "use per_subject=",
    "Patches: batch_size": "use patches.loader(batch_size=...)",
    "Patches: num_workers": "use patches.loader(num_workers=...)",
    "Patches: shuffle": "use patches.loader(shuffle=...)",
    "Patches: cache_dir": "use cache=sw.Cache(folder)",
    "LabelSampler: patch_size": "give the size to sw.Patches",
    "LabelSampler: label_name": "use key=",
    "LabelSampler: label_probabilities": "use probabilities=",
    "WeightedSampler: patch_size": "give the size to sw.Patches",
    "WeightedSampler: probability_map": "use key=",
}
"""Hints for other libraries' keywords. Of the rows that fit, the last counts.

A row that begins with a function's name and a colon is for that function only. A hint is either
the text to show, or our own keywords, of which the first that the function has is suggested.
"""


def explaining_keywords(
    function: Callable[_Parameters, _Result],
) -> Callable[_Parameters, _Result]:
    """Lets a public function take `input=` as in SciPy, and say what replaces other keywords."""
    code = inspect.unwrap(function).__code__
    first, *others = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    known, takes_any = {first, *others}, bool(code.co_flags & inspect.CO_VARKEYWORDS)
    title = function.__qualname__.removesuffix(".__init__").rpartition(".")[2]

    @functools.wraps(function)
    def checked(*arguments: Any, **keywords: Any) -> _Result:
        for name in [name for name in keywords if name not in known]:
            if name in _FIRST_ARGUMENT and not arguments and first not in keywords:
                keywords[first] = keywords.pop(name)
            elif not takes_any:
                raise refused_keyword(title, name, others)
        return function(*arguments, **keywords)

    return checked


def refused_keyword(function: str, keyword: str, known: list[str]) -> TypeError:
    hint: str | tuple[str, ...] = ()
    for row, offered in _OF_KEYWORDS.items():
        only_for, _, keywords = row.rpartition(": ")
        if only_for in ("", function) and keyword in keywords.split():
            hint = offered
    if isinstance(hint, str):
        remedy = hint
    elif ours := [name for name in hint if name in known]:
        remedy = f"use {ours[0]}="
    else:
        listing = ", ".join(f"{name}=" for name in known)
        remedy = f"it takes {listing}" if known else "leave it out"
    return TypeError(f"slabwise's {function} does not take {keyword}=; {remedy}")


def missing(owner: str, name: str, remedies: Mapping[str, str]) -> AttributeError:
    remedy = f"; {remedies[name]}" if name in remedies else ""
    return AttributeError(f"{owner} has no attribute {name!r}{remedy}")
