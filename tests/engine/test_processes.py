"""Forks, spawned children, Ctrl-C, and progress on terminals and in notebooks."""

import html
import os
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest
from support import assert_same, noise, run_python, snapshot, write_zarr

import slabwise as sw

posix = pytest.mark.skipif(os.name != "posix", reason="needs fork, signals and terminals")

CHILDREN = """
import multiprocessing, shutil, sys, threading, numpy as np, zarr, slabwise as sw
from slabwise.graph.programs import table

def chain(a):
    return (np.clip(a, 0, 1000) / 1000 * 255).astype("u1")

def work(array, number):
    return array.save(f"child{number}.zarr").compute()

def keep_busy(array, stop):
    while not stop.is_set():
        sw.clear_cache()
        array.compute()

if __name__ == "__main__":
    table.jit.COMPILE_ABOVE_SIZE = 0
    values = zarr.open_array("a.zarr")[...]
    a = sw.open("a.zarr")
    zipped = sw.open(shutil.make_archive("a", "zip", "a.zarr"))
    arrays = [chain(a), chain(zipped), chain(a).persist(), chain(sw.open("odd.zarr"))]
    for array in arrays:
        array.compute()
    stop = threading.Event()
    busy = threading.Thread(target=keep_busy, args=(arrays[0] + arrays[1], stop))
    busy.start()
    try:
        with multiprocessing.get_context(sys.argv[1]).Pool(2, maxtasksperchild=1) as pool:
            jobs = [(array, number) for number, array in enumerate(arrays * int(sys.argv[2]))]
            results = pool.starmap_async(work, jobs, 1).get(90)
    finally:
        stop.set()
        busy.join()
    sw.clear_cache()
    for result in [*results, *(array.compute() for array in arrays)]:
        assert np.array_equal(result, chain(values))
"""


@pytest.mark.parametrize(("method", "rounds"), [pytest.param("fork", 4, marks=posix), ("spawn", 1)])
def test_children_can_work_while_the_parent_does(method, rounds):
    import numcodecs

    values = noise((12, 300, 300)) % 2000
    write_zarr("a.zarr", values, (3, 100, 100), shards=(6, 300, 300))
    write_zarr("odd.zarr", values, (6, 300, 300), zarr_format=2, filters=numcodecs.Shuffle(2))
    Path("children.py").write_text(CHILDREN)
    subprocess.run([sys.executable, "children.py", method, str(rounds)], check=True, timeout=120)


SLOW = """
import itertools, math, time, numpy as np, slabwise as sw
reads = itertools.count()
class Slow:
    shape, dtype, chunks = (10**6, 1000, 1000), np.dtype("u1"), (1, 1000, 1000)
    def __getitem__(self, box):
        if next(reads) == ANNOUNCE:
            print("working", flush=True)
        # Python does not notice a signal that comes just before a sleep until that sleep ends.
        for _ in range(math.ceil(PAUSE / 0.1)):
            time.sleep(min(PAUSE, 0.1))
        return np.ones((1, 1000, 1000), "u1")
slow = sw.asarray(Slow())
"""


def slow_script(pause, ending, announce):
    script = SLOW.replace("PAUSE", str(pause))
    return script.replace("ANNOUNCE", str(announce)) + textwrap.dedent(ending)


@posix
@pytest.mark.parametrize("pause", [0.01, 3600], ids=["busy", "stuck in a read"])
def test_ctrl_c_stops_a_save_and_keeps_the_old_array(pause):
    """Left alone, the work would take hours."""
    sw.asarray(np.arange(3)).save("a.zarr")
    before = snapshot()
    ending = """
        import signal
        signal.signal(signal.SIGINT, signal.default_int_handler)
        slow.save("a.zarr", overwrite=True, access="slices")
    """
    script = slow_script(pause, ending, announce=20 if pause < 1 else 0)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", script], **pipes) as child:
        try:
            assert child.stdout.readline() == "working\n"
            child.send_signal(signal.SIGINT)
            assert "KeyboardInterrupt" in child.communicate(timeout=30)[1]
        finally:
            child.kill()
    assert snapshot() == before
    assert_same(sw.open("a.zarr"), np.arange(3))


PRESSED_IN_THE_COMPILER = """
import atexit, os, runpy, signal, sys, threading
import numba.core.event, slabwise as sw

noticed, steps = threading.Event(), []
atexit.register(lambda: print(steps[-1]))

class Press(numba.core.event.Listener):
    def on_start(self, event):
        steps.append("compiling")
        if len(steps) == 1:
            signal.pthread_kill(threading.main_thread().ident, NUMBER)
            noticed.wait()

    def on_end(self, event):
        steps.append("compiled")

numba.core.event.register("numba:compile", Press())
signal.signal(signal.SIGINT, signal.default_int_handler)
from slabwise.kernels.cpu import jit
jit.COMPILE_ABOVE_SIZE = 0
try:
    JOB
finally:
    noticed.set()
"""
COMMAND = "runpy.run_module('slabwise', run_name='__main__')"


