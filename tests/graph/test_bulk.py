"""Chunks that are read and written in compiled code give what they give one by one."""

import contextlib
import itertools
import os
import threading
from pathlib import Path

import numcodecs
import numpy as np
import pytest
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st
from support import assert_same, noise, snapshot, stored, write_zarr
from zarr.codecs import BloscCodec, Crc32cCodec, TransposeCodec, ZstdCodec

import slabwise as sw
from slabwise.formats.zarr.reading import reader as zarr_reader
from slabwise.formats.zarr.writing import encoding
from slabwise.geometry.tuning import tuning
from slabwise.graph.cache import chunk_cache
from slabwise.kernels.cpu.chunks import reading
from slabwise.kernels.cpu.pointers import c_function

pytestmark = pytest.mark.usefixtures("in_bulk", "small_regions")

VALUES = noise((9, 70, 110)) // 300
CHUNKS = (4, 32, 48)
LAYOUTS = {
    "blosc": {"zarr_format": 2, "compressors": numcodecs.Blosc("lz4", 5, 1, 1000)},
    "bits": {"zarr_format": 2, "compressors": numcodecs.Blosc("zstd", 1, 2)},
    "Fortran": {"zarr_format": 2, "compressors": numcodecs.Zstd(), "order": "F"},
    "bare": {"compressors": None},
    "transposed": {"compressors": ZstdCodec(), "filters": TransposeCodec(order=(1, 2, 0))},
    "shards": {"compressors": BloscCodec(cname="zstd", shuffle="shuffle"), "shards": (8, 64, 96)},
}
if c_function(*reading.CRC32C):
    LAYOUTS["checked"] = {"compressors": [BloscCodec(cname="lz4"), Crc32cCodec()]}
each_layout = pytest.mark.parametrize("layout", LAYOUTS)


@pytest.fixture
def single_reads(monkeypatch):
    """The chunks that the compiled code leaves to Python."""
    found, read = [], zarr_reader.ZarrReader.read

    def noting(reader, chunk, part=None):
        found.append(chunk)
        return read(reader, chunk, part)

    monkeypatch.setattr(zarr_reader.ZarrReader, "read", noting)
    return found


@contextlib.contextmanager
def one_by_one():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tuning, "smallest_bulk_size", 2**62)
        yield


def scaled(a):
    return (np.clip(a, 0, 100) / 100 * 255).astype("u1")


@each_layout
@pytest.mark.parametrize("dtype", ["u1", "u2", "f4", "i8"])
def test_python_reads_no_chunk_and_the_counts_are_the_same(layout, dtype, single_reads):
    a = stored(VALUES.astype(dtype), CHUNKS, **LAYOUTS[layout])
    with sw.counters() as counted:
        assert_same(a, VALUES.astype(dtype))
    assert not single_reads
    with sw.counters() as cached:
        assert_same(a[1:], VALUES[1:].astype(dtype))
        with one_by_one():
            assert_same(a.T, VALUES.T.astype(dtype))
    sw.clear_cache()
    with one_by_one(), sw.counters() as expected:
        a.compute()
    assert (counted.chunks_read, counted.bytes_read) == (27, expected.bytes_read)
    assert cached.chunks_read == 0
    assert_same(a[::2], VALUES[::2].astype(dtype))


@each_layout
@pytest.mark.parametrize("job", [scaled, lambda a: a.max(0), lambda a: a[:, ::-1].min(2)])
def test_streamed_chunks_are_fused_with_the_next_step(layout, job, single_reads, monkeypatch):
    monkeypatch.setattr("slabwise.engine.plan.planner._ALWAYS_CACHED_BYTES", 0)
    a, expected = stored(VALUES, CHUNKS, **LAYOUTS[layout]), job(VALUES)
    for name in (
        "nodes.elementwise.Elementwise",
        "barriers.reduction.ShortReduction",
        "nodes.sources.Source",
    ):
        monkeypatch.setattr(f"slabwise.graph.{name}.fill", None)
    with sw.options(workers=1):
        assert_same(job(a), expected)
    assert not single_reads
    assert chunk_cache.held_bytes < 2**12


