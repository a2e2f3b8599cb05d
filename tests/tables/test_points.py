"""A table as people save it reads like a clean one."""

import json
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pytest
from support import CORPUS, require_corpus

import slabwise as sw

CLEAN = pd.DataFrame(
    {"y": [2.25, 1234.5], "x": [-1.0, 3.125], "frame": [0, 1], "ID": [7, 8], "name": ["é", "b, c"]}
)
COMMAS = 'ID,x,y,frame,name\n7,-1,2.25,0,é\n8,3.125,1234.5,1,"b, c"\n'
SEMICOLONS = "ID;x;y;frame;name\n7;-1;2,25;0;é\n8;3,125;1234,5;1;b, c\n"
FORMS = {
    "clean": COMMAS,
    "case and spaces": COMMAS.replace("x,y,frame", " X , Y,FRAME ").replace(",0,", ", 0 ,"),
    "order": 'frame,ID,y,name,x\n0,7,2.25,é,-1\n1.0,8,1234.5,"b, c",3.125',
    "semicolons": SEMICOLONS,
    "thousands": SEMICOLONS.replace("1234", "1.234").replace("-", "\u2212"),
    "quoted commas": COMMAS.replace("2.25", '"2,25"').replace("3.125,1234.5", '"3,125","1234,5"'),
    "tabs": SEMICOLONS.replace(";", "\t"),
    "title and gaps": "x y positions, day 2\n\n"
    + SEMICOLONS.replace("\n8", "\n;;;;\n\n8")
    + "\n\n",
    "excel": "sep=;\r\n" + SEMICOLONS.replace("\n", ";;\r\n"),
    "old mac": COMMAS.replace("\n", "\r"),
    "joined files": COMMAS.replace("\n8", "\n# second file\nID,x,y,frame,name\n8"),
    "totals": COMMAS + "Total,2.125,1236.75,1,\nMean:,1.06,618.4,0.5,\n",
    "pixels": COMMAS.replace("x,y", "X (px),Y [pixels]"),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "cp1252"])
def test_every_form_gives_the_same_table(form, encoding):
    text = FORMS[form].replace("\u2212", "-") if encoding == "cp1252" else FORMS[form]
    Path("a.csv").write_bytes(text.encode(encoding))
    pd.testing.assert_frame_equal(table := sw.read_points("a.csv"), CLEAN)
    assert table.attrs == {}


def test_xlsx_with_notes_and_a_title():
    book = openpyxl.Workbook()
    book.active.append(["notes"])
    sheet = book.create_sheet("spots")
    for row in [["Results"], [], [None, *CLEAN], *([None, *row] for row in CLEAN.values.tolist())]:
        sheet.append(row)
    book.save("a.xlsx")
    pd.testing.assert_frame_equal(sw.read_points("a.xlsx"), CLEAN)
    book.copy_worksheet(sheet)["B4"] = "?"
    book.save("a.xlsx")
    with pytest.raises(ValueError, match="the sheets 'spots', 'spots Copy'; choose with sheet="):
        sw.read_points("a.xlsx")
    with pytest.raises(ValueError, match=r"row 4 .* has '\?' for y"):
        sw.read_points("a.xlsx", sheet="spots Copy")


def test_trackmate_s_header_rows_and_units():
    Path("a.csv").write_text(
        "LABEL,ID,POSITION_X,POSITION_Y,POSITION_Z,POSITION_T,FRAME\n"
        "Label,Spot ID,X,Y,Z,T,Frame\nLabel,Spot ID,X,Y,Z,T,Frame\n,,(µm),(µm),(µm),(sec),\n"
        "ID5,5,1.5,2,0,0.5,1\n",
        "utf-8",
    )
    table = sw.read_points("a.csv")
    assert table.iloc[0].tolist() == [0, 2, 1.5, 1, "ID5", 5, 0.5]
    assert table.attrs == {"units": dict.fromkeys("zyx", "micrometer")}
    for points in ("a.csv", table[table.ID > 0]):
        with pytest.raises(ValueError, match="in micrometer, not in voxels"):
            sw.balls(points, (9, 9))
    assert sw.balls("a.csv", (9, 9), 0, spacing=0.5, coords="world")[4, 3]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("x,y\n1,2\n\n3,\n4,NaN", r'row 4 \(and 1 more\) .* for y; .* missing="drop"'),
        ("x,y\n1,2\n3,4 px", "row 3 .* has '4 px' for y, which is no number"),
        ("x,y\n1,2\n1_0,2", "row 3 .* has '1_0'"),
        ("x;y\n1,5;2,5\n1.5;2,25", "row 3 .* has '1.5'"),
        ("x,y\n1,5,2,5", "row 2 .* has 4 cells, and the header has 2"),
        ("x,y,frame\n1,2,0.5", "row 2 .* 0.5 as its frame"),
        ("x [px],x [um],y\n1,2,3", r"could be x: 'x \[px\]', 'x \[um\]'; choose with columns="),
        ("x,y\nNaN,NaN\n1,2", "row 2 .* no finite value"),
        ('x,y,note\n1,2,ok\n1,2,"big\n3,4,ok', "row 3 .* never closed"),
        ("row,col\n1,2", "no columns for y and x among 'row', 'col'"),
        ("\n\n", "is empty"),
        ("<?xml version='1.0'?><TrackMate><Mod", "truncated"),
        ("\x89PNG\0" + "data" * 9, "not a table"),
    ],
)
def test_what_cannot_be_read_is_named(text, message):
    Path("a.csv").write_text(text)
    with pytest.raises(ValueError, match=message):
        sw.read_points("a.csv")


