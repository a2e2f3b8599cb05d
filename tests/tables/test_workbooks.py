"""An xlsx file costs what it holds, and its damage is named."""

import io
import re
import tracemalloc
import zipfile
from pathlib import Path

import openpyxl
import pytest

import slabwise as sw

SHEET = "xl/worksheets/sheet1.xml"


def workbook(rows, member=SHEET, edit=str, compression=zipfile.ZIP_DEFLATED):
    """Saves a.xlsx, after `edit` has changed one member's text."""
    book, saved = openpyxl.Workbook(), io.BytesIO()
    for row in rows:
        book.active.append(row)
    book.save(saved)
    with zipfile.ZipFile(saved) as old, zipfile.ZipFile("a.xlsx", "w", compression) as new:
        for name in old.namelist():
            text = old.read(name).decode()
            new.writestr(name, edit(text) if name == member else text)
    return "a.xlsx"


def replacing(old, new):
    def edit(text):
        assert re.search(old, text)
        return re.sub(old, new, text)

    return edit


ROWS = [["x", "y"], *([i, -i] for i in range(300))]


@pytest.mark.parametrize(
    "edit",
    [
        replacing('<row r="301"', '<row r="4000000000000"'),
        replacing('<row r="7"', '<row r="2"'),
        replacing("</row>", '<c r="ZZZ1"/></row>'),
        replacing(r'r="B(\d+)"', r'r="XFD\1"'),
        replacing('ref="A1:B301"', 'ref="A1:XFD1048576"'),
        replacing('ref="A1:B301"', 'ref="A1"'),
    ],
)
def test_claimed_places_cost_nothing(edit):
    sw.read_points(workbook(ROWS))
    path = workbook(ROWS, edit=edit)
    tracemalloc.start()
    try:
        table = sw.read_points(path)
        assert tracemalloc.get_traced_memory()[1] < 2**23
    finally:
        tracemalloc.stop()
    assert table[["x", "y"]].values.tolist() == ROWS[1:]


def test_a_column_without_a_name_has_its_own_number():
    table = sw.read_points(workbook([[None, "x", "y"], [None, 1, 2, None, "check"]]))
    assert table.to_dict("records") == [{"y": 2, "x": 1, "column 5": "check"}]


def test_long_ids_are_exact():
    edit = replacing("<v>77</v>", f"<v>{2**53 + 1}</v>")
    rows = [["x", "y", "id"], [1, 2, 77], [1, 2], [1, 2, str(2**63 + 1)]]
    assert sw.read_points(workbook(rows, edit=edit))["id"].dropna().tolist() == [
        2**53 + 1,
        2**63 + 1,
    ]


def test_a_member_that_inflates_is_refused():
    path = workbook(ROWS, edit=lambda text: text + " " * 2**25)
    with pytest.raises(ValueError, match=r"a\.xlsx inflates from .* the limit is 200 times"):
        sw.read_points(path)


def test_one_text_in_every_cell_is_refused():
    path = workbook([["x", "y", "note"], *[[1, 2, "n" * 30_000]] * 1000])
    with pytest.raises(ValueError, match="the limit is 200 times"):
        sw.read_points(path)


def test_a_cell_in_every_column_is_refused():
    path = workbook([["x", "y"], *({1: 1, 2: 1, 3 + i: 1} for i in range(1100))])
    with pytest.raises(ValueError, match=r"1,101 rows and 1,102 columns .* limit is 1 in 100"):
        sw.read_points(path)


@pytest.mark.parametrize(
    ("member", "edit"),
    [
        (SHEET, lambda text: text[:-100]),
        (SHEET, lambda text: text[:200]),
        (SHEET, replacing("<v>250</v>", "<v>many</v>")),
        (SHEET, replacing('r="A250" t="n"', 'r="A250" t="s"')),
        (SHEET, replacing('r="A250"', 'r="250A"')),
        ("xl/workbook.xml", lambda text: ""),
        ("xl/styles.xml", replacing('numFmtId="0"', 'numFmtId="?"')),
    ],
)
def test_damage_gives_one_line_that_names_the_file(member, edit):
    with pytest.raises(ValueError, match=r"\A.*a\.xlsx is truncated, or is not an xlsx file.*\Z"):
        sw.read_points(workbook(ROWS, member, edit))


def test_a_damaged_archive_is_named():
    data = Path(workbook(ROWS, compression=zipfile.ZIP_STORED)).read_bytes()
    bzip2 = Path(workbook(ROWS, compression=zipfile.ZIP_BZIP2)).read_bytes()
    for damaged in (data[:-30], data.replace(b"<v>250<", b"<v>251<"), bzip2):
        Path("a.xlsx").write_bytes(damaged)
        with pytest.raises(ValueError, match=r"a\.xlsx is truncated, or is not an xlsx file"):
            sw.read_points("a.xlsx")


def test_what_openpyxl_would_not_save_gives_no_warning():
    extension = '<extLst><ext uri="{78C0D931-6437-407d-A8EE-F0AAD7539E65}"/></extLst></worksheet>'
    assert len(sw.read_points(workbook(ROWS, edit=replacing("</worksheet>", extension)))) == 300
