"""Tables with a column `track_id` as napari's Tracks layers."""

from __future__ import annotations

from typing import Any

import numpy as np
from napari import layers

from slabwise.geometry.messages.warning import warn
from slabwise.tables.columns import plain_name

_LARGEST_ID = 2**24
"""napari keeps an entry for every id up to the largest."""


def tracks_layer(points: Any, table: Any) -> Any:
    """Lines through the points of a layer that was made from `table`, or None if it has no track.

    A row with a blank or negative id belongs to no track.
    """
    import pandas as pd

    column = next((name for name in table if plain_name(name) == "trackid"), None)
    if column is None or "frame" not in table:
        return None
    if points.axis_labels[0] != "t" or points.ndim > 4 or (table["frame"] < 0).any():
        warn(
            f"{points.name} is shown without its tracks, for which napari needs the axes t, y, x "
            f"or t, z, y, x and frames from 0 on; its axes are {', '.join(points.axis_labels)}"
        )
        return None
    given = table[column]
    numbers = pd.to_numeric(given, errors="coerce").to_numpy(float, na_value=np.nan)
    is_blank = given.isna() | given.astype(str).str.strip().isin(["", "None"])
    is_tracked = ~is_blank.to_numpy() & ~(numbers < 0)
    if not is_tracked.any():
        return None
    ids = numbers[is_tracked]
    if not ((ids == np.floor(ids)) & (ids <= _LARGEST_ID)).all():
        ids = pd.factorize(given[is_tracked])[0]
    features = points.features[is_tracked].select_dtypes("number").astype(float)
    return layers.Tracks(
        np.column_stack([ids, points.data[is_tracked]]),
        name=f"{points.name} tracks",
        features=features.assign(track_id=ids.astype(np.int64)).reset_index(drop=True),
        visible=False,
        **{name: getattr(points, name) for name in ("scale", "translate", "axis_labels", "units")},
    )
