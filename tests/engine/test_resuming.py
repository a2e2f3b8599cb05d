"""Saves that resume, that meet another save, and what they leave."""

import contextlib
import json
import os
import shutil
import sys
import threading
import time
import types
from pathlib import Path

import numpy as np
import pytest
import zarr
from command import slabwise
from support import Chunked, assert_same, noise, run_python, snapshot, stored

import slabwise as sw
from slabwise.engine.fingerprints.fingerprint import fingerprint
from slabwise.engine.save.checkpoint import Checkpoint
from slabwise.formats.states import Survey
from slabwise.formats.zarr.reading.reader import ZarrReader
from slabwise.geometry.tuning import tuning
from slabwise.storage import staging
from slabwise.storage.remote import lease

VALUES = noise((8, 2, 40, 48)) % 1000
VALUES[2] = 0
LAYOUTS = {
    "a.zarr": {"chunks": (1, 1, 20, 24), "shards": (1, 2, 40, 48)},
    "g.zarr/inner/a": {"chunks": (1, 2, 16, 48), "zarr_format": 2},
    "a.ome.zarr": {"chunks": (1, 1, 20, 24), "shards": (1, 2, 40, 48), "levels": 3},
}
LAYOUT = LAYOUTS["a.zarr"]


@pytest.fixture(autouse=True)
def _small_batches(monkeypatch):
    monkeypatch.setattr(tuning, "smallest_task_bytes", 1)


@pytest.fixture
def disk(monkeypatch):
    """Lets only `disk.left` more chunks be read, and notes their frames."""

    class Disk:
        left, frames = np.inf, []

    def failing(reader, cell, part=None, read=ZarrReader.read):
        Disk.left -= 1
        if Disk.left < 0:
            raise OSError("the disk went away")
        if "source" in reader.name:
            Disk.frames.append(cell[0])
        return read(reader, cell, part)

    monkeypatch.setattr(ZarrReader, "read", failing)
    # A failure would also stop the task of a second worker, wherever that happens to be.
    with sw.options(workers=1):
        yield Disk


def source():
    if not os.path.exists("source.zarr"):
        zarr.create_array("source.zarr", data=VALUES, chunks=(1, 2, 40, 48))
    return sw.open("source.zarr", axes="tcyx")


def interrupt(disk, after, lazy, target, **settings):
    disk.left = after
    with pytest.raises(OSError, match="went away"):
        lazy.save(target, resume=True, **settings)
    disk.left, disk.frames = np.inf, []


def contents(path):
    """Chunks may lie in a shard in any order, so files are compared by size."""
    files = {p.relative_to(path).as_posix(): p for p in Path(path).rglob("*") if p.is_file()}
    is_text = lambda name: name.endswith(("zarr.json", ".zarray", ".zattrs"))  # noqa: E731
    return {name: p.read_text() if is_text(name) else p.stat().st_size for name, p in files.items()}


@pytest.mark.parametrize("after", [0, 5])
@pytest.mark.parametrize("target", LAYOUTS)
def test_a_resumed_save_is_the_uninterrupted_one_and_repeats_nothing(target, after, disk):
    lazy, layout = lambda: source() * 2, LAYOUTS[target]
    lazy().save(f"whole/{target}", **layout)
    interrupt(disk, after, lazy(), target, **layout)
    assert not os.path.exists(target)
    assert len(sw.clean(".")) == bool(after)
    assert_same(lazy().save(target, resume=True, **layout), VALUES * 2)
    assert disk.frames == list(range(after, 8))
    assert contents(target) == contents(f"whole/{target}")
    assert not list(Path().rglob(".*.partial")) + list(Path().rglob(".*.lock"))


def test_a_pyramid_resumes_in_its_coarser_levels_and_in_any_axis_order(disk):
    lazy, layout = source().transpose(3, 0, 2, 1), {"chunks": (24, 1, 20, 2), "shards": False}
    lazy.save("whole/a.ome.zarr", levels=3, **layout)
    sw.clear_cache()
    interrupt(disk, 8 + 12, lazy, "a.ome.zarr", levels=3, **layout)
    sw.clear_cache()
    with sw.counters() as work:
        lazy.save("a.ome.zarr", resume=True, levels=3, **layout)
    assert (disk.frames, work.chunks_written) == ([], 5 + 7)
    assert contents("a.ome.zarr") == contents("whole/a.ome.zarr")
    for level in range(3):
        assert_same(
            *(sw.open(p, level=level).compute() for p in ("a.ome.zarr", "whole/a.ome.zarr"))
        )


