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

    >>> [as_text(text) for text in ("=1+1", "a;@b", "-1,5", "-1+2")]
    ["'=1+1", "a;'@b", '-1,5', "'-1+2"]
    """
    return _FORMULA.sub("'", value) if isinstance(value, str) else value


def check_target(target: str, overwrite: bool) -> None:
    if not base_name(target).endswith(".csv"):
        raise ValueError(f"the table is written as CSV, so end {target!r} in .csv")
    if os.path.exists(path := local_path(target)) and not overwrite:
        raise already_there(path)


def write_csv(table: Any, target: str) -> None:
    table = table.copy()
    texts = [name for name in table if table[name].dtype.kind not in "biuf"]
    for name in texts:
        table[name] = table[name].map(as_text)
    header = [as_text(name) for name in table]
    words = header + [cell for name in texts for cell in table[name].dropna()]
    is_plain = all(map(_NEEDS_NO_QUOTES.fullmatch, words))
    with drafted(local_path(target)) as draft:
        quoting = csv.QUOTE_MINIMAL if is_plain else csv.QUOTE_NONNUMERIC
        table.to_csv(draft, index=False, header=header, quoting=quoting)
