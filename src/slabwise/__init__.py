"""NumPy's answers on arrays and 3D/4D images larger than memory."""

import importlib
import os
import threading
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from slabwise.array.applying import apply_gufunc, compute
    from slabwise.array.core import Array
    from slabwise.array.following import follow
    from slabwise.array.genetics.alleles import count_alleles
    from slabwise.array.groups.group import Group, open_group
    from slabwise.array.groups.plates import open_plate
    from slabwise.array.opening import asarray, open, zeros
    from slabwise.array.recording import record
    from slabwise.array.statistics.counting import histogram
    from slabwise.array.statistics.percentiles import percentile
    from slabwise.cache.core import Cache
    from slabwise.engine.options import options
    from slabwise.formats.leftovers import clean
    from slabwise.graph.cache import clear_cache
    from slabwise.image.filters.binary import (
        binary_closing,
        binary_dilation,
        binary_erosion,
        binary_fill_holes,
        binary_hit_or_miss,
        binary_opening,
        binary_propagation,
    )
    from slabwise.image.filters.derivatives import (
        generic_gradient_magnitude,
        generic_laplace,
        laplace,
        prewitt,
        sobel,
    )
    from slabwise.image.filters.generic import generic_filter
    from slabwise.image.filters.grey import (
        black_tophat,
        grey_closing,
        grey_dilation,
        grey_erosion,
        grey_opening,
        maximum_filter,
        median_filter,
        minimum_filter,
        morphological_gradient,
        morphological_laplace,
        percentile_filter,
        rank_filter,
        white_tophat,
    )
    from slabwise.image.filters.linear import (
        convolve,
        correlate,
        gaussian_filter,
        gaussian_gradient_magnitude,
        gaussian_laplace,
        uniform_filter,
    )
    from slabwise.image.filters.one_axis import (
        convolve1d,
        correlate1d,
        gaussian_filter1d,
        maximum_filter1d,
        minimum_filter1d,
        uniform_filter1d,
    )
    from slabwise.image.objects.balls import balls
    from slabwise.image.objects.borders import clear_border
    from slabwise.image.objects.bounds import bounding_box
    from slabwise.image.objects.by_label import (
        center_of_mass,
        find_objects,
        standard_deviation,
        sum_labels,
        variance,
    )
    from slabwise.image.objects.keep import keep_labels
    from slabwise.image.objects.label import label
    from slabwise.image.objects.measure import measure
    from slabwise.image.objects.point_tables import read_points
    from slabwise.image.objects.renumbering import relabel
    from slabwise.image.registration.fuse import fuse
    from slabwise.image.registration.shifts import find_shifts
    from slabwise.image.segmentation.comparing import compare_labels
    from slabwise.image.segmentation.distances import distance_transform_edt, expand_labels
    from slabwise.image.segmentation.peaks import peak_local_max
    from slabwise.image.segmentation.segment import segment
    from slabwise.image.segmentation.spots import find_spots
    from slabwise.image.segmentation.watershed import split_touching, watershed
    from slabwise.image.threshold import threshold_otsu
    from slabwise.image.tiled.frames import map_frames
    from slabwise.image.tiled.mapping import map_overlap
    from slabwise.image.tiled.predict import predict
    from slabwise.image.tiled.tiles import map_tiles, tile_grid
    from slabwise.image.transform.affine import (
        affine_transform,
        rotate,
        shift,
        spline_filter,
        spline_filter1d,
    )
    from slabwise.image.transform.coordinates import map_coordinates
    from slabwise.image.transform.deskew import deskew
    from slabwise.image.transform.downscale import downscale
    from slabwise.image.transform.reorient import reorient
    from slabwise.image.transform.resample import resample
    from slabwise.image.transform.zoom import zoom
    from slabwise.image.window import window
    from slabwise.runtime.counters import counters
    from slabwise.server.serving import serve
    from slabwise.training.adapters import from_monai, from_torchio
    from slabwise.training.augmenting.recipe import Augment
    from slabwise.training.patches import Patches
    from slabwise.training.samplers import LabelSampler, UniformSampler, WeightedSampler
    from slabwise.viewer.pictures.movie import save_movie
    from slabwise.viewer.pictures.snapshot import snapshot
    from slabwise.viewer.window import view