def test_columns_can_be_chosen():
    Path("a.csv").write_text("My spots\nRow,Col,x,t\n1,2,3,0.5")
    table = sw.read_points("a.csv", columns={"y": "row", "x": "Col", "frame": None})
    assert table.iloc[0].to_dict() == {"y": 1, "x": 2, "x.1": 3, "t": 0.5}


@pytest.mark.parametrize(
    ("name", "roles"),
    [
        ("trackpy_linked_v0.3.1.csv", {"y": "y", "x": "x", "frame": "frame"}),
        ("napari_points_cells3d.csv", {"z": "axis-0", "y": "axis-1", "x": "axis-2"}),
        ("imagej_Results_semicolon.csv", {"y": "Y", "x": "X"}),
        ("skimage_regionprops_3d.tsv", {"z": "centroid-0", "y": "centroid-1", "x": "centroid-2"}),
        (
            "trackmate_tracks_with_splitting_merging_spots.csv",
            {"y": "position_y", "x": "position_x"},
        ),
    ],
)
def test_real_tables(name, roles):
    require_corpus()
    tables = json.loads((CORPUS / "expected.json").read_text())["tables"]
    (entry,) = (entry for entry in tables if entry["path"] == f"points/{name}")
    theirs = pd.read_csv(CORPUS / entry["path"], sep=entry["separator"])
    theirs = theirs.dropna(subset=list(roles.values()))
    table = sw.read_points(CORPUS / entry["path"], missing="drop")
    assert table.shape == theirs.shape
    assert all(
        table[role].tolist() == pytest.approx(theirs[column].tolist(), rel=1e-14)
        for role, column in roles.items()
    )


def test_trackmate_s_xml_has_the_spots_of_its_csv():
    require_corpus()
    stem = CORPUS / "points/trackmate_tracks_with_splitting_merging"
    spots, listed = sw.read_points(f"{stem}.xml"), sw.read_points(f"{stem}_spots.csv")
    columns = ["y", "x", "frame"]
    assert (
        spots.sort_values("ID")[columns].values.tolist()
        == listed.sort_values("id")[columns].values.tolist()
    )
    assert (spots.TRACK_ID.nunique(), spots.attrs) == (4, {})
    assert sw.balls(spots, (50, 128, 128), "RADIUS", ids="TRACK_ID", id_offset=1).axes == tuple(
        "tyx"
    )
    with pytest.raises(ValueError, match="no columns for y and x"):
        sw.read_points(f"{stem}_edges.csv")


@pytest.mark.parametrize(
    "text",
    [
        'x,y,near\n12.345,20.125,"2,3"\n30.500,41.250,"1,3"',
        "x;y;version\n12,345;20,125;1.2\n30,500;41,250;1.2",
        "kind,x,y\nmin,12.345,1\nmax,30.5,2",
        " ,Label,X,Y\n1,a,12.345,1\n2,a,30.5,2\n3,Mean,9,9\n4,SD,9,9\n5,Min,9,9\n6,Max,9,9",
    ],
)
def test_other_columns_change_no_point(text):
    Path("a.csv").write_text(text)
    assert sw.read_points("a.csv").x.tolist() == [12.345, 30.5]


@pytest.mark.parametrize(
    "text",
    ["Position X,Position Y,Unit\n1,2,µm", "x/µm,y_microns\n1,2", "x [µm],y [µm]\n1,2".upper()],
)
def test_more_ways_to_state_a_unit(text):
    Path("a.csv").write_text(text, "utf-8")
    assert sw.read_points("a.csv").attrs == {"units": dict.fromkeys("yx", "micrometer")}


def column_from(cells):
    Path("a.csv").write_text("x;y;other\n" + "".join(f"1.5;2;{cell}\n" for cell in cells))
    return sw.read_points("a.csv")["other"]


@pytest.mark.parametrize(
    ("cells", "dtype"),
    [
        ([2**53 + 1, ""], "Int64"),
        ([f"{2**53 + 1}.0", 3], "int64"),
        ([-(2**53) - 1, "NA"], "Int64"),
        ([2**63 + 1, 3], "uint64"),
        ([2**64 - 1, ""], "UInt64"),
        ([3, ""], "float64"),
    ],
)
def test_long_integers_are_exact(cells, dtype):
    column = column_from(cells)
    assert (column.dtype, int(column[0])) == (dtype, int(str(cells[0]).removesuffix(".0")))


@pytest.mark.parametrize(
    "cells",
    [["007", "12"], [f"{2**64 + 1}", "1"], [f"{2**53 + 1}", "1.5"], ["9" * 5000], ["12e999", "1"]],
)
def test_text_is_kept_where_a_number_would_lose_something(cells):
    assert column_from(cells).tolist() == cells