@posix
@pytest.mark.parametrize(
    ("job", "number", "status"),
    [
        (COMMAND, signal.SIGINT, 130),
        (COMMAND, signal.SIGTERM, 143),
        ("sw.zoom(sw.open('a.npy'), 4, order=1).save('b.zarr')", signal.SIGINT, -signal.SIGINT),
        ("sw.zoom(sw.open('a.npy')[0], 2, order=1).compute()", signal.SIGINT, -signal.SIGINT),
    ],
    ids=["command", "command terminated", "script", "script with one region"],
)
@pytest.mark.slow
def test_a_signal_stops_the_job_and_the_exit_waits_for_the_compiler(job, number, status, tmp_path):
    os.mkdir("work")
    np.save("work/a.npy", noise((32, 128, 128)))
    script = PRESSED_IN_THE_COMPILER.replace("JOB", job).replace("NUMBER", str(int(number)))
    done = subprocess.run(
        [sys.executable, "-c", script, "zoom", "a.npy", "b.zarr", "--factor=4", "--order=1"],
        env=os.environ | {"NUMBA_CACHE_DIR": str(tmp_path / "kernels")},
        cwd="work",
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert (done.returncode, done.stdout) == (status, "compiled\n"), done.stderr
    assert os.listdir("work") == ["a.npy"]
    assert list(tmp_path.glob("kernels/slabwise/kernels/*"))


@posix
@pytest.mark.parametrize("module", ["numpy", "typer", "h5py"])
def test_ctrl_c_during_an_import_ends_the_command_quietly(module):
    sw.asarray(np.arange(3)).save("a.h5")
    script = f"""
import runpy, signal, sys

def press(event, details):
    if event == "import" and details[0] == "{module}":
        try:
            signal.raise_signal(signal.SIGINT)
        except KeyboardInterrupt:
            raise RuntimeError("compiled modules turn it into errors of their own") from None

signal.signal(signal.SIGINT, signal.default_int_handler)
sys.addaudithook(press)
{COMMAND}
"""
    command = [sys.executable, "-c", script, "info", "a.h5"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stdout + done.stderr) == (130, "")


PACED = """
import threading, types, numpy as np, slabwise as sw
from slabwise.geometry.tuning import tuning
from slabwise.runtime import progress

# The progress bar's clock counts the reads, and each read waits until the bar has looked at it.
reads, was_updated, tuning.tick_s = [], threading.Event(), 0.001
progress.time = types.SimpleNamespace(monotonic=lambda: PAUSE * len(reads))

def updating(bar, fraction, update=progress.Progress.update):
    update(bar, fraction)
    was_updated.set()

class Paced:
    shape, dtype, chunks = (50, 1000, 1000), np.dtype("u1"), (1, 1000, 1000)
    def __getitem__(self, box):
        reads.append(box)
        was_updated.clear()
        assert was_updated.wait(30)
        return np.ones(self.chunks, "u1")

progress.Progress.update = updating
sw.options(workers=2)
slow = sw.asarray(Paced())
"""


def paced_script(seconds, ending):
    return PACED.replace("PAUSE", str(seconds / 50)) + ending


def on_terminal(script):
    import pty

    ours, theirs = pty.openpty()
    environment = {"TERM": "xterm", "COLUMNS": "120", "PATH": os.environ["PATH"]}
    with subprocess.Popen([sys.executable, "-c", script], stderr=theirs, env=environment) as child:
        os.close(theirs)
        shown = b""
        try:
            while data := os.read(ours, 4096):
                shown += data
        except OSError:
            pass
    os.close(ours)
    assert child.returncode == 0, shown
    return shown.decode()


@posix
def test_progress_on_a_terminal_only_for_long_work():
    shown = on_terminal(paced_script(1, "slow.save('[red]a.zarr', access='slices')"))
    for part in ("saving [red]a.zarr", "% of 50.0 MB", "MB/s", " left"):
        assert part in shown
    assert not on_terminal(paced_script(1, "sw.options(progress=False); slow.compute()"))
    assert not on_terminal(paced_script(0.4, "slow.compute()"))


def test_progress_is_silent_in_a_pipe_unless_asked_for():
    quiet = run_python(paced_script(1, "slow.compute()"))
    assert quiet.stdout + quiet.stderr == ""
    logged = run_python(paced_script(1, "sw.options(progress=True); slow.compute()"))
    assert logged.stderr.startswith("computing: ")


@pytest.mark.filterwarnings("ignore:Proactor event loop")
def test_progress_and_the_repr_in_a_real_notebook_kernel(tmp_path, monkeypatch):
    from jupyter_client.manager import start_new_kernel

    for name in ("JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR", "IPYTHONDIR"):
        monkeypatch.setenv(name, str(tmp_path / name))
    manager, client = start_new_kernel()
    messages, name = [], "a&b" if sys.platform == "win32" else "<b>"
    try:
        script = paced_script(1, f"slow.save('{name}.zarr', access='slices')")
        client.execute_interactive(script, output_hook=messages.append, timeout=60)
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
    pages = [m["content"].get("data", {}).get("text/html", "") for m in messages]
    assert any(f"saving {html.escape(name)}.zarr <progress" in p and "MB/s" in p for p in pages)
    assert any("<table>" in page and "(50, 1000, 1000) uint8" in page for page in pages)


@posix
def test_a_fork_waits_for_a_first_import_on_another_thread():
    program = """
        import os, sys, threading
        import slabwise as sw

        begun, forking = threading.Event(), threading.Event()

        class Pause:
            def find_spec(self, name, *arguments):
                if name == "slabwise.array.core":
                    begun.set(), forking.wait()

        sys.meta_path.insert(0, Pause())
        os.register_at_fork(before=forking.set)
        threading.Thread(target=lambda: sw.open).start()
        begun.wait()
        if not (child := os.fork()):
            os._exit("open" not in vars(sw))
        print(os.waitpid(child, 0)[1])
    """
    assert run_python(program).stdout.strip() == "0"
