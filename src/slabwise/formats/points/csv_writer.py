"""Writes a table as CSV in which no text can become a spreadsheet's formula."""

from __future__ import annotations

import csv
import os
from typing import Any

from slabwise.formats.locations import base_name, local_path
from slabwise.formats.staging import (
    already_there,
    drafted,
)


def as_text(value: Any) -> Any:
    """Spreadsheets show a cell that starts with an apostrophe as text."""
    is_formula = isinstance(value, str) and (
        value[:1] in ("\t", "\r") or value.lstrip()[:1] in tuple("=+-@")
    )
    return f"'{value}" if is_formula else value


def check_target(target: str, overwrite: bool) -> None:
    if not base_name(target).endswith(".csv"):
        raise ValueError(f"the table is written as CSV, so end {target!r} in .csv")
    if os.path.exists(path := local_path(target)) and not overwrite:
        raise already_there(path)


def write_csv(table: Any, target: str) -> None:
    texts = [name for name in table if table[name].dtype.kind not in "biuf"]
    table = table.assign(**{name: table[name].map(as_text) for name in texts}).rename(
        columns=as_text
    )
    # Quoted, since a spreadsheet set for semicolons would start a new cell at one.
    quoting = csv.QUOTE_NONNUMERIC if texts else csv.QUOTE_MINIMAL
    with drafted(local_path(target)) as draft:
        table.to_csv(draft, index=False, quoting=quoting)
