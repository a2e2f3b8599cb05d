"""A chunk that holds or claims far more than its array needs is refused at little cost."""

import bz2
import functools
import gzip
import json
import lzma
import struct
import tracemalloc
import zipfile
from pathlib import Path

import h5py
import imagecodecs.numcodecs
import numcodecs
import numpy as np
import pytest
from support import assert_same, noise, stored

import slabwise as sw
from slabwise.geometry.tuning import tuning
from slabwise.storage import inflate

BOMB_BYTES = 2**25
VALUES = noise((40, 48), "u1") % 9
RAW_LZMA = {"format": lzma.FORMAT_RAW, "filters": [{"id": lzma.FILTER_LZMA2, "preset": 0}]}
COMPRESSORS = [
    *({"id": name} for name in ("zlib", "gzip", "bz2", "zstd", "lz4", "blosc")),
    {"id": "lzma", "preset": 0},
    {"id": "lzma", "preset": 0, "format": lzma.FORMAT_ALONE},
    {"id": "lzma", **RAW_LZMA},
    *({"id": f"imagecodecs_{name}"} for name in ("zlib", "zstd", "lzw", "packbits", "lz4f")),
]
IMAGE_CODECS = [{"id": f"imagecodecs_{name}"} for name in ("png", "jpegls", "lerc", "tiff")]
imagecodecs.numcodecs.register_codecs(verbose=False)


