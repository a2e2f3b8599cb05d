"""Cache entries that the release at 8d0ac98 made: what is kept, and what is read anew."""

import itertools
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import tifffile
from cached import VALUES as MADE
from cached import assert_alike
from make_entries import SOURCES, VALUES, plant, write_sources
from makers import MAKERS
from support import assert_same, reads_of, snapshot

import slabwise as sw
from slabwise.array.wrapping import to_expression
from slabwise.cache import blocks, sources
from slabwise.geometry.tuning import tuning
from slabwise.storage import cache_folder as folder

WRONG = ("lost.zarr", "parts.h5")


def blocks_in(entry):
    """Each block's file and content, which a rename keeps."""
    paths = (path for path in entry.iterdir() if path.suffix != ".json")
    return {(path.stat().st_ino, path.read_bytes()) for path in paths}


@pytest.fixture(autouse=True)
def _sources_in_pieces(monkeypatch):
    """Stores are cut into pieces as they were for the entries, and the other sources kept whole."""
    write_sources()
    monkeypatch.setattr(tuning, "cached_at_once_bytes", 0)
    monkeypatch.setattr(tuning, "smallest_cached_piece_bytes", 1)


@pytest.fixture
def openings(monkeypatch):
    opened = []

    def counted(*request, open_path=sources.open_path):
        opened.append(request)
        return open_path(*request)

    monkeypatch.setattr(sources, "open_path", counted)
    return opened


@pytest.mark.parametrize(
    ("source", "reads"),
    [
        ("plain.nii.gz", 1),
        ("sized.tif", 1),
        # Each slice is compared, since their order is the reader's choice.
        ("ct", 4),
        # After the absent chunk come one whose values vary, and the last.
        ("sparse.zarr", 2),
        # What was cached as fill values is compared and fetched, and nothing after it is trusted.
        ("lost.zarr", 4),
        ("parts.h5", 2),
    ],
)
def test_an_entry_is_described_anew_once_and_keeps_the_values_that_hold(source, reads, openings):
    entry, direct = plant(source, "c"), sw.open(source)
    expected, before = direct.compute(), blocks_in(entry)
    assert reads_of(lambda: assert_same(sw.Cache("c")(source), expected)) == reads
    assert len(before - blocks_in(entry)) == int(source in WRONG)
    assert len(openings) == 1
    assert reads_of(lambda: assert_same(sw.Cache("c")(source), expected)) == 0
    assert_alike(sw.Cache("c")(source), direct)
    assert len(openings) == 1
    assert len(blocks_in(entry)) == len(before)
    assert sw.Cache("c").info().entries == 1


