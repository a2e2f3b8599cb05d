"""NumPy's answers on arrays and 3D/4D images larger than memory."""

import importlib
from typing import TYPE_CHECKING, Any

from slabwise.array.core import Array
from slabwise.array.counting import histogram
from slabwise.array.group import Group, open_group
from slabwise.array.opening import asarray, compute, open
from slabwise.array.percentiles import percentile
from slabwise.engine.options import options
from slabwise.graph.cache import clear_cache
from slabwise.graph.counters import counters

if TYPE_CHECKING:
    from slabwise.cache.core import Cache
    from slabwise.formats.points.tables import read_points
    from slabwise.image.balls import balls
    from slabwise.image.keep import keep_labels
    from slabwise.image.label import label
    from slabwise.image.measure import measure
    from slabwise.image.resample import reorient, resample
    from slabwise.image.threshold import threshold_otsu
    from slabwise.image.window import window
    from slabwise.image.zoom import zoom
    from slabwise.training.adapters import from_monai, from_torchio
    from slabwise.training.patches import Patches
    from slabwise.training.samplers import LabelSampler, UniformSampler, WeightedSampler
    from slabwise.viewer.snapshot import snapshot
    from slabwise.viewer.window import view

__version__ = "0.1.0"
__all__ = [
    "Array",
    "Cache",
    "Group",
    "LabelSampler",
    "Patches",
    "UniformSampler",
    "WeightedSampler",
    "asarray",
    "balls",
    "clear_cache",
    "compute",
    "counters",
    "from_monai",
    "from_torchio",
    "histogram",
    "keep_labels",
    "label",
    "measure",
    "open",
    "open_group",
    "options",
    "percentile",
    "read_points",
    "reorient",
    "resample",
    "snapshot",
    "threshold_otsu",
    "view",
    "window",
    "zoom",
]

# These are imported on first use, which keeps `import slabwise` quick.
_MODULES = {
    "Cache": "cache.core",
    "Patches": "training.patches",
    "LabelSampler": "training.samplers",
    "UniformSampler": "training.samplers",
    "WeightedSampler": "training.samplers",
    "from_monai": "training.adapters",
    "from_torchio": "training.adapters",
    "read_points": "formats.points.tables",
    "balls": "image.balls",
    "keep_labels": "image.keep",
    "label": "image.label",
    "measure": "image.measure",
    "reorient": "image.resample",
    "resample": "image.resample",
    "threshold_otsu": "image.threshold",
    "window": "image.window",
    "zoom": "image.zoom",
    "snapshot": "viewer.snapshot",
    "view": "viewer.window",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _MODULES:
            raise AttributeError(f"module 'slabwise' has no attribute {name!r}")
        return getattr(importlib.import_module(f"slabwise.{_MODULES[name]}"), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *_MODULES})
