"""The names under which release 0.1.0 hashed what has since been moved or renamed.

Fingerprints use these, so that the release's cache entries and unfinished saves still fit.
"""

MODULES = {
    "array.statistics.counting": "array.counting",
    "array.statistics.percentiles": "array.percentiles",
    "image.filters.binary": "image.filtering.binary",
    "image.filters.footprints": "image.filtering.footprints",
    "image.filters.grey": "image.filtering.grey",
    "image.filters.linear": "image.filtering.linear",
    "image.filters.passes": "image.filtering.passes",
    "image.objects.balls": "image.balls",
    "image.objects.keep": "image.keep",
    "image.objects.label": "image.label",
    "image.objects.measure": "image.measure",
    "image.objects.point_tables": "image.point_tables",
    "image.tiled.frames": "image.filtering.frames",
    "image.tiled.functions": "image.filtering.functions",
    "image.tiled.mapping": "image.filtering.mapping",
    "image.tiled.models": "image.models",
    "image.tiled.predict": "image.predict",
    "image.transform.interpolating": "image.interpolating",
    "image.transform.resample": "image.resample",
    "image.transform.zoom": "image.zoom",
    "runtime.counters": "graph.counters",
}
"""For each module below `slabwise` whose functions can be part of an expression."""

CLASSES = {"_FoundBounds": "Statistic"} | dict.fromkeys(
    ["Median", "WholeMedian", "Weighted"], "BySciPy"
)
FIELDS = {"has_barrier": "has_summary"}
DROPPED_FIELDS: dict[str, dict[str, object]] = {"_Label": {"axes": ()}, "_Keep": {"axes": ()}}
