"""The share of each job's processor time in which it holds the GIL. This needs Linux.

A timer of processor time interrupts the running thread, and a compiled handler asks Python whether
that thread has the GIL. There is one worker, so no time goes on waiting for it.
"""

import ctypes
import os
import shutil
import signal
import time

import numba
import numpy as np

from benchmarks.harness import arguments
from benchmarks.scaling import JOBS, with_workers

INTERVAL_S = 0.001


class Meter:
    """It counts with two semaphores, which a signal's handler may safely raise."""

    def __init__(self):
        self._libc = libc = ctypes.CDLL(None)
        self._semaphores = np.zeros((2, 64), "u1")
        without, within = self._addresses = [row.ctypes.data for row in self._semaphores]
        has_gil = ctypes.CFUNCTYPE(ctypes.c_int)(("PyGILState_Check", ctypes.pythonapi))
        post = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_size_t)(("sem_post", libc))

        def sample(number):
            post(within if has_gil() else without)

        self._handler = numba.cfunc("void(intc)")(sample)
        libc.signal(signal.SIGPROF, ctypes.c_void_p(self._handler.address))

    def share(self, job, seconds):
        job()
        semaphores, counts = list(map(ctypes.c_void_p, self._addresses)), np.zeros(2, np.intc)
        for semaphore in semaphores:
            self._libc.sem_init(semaphore, 0, 0)
        end = time.process_time() + seconds
        signal.setitimer(signal.ITIMER_PROF, INTERVAL_S, INTERVAL_S)
        while time.process_time() < end:
            job()
        signal.setitimer(signal.ITIMER_PROF, 0)
        for number, semaphore in enumerate(semaphores):
            self._libc.sem_getvalue(semaphore, counts[number:].ctypes)
        return counts[1] / counts.sum()


def main():
    import slabwise as sw
    from benchmarks import inputs

    given, meter, values = arguments(__doc__, seconds=20), Meter(), np.ones(10**6)
    target = os.path.abspath(os.path.join(given.folder, "metered.zarr"))
    print(f"{'A loop in Python':<32}{meter.share(lambda: sum(range(10**5)), 1):>7.1%}")
    print(f"{'A loop in NumPy':<32}{meter.share(lambda: np.sin(values), 1):>7.1%}")
    for title, (name, _) in JOBS.items():
        job = with_workers(1, title, getattr(inputs, name)(given.folder), target)

        def afresh(job=job):
            sw.clear_cache()
            job()
            shutil.rmtree(target, ignore_errors=True)

        print(f"{title:<32}{meter.share(afresh, given.seconds):>7.1%}", flush=True)


if __name__ == "__main__":
    main()
