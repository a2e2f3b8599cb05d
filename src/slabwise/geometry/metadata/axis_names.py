"""What an axis's name says about it. Names match in any case and in their long forms."""

from __future__ import annotations

import functools

SPACE = ("z", "y", "x")
BATCH = ("well", "position", "tile", "scene", "field", "batch")
NOT_SPACE = ("t", "c", *BATCH)

_LONG_FORMS = {
    "time": "t",
    "timepoint": "t",
    "timestep": "t",
    "frame": "t",
    "channel": "c",
    "ch": "c",
    "pos": "position",
    "stageposition": "position",
    "fov": "field",
    **{name: name for name in BATCH},
}


@functools.lru_cache(1024)
def usual_name(name: str | None) -> str | None:
    """The one spelling by which an axis is known. A name that we do not know is only lowered.

    >>> [usual_name(name) for name in ("T", "Time", "channels", "Wells", "Angle", None)]
    ['t', 't', 'c', 'well', 'angle', None]
    """
    if name is None:
        return None
    word = name.lower().replace("_", "").replace(" ", "")
    return _LONG_FORMS.get(word) or _LONG_FORMS.get(word.removesuffix("s"), name.lower())
