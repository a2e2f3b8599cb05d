"""The cache on disk gives the right values from every kind of source, and fetches each once."""

import os
import pickle
import threading
from pathlib import Path

import nibabel
import numpy as np
import pytest
import SimpleITK
import torchio
from cached import AFFINE, VALUES, assert_alike, blocks, nifti
from command import slabwise
from makers import MAKERS
from servers import Handler
from support import assert_same, noise, reads_of, snapshot, stored

import slabwise as sw
from slabwise.cache.blocks import mappings


@pytest.mark.parametrize("compress", [False, True])
@pytest.mark.parametrize("name", MAKERS)
def test_each_format_is_read_once_and_keeps_its_metadata(name, compress):
    path = MAKERS[name](VALUES)
    assert_alike(sw.Cache("c", compress=compress)(path), direct := sw.open(path))
    for source in (path, sw.open(path)):
        with sw.counters() as counted:
            again = pickle.loads(pickle.dumps(sw.Cache("c")(source)))
            assert_same(again[::-2, 3:, [7, 1]], VALUES[::-2, 3:, [7, 1]])
        assert counted.chunks_read == 0
        assert_alike(again, direct)
    assert sw.Cache("c").info().entries == 1


@pytest.mark.parametrize("compress", [False, True])
@pytest.mark.parametrize("shape", [(), (0, 3), (1,), (70, 90, 110)])
@pytest.mark.parametrize("dtype", ["?", ">i2", "f2", "c16", "M8[s]", "S3", "u1,f4"])
def test_any_dtype_and_shape(dtype, shape, compress):
    np.save("a.npy", values := (noise(shape, "u1") % 100).astype(dtype))
    for _ in range(2):
        assert_same(sw.Cache("c", compress=compress)("a.npy"), values)


def test_compression_saves_room_and_notices_a_flipped_bit():
    values = np.repeat(noise((40, 50, 3)), 30, axis=2)
    cached = sw.Cache("c", compress=True)(nifti("a.nii", values))
    (block,) = blocks()
    assert block.stat().st_size < values.nbytes / 3
    with open(block, "r+b") as file:
        file.seek(100), file.write(b"flip")
    assert_same(cached, values)


@pytest.mark.parametrize("compress", [False, True])
def test_a_large_source_is_cached_chunk_by_chunk(small_pieces, compress):
    stored(VALUES, (2, 10, 20))
    cache = sw.Cache("c", compress=compress)
    assert reads_of(lambda: cache("source.zarr")) == 0
    for reads in (2, 0):
        part = cache("source.zarr")[1, 5:15, :20]
        assert reads_of(lambda part=part: assert_same(part, VALUES[1, 5:15, :20])) == reads
    assert reads_of(lambda: cache.warm("source.zarr")) > 0
    assert reads_of(lambda: assert_same(cache("source.zarr"), VALUES)) == 0


def test_remote_stores_and_pairs(web, bucket):
    cache = sw.Cache("c")
    for values in (VALUES, VALUES + 1):
        sw.asarray(values).save("a.zarr", overwrite=True)
        sw.asarray(values).save("a.h5", "x", overwrite=True)
        nibabel.Nifti1Pair(values, AFFINE).to_filename("a.img")
        for name in ("a.zarr", "a.hdr"):
            assert_same(cache(f"{web.url}/{name}"), values)
        assert_same(cache(sw.open(f"{web.url}/a.h5", "x")), values)
        options = {"storage_options": bucket.options}
        sw.asarray(values).save(url := f"{bucket.url}/a.zarr", overwrite=True, **options)
        assert_same(cache(sw.open(url, **options)), values)
        assert reads_of(lambda url=url, options=options: cache(sw.open(url, **options))) == 0
    with pytest.raises(FileNotFoundError, match=r"b\.nii does not exist"):
        cache(f"{web.url}/b.nii")


def test_warming_is_concurrent_and_goes_on_after_a_failure(web, monkeypatch):
    all_six = threading.Barrier(6, timeout=60)

    def answer_together(handler, *request, answer=Handler.answer):
        all_six.wait()
        answer(handler, *request)

    monkeypatch.setattr(Handler, "answer", answer_together)
    urls = [f"{web.url}/{nifti(f'{n}.nii.gz', VALUES + n)}" for n in range(6)]
    Path("bad.nii.gz").write_bytes(Path("0.nii.gz").read_bytes()[:5000])
    cache = sw.Cache("c")
    with pytest.raises(OSError, match=r"bad\.nii\.gz is damaged"):
        cache.warm("bad.nii.gz", urls[:3], [{"t1": url, "age": 3} for url in urls[3:]])
    for number, url in enumerate(urls):
        assert_same(cache(url), VALUES + number)
    assert len(web.requests) == 6
    with pytest.warns(UserWarning, match="only some of them"):
        sw.Cache("small", max_size="40kB").warm(Path().glob("?.nii.gz"))