@pytest.mark.parametrize("shape", [(), (0, 3), (5,)])
def test_small_shapes(shape):
    assert_same(sw.asarray(values := noise(shape)).save("a.zarr", resume=True), values)


def test_prerequisites_run_once_and_halos_cross_batches(disk):
    def lazy():
        smooth = sw.gaussian_filter(source(), (1, 0, 1, 1))
        return sw.label(smooth > smooth.mean())

    expected, disk.frames = lazy().compute(), []
    with sw.options(memory="2MB"):
        assert_same(lazy().save("a.zarr", resume=True, **LAYOUT), expected)
    assert len(disk.frames) <= 2 * 8


def test_a_change_is_refused_and_nothing_is_lost(disk):
    interrupt(disk, 5, source() * 2, "a.zarr", **LAYOUT)
    before = snapshot()
    for lazy, layout, cause in (
        (source() * 3, LAYOUT, "the expression has changed"),
        (source()[::-1] * 2, LAYOUT, "the expression has changed"),
        (source() * 2, LAYOUT | {"compression": "lz4"}, "layout has changed"),
        (source() * 2.0, LAYOUT | {"resume": "anyway"}, "dtype or layout has changed"),
    ):
        with pytest.raises(ValueError, match=f"{cause}; .*slabwise clean --resumable"):
            lazy.save("a.zarr", **{"resume": True, **layout})
    assert snapshot() == before
    zarr.open_array("source.zarr")[7] = 0
    with pytest.raises(ValueError, match="the sources' files have changed"):
        (source() * 2).save("a.zarr", resume=True, **LAYOUT)
    saved = (source() * 2).save("a.zarr", resume="anyway", **LAYOUT)
    assert_same(saved, np.concatenate([VALUES[:7] * 2, VALUES[7:] * 0]))


@pytest.mark.torch
def test_a_user_s_function_counts_by_its_code_and_what_it_refers_to(disk):
    import torch

    def lazy(code="frame + shift", shift=1, weight=1.0):
        (model := torch.nn.Conv2d(2, 2, 1, bias=False)).weight.data[...] = weight
        function = eval(f"lambda frame: {code}", {"shift": shift})
        return sw.predict(sw.map_frames(function, source()), model, (40, 48), blend="constant")

    interrupt(disk, 5, lazy(), "a.zarr", **LAYOUT)
    for change in ({"code": "frame - shift"}, {"shift": 2}, {"weight": 2.0}):
        with pytest.raises(ValueError, match="the expression has changed"):
            lazy(**change).save("a.zarr", resume=True, **LAYOUT)
    assert_same(lazy().save("a.zarr", resume=True, **LAYOUT), lazy().compute())


@pytest.mark.torch
def test_a_change_behind_an_attribute_is_noticed(monkeypatch):
    import torch

    def name(helper="GAIN = 2\ndef work(a): return a", setting=1, argument="1", layer="x", gain=1):
        module = types.ModuleType("helper")
        exec(helper, vars(module))
        monkeypatch.setattr(sys, "argv", ["script", argument])
        names = {"helper": module, "sys": sys, "Settings": type("Settings", (), {"value": setting})}
        function = eval(
            "lambda a: helper.work(a) * helper.GAIN * Settings.value * int(sys.argv[1])", names
        )
        block = type(
            "Block", (torch.nn.Module,), {"forward": eval(f"lambda self, x: {layer} * self.gain")}
        )()
        block.gain = gain
        lazy = sw.predict(
            sw.map_overlap(function, VALUES[0], halo=0), torch.nn.Sequential(block), (8, 8)
        )
        found = fingerprint(lazy._expression.node, Survey(), reads_code=True)
        assert not found.unknown
        return found.name

    changes = [
        {"helper": "GAIN = 3\ndef work(a): return a"},
        {"helper": "GAIN = 2\ndef work(a): return -a"},
    ]
    changes += [{"setting": 2}, {"argument": "2"}, {"layer": "-x"}, {"gain": 2}]
    assert name() == name()
    assert len({name(), *(name(**change) for change in changes)}) == 1 + len(changes)


STEPS = {
    "steps/__init__.py": "",
    "steps/outer.py": "import steps.inner\ndef apply(a):\n    return steps.inner.add(a)\n",
    "steps/near.py": "def apply(a):\n    from .inner import add\n    return add(a)\n",
    "steps/inner.py": "def add(a):\n    from steps import values\n    return a + values.SHIFT\n",
}


