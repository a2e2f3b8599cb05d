"""A table as the page shows it: sorted, in pages of text, and as a download."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from slabwise.formats.metadata.record import Json
from slabwise.geometry.indices import IntArray
from slabwise.geometry.messages.text import counted
from slabwise.server.work import Refusal
from slabwise.tables.csv_writer import to_csv
from slabwise.viewer.layers.rows import cell_text

MAX_PAGE_CELLS = 100_000
_LONGEST_CELL = 1000
_CELLS_AT_ONCE = 2**18


class Table:
    """Sorts and pages a copy of a DataFrame. An index that is not row numbers becomes columns."""

    def __init__(self, frame: Any) -> None:
        is_numbering = frame.index.names == [None] and frame.index.dtype.kind in "iu"
        self.frame = frame.reset_index(drop=is_numbering, allow_duplicates=True)
        self.names = [
            " ".join(map(str, name)).strip() if isinstance(name, tuple) else str(name)
            for name in self.frame.columns
        ]
        self.frame.columns = self.names
        self.order = functools.lru_cache(maxsize=1)(self._order)

    def _order(self, column: int | None, is_descending: bool) -> IntArray | range:
        """The rows' numbers. Blanks come last, and equal cells keep their order."""
        if column is None:
            return range(len(self.frame))
        if column >= len(self.names):
            raise Refusal(
                400, f"sort is {column}, and the table has {counted(len(self.names), 'column')}"
            )
        cells, how = self.frame.iloc[:, column], {"ascending": not is_descending, "kind": "stable"}
        try:
            ordered = cells.sort_values(**how)
        except (TypeError, ValueError):
            # Numbers among texts have no order but that of their texts.
            ordered = cells.map(str, na_action="ignore").sort_values(**how)
        return np.asarray(ordered.index)

    def page(self, order: IntArray | range, start: int, count: int) -> Json:
        """Cells are text, since a browser would round a large integer."""
        count = min(count, max(MAX_PAGE_CELLS // max(len(self.names), 1), 1))
        rows = np.asarray(order[start : start + count], int)
        part = self.frame.iloc[rows]
        columns = [_texts(part.iloc[:, number]) for number in range(len(self.names))]
        return {
            "total": len(self.frame),
            "count": count,
            "columns": self.names,
            "are_numbers": [dtype.kind in "iuf" for dtype in self.frame.dtypes],
            "numbers": rows.tolist(),
            "rows": list(zip(*columns)),
        }

    def csv(self, order: IntArray | range) -> Iterator[str]:
        step = max(_CELLS_AT_ONCE // max(len(self.names), 1), 1)
        for start in range(0, max(len(order), 1), step):
            rows = np.asarray(order[start : start + step], int)
            yield to_csv(self.frame.iloc[rows], has_header=not start)


def _texts(column: Any) -> list[str]:
    texts = ("" if is_blank else cell_text(cell) for cell, is_blank in zip(column, column.isna()))
    return [text if len(text) <= _LONGEST_CELL else f"{text[:_LONGEST_CELL]}..." for text in texts]
