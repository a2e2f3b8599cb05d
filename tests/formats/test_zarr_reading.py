"""Reading what zarr and tensorstore write."""

import json
import os
import pickle
import shutil
import warnings
import zipfile
import zlib
from pathlib import Path

import numcodecs
import numpy as np
import pytest
import zarr
from support import assert_same, noise, run_python, stored, write_zarr
from zarr import codecs

import slabwise as sw
from slabwise.formats.zarr.reading.decoding import PlainDecoder
from slabwise.kernels.cpu import jit

with warnings.catch_warnings(action="ignore"):
    from zarr.codecs import numcodecs as foreign

    V2, SHARDED = {"zarr_format": 2}, {"shards": (8, 12, 10)}
    DIRECT = {
        "v3 default": {},
        "v3 raw": {"compressors": None},
        "v3 big-endian": {"serializer": codecs.BytesCodec(endian="big")},
        "v3 blosc": {"compressors": codecs.BloscCodec(cname="lz4", shuffle="bitshuffle")},
        "v3 gzip crc": {"compressors": [codecs.GzipCodec(), codecs.Crc32cCodec()]},
        "v3 crc zstd": {"compressors": [codecs.Crc32cCodec(), codecs.ZstdCodec()]},
        "v3 twice compressed": {"compressors": [codecs.BloscCodec(), codecs.ZstdCodec()]},
        "v3 transposed": {"filters": codecs.TransposeCodec(order=(1, 2, 0))},
        "v3 dotted": {"chunk_key_encoding": {"name": "default", "separator": "."}},
        "v3 old keys": {"chunk_key_encoding": {"name": "v2", "separator": "."}},
        "v3 sharded": SHARDED,
        "v3 index first": {"shards": {"shape": (8, 12, 10), "index_location": "start"}},
        "v2 default": V2,
        "v2 raw F": {**V2, "compressors": None, "order": "F"},
        "v2 nested": {**V2, "chunk_key_encoding": {"name": "v2", "separator": "/"}},
        **{
            f"v2 {codec.codec_id}": {**V2, "compressors": codec()}
            for codec in (
                numcodecs.Blosc,
                numcodecs.Zlib,
                numcodecs.GZip,
                numcodecs.BZ2,
                numcodecs.LZ4,
            )
        },
    }
    THROUGH_ZARR = {
        "v2 lzma": {**V2, "compressors": numcodecs.LZMA()},
        "v2 delta": {**V2, "filters": numcodecs.Delta("i4"), "compressors": numcodecs.Blosc()},
        "v3 delta sharded": {"filters": foreign.Delta(dtype="i4"), **SHARDED},
        "v3 nested shards": {"serializer": codecs.ShardingCodec(chunk_shape=(2, 3, 5)), **SHARDED},
    }
LAYOUTS = DIRECT | THROUGH_ZARR


@pytest.mark.filterwarnings("ignore:Numcodecs codecs are not in")
@pytest.mark.parametrize("name", LAYOUTS)
@pytest.mark.usefixtures("both_paths")
def test_every_layout_reads_as_in_zarr(name):
    values = noise((13, 14, 15), "i4")
    values[:8, :12, :10] = values[8:12, :6, :5] = -7
    a = stored(values, (4, 6, 5), fill_value=-7, **LAYOUTS[name])
    assert isinstance(a._expression.node.reader.spec.decoder, PlainDecoder) == (name in DIRECT)
    assert_same(a, values)
    sw.clear_cache()
    assert_same(pickle.loads(pickle.dumps(a))[3:, ::-5, 7], values[3:, ::-5, 7])


ODD_VALUES = [
    np.array(["a", "", "größe"] * 3, "T"),
    np.array(["a", "", "größe"] * 3),
    np.array([b"a", b"", b"xyz"] * 3),
    np.arange(9).astype("M8[D]"),
    noise(9, "c16"),
    np.array([(1, 2.5)] * 9, [("a", "i2"), ("b", "f4")]),
    np.array(2.5),
    np.array(2.5j),
    np.zeros((0, 3), "u1"),
]


@pytest.mark.parametrize("zarr_format", [2, 3])
@pytest.mark.parametrize("values", ODD_VALUES, ids=lambda v: f"{v.dtype}{v.shape}")
def test_unusual_dtypes_and_shapes_are_read_and_written(values, zarr_format):
    a = stored(values, (2,) * values.ndim, zarr_format=zarr_format)
    assert_same(a, values)
    assert_same(a.save("copy.zarr", zarr_format=zarr_format, chunks=4), values)
    with warnings.catch_warnings(action="ignore"):
        assert_same(np.asarray(zarr.open_array("copy.zarr")[...], values.dtype), values)