@pytest.mark.parametrize(
    "body",
    [
        "import steps.inner; return steps.inner.add(frame)",
        "import steps.inner as inner; return inner.add(frame)",
        "from steps.inner import add; return add(frame)",
        "from steps import near; return near.apply(frame)",
        "import steps.outer; return steps.outer.apply(frame)",
        "from steps import inner; return getattr(inner, 'dda'[::-1])(frame)",
    ],
)
def test_a_module_that_is_imported_inside_a_function_counts(body, disk, monkeypatch):
    def lazy(shift):
        """As in a new process, after an edit."""
        for path, text in (STEPS | {"steps/values.py": f"SHIFT = {shift}"}).items():
            Path(path).write_text(text)
        forget()
        exec(f"def process(frame): {body}", names := {})
        return sw.map_frames(names["process"], source(), dtype="u2")

    def forget():
        for name in [name for name in sys.modules if name.partition(".")[0] == "steps"]:
            del sys.modules[name]

    os.mkdir("steps")
    monkeypatch.syspath_prepend(os.getcwd())
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    try:
        interrupt(disk, 5, lazy(1), "a.zarr", **LAYOUT)
        with pytest.raises(ValueError, match="the expression has changed"):
            lazy(2).save("a.zarr", resume=True, **LAYOUT)
        assert_same(lazy(1).save("a.zarr", resume=True, **LAYOUT), VALUES + 1)
        assert disk.frames == [5, 6, 7]
    finally:
        forget()


def test_a_library_is_not_imported_for_the_record_and_a_module_that_cannot_be_seen_is_said():
    def unknown(body):
        exec(f"def process(frame): {body}", names := {})
        lazy = sw.map_frames(names["process"], source(), dtype="u2")
        return fingerprint(lazy._expression.node, Survey(), reads_code=True).unknown

    assert unknown("import tabnanny, sys, elsewhere") == ("the module elsewhere",)
    assert "tabnanny" not in sys.modules
    assert unknown("import importlib; importlib.import_module('steps')") == (
        "the module that process loads",
    )


def test_a_byte_order_that_is_spelled_out_is_no_change():
    spelled = np.dtype(">u2").newbyteorder("<")
    nodes = (sw.asarray(VALUES.view(dtype))._expression.node for dtype in (spelled, "u2"))
    assert len({fingerprint(node, Survey()).name for node in nodes}) == 1


def test_what_cannot_be_checked_is_said():
    def fail(box):
        if box[0].start == 5:
            raise OSError("went away")

    with pytest.raises(OSError, match="went away"):
        sw.asarray(Chunked(VALUES, (1, 2, 40, 48), fail)).save("a.zarr", resume=True, **LAYOUT)
    with pytest.warns(UserWarning, match="cannot tell whether support.Chunked has changed"):
        saved = sw.asarray(Chunked(VALUES, (1, 2, 40, 48))).save("a.zarr", resume=True, **LAYOUT)
    assert_same(saved, VALUES)


@pytest.mark.parametrize("is_stack", [False, True])
def test_planes_that_another_release_may_have_ordered_otherwise_are_said(is_stack, disk):
    os.mkdir("source")
    for number, frame in enumerate(VALUES):
        zarr.create_array(f"source/{number}.zarr", data=frame, chunks=frame.shape)
    array = sw.open("source/*.zarr") if is_stack else source()
    interrupt(disk, 5, array, "a.zarr", **LAYOUT)
    (path,) = Path().glob(".*.partial/.slabwise-unfinished")
    record = json.loads(path.read_text())
    del record["generation"]
    path.write_text(json.dumps(record))
    with pytest.warns(UserWarning, match="another order") if is_stack else contextlib.nullcontext():
        assert_same(array.save("a.zarr", resume=True, **LAYOUT), VALUES)


def test_files_that_were_purged_or_never_recorded_do_not_show_through(disk):
    interrupt(disk, 5, source(), "a.zarr", **LAYOUT)
    (draft,) = Path().glob(".*.partial")
    shutil.copytree(draft / "c/0", draft / "c/2")
    shutil.rmtree(draft / "c/1")
    os.truncate(draft / "c/3/0/0/0", 9)
    assert_same(source().save("a.zarr", resume=True, **LAYOUT), VALUES)
    assert disk.frames[:6] == [1, 2, 3, 5, 6, 7]


@pytest.mark.parametrize(
    ("text", "cause"), [("{", "is damaged"), ('{"format": 9}', "has format 9")]
)
def test_a_record_that_cannot_be_read_is_refused(text, cause, disk):
    interrupt(disk, 5, source(), "a.zarr", **LAYOUT)
    next(Path().glob(".*.partial/.slabwise-unfinished")).write_text(text)
    with pytest.raises(ValueError, match=f"its record {cause}"):
        source().save("a.zarr", resume=True, **LAYOUT)


