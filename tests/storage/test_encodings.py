"""Text reads the same in every promised encoding, however little of it there is."""

from pathlib import Path

import pytest

import slabwise as sw
from slabwise.storage.text import decoded

WORDS = ["é", "µm", "Müller", "°C", "±", "Å", "€", "ÉÉ", "“a”", "Größe µm³"]
SHORT = ["{}", "{}\n", "{0}\r\n{0}\r\n", "A1\nB2\n{}\n"]
TABLES = [
    "x,y,n\n1,2,{}\n",
    '"x";"y";"{}"\r\n"-1";"-2";""\r\n',
    "x,y,kind,n\n" + "1,2,spot,{0}\n" * 50,
    "x\ty\tn\n" + "1.5\t-2.25\t\n" * 700 + "1\t2\t{}\n" + "1\t2\t\n" * 77,
]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_short_texts_and_tables(encoding):
    texts = [form.format(word) for form in SHORT + TABLES for word in WORDS]
    assert [decoded(text.encode(encoding), "a") for text in texts] == texts


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_utf_16_without_a_mark(encoding):
    texts = [form.format(word) for form in TABLES for word in ("a", "5 µm", "Müller")]
    assert [decoded(text.encode(encoding), "a") for text in texts] == texts


def test_a_stray_byte_costs_no_column():
    Path("a.csv").write_bytes(b"\xef\xbb\xbfframe,y,x,note\n4,1,2,caf\xe9\n5,1,2,\x81\n")
    assert sw.read_points("a.csv")["frame"].tolist() == [4, 5]


def test_what_is_not_text_is_named():
    Path("a.csv").write_bytes(b"\x89\0\0\0\0\0\0\0\0")
    with pytest.raises(ValueError, match=r"a\.csv is not text in UTF-8, UTF-16 or Windows-1252"):
        sw.read_points("a.csv")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "cp1252"])
def test_a_header_of_text_lines(encoding):
    fields = "NDims = 1\nDimSize = 2\nElementType = MET_UCHAR\nComment = Zoë, 5 µm, 37 °C\n"
    Path("a.mha").write_bytes(f"{fields}ElementDataFile = LOCAL\n".encode(encoding) + b"\1\2")
    assert sw.open("a.mha").attrs["Comment"] == "Zoë, 5 µm, 37 °C"
