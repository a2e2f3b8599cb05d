"""HDF5's links, virtual datasets and raw files give their values or raise, and never zeros."""

import os
import subprocess
import sys

import h5py
import numpy as np
import pytest
from support import assert_same, noise, only_posix

import slabwise as sw

VALUES = noise((4, 6)) | 1


def write(path, **members):
    with h5py.File(path, "w") as file:
        file.update(members)


def write_virtual(path, *parts, key="data"):
    layout = h5py.VirtualLayout((4 * len(parts), 6), "u2")
    for number, part in enumerate(parts):
        layout[4 * number : 4 * number + 4] = h5py.VirtualSource(part, key, VALUES.shape)
    with h5py.File(path, "w") as file:
        file.create_virtual_dataset("data", layout)


def write_numbered(path, file_name, key):
    space = h5py.h5s.create_simple((0, 6), (h5py.h5s.UNLIMITED, 6))
    space.select_hyperslab((0, 0), (h5py.h5s.UNLIMITED, 1), (4, 1), VALUES.shape)
    settings = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    settings.set_virtual(space, file_name, key, h5py.h5s.create_simple(VALUES.shape))
    with h5py.File(path, "w") as file:
        h5py.h5d.create(file.id, b"data", h5py.h5t.NATIVE_UINT16, space, dcpl=settings)


@pytest.fixture(params=["link", "soft link", "virtual", "nested", "virtual to link", "raw"])
def behind(request):
    """The file that holds the values of "whole.h5/data"."""
    write("part.h5", data=VALUES)
    link = h5py.ExternalLink("part.h5", "/data")
    if request.param == "link":
        write("whole.h5", data=link)
    elif request.param == "soft link":
        write("whole.h5", data=h5py.SoftLink("/g/data"), g=h5py.ExternalLink("part.h5", "/"))
    elif request.param == "virtual":
        write_virtual("whole.h5", "part.h5")
    elif request.param == "raw":
        with h5py.File("whole.h5", "w") as file:
            file.create_dataset("data", data=VALUES, external="part.raw")
        return "part.raw"
    else:
        if request.param == "nested":
            write_virtual("mid.h5", "part.h5")
        else:
            write("mid.h5", data=link)
        write_virtual("whole.h5", "mid.h5")
    return "part.h5"


def test_a_file_that_goes_away_raises_until_it_is_back(behind):
    a = sw.open("whole.h5", "data")
    os.rename(behind, "away")
    with pytest.raises(FileNotFoundError, match=r"part|mid"):
        a.compute()
    with pytest.raises((FileNotFoundError, ValueError), match="missing"):
        sw.open("whole.h5", "data")
    os.rename("away", behind)
    assert_same(a, VALUES)


@only_posix("Windows cannot remove a file that HDF5 has open")
def test_a_wrapped_virtual_dataset_needs_its_parts_too():
    write("part.h5", data=VALUES), write_virtual("whole.h5", "part.h5")
    with h5py.File("whole.h5") as file:
        assert_same(wrapped := sw.asarray(file["data"]), VALUES)
        os.remove("part.h5")
        with pytest.raises(FileNotFoundError, match=r"part\.h5"):
            wrapped.compute()
        with pytest.raises(FileNotFoundError, match=r"part\.h5"):
            sw.asarray(file["data"])


def test_other_files_cannot_be_reached_from_a_server(behind, web):
    with pytest.raises((FileNotFoundError, ValueError), match=r"(part|mid)\.(h5|raw)"):
        sw.open(f"{web.url}/whole.h5", "data")


def test_a_remote_link_does_not_lead_to_the_same_name_in_its_own_file(web):
    write("whole.h5", data=VALUES, other=h5py.ExternalLink("part.h5", "/data"))
    with pytest.raises(ValueError, match=r"link to part\.h5"):
        sw.open(f"{web.url}/whole.h5", "other")
    with pytest.warns(UserWarning, match=r"leaving out 1 of the keys.*part\.h5"):
        assert list(sw.open_group(f"{web.url}/whole.h5")) == ["data"]