def test_a_draft_is_found_after_its_group_was_made(disk):
    interrupt(disk, 5, source(), "g.zarr/x/a", **LAYOUT)
    sw.asarray([1]).save("g.zarr", "x/b")
    source().save("g.zarr/x/a", resume=True, **LAYOUT)
    assert disk.frames == [5, 6, 7]


@pytest.mark.parametrize("replaces", [False, True])
@pytest.mark.parametrize("target", ["a.zarr", "a.ome.zarr"])
@pytest.mark.slow
def test_on_s3(target, replaces, disk, bucket):
    url, options = f"{bucket.url}/{target}", {"storage_options": bucket.options}
    settings = LAYOUTS[target] | options | {"overwrite": replaces}
    if replaces:
        sw.asarray(VALUES[:1], axes="tcyx").save(url, **options)
    interrupt(disk, 5, source(), url, **settings)
    assert [found[2:] for found in sw.clean(url, **options)] == [(True, "it can be resumed")]
    if replaces:
        assert_same(sw.open(url, **options), VALUES[:1])
    else:
        with pytest.raises(FileExistsError, match="pass resume=True to go on"):
            source().save(url, **settings)
    assert_same(source().save(url, resume=True, **settings), VALUES)
    assert disk.frames == [5, 6, 7]
    source().save(target, **LAYOUTS[target])
    assert set(bucket.objects()) == {f"{target}/{name}" for name in contents(target)}
    interrupt(disk, 5, source(), f"{bucket.url}/deep/b.zarr", **LAYOUT | options)
    assert len(sw.clean(bucket.url, resumable=True, **options)) == 1
    assert set(bucket.objects()) == {f"{target}/{name}" for name in contents(target)}


@pytest.mark.parametrize("name", ["a.zarr", "a.ome.zarr", "a.zip", "a.h5", "a.tif", "a.npy", "s3"])
@pytest.mark.filterwarnings("ignore:an npy file holds only values")
def test_a_second_save_to_one_target_is_refused(name, request):
    settings, outcome = {"overwrite": True}, []
    if name == "s3":
        bucket = request.getfixturevalue("bucket")
        name, settings["storage_options"] = f"{bucket.url}/a.zarr", bucket.options

    def second():
        with pytest.raises(OSError, match="another save is writing"):
            sw.asarray(VALUES * 0, axes="tcyx").save(name, **settings)
        outcome.extend(sw.clean(name, storage_options=settings.get("storage_options")))

    def meanwhile(box):
        (thread := threading.Thread(target=second)).start()
        thread.join()

    first = sw.asarray(Chunked(VALUES, VALUES.shape, meanwhile), axes="tcyx")
    assert_same(first.save(name, **settings), VALUES)
    assert {found.kept for found in outcome} == {"its save is still running"}


def test_a_lease_from_another_machine_runs_out_and_its_loser_stops(bucket):
    url, options = f"{bucket.url}/a.zarr", {"storage_options": bucket.options}

    def foreign(age):
        owner = {"token": "x", "host": "node7", "process": 1, "renewed": time.time() - age}
        bucket.put(f"a.zarr/{lease.LEASE}", json.dumps(owner).encode())

    foreign(20)
    with pytest.raises(
        OSError, match=r"process 1 on node7; if that was killed, try again in \d+ s"
    ):
        sw.asarray(VALUES).save(url, **options)
    foreign(lease.LIFE_S + 1)
    with pytest.raises(OSError, match="another save has taken over"):
        sw.asarray(Chunked(VALUES, VALUES.shape, lambda box: foreign(0))).save(url, **options)
    assert not any("/c/" in key or "zarr.json" in key for key in bucket.objects())


def test_leftovers_are_reported_and_cleaned():
    script = """
        import os, sys, slabwise as sw
        dying = sw.map_overlap(lambda a: os._exit(0), [[1, 2]], halo=0, dtype="u1")
        dying.save(sys.argv[1])
    """
    os.makedirs("out/deep")
    Path("out/.mine.partial").write_text("a user's")
    for target in ("out/a.zarr", "out/deep/b.npy"):
        run_python(script, target)
    listing = slabwise("clean", "out", "--dry-run")
    assert listing.count("Would remove") == 2
    run_python(script, "out/c.zarr")
    with pytest.warns(
        UserWarning, match=r"left .*\.c\.zarr\..*partial; remove it with: slabwise clean"
    ):
        sw.asarray([1]).save("out/c.zarr")
    assert len(sw.clean("out/c.zarr")) == 1
    assert slabwise("clean", "out").count("Removed") == 2
    assert sorted(os.listdir("out") + os.listdir("out/deep")) == [".mine.partial", "c.zarr", "deep"]
    assert "does not exist" in slabwise("clean", "typo", status=1)


