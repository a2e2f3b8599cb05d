"""NumPy's answers on arrays and 3D/4D images larger than memory."""

from slabwise.array.core import Array
from slabwise.array.counting import histogram
from slabwise.array.group import Group, open_group
from slabwise.array.opening import asarray, compute, open
from slabwise.array.percentiles import percentile
from slabwise.engine.options import options
from slabwise.graph.cache import clear_cache
from slabwise.graph.counters import counters
from slabwise.image.resample import reorient, resample
from slabwise.image.threshold import threshold_otsu
from slabwise.image.window import window
from slabwise.image.zoom import zoom

__version__ = "0.1.0"
__all__ = [
    "Array",
    "Group",
    "asarray",
    "clear_cache",
    "compute",
    "counters",
    "histogram",
    "open",
    "open_group",
    "options",
    "percentile",
    "reorient",
    "resample",
    "threshold_otsu",
    "window",
    "zoom",
]
