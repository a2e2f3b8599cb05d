"""Damaged stores give one clear error that names the cause, and never a crash or wrong values."""

import json
import os
import zipfile
from pathlib import Path

import numcodecs
import numpy as np
import pytest
import zarr
from support import Untouchable, assert_same, noise, write_zarr
from test_zarr_reading import LAYOUTS

import slabwise as sw


def test_paths_that_are_no_store():
    os.mkdir("photos")
    Path("notes.txt").write_text("hello")
    Path("half.zip").write_text("PK")
    for source, error, message in [
        ("missing.zarr", FileNotFoundError, r"missing\.zarr does not exist"),
        ("photos", ValueError, "photos is not a Zarr store"),
        ("notes.txt", ValueError, r"notes\.txt has an unknown format"),
        ("half.zip", ValueError, "not a zip file, or is truncated"),
        ("", ValueError, "empty"),
        (np.ones(3), TypeError, r"sw\.asarray"),
    ]:
        with pytest.raises(error, match=message):
            sw.open(source)


def _grid(*edges):
    return {"name": "regular", "configuration": {"chunk_shape": list(edges)}}


def _shards_of(*edges):
    plain = [{"name": "bytes", "configuration": {"endian": "little"}}]
    settings = {"chunk_shape": list(edges), "codecs": plain, "index_codecs": plain}
    return [{"name": "sharding_indexed", "configuration": settings}]


