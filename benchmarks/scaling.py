"""The main jobs on one worker, two, four and so on, up to all cores."""

import functools
import os

from benchmarks.genotypes import selection
from benchmarks.harness import CORES, arguments, compare

JOBS = {
    "Window the movie": ("movie", lambda sw, a, path: sw.window(a, 0, 1000)),
    "Window the movie and save it": ("movie", lambda sw, a, path: sw.window(a, 0, 1000)),
    "Project the movie along z": ("movie", lambda sw, a, path: a.max(1)),
    "Smooth a frame": ("movie", lambda sw, a, path: sw.gaussian_filter(a[0], 2)),
    "Select a million variants": ("genotypes", lambda sw, a, path: selected(a, *selection(path))),
    "Zoom the volume by 2": ("volume", lambda sw, a, path: sw.zoom(a, 2)),
    "Take the volume's median": ("volume", lambda sw, a, path: sw.median_filter(a, 3)),
    "Label the mask": ("mask", lambda sw, a, path: sw.label(a)),
}


def selected(calls, mask, samples):
    return calls[mask][:, samples][: 10**6]


def with_workers(workers, title, path, target):
    import slabwise as sw

    sw.options(workers=workers)

    def job():
        result = JOBS[title][1](sw, sw.open(path), path)
        if "save" not in title:
            return result.compute()
        result.save(target)
        return target

    return job


def main():
    from benchmarks import inputs

    given = arguments(__doc__, runs=3)
    target = os.path.abspath(os.path.join(given.folder, "scaled.zarr"))
    counts = sorted({CORES, *(2**n for n in range(CORES.bit_length()))}, reverse=True)
    contestants = {f"workers={n}": functools.partial(with_workers, n) for n in counts}
    for title, (name, _) in JOBS.items():
        path = getattr(inputs, name)(given.folder)
        compare(title, contestants, (title, path, target), given.runs)


if __name__ == "__main__":
    main()