def test_tensorstores_shards():
    import tensorstore

    values = noise((20, 30), "f4")
    layout = tensorstore.ChunkLayout(read_chunk_shape=(4, 5), write_chunk_shape=(8, 20))
    spec = {
        "driver": "zarr3",
        "kvstore": {"driver": "file", "path": Path("a.zarr").absolute().as_posix()},
    }
    written = tensorstore.open(
        spec, create=True, shape=(20, 30), dtype="float32", chunk_layout=layout
    )
    written.result().write(values).result()
    assert_same(sw.open("a.zarr"), values)


@pytest.mark.parametrize(
    ("fill", "bits"), [("NaN", 0x7FC00000), ("0x7f800001", 0x7F800001), (-0.0, 0x80000000)]
)
@pytest.mark.usefixtures("both_paths")
def test_fill_values_keep_their_bits(fill, bits):
    zarr.create_array("a.zarr", shape=(3,), dtype="f4")
    document = json.loads(Path("a.zarr/zarr.json").read_text())
    Path("a.zarr/zarr.json").write_text(json.dumps({**document, "fill_value": fill}))
    assert sw.open("a.zarr").compute().view("u4").tolist() == [bits] * 3
    for zarr_format in (2, 3):
        sw.open("a.zarr").save("b.zarr", zarr_format=zarr_format, overwrite=True)
        assert zarr.open_array("b.zarr")[...].view("u4").tolist() == [bits] * 3


def test_keys_and_paths(monkeypatch):
    values = noise(5)
    write_zarr("é [1].zarr", values, (2,), name="a/b", dimension_names=["n"], attributes={"k": 1})
    monkeypatch.setenv("HOME", os.getcwd()), monkeypatch.setenv("USERPROFILE", os.getcwd())
    ways = [("é [1].zarr",), ("~/é [1].zarr/", "/a/b"), (Path("é [1].zarr/a"), "b")]
    ways += [("é [1].zarr/a/b/zarr.json",), (Path("é [1].zarr/a/b").resolve().as_uri(),)]
    ways += [(shutil.make_archive("in", "zip", "é [1].zarr"), "a/b")]
    ways += [(shutil.make_archive("of", "zip", ".", "é [1].zarr"),)]
    opened = [sw.open(*way) for way in ways]
    monkeypatch.chdir("/")
    for a in opened:
        assert_same(a, values)
        assert (a.axes, a.attrs) == (("n",), {"k": 1})


def test_a_group_of_several_lists_its_keys():
    for name in ("raw", "deep/mask"):
        write_zarr("g.zarr", noise(3), (2,), name=name)
    with pytest.raises(ValueError, match=r"give a key; its keys are 'raw', 'deep/mask'"):
        sw.open("g.zarr")
    with pytest.raises(KeyError, match=r"no key 'rwa'; its keys are 'raw'"):
        sw.open("g.zarr", "rwa")
    with pytest.raises(ValueError, match="leads out of its store"):
        sw.open("g.zarr", "../g.zarr/raw")
    with pytest.raises(IndexError, match="levels 0 to 0"):
        sw.open("g.zarr", "raw", level=1)


def _image(transformations, **more):
    axes = [{"name": "Time", "type": "time", "unit": "second"}, {"name": "X", "unit": "nanometer"}]
    datasets = [{"path": "s0", "coordinateTransformations": transformations}]
    multiscales = [{"axes": axes, "datasets": datasets, **more}]
    zarr.create_group("i.zarr", attributes={"ome": {"version": "0.5", "multiscales": multiscales}})
    write_zarr("i.zarr", noise((2, 3)), (2, 2), name="s0")


def test_ome_transformations_compose_in_order():
    own = [{"type": "scale", "scale": [1, 2]}, {"type": "translation", "translation": [0, 5]}]
    _image(own, coordinateTransformations=[{"type": "scale", "scale": [0.1, 10]}])
    for a in (sw.open("i.zarr"), sw.open("i.zarr", "s0"), sw.open("i.zarr/s0")):
        assert (a.axes, a.spacing, a.origin) == (("t", "x"), (0.1, 20), (0, 50))
        assert a.units == ("second", "nanometer")


@pytest.mark.parametrize(
    "transformation",
    [{"type": "scale", "scale": [1]}, {"type": "scale"}, {"type": "affine"}, "scale"],
)
def test_broken_ome_metadata_gives_no_wrong_geometry(transformation):
    _image([transformation])
    with pytest.raises(ValueError, match=r"metadata in .*i\.zarr is broken"):
        sw.open("i.zarr")


@pytest.mark.parametrize("shards", [None, (4,)])
@pytest.mark.usefixtures("both_paths")
def test_opening_again_sees_what_the_store_holds_now(shards):
    written = write_zarr("a.zarr", np.arange(4), (2,), shards=shards)
    sw.open("a.zarr").compute()
    written[0] = 9
    assert sw.open("a.zarr").compute().tolist() == [9, 1, 2, 3]


