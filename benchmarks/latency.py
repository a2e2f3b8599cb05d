"""The wait for the import, for a small command, for one row of a huge store, and after Ctrl-C."""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.harness import arguments, compare, open_with_tensorstore

ROW = (50_001, 70_002)
COMMANDS = (
    "window a.zarr b.zarr --percentiles 1,99",
    "convert a.zarr b.ome.zarr",
    "select a.zarr b.zarr --take z=3,9,20",
    "zoom a.zarr b.zarr --factor 1.5",
    "balls points.csv b.zarr --like a.zarr",
    "label a.zarr b.zarr --threshold 400",
    "measure labels.zarr b.csv --image a.zarr",
)


def with_slabwise(path):
    import numcodecs  # noqa: F401

    import slabwise as sw

    return lambda: (sw.open(path) * 2 + 1)[ROW].compute()


def with_zarr(path):
    import zarr

    return lambda: zarr.open_array(path, mode="r")[ROW] * 2 + 1


def with_tensorstore(path):
    import tensorstore  # noqa: F401

    return lambda: open_with_tensorstore(path)[ROW].read().result() * 2 + 1


def huge_store(folder):
    """Two petabytes in ten billion chunks, of which only the row's hundred are written."""
    import zarr

    path = os.path.abspath(os.path.join(folder, "huge.zarr"))
    layout = {"shape": (100_000,) * 3, "chunks": (10, 10, 1000), "dtype": "u2"}
    zarr.create_array(path, overwrite=True, **layout)[ROW] = np.arange(100_000) % 4096
    return path


def import_seconds(module, runs):
    code = f"import time; t = time.perf_counter(); import {module}; print(time.perf_counter() - t)"
    return min(float(subprocess.check_output([sys.executable, "-c", code])) for _ in range(runs))


def interrupt_seconds(source, target):
    """From Ctrl-C in the middle of a save until the process has cleaned up and ended."""
    code = f"""if True:
        import signal, numpy as np, slabwise as sw
        signal.signal(signal.SIGINT, signal.default_int_handler)
        print(flush=True)
        np.concatenate([sw.open({source!r})] * 50).save({target!r})
    """
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code], **pipes) as child:
        child.stdout.readline()
        time.sleep(2)
        started = time.perf_counter()
        child.send_signal(signal.SIGINT)
        if b"KeyboardInterrupt" not in child.communicate()[1]:
            sys.exit("the save was not interrupted")
    return time.perf_counter() - started


def commands(folder, runs):
    """Whole processes, on 8 MB. The first has an empty cache of compiled kernels."""
    import slabwise as sw
    from benchmarks import inputs

    with tempfile.TemporaryDirectory(dir=folder) as work:
        sw.asarray(inputs.tissue((64, 256, 256), 0), axes="zyx").save(f"{work}/a.zarr")
        sw.label(sw.open(f"{work}/a.zarr") > 400).save(f"{work}/labels.zarr")
        Path(work, "points.csv").write_text(
            "z,y,x\n" + "".join(f"{n},{3 * n},99\n" for n in range(60))
        )
        print(f"\n{'':<68}{'first ever':>11}{'later':>7}")
        for number, line in enumerate(COMMANDS):
            names, times = os.environ | {"NUMBA_CACHE_DIR": os.path.abspath(f"{work}/{number}")}, []
            for _ in range(runs):
                started = time.perf_counter()
                command = [sys.executable, "-m", "slabwise", *line.split(), "--overwrite"]
                subprocess.run(command, cwd=work, env=names, check=True, capture_output=True)
                times.append(time.perf_counter() - started)
            print(f"slabwise {line:<59}{times[0]:>11.2f}{min(times[1:]):>7.2f}")


def main():
    from benchmarks import inputs

    given = arguments(__doc__)
    numpy, ours = (import_seconds(module, given.runs) for module in ("numpy", "slabwise"))
    print(f"\nimport numpy: {numpy:.3f} s; import slabwise, which defers that: {ours:.3f} s")
    commands(given.folder, given.runs)
    source, target = inputs.movie(given.folder), os.path.join(given.folder, "interrupted.zarr")
    worst = max(interrupt_seconds(source, target) for _ in range(given.runs))
    print(f"Ctrl-C during a save: {worst:.3f} s at worst")
    path = huge_store(given.folder)
    contestants = {"slabwise": with_slabwise, "zarr": with_zarr, "tensorstore": with_tensorstore}
    compare("Opening a (100000,) * 3 store and computing a row", contestants, (path,), given.runs)
    shutil.rmtree(path)


if __name__ == "__main__":
    main()