def test_an_old_array_that_was_moved_aside_is_kept_until_it_is_replaced():
    sw.asarray(VALUES).save("a.zarr")
    os.rename("a.zarr", aside := staging.hidden_beside(os.path.abspath("a.zarr")) + ".old")
    assert "only whole copy" in sw.clean(".", resumable=True)[0].kept
    assert_same(sw.open(aside), VALUES)
    sw.asarray(VALUES).save("a.zarr")
    assert not sw.clean(".")[0].kept


def test_the_command_and_the_formats_that_cannot_resume():
    source()
    os.rename("source.zarr/c/7/0/0/0", "chunk")
    Path("source.zarr/c/7/0/0/0").write_bytes(b"damaged")
    zoom = ("zoom", "source.zarr", "a.zarr", "--axes", "tcyx", "--factor", 20, "--order", 0)
    slabwise(*zoom, "--resume", "--shards", "1,2,800,960", status=1)
    os.replace("chunk", "source.zarr/c/7/0/0/0")
    assert "pass --resume-anyway" in slabwise(
        *zoom, "--resume", "--shards", "1,2,800,960", status=1
    )
    slabwise(*zoom, "--resume-anyway", "--shards", "1,2,800,960")
    assert_same(sw.open("a.zarr"), sw.zoom(source(), 20, order=0).compute())
    for name in ("a.h5", "a.zip", "a.tif"):
        with pytest.raises(ValueError, match="resume"):
            source().save(name, resume=True)


def test_batches_follow_the_source_s_chunks_when_it_saves_reading():
    planes = stored(noise((16, 64, 64)), (1, 64, 64))
    with sw.counters() as work, sw.options(memory="1MB"):
        planes.save("a.zarr", resume=True, chunks=(2, 8, 8), shards=False)
    assert work.chunks_read == 16


def test_a_source_that_is_replaced_between_batches_is_noticed(monkeypatch):
    def replace_once(*arguments, add=Checkpoint.add):
        add(*arguments)
        monkeypatch.setattr(Checkpoint, "add", add)
        zarr.create_array("source.zarr", data=VALUES + 1, chunks=(1, 2, 40, 48), overwrite=True)

    monkeypatch.setattr(Checkpoint, "add", replace_once)
    with pytest.raises(OSError, match="was changed while it was being read"):
        source().save("a.zarr", resume=True, **LAYOUT)


def test_a_bound_method_counts_with_its_object():
    nodes = (sw.map_overlap(np.full(9, n).take, [1], halo=0)._expression.node for n in (1, 1, 2))
    assert len({fingerprint(node, Survey(), reads_code=True).name for node in nodes}) == 2


def _with_attribute(gain):
    function = eval("lambda a: a * function.gain", names := {})
    function.gain, names["function"] = gain, function
    return function


def _with_mask(limit):
    return eval("lambda a: a * flat.mean()", {"flat": np.ma.masked_less(np.arange(4), limit)})


def _beside_the_library(gain):
    return eval(compile(f"lambda a: a * {gain}", f"{sw.__path__[0]}_scripts/mine.py", "eval"), {})


def _with_complex_weights(gain):
    import torch

    return eval("lambda a: a * abs(weight).item()", {"weight": torch.tensor(gain * 1j)})


def _with_unsaved_buffer(gain):
    import torch

    network = torch.nn.Identity()
    network.register_buffer("gain", torch.tensor(gain), persistent=False)
    return eval("lambda a: a * network.gain.item()", {"network": network})


@pytest.mark.parametrize(
    "make",
    [
        _with_attribute,
        _with_mask,
        _beside_the_library,
        pytest.param(_with_complex_weights, marks=pytest.mark.torch),
        pytest.param(_with_unsaved_buffer, marks=pytest.mark.torch),
    ],
)
def test_a_value_that_changes_a_function_s_results_changes_its_name(make):
    nodes = (sw.map_overlap(make(n), [1.0], halo=0)._expression.node for n in (1, 1, 2))
    first, same, other = (fingerprint(node, Survey(), reads_code=True).name for node in nodes)
    assert first == same != other