@pytest.mark.usefixtures("both_paths")
def test_an_array_whose_store_was_replaced_never_mixes_or_invents_values():
    old = sw.asarray(np.arange(4)).save("a.zarr", chunks=2)
    old[:2].compute()
    sw.asarray(np.arange(4) + 10).save("a.zarr", chunks=2, overwrite=True)
    assert old.compute().tolist() == [10, 11, 12, 13]
    sw.asarray(np.arange(4)).save("a.zarr", chunks=1, overwrite=True)
    with pytest.raises(OSError, match="replaced after it was opened"):
        old.compute()
    shutil.rmtree("a.zarr")
    with pytest.raises(FileNotFoundError, match="removed after it was opened"):
        old.compute()


def test_a_few_values_of_a_cached_chunk_are_a_fresh_copy_of_what_the_store_holds_now():
    values = noise((5, 6, 7))
    a = sw.asarray(values).save("a.zarr", chunks=(4, 4, 4))
    a.compute()
    keys = np.s_[4, 5, 6], np.s_[1, ::-1, 2], np.s_[[3, 0, 0], None, 1:3, 4:], np.s_[2:, 0, 0]
    with sw.counters() as counted:
        for key in keys:
            assert_same(found := a[key].compute(), np.asarray(values[key]))
            found[...] = 0
        assert_same(a[:2, :3, :4].T, values[:2, :3, :4].T)
        assert_same(a, values)
    assert counted.chunks_read == 0
    sw.asarray(values // 2).save("a.zarr", chunks=(4, 4, 4), overwrite=True)
    assert_same(a[1, :3, 2], values[1, :3, 2] // 2)


def test_the_common_path_imports_no_heavy_library():
    write_zarr("a.zarr", noise(4), (2,))
    run_python("""
        import sys, slabwise as sw
        heavy = {"zarr", "numba", "scipy", "rich", "typer", "dask", "pandas"}
        assert not (heavy | {"numcodecs", "psutil"}) & set(sys.modules)
        sw.window(sw.open("a.zarr"), 0, 9).save("b.zarr")
        assert not heavy & set(sys.modules), heavy & set(sys.modules)
    """)


def test_an_open_array_outlives_new_attributes_but_not_a_new_place():
    old = sw.asarray(np.arange(4), spacing=2).save("a.zarr")
    zarr.open_array("a.zarr").attrs["note"] = "checked"
    assert_same(old, np.arange(4))
    sw.asarray(np.arange(4), spacing=3).save("a.zarr", overwrite=True)
    with pytest.raises(OSError, match="replaced after it was opened"):
        old.compute()


@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2])
def test_shards_in_a_zip_file_with_leading_folders(method, monkeypatch):
    values = noise((40, 300, 200)) % 50
    if method == zipfile.ZIP_BZIP2:
        values = values[:3]
    with sw.options(workers=1):
        sw.asarray(values).save("a.zarr", chunks=(1, 100, 200), compression=None)
    with zipfile.ZipFile("a.zip", "w", method) as archive:
        for path in Path("a.zarr").rglob("*"):
            archive.write(path, f"home/data/{path}")
    inflated, crc32 = [], zlib.crc32
    monkeypatch.setattr(zlib, "crc32", lambda x, *rest: inflated.append(len(x)) or crc32(x, *rest))
    with sw.options(workers=1):
        assert_same(sw.open("a.zip"), values)
    assert sum(inflated) < 4 * values.nbytes
    assert_same(sw.open("a.zip")[::-1, 150], values[::-1, 150])


def test_a_plate_whose_rows_are_plain_folders():
    values = noise((4, 4))
    zarr.create_group("plate.zarr", attributes={"ome": {"plate": {}}})
    level = {"datasets": [{"path": "0"}], "axes": [{"name": "y"}, {"name": "x"}]}
    well = zarr.create_group("plate.zarr/A/1")
    image = well.create_group("0", attributes={"ome": {"multiscales": [level]}})
    image.create_array("0", data=values, attributes={"scale": [1, 1], "note": "kept"})
    opened = sw.open("plate.zarr")
    assert_same(opened, values)
    assert opened.attrs == {"note": "kept"}


@pytest.mark.parametrize("codec", ["zstd", "lz4", "blosclz"])
@pytest.mark.parametrize("length", [2**14, 200_008, 200_001, 2**20])
@pytest.mark.parametrize("spread", [3, 256])
@pytest.mark.parametrize(("dtype", "shuffle"), [("u1", 2), ("u2", 1), ("u2", 2), ("u4", 1)])
def test_our_own_unshuffling_equals_bloscs(codec, length, spread, dtype, shuffle, monkeypatch):
    monkeypatch.setattr(jit, "is_worth_starting", lambda size: True)
    values = (noise(length, "u8") % spread ** np.dtype(dtype).itemsize).astype(dtype)
    blosc = numcodecs.Blosc(codec, 1, shuffle)
    assert_same(stored(values, (length,), zarr_format=2, compressors=blosc), values)