def test_copies_of_files_pairs_folders_and_urls(web):
    cache = sw.Cache("c")
    SimpleITK.WriteImage(SimpleITK.GetImageFromArray(VALUES), "a.mhd")
    stored(VALUES, (2, 20, 20))
    for source in (nifti("a.nii.gz"), "a.mhd", "source.zarr", f"{web.url}/a.mhd"):
        copy = cache.file(source)
        assert copy.startswith(cache.folder)
        assert os.path.basename(copy) == os.path.basename(source)
        assert_same(sw.open(copy), VALUES)
        inode = os.stat(copy).st_ino
        assert os.stat(cache.file(source)).st_ino == inode
    os.truncate(cache.file("a.nii.gz"), 9)
    assert Path(cache.file("a.nii.gz")).read_bytes() == Path("a.nii.gz").read_bytes()
    assert_same(sw.open(cache.file(nifti("a.nii.gz", VALUES[1:]))), VALUES[1:])
    assert cache.info().entries == 4


@pytest.mark.parametrize("suffix", ["nii.gz", "nrrd", "mha", "png"])
@pytest.mark.parametrize("channels", [0, 3])
def test_the_reader_for_torchio_gives_what_its_own_does(suffix, channels):
    values = VALUES[0].astype("u1") if suffix == "png" else VALUES
    values = np.stack([values // n for n in (1, 2, 3)], -1) if channels else values
    image = SimpleITK.GetImageFromArray(values, isVector=bool(channels))
    if suffix != "png":
        image.SetSpacing((1, 2, 3)), image.SetOrigin((4, 5, 6))
        image.SetDirection((0, 1, 0, -1, 0, 0, 0, 0, 1))
    SimpleITK.WriteImage(image, path := f"a.{suffix}")
    theirs = torchio.ScalarImage(path)
    ours = pickle.loads(
        pickle.dumps(torchio.ScalarImage(path, reader=sw.Cache("c").torchio_reader))
    )
    assert_same(ours.numpy(), theirs.numpy())
    np.testing.assert_allclose(ours.affine, theirs.affine, atol=1e-6)


def test_the_command():
    nifti("a.nii.gz"), nifti("b.nii.gz")
    os.mkdir("c"), Path("c/mine.txt").write_text("keep")
    assert slabwise("cache", "warm", "*.nii.gz", "--folder", "c").startswith("2 entries, 3")
    assert reads_of(sw.Cache("c")("b.nii.gz").compute) == 0
    assert slabwise("cache", "info", "--folder", "c").startswith("2 entries")
    assert "does not exist" in slabwise("cache", "warm", "c.nii", "--folder", "c", status=1)
    assert "no folder" in slabwise("cache", "clear", "--folder", "d", status=1)
    # Windows would not let the command remove a file that this process has mapped.
    mappings.drop()
    assert slabwise("cache", "clear", "--folder", "c").startswith("Removed 2 entries")
    assert [path for path, data in snapshot("c").items() if data] == ["c/mine.txt"]


def test_warming_passes_a_missing_file_and_takes_a_folder_of_volumes_one_by_one():
    os.mkdir("scans")
    paths = [nifti(f"scans/{n}.nii.gz", VALUES[n:]) for n in range(3)]
    with pytest.raises(FileNotFoundError, match="gone"):
        sw.Cache("c").warm("gone.nii", paths[0])
    assert sw.Cache("c").info().entries == 1
    slabwise("cache", "warm", "scans", "--folder", "c")
    assert sw.Cache("c").info().entries == 3
    with pytest.raises(ValueError, match="max_size"):
        sw.Cache("200GB")


def test_the_reader_for_torchio_takes_colours():
    colours = noise((4, 5, 6, 3)).astype("uint8")
    path = nifti("rgb.nii", colours.view([(name, "u1") for name in "RGB"])[..., 0])
    assert_same(sw.Cache("c").torchio_reader(path)[0], torchio.ScalarImage(path).numpy())
