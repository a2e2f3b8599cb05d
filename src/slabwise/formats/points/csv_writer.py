"""Writes a table as CSV in which no text can become a spreadsheet's formula."""

from __future__ import annotations

import contextlib
import csv
import os
from typing import Any

from slabwise.formats.locations import base_name, local_path
from slabwise.formats.staging import hidden_beside, naming_failures, replace_file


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
        raise FileExistsError(f"{path} exists; pass overwrite=True to replace it")


def write_csv(table: Any, target: str) -> None:
    texts = [name for name in table if table[name].dtype.kind not in "biuf"]
    table = table.assign(**{name: table[name].map(as_text) for name in texts}).rename(
        columns=as_text
    )
    draft = hidden_beside(path := local_path(target))
    try:
        with naming_failures(path):
            # Quoted, since a spreadsheet set for semicolons would start a new cell at one.
            table.to_csv(
                draft, index=False, quoting=csv.QUOTE_NONNUMERIC if texts else csv.QUOTE_MINIMAL
            )
            replace_file(draft, path)
    finally:
        with contextlib.suppress(OSError):
            os.remove(draft)
