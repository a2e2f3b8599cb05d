"""Runs many fetches at once, with a progress bar."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from slabwise.runtime.progress import Progress, quietly
from slabwise.runtime.threads import for_each


class Fetch(NamedTuple):
    """One source to fetch into the cache, with its size for the progress bar."""

    work: Callable[[], int]
    """Returns the bytes that its result needs in the cache."""
    source_bytes: int


def run_fetches(fetches: Sequence[Fetch], threads: int) -> int:
    """One failure does not stop the others. The first is raised at the end."""
    done: list[tuple[int, int]] = []
    errors: dict[int, Exception] = {}

    def run(number: int) -> None:
        try:
            with quietly():
                done.append((fetches[number].source_bytes, fetches[number].work()))
        except Exception as error:
            errors[number] = error

    total = max(sum(fetch.source_bytes for fetch in fetches), 1)
    with Progress("caching", total) as progress:
        for_each(
            run,
            range(len(fetches)),
            min(threads, len(fetches)),
            waiting=lambda: progress.update(sum(size for size, _ in list(done)) / total),
        )
    if errors:
        first = errors[min(errors)]
        first.add_note(f"{len(errors):,} of {len(fetches):,} failed; the others are cached")
        raise first
    return sum(size for _, size in done)
