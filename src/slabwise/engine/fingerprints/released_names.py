"""The names under which release 0.1.0 hashed what has since been moved or renamed.

Fingerprints use these, so that the release's cache entries and unfinished saves still fit.
"""

_LATER_PACKAGES = (
    "array.groups",
    "array.routines",
    "array.saving",
    "array.statistics",
    "formats.zarr.reading",
    "geometry.interpolation",
    "geometry.metadata",
    "graph.barriers",
    "graph.nodes",
    "graph.programs",
    "image.objects",
    "image.transform",
)
"""The release had the modules of these packages one level higher."""

_MODULES = {
    "image.filters.binary": "image.filtering.binary",
    "image.filters.footprints": "image.filtering.footprints",
    "image.filters.grey": "image.filtering.grey",
    "image.filters.linear": "image.filtering.linear",
    "image.filters.passes": "image.filtering.passes",
    "image.tiled.frames": "image.filtering.frames",
    "image.tiled.functions": "image.filtering.functions",
    "image.tiled.mapping": "image.filtering.mapping",
    "image.tiled.models": "image.models",
    "image.tiled.predict": "image.predict",
    "runtime.counters": "graph.counters",
}
"""The other moved modules whose functions can be part of an expression."""

CLASSES = {"_FoundBounds": "Statistic"} | dict.fromkeys(
    ["Median", "WholeMedian", "Weighted"], "BySciPy"
)
FIELDS = {"has_barrier": "has_summary"}
DROPPED_FIELDS: dict[str, dict[str, object]] = {"_Label": {"axes": ()}, "_Keep": {"axes": ()}}


def module(name: str) -> str:
    """The release's name for a module. Those of other packages keep theirs."""
    if not name.startswith("slabwise."):
        return name
    inner = name.removeprefix("slabwise.")
    package, _, last = inner.rpartition(".")
    if package in _LATER_PACKAGES:
        return f"slabwise.{package.rpartition('.')[0]}.{last}"
    return f"slabwise.{_MODULES.get(inner, inner)}"