@functools.cache
def bomb(settings):
    codec = numcodecs.get_codec(json.loads(settings))
    return bytes(codec.encode(np.zeros((2**12, BOMB_BYTES // 2**12), "u1")))


@pytest.fixture
def assert_refused_cheaply(monkeypatch):
    def check(*source):
        array = sw.open(*source)
        # tracemalloc does not see memory that is mapped.
        monkeypatch.setattr(tuning, "smallest_mapped_bytes", 2**40)
        tracemalloc.start()
        try:
            with pytest.raises(OSError, match="is damaged"):
                array.compute()
            assert tracemalloc.get_traced_memory()[1] < BOMB_BYTES // 2
        finally:
            tracemalloc.stop()

    return check


def name_of(settings):
    return settings["id"] + str(settings.get("format", ""))


@pytest.mark.parametrize("place", ["alone", "after a filter", "before a checksum", "twice"])
@pytest.mark.parametrize("settings", COMPRESSORS, ids=name_of)
def test_a_compressor_in_zarr_2(settings, place, assert_refused_cheaply):
    codec = numcodecs.get_codec(settings)
    outer = {"before a checksum": numcodecs.Adler32(), "twice": numcodecs.Zstd()}.get(place)
    inner = [numcodecs.AsType("f8", "u1")] if place == "after a filter" else []
    chain = {"filters": [codec] if outer else inner, "compressors": outer or codec}
    assert_same(stored(VALUES, VALUES.shape, zarr_format=2, **chain), VALUES)
    data = bomb(json.dumps(settings))
    Path("source.zarr/0.0").write_bytes(outer.encode(data) if outer else data)
    assert_refused_cheaply("source.zarr")


@pytest.mark.parametrize("settings", IMAGE_CODECS, ids=name_of)
def test_an_image_codec_in_zarr_2(settings, assert_refused_cheaply):
    values, codec = noise((2, 40, 48)), numcodecs.get_codec(settings)
    assert_same(stored(values, (1, 40, 48), zarr_format=2, compressors=codec), values)
    Path("source.zarr/0.0.0").write_bytes(bomb(json.dumps(settings)))
    assert_refused_cheaply("source.zarr")


@pytest.mark.filterwarnings("ignore:Numcodecs codecs are not in")
@pytest.mark.parametrize("dtype", ["u1", "c8"])
def test_lzma_before_a_checksum_in_zarr_3(dtype, assert_refused_cheaply):
    from zarr.codecs import numcodecs as foreign

    chain = [foreign.LZMA(preset=0), foreign.CRC32()]
    assert_same(stored(VALUES.astype(dtype), VALUES.shape, compressors=chain), VALUES.astype(dtype))
    data = bomb(json.dumps({"id": "lzma", "preset": 0}))
    Path("source.zarr/c/0/0").write_bytes(numcodecs.CRC32().encode(data))
    assert_refused_cheaply("source.zarr")


def test_a_chunk_of_a_shard_that_is_compressed_as_a_whole(assert_refused_cheaply):
    from zarr import codecs

    inner = [codecs.BytesCodec(), codecs.ZstdCodec()]
    shard = codecs.ShardingCodec(chunk_shape=VALUES.shape, codecs=inner, index_codecs=inner[:1])
    chain = {"serializer": shard, "compressors": codecs.GzipCodec()}
    assert_same(stored(VALUES, VALUES.shape, **chain), VALUES)
    data = bomb(json.dumps({"id": "zstd"}))
    Path("source.zarr/c/0/0").write_bytes(gzip.compress(data + struct.pack("<2Q", 0, len(data))))
    assert_refused_cheaply("source.zarr")


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_strings_that_claim_to_be_many(zarr_format, assert_refused_cheaply):
    stored(np.array(["a", "b"], "T"), (2,), zarr_format=zarr_format, compressors=None)
    Path("source.zarr", "c/0" if zarr_format == 3 else "0").write_bytes(struct.pack("<I", 2**27))
    assert_refused_cheaply("source.zarr")


def test_strings_that_compress_very_well():
    values = np.array(["a" * 2**22, "b"], "T")
    assert_same(stored(values, (2,)), values)


def test_an_lzma_header_that_claims_a_large_dictionary(assert_refused_cheaply):
    stored(VALUES, VALUES.shape, zarr_format=2, compressors=numcodecs.LZMA(lzma.FORMAT_ALONE))
    data = Path("source.zarr/0.0").read_bytes()
    Path("source.zarr/0.0").write_bytes(data[:1] + struct.pack("<I", 2**30) + data[5:])
    assert_refused_cheaply("source.zarr")


def test_streams_in_a_row_are_read_unless_they_are_many_and_empty():
    stored(VALUES, VALUES.shape, zarr_format=2, compressors=numcodecs.GZip())
    rows = b"".join(gzip.compress(row.tobytes()) for row in VALUES)
    Path("source.zarr/0.0").write_bytes(rows)
    assert_same(sw.open("source.zarr"), VALUES)
    Path("source.zarr/0.0").write_bytes(gzip.compress(b"") * 2000 + rows)
    with pytest.raises(OSError, match="streams in a row that hold almost nothing"):
        sw.open("source.zarr").compute()


@pytest.mark.parametrize(
    ("values", "settings"),
    [
        (VALUES, {"fletcher32": True, "shuffle": True}),
        (VALUES.astype("i4"), {"scaleoffset": 0}),
        (VALUES.astype("S3"), {"fletcher32": True}),
        (VALUES.astype([("a", "u1"), ("b", "f4")]), {}),
    ],
)
def test_a_chain_of_filters_in_hdf5(values, settings, assert_refused_cheaply):
    with h5py.File("a.h5", "w") as file:
        file.create_dataset("d", data=values, chunks=values.shape, compression="gzip", **settings)
    assert_same(sw.open("a.h5"), values)
    data = bomb(json.dumps({"id": "zlib"}))
    data = numcodecs.Fletcher32().encode(data) if settings.get("fletcher32") else data
    with h5py.File("a.h5", "r+") as file:
        file["d"].id.write_direct_chunk((0, 0), bytes(data))
    assert_refused_cheaply("a.h5")


def test_hdf5_s_checksum_is_verified():
    with h5py.File("a.h5", "w") as file:
        dataset = file.create_dataset("d", data=VALUES, chunks=VALUES.shape, fletcher32=True)
        data = dataset.id.read_direct_chunk((0, 0))[1]
    assert_same(sw.open("a.h5"), VALUES)
    Path("a.h5").write_bytes(Path("a.h5").read_bytes().replace(data, b"\77" + data[1:]))
    with pytest.raises(OSError, match=r"is damaged.*checksum"):
        sw.open("a.h5").compute()


@pytest.mark.parametrize("method", [zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA])
def test_a_zip_member_that_holds_more_than_it_states(method, assert_refused_cheaply):
    def write(chunk):
        with zipfile.ZipFile("a.zip", "w", method) as archive:
            archive.write("source.zarr/zarr.json", "zarr.json")
            archive.writestr("c/0/0", chunk)
            archive.getinfo("c/0/0").file_size = VALUES.size

    stored(VALUES, VALUES.shape, compressors=None)
    write(VALUES.tobytes())
    assert_same(sw.open("a.zip"), VALUES)
    write(bytes(BOMB_BYTES))
    assert_refused_cheaply("a.zip")


def test_what_follows_the_values_of_a_stream_is_not_all_inflated(monkeypatch):
    header = b"NRRD0004\ntype: uchar\ndimension: 2\nsizes: 48 40\nencoding: bzip2\n\n"
    Path("a.nrrd").write_bytes(header + bz2.compress(VALUES.tobytes() + bytes(BOMB_BYTES)))
    pieces, decompressor = [], bz2.BZ2Decompressor

    class Counting:
        def __init__(self):
            self.real = decompressor()

        def __getattr__(self, name):
            return getattr(self.real, name)

        def decompress(self, *arguments):
            pieces.append(self.real.decompress(*arguments))
            return pieces[-1]

    monkeypatch.setattr(inflate, "MAX_SURPLUS_BYTES", 2**20)
    monkeypatch.setattr(bz2, "BZ2Decompressor", Counting)
    assert_same(sw.open("a.nrrd"), VALUES)
    assert 0 < sum(map(len, pieces)) < 2**21
