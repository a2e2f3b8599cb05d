"""The queue that the viewer and the loader prefetch with."""

import functools
import threading

import pytest

from slabwise.runtime.options import overriding, sharers
from slabwise.runtime.prefetch import Prefetcher, Request
from slabwise.runtime.progress import Progress

LONG_S = 30


def noting(fetched, key, delay_s=0):
    return Request(key, functools.partial(fetched.append, key), delay_s)


class Held:
    """A fetch that reports its progress once it is released."""

    def __init__(self):
        self.begun, self.released, self.is_done = threading.Event(), threading.Event(), False

    def __call__(self):
        self.begun.set()
        self.released.wait(LONG_S)
        Progress("fetching", 1).update(0.5)
        self.is_done = True


def test_requests_run_as_they_fall_due_and_an_error_stops_no_other():
    prefetcher, fetched, reached = Prefetcher(), [], threading.Event()
    prefetcher.add("a", [noting(fetched, "last", 7200), noting(fetched, "later", 3600)])
    prefetcher.add("b", [noting(fetched, 1), Request(2, lambda: 1 / 0), noting(fetched, 3)])
    prefetcher.add("a", [Request("soon", reached.set, 0.001)])
    assert reached.wait(LONG_S)
    assert fetched == [1, 3]
    prefetcher.flush()
    assert fetched == [1, 3, "later", "last"]


def test_a_fetch_does_not_get_the_context_of_whoever_started_its_thread():
    prefetcher, seen = Prefetcher(), []
    with overriding({"sharers": 7}):
        prefetcher.add("a", [Request(1, lambda: seen.append(sharers()))])
    prefetcher.flush()
    assert seen == [1]


def test_no_more_threads_than_the_limit_serve_all_owners():
    prefetcher, threads = Prefetcher(), []
    together, queued = threading.Barrier(3, timeout=LONG_S), threading.Event()

    def fetch():
        queued.wait(LONG_S)
        together.wait()
        threads.append(threading.current_thread())

    for owner in "abc":
        prefetcher.add(owner, [Request(key, fetch) for key in range(2)], threads=3)
    queued.set()
    prefetcher.flush()
    assert (len(threads), len(set(threads))) == (6, 3)


@pytest.mark.parametrize(
    ("owner", "key", "needed", "is_done", "expected"),
    [
        ("mine", "new", None, False, ["theirs", "new"]),
        ("mine", "running", None, True, ["theirs", "running"]),
        ("mine", "new", "running", True, ["theirs", "new"]),
        ("theirs", "new", None, True, ["mine", "new"]),
    ],
)
def test_new_requests_cancel_only_their_owner_s_stale_ones(owner, key, needed, is_done, expected):
    prefetcher, held, fetched = Prefetcher(), Held(), []
    prefetcher.add("mine", [Request("running", held), noting(fetched, "mine")])
    prefetcher.add("theirs", [noting(fetched, "theirs")])
    assert held.begun.wait(LONG_S)
    prefetcher.replace(owner, [noting(fetched, key)], needed)
    held.released.set()
    prefetcher.flush()
    assert (held.is_done, fetched) == (is_done, expected)
