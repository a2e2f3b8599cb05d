"""A fill value stands only for a chunk that its store, still there and unchanged, does not hold."""

import builtins
import email.utils
import json
import ntpath
import os
import pickle
import shutil
import time
import zipfile
from pathlib import Path

import h5py
import imagecodecs
import numpy as np
import pytest
import zarr
from support import assert_same, noise, write_zarr

import slabwise as sw
from slabwise.formats import states
from slabwise.formats.zarr.reading import opening
from slabwise.formats.zarr.reading.spec import UnusualLayout
from slabwise.storage import locations, stamps, stores

MOVIE = noise((24, 64, 64)) | 1
FRAME = (1, 64, 64)
NESTED = {"zarr_format": 2, "chunk_key_encoding": {"name": "v2", "separator": "/"}}


def write_n5(path, values):
    Path(path, "0/0").mkdir(parents=True, exist_ok=True)
    layout = {"dimensions": values.shape[::-1], "blockSize": FRAME[::-1], "dataType": "uint16"}
    if not Path(path, "attributes.json").exists():
        Path(path, "attributes.json").write_text(json.dumps(layout))
    for number, frame in enumerate(values):
        header = b"\0\0\0\3" + np.array(FRAME[::-1], ">u4").tobytes()
        Path(path, "0/0/new").write_bytes(header + frame.astype(">u2").tobytes())
        os.replace(Path(path, "0/0/new"), Path(path, f"0/0/{number}"))


class Stored:
    """MOVIE in the folder "mount", which can go away as a network drive does."""

    def __init__(self, kind, monkeypatch):
        self.kind, self.path = kind, "mount/a.n5" if kind == "N5" else "mount/a.zarr"
        settings = {"v2": {"zarr_format": 2}, "shards": {"shards": (2, 64, 64)}}.get(kind, {})
        if kind == "N5":
            write_n5(self.path, MOVIE)
        else:
            write_zarr(self.path, MOVIE, FRAME, compressors=None, **settings)
        if kind == "through zarr":
            monkeypatch.setattr(opening, "ZarrReader", self.refuse)

    def refuse(self, entry):
        raise UnusualLayout

    def rewrite(self, values):
        if self.kind == "N5":
            write_n5(self.path, values)
        else:
            zarr.open_array(self.path)[...] = values

    def drop(self):
        os.rename("mount", "away"), os.mkdir("mount")

    def restore(self):
        if os.path.exists("away"):
            os.rmdir("mount"), os.rename("away", "mount")


@pytest.fixture(params=["v2", "v3", "shards", "N5", "through zarr"])
def store(request, monkeypatch):
    return Stored(request.param, monkeypatch)


def await_file_clock():
    """The clock that stamps files lags behind Python's by some milliseconds."""
    start_ns, probe = time.time_ns(), Path("clock")
    while probe.touch() or probe.stat().st_ctime_ns <= start_ns:
        pass


def save_with_events(movie, events):
    """`events[n]` is called when the n-th frame has been read."""
    frames = []

    def passing(frame):
        frames.append(None)
        events.get(len(frames), lambda: None)()
        return frame

    with sw.options(workers=1, memory="200kB"):
        eventful = sw.map_frames(passing, movie.with_meta(axes="tyx"), dtype=movie.dtype)
        return eventful.save("copy.zarr", chunks=FRAME, shards=False)


@pytest.mark.parametrize("is_remote", [False, True])
@pytest.mark.usefixtures("both_paths")
def test_a_mount_that_drops_out_is_neither_read_nor_cached_as_zeros(store, is_remote, web):
    if is_remote and store.kind == "through zarr":
        with pytest.raises(ValueError, match="only read from a folder"):
            sw.open(f"{web.url}/{store.path}")
        return
    movie = sw.open(f"{web.url}/{store.path}" if is_remote else store.path)
    with pytest.raises(FileNotFoundError, match="out of reach"):
        save_with_events(movie, {3: store.drop, 20: store.restore})
    store.restore()
    assert not os.path.exists("copy.zarr")
    assert_same(movie, MOVIE)


def test_a_mount_that_is_back_before_we_look_for_the_metadata(monkeypatch):
    store, plain_open, missed = Stored("v3", monkeypatch), open, []

    def blinking(path, *arguments, **more):
        if str(path).replace(os.sep, "/").endswith("c/5/0/0") and not missed:
            missed.append(path)
            raise FileNotFoundError(path)
        return plain_open(path, *arguments, **more)

    movie = sw.open(store.path)
    monkeypatch.setattr(builtins, "open", blinking)
    assert_same(movie, MOVIE)
    assert missed