def test_a_part_that_is_away_only_while_it_is_read(monkeypatch):
    write("part.h5", data=VALUES), write_virtual("whole.h5", "part.h5")
    a, read = sw.open("whole.h5"), h5py.Dataset.__getitem__

    def vanishing(*arguments):
        os.rename("part.h5", "away")
        return read(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(h5py.Dataset, "__getitem__", vanishing)
        with pytest.raises(FileNotFoundError, match=r"part\.h5"):
            a.compute()
    os.rename("away", "part.h5")
    assert_same(a, VALUES)


def test_a_part_that_another_program_holds_open():
    write("part.h5", data=VALUES), write_virtual("whole.h5", "part.h5")
    a = sw.open("whole.h5")
    code = "import h5py; f = h5py.File('part.h5', 'r+'); print(flush=True); input()"
    with subprocess.Popen([sys.executable, "-c", code], stdin=-1, stdout=-1) as other:
        other.stdout.readline()
        try:
            with pytest.raises(OSError, match=r"\.h5"):
                a.compute()
        finally:
            other.communicate(b"\n")
    assert_same(a, VALUES)


def test_parts_that_were_rewritten_are_read_anew():
    (
        write("a.h5", data=VALUES),
        write("b.h5", data=VALUES),
        write_virtual("whole.h5", "a.h5", "b.h5"),
    )
    a = sw.open("whole.h5")
    a.compute()
    write("new.h5", data=VALUES // 2), os.replace("new.h5", "b.h5")
    assert_same(a, np.concatenate([VALUES, VALUES // 2]))


@pytest.mark.parametrize("missing", [None, 0, 2])
@pytest.mark.parametrize("are_files", [True, False])
def test_numbered_parts(are_files, missing):
    numbers = [number for number in range(4) if number != missing]
    if are_files:
        for number in numbers:
            write(f"50%_{number}.h5", x=VALUES + number)
        write_numbered("whole.h5", b"50%%_%b.h5", b"x")
    else:
        write("parts.h5", **{f"g/x{number}": VALUES + number for number in numbers})
        write_numbered("whole.h5", b"parts.h5", b"g/x%b")
    if missing is None:
        assert_same(sw.open("whole.h5"), np.concatenate([VALUES + number for number in numbers]))
    else:
        with pytest.raises(FileNotFoundError, match=rf"(50%_|g/x){missing}"):
            sw.open("whole.h5")


@pytest.mark.parametrize("chunks", [None, (1, 6)])
@pytest.mark.parametrize("key", ["data", "other"])
def test_a_program_that_ignores_locks_rewrites_a_dataset_during_a_job(key, chunks):
    def rewrite(block):
        code = f"import h5py; h5py.File('a.h5', 'r+', locking=False)[{key!r}][...] = 9"
        if not done:
            done.append(subprocess.run([sys.executable, "-c", code], check=True))
        return block

    with h5py.File("a.h5", "w") as file:
        for name in ("data", "other"):
            file.create_dataset(name, data=VALUES[None], chunks=chunks and (1, *chunks))
    a, done = sw.open("a.h5", "data", axes="tyx"), []
    job = sw.map_frames(rewrite, a, dtype=a.dtype)
    if key == "data":
        with pytest.raises(OSError, match="was changed while it was being read"):
            job.compute()
    assert_same(job, np.full_like(VALUES[None], 9) if key == "data" else VALUES[None])


def test_loops():
    write_virtual("a.h5", "b.h5"), write_virtual("b.h5", "a.h5")
    with pytest.raises(ValueError, match="form a loop"):
        sw.open("a.h5")
    write("c.h5", x=VALUES, a=h5py.ExternalLink("d.h5", "/"), b=h5py.ExternalLink("d.h5", "/"))
    write("d.h5", a=h5py.ExternalLink("c.h5", "/"), b=h5py.ExternalLink("d.h5", "/"))
    assert list(sw.open_group("c.h5")) == ["x"]
    write("e.h5", a=h5py.SoftLink("/b"), b=h5py.SoftLink("/a"))
    with pytest.raises(ValueError, match="in a loop"):
        sw.open("e.h5", "a")


@pytest.mark.parametrize("by_rows", [False, True])
def test_a_part_that_is_shorter_than_its_mapping_is_refused(by_rows):
    with h5py.File("part.h5", "w") as file:
        file.create_dataset("raw", data=np.full((2, 4), 7), maxshape=(None, 4))
    layout, source = h5py.VirtualLayout((4, 4), "i8"), h5py.VirtualSource("part.h5", "raw", (4, 4))
    for rows in range(4) if by_rows else [...]:
        layout[rows] = source[rows] if by_rows else source
    with h5py.File("whole.h5", "w") as file:
        file.create_virtual_dataset("raw", layout)
    with pytest.raises(OSError, match=r"part.h5 than its shape \(2, 4\)"):
        sw.open("whole.h5")