@pytest.mark.parametrize(
    ("zarr_format", "change", "message"),
    [
        (3, "{", "broken"),
        (3, "", "broken"),
        (3, "[]", "not a JSON object"),
        (3, "[" * 100_000, "nests more than 100"),
        (3, '{"a":' * 200 + "1" + "}" * 200, "nests more than 100"),
        (3, {"node_type": "tree"}, "node_type"),
        (3, {"shape": [4, -1]}, "whole numbers"),
        (3, {"shape": "big"}, "whole numbers"),
        (3, {"shape": [1] * 33, "chunk_grid": _grid(*[1] * 33)}, "33 axes, and the limit is 32"),
        (3, {"shape": [2**40, 2**40]}, r"limit of 2\*\*62"),
        (3, {"chunk_grid": _grid(10**6, 10**6)}, r"2\.0 TB, and the limit is 2\.1 GB"),
        (3, {"chunk_grid": _grid(0, 2)}, "from 1 up"),
        (3, {"chunk_grid": _grid(2)}, "has 1 entries"),
        (3, {"chunk_grid": _grid(10**5, 10**5), "codecs": _shards_of(1, 1)}, "limit is 16,777,216"),
        (3, {"chunk_grid": _grid(4, 4), "codecs": _shards_of(3, 3)}, "whole number of chunks"),
        (3, {"chunk_grid": {"name": "spiral"}}, "cannot use"),
        (3, {"data_type": "quaternion"}, "zarr cannot read it"),
        (3, {"codecs": [{"name": "bytes"}, {"name": "magic"}]}, "magic"),
        (3, {"codecs": []}, "metadata"),
        (3, {"codecs": None}, "broken"),
        (3, {"fill_value": "many"}, "fill value"),
        (3, {"fill_value": 70000}, "out of bounds"),
        (3, {"extension": {"must_understand": True}}, "cannot use"),
        (3, {"attributes": {"slabwise": {"version": 99}}}, "upgrade slabwise"),
        (3, {"attributes": {"slabwise": {"version": 1, "spacing": [1]}}}, "broken"),
        (2, '{"zarr_format": 2}', "lacks the field 'shape'"),
        (2, {"chunks": [10**6, 10**6]}, "limit"),
        (2, {"order": "Z"}, "order"),
        (2, {"dimension_separator": "/../"}, "separator"),
        (2, {"compressor": {"id": "pickle"}}, "would run code"),
        (2, {"compressor": {"id": "magic"}}, "magic"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_broken_or_absurd_metadata_is_refused_on_opening(zarr_format, change, message):
    write_zarr("a.zarr", noise((4, 4)), (2, 2), zarr_format=zarr_format)
    path = Path("a.zarr", "zarr.json" if zarr_format == 3 else ".zarray")
    is_text = isinstance(change, str)
    path.write_text(change if is_text else json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(ValueError, match=message) as raised:
        sw.open("a.zarr")
    assert "a.zarr" in str(raised.value)


def _first_chunk_file():
    return min(p for p in Path("a.zarr").rglob("*0") if p.is_file())


@pytest.mark.parametrize("keep", [0, 3, 0.5, -1])
@pytest.mark.parametrize("name", LAYOUTS)
def test_a_truncated_chunk_is_named(name, keep):
    values = noise((13, 14, 15), "i4")
    write_zarr("a.zarr", values, (4, 6, 5), **LAYOUTS[name])
    file = _first_chunk_file()
    data = file.read_bytes()
    file.write_bytes(data[: len(data) // 2 if keep == 0.5 else keep])
    with pytest.raises(OSError, match="is damaged") as raised:
        sw.open("a.zarr").compute()
    assert str(file) in str(raised.value)
    assert_same(sw.open("a.zarr")[8:], values[8:])


@pytest.mark.parametrize("length", [99, 101, 5000])
@pytest.mark.parametrize("codec", ["blosc", "zstd", "gzip", "zlib", "lz4", "bz2", None])
def test_a_sound_chunk_of_the_wrong_size_is_refused(codec, length):
    codec = codec and numcodecs.get_codec({"id": codec})
    write_zarr("a.zarr", noise(100), (100,), zarr_format=2, compressors=codec)
    other = noise(length)
    Path("a.zarr/0").write_bytes(codec.encode(other) if codec else other.tobytes())
    with pytest.raises(OSError, match=r"chunk \(0,\) in .* is damaged"):
        sw.open("a.zarr").compute()


def test_a_zstd_chunk_may_end_in_any_byte():
    values = np.arange(256, dtype="u1").repeat(4)
    write_zarr("a.zarr", values, (4,))
    assert_same(sw.open("a.zarr"), values)


@pytest.mark.parametrize("compression", ["auto", None])
@pytest.mark.parametrize("shards", [None, False])
def test_any_flipped_bit_in_what_we_save_is_caught(shards, compression):
    sw.asarray(noise((8, 8))).save("a.zarr", chunks=4, shards=shards, compression=compression)
    file = _first_chunk_file()
    data = file.read_bytes()
    for position in range(len(data)):
        file.write_bytes(data[:position] + bytes([data[position] ^ 16]) + data[position + 1 :])
        with pytest.raises(OSError, match="is damaged"):
            sw.open("a.zarr").compute()


def test_corrupt_blosc_without_a_checksum_never_crashes():
    values = (noise(50_000) % 50).astype("u2")
    write_zarr("a.zarr", values, (50_000,), zarr_format=2, compressors=numcodecs.Blosc("lz4"))
    data, rng, refused = Path("a.zarr/0").read_bytes(), np.random.default_rng(0), 0
    for _ in range(300):
        damaged = bytearray(data)
        damaged[rng.integers(40)] = rng.integers(256)
        Path("a.zarr/0").write_bytes(damaged)
        try:
            sw.open("a.zarr").compute()
        except OSError:
            refused += 1
    assert refused > 100


def test_a_chunk_that_cannot_be_read_is_not_an_empty_chunk():
    write_zarr("a.zarr", noise(4), (2,))
    os.remove("a.zarr/c/0")
    os.symlink("not-fetched-yet", "a.zarr/c/0")
    with pytest.raises(OSError, match="link to something that does not exist"):
        sw.open("a.zarr").compute()
    os.remove("a.zarr/c/0")
    os.mkdir("a.zarr/c/0")
    with pytest.raises(OSError, match=r"a\.zarr/c/0"):
        sw.open("a.zarr").compute()


@pytest.mark.parametrize("compute", [sw.Array.compute, np.asarray, sw.compute])
def test_a_result_that_cannot_fit_is_refused_before_any_read(compute):
    with pytest.raises(MemoryError, match=r"result is 2\.0 PB and .* is free; save it"):
        compute(sw.asarray(Untouchable((100_000,) * 3, chunks=(100,) * 3)))


def test_a_chunk_larger_than_the_budget_says_so():
    zarr.create_array("a.zarr", shape=(9000, 9000), chunks=(5000, 5000), dtype="u2")
    message = r"50\.0 MB chunk of .*a\.zarr takes 100\.0 MB, and the memory budget is 20\.0 MB"
    with sw.options(memory="20MB"), pytest.raises(MemoryError, match=message):
        sw.open("a.zarr")[0].compute()


def test_a_broken_link_to_a_folder_of_chunks_is_not_empty_chunks():
    write_zarr("a.zarr", noise((4, 4)), (2, 2))
    os.rename("a.zarr/c/1", "elsewhere")
    os.symlink("/unmounted/1", "a.zarr/c/1")
    with pytest.raises(OSError, match="link to something that does not exist"):
        sw.open("a.zarr").compute()


@pytest.mark.parametrize(("offset", "value"), [(8, 1), (10, 9)], ids=["encrypted", "deflate64"])
def test_a_zip_file_that_python_cannot_read(offset, value):
    with zipfile.ZipFile("a.zip", "w") as archive:
        archive.writestr("zarr.json", "{}")
    data = bytearray(Path("a.zip").read_bytes())
    data[data.index(b"PK\x01\x02") + offset] = value
    Path("a.zip").write_bytes(data)
    with pytest.raises(ValueError, match="unpack it first"):
        sw.open("a.zip")


def test_an_absurd_border_is_refused():
    with pytest.raises(ValueError, match="over the limit"):
        np.pad(sw.asarray([1, 2]), 10**11, "reflect")