__version__ = "0.1.0"
__all__ = [
    "Array",
    "Augment",
    "Cache",
    "Group",
    "LabelSampler",
    "Patches",
    "UniformSampler",
    "WeightedSampler",
    "affine_transform",
    "apply_gufunc",
    "asarray",
    "balls",
    "binary_closing",
    "binary_dilation",
    "binary_erosion",
    "binary_fill_holes",
    "binary_hit_or_miss",
    "binary_opening",
    "binary_propagation",
    "black_tophat",
    "bounding_box",
    "center_of_mass",
    "clean",
    "clear_border",
    "clear_cache",
    "compare_labels",
    "compute",
    "convolve",
    "convolve1d",
    "correlate",
    "correlate1d",
    "count_alleles",
    "counters",
    "deskew",
    "distance_transform_edt",
    "downscale",
    "expand_labels",
    "find_objects",
    "find_shifts",
    "find_spots",
    "follow",
    "from_monai",
    "from_torchio",
    "fuse",
    "gaussian_filter",
    "gaussian_filter1d",
    "gaussian_gradient_magnitude",
    "gaussian_laplace",
    "generic_filter",
    "generic_gradient_magnitude",
    "generic_laplace",
    "grey_closing",
    "grey_dilation",
    "grey_erosion",
    "grey_opening",
    "histogram",
    "keep_labels",
    "label",
    "laplace",
    "map_coordinates",
    "map_frames",
    "map_overlap",
    "map_tiles",
    "maximum_filter",
    "maximum_filter1d",
    "measure",
    "median_filter",
    "minimum_filter",
    "minimum_filter1d",
    "morphological_gradient",
    "morphological_laplace",
    "open",
    "open_group",
    "open_plate",
    "options",
    "peak_local_max",
    "percentile",
    "percentile_filter",
    "predict",
    "prewitt",
    "rank_filter",
    "read_points",
    "record",
    "relabel",
    "reorient",
    "resample",
    "rotate",
    "save_movie",
    "segment",
    "serve",
    "shift",
    "snapshot",
    "sobel",
    "spline_filter",
    "spline_filter1d",
    "split_touching",
    "standard_deviation",
    "sum_labels",
    "threshold_otsu",
    "tile_grid",
    "uniform_filter",
    "uniform_filter1d",
    "variance",
    "view",
    "watershed",
    "white_tophat",
    "window",
    "zeros",
    "zoom",
]