def test_the_old_description_was_wrong_and_the_old_values_were_too():
    record = json.loads((plant("sized.tif", "c") / "source.json").read_text())
    assert record["array"]["meta"]["axes"][-1][1] == 5e-5
    assert sw.Cache("c")("sized.tif").spacing == (2, 0.5, 0.5)
    for source in WRONG:
        paths = sorted(plant(source, "c").glob("[0-9a-f]*"))
        cached = b"".join(path.read_bytes()[: VALUES.nbytes // len(paths)] for path in paths)
        assert cached != sw.open(source).compute().tobytes()


def as_read_earlier(source, values, **settings):
    """Makes an entry of the first generation, whose reader gave these values for the source."""
    sw.Cache("c", **settings)(source)
    (block,) = Path("c").glob("*/entries/*/[0-9a-f]*")
    earlier = str(block).removesuffix(folder.MARK)
    blocks.write_block(earlier, to_expression(values).node, bool(settings))
    blocks.mappings.drop()
    block.unlink(), block.with_name(folder.RECORD).unlink()
    return block.parent


MISREADINGS = {
    "scale": lambda values: values * 2,
    "offset": lambda values: values + 1,
    "byte order": lambda values: values.byteswap(),
    "axis order": lambda values: values.reshape(values.shape[::-1]).T,
    "plane order": lambda values: values[::-1],
    "zeros": np.zeros_like,
    "dtype": lambda values: values.astype("f8"),
    "shape": lambda values: values.reshape(-1),
}


@pytest.mark.parametrize(("name", "misreading"), list(zip(MAKERS, itertools.cycle(MISREADINGS))))
def test_each_format_keeps_the_values_that_its_reader_still_gives(name, misreading, monkeypatch):
    monkeypatch.setattr(tuning, "cached_at_once_bytes", 2**20)
    path = MAKERS[name](MADE)
    right = sw.open(path).compute()
    for values in MISREADINGS[misreading](right), right:
        before = blocks_in(entry := as_read_earlier(path, values))
        assert_same(sw.Cache("c")(path), right)
        assert (blocks_in(entry) == before) == (values is right)


@pytest.mark.parametrize("source", ["ct", "pages.tif", "*.npy"])
def test_two_planes_in_another_order_are_noticed(source, monkeypatch):
    monkeypatch.setattr(tuning, "cached_at_once_bytes", 2**20)
    tifffile.imwrite("pages.tif", VALUES, photometric=1, compression="zlib")
    for z, plane in enumerate(VALUES):
        np.save(f"{z}.npy", plane)
    as_read_earlier(source, VALUES[[0, 2, 1, 3]], compress=True)
    assert_same(sw.Cache("c")(source), VALUES)


@pytest.mark.parametrize("name", ["a.npy", "a.nii.gz"])
@pytest.mark.parametrize(("scale", "reads"), [(1, 3), (2, 3 + 8)])
def test_a_fixed_layout_is_compared_as_far_as_its_first_varied_chunk(
    name, scale, reads, monkeypatch
):
    monkeypatch.setattr(tuning, "cached_at_once_bytes", 2**20)
    monkeypatch.setattr(tuning, "raw_chunk_bytes", 8 * 8 * 2)
    values = np.zeros((8, 8, 8), "u2")
    values[2:5, 2:5, 2:5] = 3
    sw.asarray(values).save(name)
    as_read_earlier(name, values * scale)
    assert reads_of(lambda: assert_same(sw.Cache("c")(name), values)) == reads


@pytest.mark.parametrize("source", SOURCES)
def test_an_opened_array_finds_its_entry_too(source):
    (plant(source, "c") / "source.json").unlink()
    before = blocks_in(entry := next(Path("c").glob("*/entries/*")))
    assert_same(sw.Cache("c")(sw.open(source)), sw.open(source).compute())
    assert len(before - blocks_in(entry)) == int(source in WRONG)
    assert sw.Cache("c").info().entries == 1


def test_patches_take_over_the_entries_of_the_default_cache(monkeypatch):
    monkeypatch.setenv("SLABWISE_CACHE", "c")
    before = blocks_in(entry := plant("sized.tif", "c"))
    patches = sw.Patches([{"a": "sized.tif"}], VALUES.shape, sampler=sw.LabelSampler("a"))
    assert_same(patches[0]["a"][0], VALUES.astype("i4"))
    assert blocks_in(entry) == before
    assert (entry / folder.RECORD).exists()


def test_what_was_computed_is_computed_anew():
    cache = sw.Cache("c")
    cache(sw.asarray(VALUES) + 1)
    (block,) = Path("c").glob("*/entries/*/*")
    wrong = block.read_bytes().replace((VALUES + 1).tobytes(), VALUES.tobytes())
    blocks.mappings.drop()
    block.with_name(block.name.removesuffix(folder.MARK)).write_bytes(wrong), block.unlink()
    assert_same(cache(sw.asarray(VALUES) + 1), VALUES + 1)
    assert list(Path("c").glob("*/entries/*/*")) == [block]


def test_a_source_that_is_out_of_reach_raises_and_the_entry_waits_for_it():
    entry = plant("parts.h5", "c")
    before = snapshot(entry)
    for path in "parts.h5", "bottom.h5":
        os.rename(path, "away")
        with pytest.raises(FileNotFoundError, match=path):
            sw.Cache("c")("parts.h5")
        os.rename("away", path)
        assert snapshot(entry) == before
    assert_same(sw.Cache("c")("parts.h5"), VALUES)


def test_what_the_release_adds_later_is_checked_too():
    cache = sw.Cache("c")
    for _ in range(2):
        entry = plant("lost.zarr", "c")
        assert_same(cache("lost.zarr"), VALUES)
        blocks.mappings.drop()
        shutil.rmtree(entry)
    before = (plant("plain.nii.gz", "c") / "source.json").read_bytes()
    cache("plain.nii.gz")
    # That release reads only its own record, which it would fail on if it had our fields.
    assert [path.read_bytes() for path in Path("c").rglob("source.json")] == [before]


def test_a_block_that_cannot_be_renamed_is_used_where_it_lies(monkeypatch):
    entry = plant("plain.nii.gz", "c")

    def refusing(source, destination, rename=os.rename):
        if Path(source).parent == entry.absolute():
            raise PermissionError("Access is denied")
        rename(source, destination)

    monkeypatch.setattr(os, "rename", refusing)
    cached = sw.Cache("c")("plain.nii.gz")
    assert reads_of(lambda: assert_same(np.stack([cached, cached]), np.stack([VALUES] * 2))) == 0
