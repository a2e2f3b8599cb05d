"""NumPy's answers on arrays and 3D/4D images larger than memory."""

from slabwise.array.core import Array
from slabwise.array.opening import asarray, compute, open
from slabwise.engine.options import options
from slabwise.graph.cache import clear_cache
from slabwise.graph.counters import counters
from slabwise.image.window import window

__version__ = "0.1.0"
__all__ = ["Array", "asarray", "clear_cache", "compute", "counters", "open", "options", "window"]
