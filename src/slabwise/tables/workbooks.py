"""Reads an xlsx file's cells as text. Only stored cells cost time, however far apart they lie."""

from __future__ import annotations

import contextlib
import io
import itertools
import zipfile
from collections.abc import Generator, Iterator
from typing import Any

from slabwise.geometry.messages.remedies import spelled
from slabwise.geometry.messages.warning import ignoring_warnings
from slabwise.tables.columns import listed
from slabwise.tables.rows import (
    HEADER_WITHIN_ROWS,
    HeaderTest,
    Sheet,
    check_size,
    filled_in,
    header_among,
)

MAX_INFLATION = 200
"""A spreadsheet's XML is about ten times as large as its file."""
_FEW_BYTES = 2**24

SparseRow = tuple[int, dict[int, str]]
"""A row's number, and the text of its filled cells by their column's number."""


def read_workbook(data: bytes, name: str, is_header: HeaderTest, wanted: str | None) -> Sheet:
    pages = {page.title: page for page in _opened(data, name).worksheets}
    if wanted not in (None, *pages):
        raise KeyError(f"{name} has no sheet {wanted!r}; its sheets are {listed(list(pages))}")
    heads = {}
    for title in pages if wanted is None else [wanted]:
        head = _rows(pages[title], name, len(data), HEADER_WITHIN_ROWS)
        heads[title] = [(number, list(cells.values())) for number, cells in head]
    if not heads:
        return Sheet(iter(()))
    with_points = [
        title for title, head in heads.items() if any(is_header(cells) for _, cells in head)
    ]
    if len(with_points) > 1:
        raise ValueError(
            f"{name} has points in the sheets {listed(with_points)}; choose with {spelled('sheet')}"
        )
    title, start, may_hide_header = header_among(heads, is_header)
    rows = _rows(pages[title], name, len(data))[start:]
    columns = sorted({column for _, cells in rows for column in cells})
    dense = filled_in(name, [cells for _, cells in rows], columns)
    return Sheet(
        zip((number for number, _ in rows), dense),
        may_hide_header=may_hide_header,
        column_numbers=columns,
    )


@contextlib.contextmanager
def _parsing(name: str) -> Iterator[None]:
    """Turns any error of openpyxl's into a `ValueError`, and hides its warnings about styles."""
    try:
        with ignoring_warnings(UserWarning):
            yield
    except MemoryError:
        raise
    except Exception as error:
        reason = str(error.__cause__ or error).partition("\n")[0][:200]
        raise ValueError(
            f"{name} is truncated, or is not an xlsx file ({reason}); save it again"
        ) from None


def _check_inflation(name: str, size: int, file_size: int) -> None:
    check_size(name, size)
    if size > max(file_size * MAX_INFLATION, _FEW_BYTES):
        raise ValueError(
            f"{name} inflates from {file_size:,} bytes to {size:,}, and the limit is "
            f"{MAX_INFLATION} times; save it as .csv"
        )


def _opened(data: bytes, name: str) -> Any:
    import openpyxl

    with _parsing(name):
        archive = zipfile.ZipFile(io.BytesIO(data))
    members = archive.infolist()
    _check_inflation(name, sum(member.file_size for member in members), len(data))
    with _parsing(name), archive:
        # zipfile inflates other codecs whole, whatever size the directory gives.
        if {each.compress_type for each in members} - {zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED}:
            raise ValueError("it is not compressed with deflate")
        if damaged := archive.testzip():
            raise ValueError(f"{damaged} fails its checksum")
        return openpyxl.load_workbook(
            io.BytesIO(data), read_only=True, data_only=True, keep_links=False
        )


def _rows(page: Any, name: str, file_size: int, count: int | None = None) -> list[SparseRow]:
    """The first `count` rows that are not empty."""
    with _parsing(name), contextlib.closing(_stored_rows(page)) as stored:
        rows = list(itertools.islice(stored, count))
    # Every cell can refer to the same long text.
    _check_inflation(name, sum(sum(map(len, cells.values())) for _, cells in rows), file_size)
    return rows


def _stored_rows(page: Any) -> Generator[SparseRow]:
    """The rows that are not empty, read with openpyxl's private parser.

    The public `iter_rows` makes up every row and cell before a far one, which is slow for
    a sparse sheet. It also skips the rows that are stored out of order.
    """
    from openpyxl.worksheet._reader import WorkSheetParser

    book = page.parent
    with page._get_source() as source:
        parser = WorkSheetParser(
            source,
            page._shared_strings,
            data_only=True,
            epoch=book.epoch,
            date_formats=book._date_formats,
            timedelta_formats=book._timedelta_formats,
        )
        for number, cells in parser.parse():
            texts = {c["column"]: str(c["value"]) for c in cells if c["value"] is not None}
            if any(text and not text.isspace() for text in texts.values()):
                yield number, texts
