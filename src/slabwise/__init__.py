"""NumPy's answers on arrays and 3D/4D images larger than memory."""

from slabwise.array.core import Array
from slabwise.array.counting import histogram
from slabwise.array.group import Group, open_group
from slabwise.array.opening import asarray, compute, open
from slabwise.array.percentiles import percentile
from slabwise.engine.options import options
from slabwise.formats.points.tables import read_points
from slabwise.graph.cache import clear_cache
from slabwise.graph.counters import counters
from slabwise.image.balls import balls
from slabwise.image.keep import keep_labels
from slabwise.image.label import label
from slabwise.image.measure import measure
from slabwise.image.resample import reorient, resample
from slabwise.image.threshold import threshold_otsu
from slabwise.image.window import window
from slabwise.image.zoom import zoom

__version__ = "0.1.0"
__all__ = [
    "Array",
    "Group",
    "asarray",
    "balls",
    "clear_cache",
    "compute",
    "counters",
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
    "threshold_otsu",
    "window",
    "zoom",
]