def test_a_wrapped_zarr_array_whose_store_was_emptied():
    files = {}
    movie = sw.asarray(zarr.create_array(files, data=MOVIE * (MOVIE > 70000), chunks=FRAME))
    assert not movie[0].any()
    files.clear()
    with pytest.raises(FileNotFoundError, match="removed after it was opened"):
        movie[1].compute()


@pytest.mark.parametrize("driver", ["zarr", "zarr3", "n5"])
def test_a_wrapped_tensorstore_whose_folder_is_gone(driver):
    import tensorstore

    spec = {"driver": driver, "kvstore": {"driver": "file", "path": f"{Path.cwd().as_posix()}/a/"}}
    layout = tensorstore.ChunkLayout(chunk_shape=FRAME)
    opened = tensorstore.open(
        spec, create=True, shape=MOVIE.shape, dtype="uint16", chunk_layout=layout
    )
    (written := opened.result())[2:] = MOVIE[2:]
    movie = sw.asarray(written[1:])
    assert not movie[0].any()
    shutil.rmtree("a")
    with pytest.raises(FileNotFoundError, match="removed after it was opened"):
        movie[1].compute()


def test_a_mount_that_drops_out_while_its_array_is_opened(store, monkeypatch):
    stamp = stores.FolderStore.stamp

    def dropping(self, key, since=0):
        if not os.path.exists("away"):
            store.drop()
        return stamp(self, key, since)

    monkeypatch.setattr(stores.FolderStore, "stamp", dropping)
    with pytest.raises((FileNotFoundError, ValueError), match=r"a\.(zarr|n5)"):
        sw.open(store.path)