def keys(length):
    ends = st.one_of(st.none(), st.integers(0, length))
    return st.one_of(
        st.just(slice(None)),
        st.builds(slice, ends, ends, st.sampled_from([1, 1, 2, 3, -1, -2])),
        st.lists(st.integers(0, length - 1), min_size=1, unique=True).map(sorted),
        st.lists(st.booleans(), min_size=length, max_size=length).map(np.array),
    )


@settings(max_examples=settings().max_examples // 2)
@given(st.data())
def test_any_view_of_any_grid_with_absent_chunks(data):
    shape = data.draw(st.lists(st.sampled_from([1, 2, 3, 4, 13, 30]), min_size=1, max_size=4))
    chunks = [data.draw(st.sampled_from([n, n + 1, 1 + n // 2, 1 + n // 3])) for n in shape]
    dtype = data.draw(st.sampled_from(["i1", "u2", "f4"]))
    values = noise(tuple(shape), dtype)
    values[data.draw(st.integers(0, shape[0])) :] = 7
    order = data.draw(st.sampled_from("CF"))
    a = stored(values, chunks, zarr_format=2, order=order, fill_value=7, overwrite=True)
    for axis, length in enumerate(shape):
        key = (slice(None),) * axis + (data.draw(keys(length)),)
        a, values = a[key], values[key]
    axes = data.draw(st.permutations(range(len(shape))))
    a, values = a.transpose(axes), values.transpose(axes)
    with sw.options(workers=data.draw(st.integers(1, 3))):
        along = tuple(data.draw(st.sets(st.integers(0, len(shape) - 1), min_size=1)))
        for job in (lambda x: x, lambda x: x / 3, lambda x: x.max(along), lambda x: x.min(along)):
            if values.size:
                if data.draw(st.booleans()):
                    sw.clear_cache()
                assert_same(job(a), np.asarray(job(values)))


def test_what_has_another_consumer_is_read_once(monkeypatch):
    monkeypatch.setattr("slabwise.engine.plan.planner._ALWAYS_CACHED_BYTES", 0)
    a = stored(VALUES, CHUNKS)
    with sw.counters() as counted:
        first, second = sw.compute(scaled(a), a + 1)
    assert counted.chunks_read == 27
    assert_same(first, scaled(VALUES))
    assert_same(second, VALUES + 1)


def test_a_chain_that_warns_of_a_value_warns_only_if_that_is_there():
    a = stored(VALUES + 1, CHUNKS)
    with np.errstate(all="warn"):
        assert_same(1 / a, 1 / (VALUES + 1))
        with pytest.warns(RuntimeWarning, match="divide"):
            (1 / (a - 1)).compute()


def test_threads_that_want_the_same_chunks_decode_each_once():
    a, results = stored(VALUES, CHUNKS), []
    threads = [threading.Thread(target=lambda: results.append(a.compute())) for _ in range(6)]
    with sw.counters() as counted:
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    assert counted.chunks_read == 27
    assert_same(np.array(results), np.array([VALUES] * 6))


def test_a_path_with_a_percent_sign_and_other_scripts(single_reads):
    group = zarr.create_group("100%d µ.zarr")
    group.create_array("5%s 細胞", data=VALUES, chunks=CHUNKS)
    assert_same(sw.open("100%d µ.zarr", "5%s 細胞"), VALUES)
    assert not single_reads


@each_layout
def test_a_system_without_the_functions_reads_and_writes_all_the_same(
    layout, single_reads, monkeypatch
):
    monkeypatch.setattr(zarr_reader, "codecs_for", lambda names: None)
    monkeypatch.setattr(encoding, "settings_for", lambda *arguments: None)
    a = stored(VALUES, CHUNKS, **LAYOUTS[layout])
    scaled(a).save("scaled.zarr")
    assert len(single_reads) == 27
    assert_same(zarr.open_array("scaled.zarr")[...], scaled(VALUES))


def outcome(a):
    sw.clear_cache()
    try:
        with sw.options(workers=1):
            return a.compute().tobytes()
    except OSError as error:
        return str(error)


def damaged_forms(data, rng):
    yield from (data[:n] for n in (0, 1, 3, 4, 15, 16, 17, 20, len(data) // 2, len(data) - 1))
    yield from (data + b"\0", data * 2, data * 40, rng.bytes(len(data)))
    # The header, the starts of the blocks, and a shard's index lie at the ends.
    for at in itertools.chain(range(28), range(-140, 0, 7), rng.integers(len(data), size=20)):
        for value in (0, 255, data[at] ^ 1 << int(rng.integers(8))):
            changed = bytearray(data)
            changed[at] = value
            yield changed


@each_layout
@pytest.mark.slow
def test_a_damaged_chunk_gives_what_it_gives_alone_and_never_a_crash(layout):
    dtype = "u1" if layout == "bits" else "u2"
    write_zarr("a.zarr", VALUES[:4, :32].astype(dtype), CHUNKS, **LAYOUTS[layout])
    files = (p for p in sorted(Path("a.zarr").rglob("*")) if p.is_file() and p.name.endswith("1"))
    data, errors = (path := next(files)).read_bytes(), 0
    for form in damaged_forms(data, np.random.default_rng(0)):
        path.write_bytes(form)
        with one_by_one():
            expected = outcome(sw.open("a.zarr"))
        found = outcome(sw.open("a.zarr"))
        if isinstance(expected, str):
            errors += 1
            assert found == expected
            assert "is damaged" in found
        else:
            # A block that no checksum covers may refer to bytes that it has not yet written.
            assert len(found) == len(expected)
            assert found == expected or layout == "blosc"
    assert errors >= 10


def test_a_chunk_that_is_a_folder_or_a_broken_link_is_not_empty():
    a = stored(VALUES, CHUNKS, zarr_format=2)
    os.remove("source.zarr/1.1.1")
    os.symlink("nowhere", "source.zarr/1.1.1")
    assert "link to something that does not exist" in outcome(a)
    os.remove("source.zarr/1.1.1")
    os.mkdir("source.zarr/1.1.1")
    assert "1.1.1" in outcome(a)


def test_an_old_index_is_not_used_on_a_new_shard(monkeypatch):
    a, read = stored(VALUES, CHUNKS, **LAYOUTS["shards"]), zarr_reader.read_chunks

    def after_a_change(*arguments):
        zarr.open_array("source.zarr")[:] = VALUES[::-1]
        return read(*arguments)

    monkeypatch.setattr(zarr_reader, "read_chunks", after_a_change)
    assert "changed while it was being read" in outcome(a)


@pytest.mark.parametrize("zarr_format", [2, 3])
@pytest.mark.parametrize("compression", ["zstd", "lz4"])
@pytest.mark.parametrize(("dtype", "fill"), [("?", False), ("u2", 9), ("f4", np.nan), ("i8", -1)])
def test_the_same_files_are_written(dtype, fill, compression, zarr_format, monkeypatch):
    values = VALUES.astype(dtype)
    values[4:, 30:] = fill
    a = stored(values, (9, 70, 110), fill_value=fill)[::-1].transpose(0, 2, 1)
    layout = {"chunks": CHUNKS, "compression": compression, "zarr_format": zarr_format}
    with sw.options(workers=1):
        with one_by_one(), sw.counters() as expected:
            a.save("one/a.zarr", **layout)
        if zarr_format == 2 or "checked" in LAYOUTS:
            monkeypatch.setattr(encoding.Encoding, "_encode_each", None)
        sw.clear_cache()
        with sw.counters() as counted:
            a.save("many/a.zarr", **layout)
    assert vars(counted) == vars(expected)
    assert snapshot("many") == {f"many{k[3:]}": data for k, data in snapshot("one").items()}
    assert_same(zarr.open_array("many/a.zarr")[...], values[::-1].transpose(0, 2, 1))