def test_plain_numbers_stay_numbers():
    assert column_from(["0", "0.5", "1e20", "inf"]).tolist() == [0, 0.5, 1e20, float("inf")]


@pytest.mark.parametrize("columns", [None, {"x": "XM"}])
def test_the_limit_for_the_header_is_named(columns):
    Path("a.csv").write_text("remark\n" * 99 + "XM,y\n1,2\n")
    assert len(sw.read_points("a.csv", columns=columns)) == 1
    Path("a.csv").write_text("remark\n" * 100 + "XM,y\n1,2\n")
    with pytest.raises((ValueError, KeyError), match="must be within the first 100 rows"):
        sw.read_points("a.csv", columns=columns)


def test_a_wide_header_above_short_rows_is_refused():
    Path("a.csv").write_text("x,y" + ",n" * 2000 + "\n1,2" * 2000)
    with pytest.raises(ValueError, match="the limit is 1 in 100"):
        sw.read_points("a.csv")


def test_ilastik_counts_from_x():
    names = [f"Center of the object_{k}" for k in range(3)]
    Path("a.csv").write_text(f"object_id,timestep,{','.join(names)}\n0,4,1.5,2.5,3.5\n")
    expected = {"z": 3.5, "y": 2.5, "x": 1.5, "frame": 4, "object_id": 0}
    assert sw.read_points("a.csv", axes="xyz").iloc[0].to_dict() == expected
    assert "timestep" in sw.read_points("a.csv", columns=dict(zip("xy", names)))


FCSV = (
    "# Markups fiducial file version = 5.6\n# CoordinateSystem = {}\n"
    "# columns = id,x,y,z,ow,ox,oy,oz,vis,sel,lock,label,desc,associatedNodeID\n"
    "9,{},0,0,0,1,1,1,0,tip,,,2,0\n"
)


@pytest.mark.parametrize(
    ("text", "system"),
    [
        (FCSV.format("LPS", "-4,2,1"), "LPS"),
        (FCSV.format(1, "-4,2,1"), "LPS"),
        (FCSV.format("RAS", "4,-2,1"), "RAS"),
        (FCSV.format(0, "4,-2,1"), "RAS"),
        ("id,label,l,p,s\n9,tip,-4,2,1", "LPS"),
        ("id,label,r,a,s\n9,tip,4,-2,1", "RAS"),
    ],
)
def test_slicer_s_coordinate_system_is_applied_or_said(text, system):
    Path("a.fcsv").write_text(text)
    affine = np.array([[0, 0, 2, -6], [0, 1, 0, -6], [1, 0, 0, -6], [0, 0, 0, 1]])
    like = sw.asarray(np.zeros((12, 12, 12)), axes=("Z", "Y", "X")).with_meta(affine=affine)

    def place(points, coords):
        ball = sw.balls(points, like=like, radius=0.3, coords=coords, ids="id")
        return np.argwhere(ball.compute() == 9).tolist()

    table = sw.read_points("a.fcsv")
    assert table.attrs == {"coordinate_system": system}
    assert place("a.fcsv", "ras") == place("a.fcsv", "lps") == [[7, 4, 5]]
    assert place(table, system.lower()) == [[7, 4, 5]]
    # Whoever has changed the signs by hand gets what they ask for.
    other = "ras" if system == "LPS" else "lps"
    with pytest.warns(UserWarning, match=f'pass coords="{system.lower()}"'):
        assert place(table.assign(x=-table.x, y=-table.y), other) == [[7, 4, 5]]
    with pytest.warns(UserWarning, match=f"states {system} coordinates"):
        sw.balls("a.fcsv", like=like)


def test_imaris_s_times_are_not_merged_in_silence():
    header = "\nPosition\n ====\nPosition X,Position Y,Position Z,Unit,Time,ID,\n"
    Path("a.csv").write_text(f"{header}1,2,1,um,1,0,\n2,1,1,um,2,1,")
    grid = {"radius": 1, "spacing": 1, "coords": "world"}
    with pytest.warns(UserWarning, match=r"columns=\{'frame': 'Time'\}"):
        sw.balls("a.csv", (4, 4, 4), **grid)
    sw.balls("a.csv", (4, 4, 4), columns={"frame": None}, **grid)
    with pytest.warns(UserWarning, match="counts from 1") as caught:
        sw.balls("a.csv", (2, 4, 4, 4), columns={"frame": "Time"}, **grid)
    assert len(caught) == 1
    with pytest.raises(ValueError, match="in micrometer, not in voxels"):
        sw.balls(pd.read_csv("a.csv", skiprows=3), (4, 4, 4))


def test_keywords_of_other_libraries_get_a_remedy():
    with pytest.raises(TypeError, match="does not take sep=; it is found from the file"):
        sw.read_points("a.csv", sep=";")
    with pytest.raises(TypeError, match="does not take chunks=; chunks are chosen for you"):
        sw.balls([[1, 1]], (3, 3), chunks=2)