@pytest.mark.usefixtures("both_paths")
def test_a_store_that_was_rewritten_between_jobs_gives_its_new_values(store):
    movie = sw.open(store.path)
    assert_same(movie[0], MOVIE[0])
    assert movie.max() == MOVIE.max()
    store.rewrite(MOVIE // 2)
    assert movie.max() == MOVIE.max() // 2
    assert_same(movie, MOVIE // 2)


@pytest.mark.parametrize("most_watched", [4, 256])
@pytest.mark.usefixtures("both_paths")
def test_a_store_that_is_rewritten_during_a_job_is_refused(store, most_watched, monkeypatch):
    monkeypatch.setattr(stamps, "WATCHED_FILES", most_watched)
    movie = sw.open(store.path)
    with pytest.raises(OSError, match="was changed while it was being read"):
        save_with_events(movie, {9: lambda: store.rewrite(MOVIE // 2)})
    assert_same(movie, MOVIE // 2)


@pytest.mark.parametrize("value", [7, 0], ids=["written", "removed"])
@pytest.mark.usefixtures("both_paths")
def test_a_cached_chunk_is_not_mixed_with_one_that_was_changed_later(value):
    written = write_zarr("a.zarr", MOVIE, FRAME)
    movie, expected = sw.open("a.zarr"), MOVIE.copy()
    movie[0].compute(), movie[5].compute()
    await_file_clock()
    written[5:7] = expected[5:7] = value
    with pytest.raises(OSError, match="was changed while it was being read; try again"):
        movie[4:8].compute()
    assert_same(movie, expected)


@pytest.mark.usefixtures("both_paths")
def test_a_store_that_only_grows_can_be_followed():
    written = zarr.create_array("a.zarr", shape=MOVIE.shape, dtype="u2", chunks=FRAME)
    movie = sw.open("a.zarr")
    assert not movie[0].any()
    for number in range(4):
        written[number] = MOVIE[number]
        assert_same(movie[: number + 1], MOVIE[: number + 1])


def test_a_copy_of_an_array_does_not_trust_the_chunks_of_another_copy():
    written = write_zarr("a.zarr", MOVIE, FRAME)
    pickled = pickle.dumps(sw.open("a.zarr"))
    pickle.loads(pickled)[0].compute()
    written[...] = MOVIE // 2
    assert_same(pickle.loads(pickled), MOVIE // 2)


def test_a_server_s_store_that_was_rewritten_is_not_mixed(web):
    written = write_zarr("a.zarr", MOVIE, FRAME)
    movie = sw.open(f"{web.url}/a.zarr")
    movie[0].compute()
    written[...] = MOVIE // 2
    try:
        values = movie.compute()
    except OSError as error:
        assert "was changed while" in str(error)  # noqa: PT017
        values = movie.compute()
    assert_same(values, MOVIE // 2)


def test_a_server_that_gives_no_times_shows_a_rewritten_part_by_its_etags(web):
    written = write_zarr("a.zarr", MOVIE, FRAME)

    def rewrite_all_but_the_first():
        await_file_clock()
        written[4:] = 2

    with pytest.raises(OSError, match="was changed while it was being read"):
        save_with_events(sw.open(f"{web.url}/a.zarr"), {12: rewrite_all_but_the_first})


def test_chunks_that_are_present_cost_no_look_at_their_stamps(monkeypatch):
    write_zarr("a.zarr", MOVIE, FRAME)
    movie, stat, asked = sw.open("a.zarr"), os.stat, []
    monkeypatch.setattr(os, "stat", lambda path, **k: asked.append(str(path)) or stat(path, **k))
    assert_same(movie, MOVIE)
    assert sum("/c/" in path.replace(os.sep, "/") for path in asked) == 1


@pytest.mark.parametrize(
    ("suffix", "is_remote"), [(".h5", False), (".png", False), (".zarr", False), (".png", True)]
)
def test_the_files_of_a_stack_are_not_mixed_with_their_successors(suffix, is_remote, web):
    def write(number, value):
        frame = np.full((4, 4), value, "u1")
        if suffix == ".png":
            Path("new").write_bytes(imagecodecs.png_encode(frame))
            os.replace("new", f"{number}.png")
        elif not os.path.exists(path := f"{number}{suffix}"):
            sw.asarray(frame).save(path)
        elif suffix == ".zarr":
            zarr.open_array(path)[...] = frame
        else:
            with h5py.File(path, "r+") as file:
                file["data"][...] = frame

    for number in range(40):
        write(number, 1)
    folder = web.url if is_remote else "."
    stack = sw.open([f"{folder}/{number}{suffix}" for number in range(40)])
    stack[35].compute()
    await_file_clock()
    for number in range(32, 40):
        write(number, 2)
    web.extra_headers = {"Last-Modified": email.utils.formatdate(time.time() + 1, usegmt=True)}
    try:
        values = stack[32:].compute()
    except OSError as error:
        assert "was changed" in str(error)  # noqa: PT017
        values = stack[32:].compute()
    assert_same(values, np.full((8, 4, 4), 2, "u1"))


def edit_document(path, **changes):
    document = json.loads(Path(path).read_text()) | changes
    Path(path).write_text(json.dumps({k: v for k, v in document.items() if v != "unstated"}))


@pytest.fixture(params=["folder", "zip", "server", "bucket without listing"])
def reach(request, web):
    def reached():
        if request.param == "bucket without listing":
            web.fault = lambda path: None if os.path.isfile(path[1:]) else 403
        if request.param == "zip":
            return shutil.make_archive("a", "zip", "a.zarr")
        return "a.zarr" if request.param == "folder" else f"{web.url}/a.zarr"

    return reached


@pytest.mark.parametrize("settings", [NESTED, {"zarr_format": 2}])
@pytest.mark.usefixtures("both_paths")
def test_chunks_are_found_under_a_separator_that_is_not_stated(settings, reach):
    write_zarr("a.zarr", MOVIE, FRAME, **settings)
    edit_document("a.zarr/.zarray", dimension_separator="unstated")
    os.remove("a.zarr/.zattrs")
    assert_same(sw.open(reach()), MOVIE)


@pytest.mark.usefixtures("both_paths")
def test_nested_chunks_are_found_although_the_first_are_absent():
    values = MOVIE * (np.arange(24) > 20)[:, None, None].astype("u2")
    write_zarr("a.zarr", values, FRAME, **NESTED)
    edit_document("a.zarr/.zarray", dimension_separator="unstated")
    assert_same(sw.open("a.zarr"), values)


@pytest.mark.parametrize("zarr_format", [2, 3])
@pytest.mark.usefixtures("both_paths")
def test_chunks_under_another_separator_than_is_stated_are_refused(zarr_format, reach):
    if zarr_format == 2:
        write_zarr("a.zarr", MOVIE, FRAME, **NESTED)
        edit_document("a.zarr/.zarray", dimension_separator=".")
    else:
        write_zarr("a.zarr", MOVIE, FRAME, shards=(2, 64, 64))
        dotted = {"name": "default", "configuration": {"separator": "."}}
        edit_document("a.zarr/zarr.json", chunk_key_encoding=dotted)
    with pytest.raises(ValueError, match="change the separator in its metadata to '/'"):
        sw.open(reach()).compute()


@pytest.mark.parametrize(("stored", "stated"), [("v2", "default"), ("default", "v2")])
def test_chunks_under_another_key_encoding_than_is_stated_are_refused(stored, stated, web):
    write_zarr("a.zarr", MOVIE, FRAME, chunk_key_encoding={"name": stored})
    edit_document("a.zarr/zarr.json", chunk_key_encoding={"name": stated})
    for source in "a.zarr", f"{web.url}/a.zarr":
        with pytest.raises(ValueError, match=f"chunk_key_encoding to '{stored}'"):
            sw.open(source).compute()


@pytest.mark.parametrize("separator", ["/", "\\"])
@pytest.mark.parametrize("name", ["Zarr", "npz"])
def test_a_zip_file_from_windows_or_macos(name, separator):
    if name == "npz":
        os.mkdir("a"), np.save("a/x.npy", MOVIE)
    else:
        write_zarr("a", MOVIE, FRAME)
    with zipfile.ZipFile("a.zip", "w") as archive:
        for path in Path("a").rglob("*"):
            entry = zipfile.ZipInfo()
            entry.filename = separator.join([*path.parts, ""] if path.is_dir() else path.parts)
            archive.writestr(entry, b"" if path.is_dir() else path.read_bytes())
        for litter in ("._a", ".DS_Store", "a/._x.npy", "__MACOSX/a/._x.npy", "a/__MACOSX/y.npy"):
            archive.writestr(litter, b"\0\5\26\7")
    assert_same(sw.open("a.zip"), MOVIE)


@pytest.fixture(params=["Zarr", "N5"])
def group(request):
    """Its path. It has the array "b/x", and the groups "b" and "c"."""
    if request.param == "N5":
        write_n5("g.n5/b/x", MOVIE), os.mkdir("g.n5/c")
        return "g.n5"
    write_zarr("g.zarr", MOVIE, FRAME, name="b/x"), zarr.create_group("g.zarr/c")
    return "g.zarr"


def test_links_that_form_loops_and_litter_are_no_members(group):
    for link, target in {"up": ".", "again": ".", "b/up": "..", "c/top": "../.."}.items():
        os.symlink(target, f"{group}/{link}")
    shutil.copytree(f"{group}/b/x", f"{group}/__MACOSX")
    assert list(sw.open_group(group)) == ["b/x"]
    assert_same(sw.open(group), MOVIE)


def test_litter_is_not_counted_as_stored_chunks():
    write_zarr("a.zarr", MOVIE, FRAME)
    store = stores.FolderStore("a.zarr")
    before = store.usage("")
    Path("a.zarr/c/._0").write_bytes(b"Finder")
    assert store.usage("") == before


def test_a_link_is_another_name_and_a_broken_one_is_said(group):
    os.symlink("../b", f"{group}/c/b"), os.symlink("../c", f"{group}/b/c")
    assert list(sw.open_group(group)) == ["b/x", "c/b/x"]
    os.symlink("/unmounted/y", f"{group}/y")
    with pytest.warns(UserWarning, match="y is a link to something that does not exist"):
        sw.open_group(group)


def test_links_that_double_the_routes_at_each_step_end_the_search():
    root = zarr.create_group("g.zarr")
    for number in range(28):
        root.create_group(str(number))
        for name in "ab" if number else "":
            os.symlink(f"../{number - 1}", f"g.zarr/{number}/{name}")
    with pytest.raises(ValueError, match="limit of 100 ways"):
        sw.open_group("g.zarr")
    with pytest.raises(ValueError, match="limit of 100 ways"):
        list(states.below("g.zarr"))


@pytest.mark.parametrize("path", ["Q:\\data\\a.zarr", "\\\\server\\share\\a.zarr", "a\\b"])
def test_a_path_whose_root_does_not_exist_has_an_end(path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(os.path, "dirname", ntpath.dirname)
        root = locations.existing_part(path)
    assert root == ntpath.dirname(root)


@pytest.mark.parametrize("name", ["a.zarr", "*.tif", "t{t}.tif"])
def test_a_drive_that_is_not_there(name, monkeypatch):
    for function in ("exists", "lexists", "isdir"):
        monkeypatch.setattr(os.path, function, lambda path: False)
    with pytest.raises(FileNotFoundError, match="does not exist"):
        sw.open(f"data/{name}")
