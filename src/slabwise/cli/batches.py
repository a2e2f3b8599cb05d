"""Runs a command once for each of many files, or for each of their scenes.

A target that holds `{name}` or `{scene}` asks for that. What is finished is skipped, and a file
that fails does not stop the others.
"""

from __future__ import annotations

import contextlib
import os
import re
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

from slabwise.cli import parameters as p
from slabwise.cli.failures import EXPECTED, message_of
from slabwise.formats.paths import keys_to_choose
from slabwise.formats.stacks import listing
from slabwise.geometry.messages.remedies import spelling
from slabwise.geometry.messages.text import printable
from slabwise.storage.locations import base_name, is_url, named_path

_FIELD = re.compile(r"\{(name|scene)\}")
_SUFFIXES = re.compile(r"(\.(ome|ij))?\.[A-Za-z]\w*(\.(b?gz|zip))?$", re.IGNORECASE)
_UNSAFE = re.compile(r'[\x00-\x1f\x7f/\\:*?"<>|{}%]|^[. ]+|[. ]+$')
_LONGEST_NAME = 200
_NEVER_FINISHED = "overwrite", "target_key", "append", "into_region"
"""With these options, a target that exists does not show that its job is done."""


def target_name(given: dict[str, Any]) -> str | None:
    """The name of the parameter that holds the target, if it has `{name}` or `{scene}` in it."""
    names = (name for name in ("target", "picture") if _FIELD.search(given.get(name) or ""))
    return next(names, None) if "source" in given else None


def _safe(name: str) -> str:
    """
    >>> _safe("../A/1: x")
    '__A_1_ x'
    """
    return _UNSAFE.sub("_", name[:_LONGEST_NAME]) or "_"


def _sources(source: str) -> list[str]:
    if is_url(source) or os.path.lexists(source):
        return [source]
    if listing.has_fields(source):
        raise ValueError(
            f"for a batch, give the source as a glob such as 'raw/*.czi', not {source}"
        )
    return listing.expand(named_path(source)).paths


def _jobs(given: dict[str, Any], target: str, source: str) -> Iterator[dict[str, Any]]:
    """The arguments of each run. Fields are filled in all, as in --image 'raw/{name}.czi'."""
    keys = [given.get("key")]
    if "{scene}" in given[target] and "key" in given:
        options = p.parse_storage_options(given.get("storage_option"), source)
        keys = [*keys_to_choose(source, given["key"], options)] or keys
    for key in keys:
        fields = {"name": _safe(_SUFFIXES.sub("", base_name(source))), "scene": _safe(key or "0")}

        def fill(found: re.Match[str], fields: dict[str, str] = fields) -> str:
            return fields[found[1]]

        job = {
            n: _FIELD.sub(fill, own) if isinstance(own, str) else own for n, own in given.items()
        }
        yield job | {"source": source} | ({"key": key} if "key" in given else {})


def _is_finished(target: str, job: dict[str, Any]) -> bool:
    """A target appears only when it is whole, and a series of pictures together with its folder."""
    if any(map(job.get, _NEVER_FINISHED)) or is_url(target):
        return False
    if listing.has_fields(base_name(target)):
        with contextlib.suppress(FileNotFoundError):
            return bool(listing.expand(named_path(target)))
    return os.path.lexists(target)


def run_batch(command: Callable[..., None], given: dict[str, Any], target: str) -> None:
    jobs, failures, skipped = list[dict[str, Any]](), list[str](), 0

    def fail(source: str, key: str | None, error: Exception) -> None:
        failures.append(printable(f"{source} ({key})" if key else source))
        print(f"slabwise: {failures[-1]} failed: {message_of(error)}", file=sys.stderr)

    for source in _sources(given["source"]):
        try:
            jobs += _jobs(given, target, source)
        except EXPECTED as error:
            fail(source, None, error)
    # Some file systems ignore the case of a name.
    places = Counter((job[target].casefold(), job.get("target_key")) for job in jobs)
    done = 0
    for job in jobs:
        try:
            if places[job[target].casefold(), job.get("target_key")] > 1:
                raise ValueError(f"several sources or scenes would be saved as {job[target]}")
            if _is_finished(job[target], job):
                skipped += 1
            else:
                with spelling({"key": "{scene} in the target, or --key"}):
                    command(**job)
                done += 1
        except FileExistsError as error:
            # `_is_finished` cannot see a URL or a key within a file, so the save finds those.
            is_unseen = is_url(job[target]) or job.get("target_key")
            if is_unseen and "--overwrite" in str(error):
                skipped += 1
            else:
                fail(job["source"], job.get("key"), error)
        except EXPECTED as error:
            fail(job["source"], job.get("key"), error)
    print(f"{done:,} done, {skipped:,} skipped as finished, {len(failures):,} failed.")
    if failures:
        print(*(f"  {name}" for name in failures), sep="\n")
        sys.exit(1)