# Each is imported on first use. That keeps `import slabwise` quick, and lets the command deal with
# Ctrl-C before NumPy is loaded.
_MODULES = {
    "Array": "array.core",
    "histogram": "array.statistics.counting",
    "Group": "array.groups.group",
    "open_group": "array.groups.group",
    "count_alleles": "array.genetics.alleles",
    "apply_gufunc": "array.applying",
    "asarray": "array.opening",
    "compute": "array.applying",
    "open": "array.opening",
    "open_plate": "array.groups.plates",
    "percentile": "array.statistics.percentiles",
    "options": "engine.options",
    "clear_cache": "graph.cache",
    "counters": "runtime.counters",
    "Cache": "cache.core",
    "Augment": "training.augmenting.recipe",
    "bounding_box": "image.objects.bounds",
    "compare_labels": "image.segmentation.comparing",
    "Patches": "training.patches",
    "LabelSampler": "training.samplers",
    "UniformSampler": "training.samplers",
    "WeightedSampler": "training.samplers",
    "from_monai": "training.adapters",
    "from_torchio": "training.adapters",
    "clean": "formats.leftovers",
    "read_points": "image.objects.point_tables",
    "balls": "image.objects.balls",
    "distance_transform_edt": "image.segmentation.distances",
    "expand_labels": "image.segmentation.distances",
    "clear_border": "image.objects.borders",
    "relabel": "image.objects.renumbering",
    "peak_local_max": "image.segmentation.peaks",
    "split_touching": "image.segmentation.watershed",
    "watershed": "image.segmentation.watershed",
    "segment": "image.segmentation.segment",
    "find_spots": "image.segmentation.spots",
    "keep_labels": "image.objects.keep",
    "label": "image.objects.label",
    "measure": "image.objects.measure",
    "reorient": "image.transform.reorient",
    "resample": "image.transform.resample",
    "threshold_otsu": "image.threshold",
    "window": "image.window",
    "zoom": "image.transform.zoom",
    "affine_transform": "image.transform.affine",
    "rotate": "image.transform.affine",
    "shift": "image.transform.affine",
    "spline_filter": "image.transform.affine",
    "spline_filter1d": "image.transform.affine",
    "map_coordinates": "image.transform.coordinates",
    "deskew": "image.transform.deskew",
    "downscale": "image.transform.downscale",
    "find_shifts": "image.registration.shifts",
    "fuse": "image.registration.fuse",
    "convolve": "image.filters.linear",
    "correlate": "image.filters.linear",
    "gaussian_filter": "image.filters.linear",
    "gaussian_gradient_magnitude": "image.filters.linear",
    "gaussian_laplace": "image.filters.linear",
    "uniform_filter": "image.filters.linear",
    "grey_closing": "image.filters.grey",
    "grey_dilation": "image.filters.grey",
    "grey_erosion": "image.filters.grey",
    "grey_opening": "image.filters.grey",
    "maximum_filter": "image.filters.grey",
    "median_filter": "image.filters.grey",
    "minimum_filter": "image.filters.grey",
    "white_tophat": "image.filters.grey",
    "binary_closing": "image.filters.binary",
    "binary_dilation": "image.filters.binary",
    "binary_erosion": "image.filters.binary",
    "binary_propagation": "image.filters.binary",
    "binary_fill_holes": "image.filters.binary",
    "binary_opening": "image.filters.binary",
    "convolve1d": "image.filters.one_axis",
    "correlate1d": "image.filters.one_axis",
    "gaussian_filter1d": "image.filters.one_axis",
    "maximum_filter1d": "image.filters.one_axis",
    "minimum_filter1d": "image.filters.one_axis",
    "uniform_filter1d": "image.filters.one_axis",
    "generic_gradient_magnitude": "image.filters.derivatives",
    "generic_laplace": "image.filters.derivatives",
    "laplace": "image.filters.derivatives",
    "prewitt": "image.filters.derivatives",
    "sobel": "image.filters.derivatives",
    "generic_filter": "image.filters.generic",
    "black_tophat": "image.filters.grey",
    "morphological_gradient": "image.filters.grey",
    "morphological_laplace": "image.filters.grey",
    "percentile_filter": "image.filters.grey",
    "rank_filter": "image.filters.grey",
    "binary_hit_or_miss": "image.filters.binary",
    "center_of_mass": "image.objects.by_label",
    "find_objects": "image.objects.by_label",
    "standard_deviation": "image.objects.by_label",
    "sum_labels": "image.objects.by_label",
    "variance": "image.objects.by_label",
    "map_frames": "image.tiled.frames",
    "map_overlap": "image.tiled.mapping",
    "predict": "image.tiled.predict",
    "zeros": "array.opening",
    "record": "array.recording",
    "follow": "array.following",
    "tile_grid": "image.tiled.tiles",
    "map_tiles": "image.tiled.tiles",
    "serve": "server.serving",
    "save_movie": "viewer.pictures.movie",
    "snapshot": "viewer.pictures.snapshot",
    "view": "viewer.window",
}

# Two threads that import at once could meet in NumPy's circular imports, and a child that is forked
# meanwhile would wait for ever for a half-imported module.
_importing = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_importing.acquire,
        after_in_parent=_importing.release,
        after_in_child=_importing.release,
    )

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _MODULES:
            from slabwise.array import migration_hints as habits

            raise habits.missing("module 'slabwise'", name, habits.OF_THE_PACKAGE)
        with _importing:
            globals()[name] = getattr(importlib.import_module(f"slabwise.{_MODULES[name]}"), name)
        return globals()[name]

    def __dir__() -> list[str]:
        return [*__all__, *(name for name in globals() if name.startswith("__"))]
