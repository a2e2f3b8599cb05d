"""Writes a table as CSV in which no text can become a spreadsheet's formula."""

from __future__ import annotations

import csv
import os
import re
from typing import Any

from slabwise.storage.locations import base_name, local_path
from slabwise.storage.staging import (
    already_there,
    drafted,
)

_NUMBER = r"[+-]?(?:\d[\d.,]*|[.,]\d+)(?:[eE][+-]?\d+)?"
# A spreadsheet that is set for another separator starts a cell there, even within quotes.
_FORMULA = re.compile(
    rf'^(?=[\t\r])|(?:^|(?<=[;\t\r\n]))(?=[ "\xa0]*+(?!{_NUMBER}(?:[;\t\r\n]|\Z))[=+\-@])'
)
_NEEDS_NO_QUOTES = re.compile(r"[\w.+-]*")


def as_text(value: Any) -> Any:
    """Spreadsheets show a cell that starts with an apostrophe as text. A number needs none.

    >>> [as_text(text) for text in ("=1+1", "a;@b", "-1,5", "-1+2", "+")]
    ["'=1+1", "a;'@b", '-1,5', "'-1+2", '+']
    """
    # A lone sign, such as a gene's strand, is no formula.
    is_text = isinstance(value, str) and value not in ("+", "-")
    return _FORMULA.sub("'", value) if is_text else value


def _cell(value: Any) -> Any:
    return as_text(str(value))


def check_target(target: str, overwrite: bool) -> None:
    if not base_name(target).endswith(".csv"):
        raise ValueError(f"the table is written as CSV, so end {target!r} in .csv")
    if os.path.exists(path := local_path(target)) and not overwrite:
        raise already_there(path)


def write_csv(table: Any, target: str) -> None:
    with drafted(local_path(target)) as draft:
        to_csv(table, draft)


def to_csv(table: Any, file: str | None = None, has_header: bool = True) -> Any:
    """Writes the table without its index, or returns that text if there is no `file`."""
    table = table.copy()
    texts = [i for i, dtype in enumerate(table.dtypes) if dtype.kind not in "biuf"]
    for i in texts:
        table.isetitem(i, table.iloc[:, i].astype(object).map(_cell, na_action="ignore"))
    header = [as_text(name) for name in table]
    words = header + [cell for i in texts for cell in table.iloc[:, i].dropna()]
    is_plain = all(map(_NEEDS_NO_QUOTES.fullmatch, words))
    quoting = csv.QUOTE_MINIMAL if is_plain else csv.QUOTE_NONNUMERIC
    return table.to_csv(file, index=False, header=has_header and header, quoting=quoting)
