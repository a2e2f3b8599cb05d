"""Finds the files that a folder, a glob or a pattern names, in the order that people mean."""

from __future__ import annotations

import fnmatch
import itertools
import math
import os
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from slabwise.geometry.regions import Shape
from slabwise.storage.names import MAX_GROUP_DEPTH

MAX_FILES = 10**7
_LITTER = re.compile(
    r"\..*|thumbs\.db|desktop\.ini|__MACOSX|@eaDir|Icon\r|.*_spr\.(bmp|jpg)", re.IGNORECASE
)
"""The last is the preview that Bruker's micro-CT program puts among the slices."""
_FIELD = re.compile(r"\{([A-Za-z_]\w*)(?::\d*d)?\}")
_WAVELENGTHS_FROM = 100


class Listing(NamedTuple):
    """Files in C order of the new axes."""

    paths: list[str]
    shape: Shape
    names: tuple[str | None, ...] = (None,)
    channel_names: tuple[str, ...] | None = None


def natural_order(text: str) -> tuple[list[str | int], str]:
    """
    >>> sorted(["Z10.TIF", "z2.tif", "Z1.TIF"], key=natural_order)
    ['Z1.TIF', 'z2.tif', 'Z10.TIF']
    """
    parts = re.split(r"([0-9]+)", text.casefold())
    return [int(part) if i % 2 else part for i, part in enumerate(parts)], text


def visible(names: Sequence[str]) -> list[str]:
    return sorted((name for name in names if not _LITTER.fullmatch(name)), key=natural_order)


def is_template(text: str) -> bool:
    return bool(_FIELD.search(text) or re.search(r"[*?]|\[.+\]", text))


def has_fields(text: str) -> bool:
    return bool(_FIELD.search(text))


def expand(template: str) -> Listing:
    """The files of an absolute glob or pattern. The case of the last suffix does not matter."""
    root, parts = template, list[str]()
    while not os.path.isdir(root):
        if root == os.path.dirname(root):
            raise FileNotFoundError(f"{template} does not exist")
        root, part = os.path.split(root)
        parts.insert(0, part)
    found = list(itertools.islice(_matches(root, parts, {}), MAX_FILES + 1))
    if not found:
        raise FileNotFoundError(f"{template} does not exist, and no file matches it")
    if len(found) > MAX_FILES:
        raise ValueError(f"{template} matches more than the limit of {MAX_FILES:,} files")
    if not found[0][1]:
        paths = sorted(dict(found), key=natural_order)
        return Listing(paths, (len(paths),))
    return _on_a_grid(template, found)


def _matches(
    folder: str, parts: list[str], fields: dict[str, str], depth: int = 0
) -> Iterator[tuple[str, dict[str, str]]]:
    part, *rest = parts
    names = visible(os.listdir(folder))
    if part == "**" and rest:
        yield from _matches(folder, rest, fields, depth)
        for path in (os.path.join(folder, name) for name in names):
            if os.path.isdir(path) and not os.path.islink(path) and depth < MAX_GROUP_DEPTH:
                yield from _matches(path, parts, fields, depth + 1)
        return
    # Brackets are far more often part of a name than a choice of characters, and an underscore
    # more often ends a channel's name than is part of it.
    for is_loose in (False, True):
        pattern = re.compile(_regex(part, is_loose, is_last=not rest), re.DOTALL)
        if matches := [match for name in names if (match := pattern.fullmatch(name))]:
            break
    for match in matches:
        path, own = os.path.join(folder, match.string), match.groupdict()
        if any(_value(fields.get(name, text)) != _value(text) for name, text in own.items()):
            continue
        if not rest:
            yield path, fields | own
        elif os.path.isdir(path):
            yield from _matches(path, rest, fields | own, depth)


def _regex(part: str, is_loose: bool, is_last: bool) -> str:
    stem, suffix = part, ""
    if is_last and (match := re.fullmatch(r"(.*?)((?:\.[A-Za-z0-9]+)+)", part)):
        stem, suffix = match.groups()
    pieces, seen = [], set()
    for i, piece in enumerate(_FIELD.split(stem)):
        if i % 2:
            text = "-?[0-9]+" if piece.lower() != "c" else ".+?" if is_loose else "[^_]+?"
            pieces.append(f"(?P={piece})" if piece in seen else f"(?P<{piece}>{text})")
            seen.add(piece)
        else:
            glob = piece if is_loose else piece.replace("[", "[[]")
            # Python's translation ends in an anchor, and commits to its first match of a star.
            pieces += [".*".join(fnmatch.translate(p)[:-2] for p in glob.split("*"))]
    return "".join(pieces) + f"(?i:{re.escape(suffix)})"


def _value(text: str) -> int | str:
    return int(text) if re.fullmatch("-?[0-9]+", text) else text


def _on_a_grid(template: str, found: list[tuple[str, dict[str, str]]]) -> Listing:
    names = [name for name in dict.fromkeys(_FIELD.findall(template)) if name in found[0][1]]
    paths: dict[tuple[int | str, ...], str] = {}
    for path, fields in found:
        index = tuple(_value(fields[name]) for name in names)
        if paths.setdefault(index, path) != path:
            raise ValueError(f"{paths[index]} and {path} have the same place in {template}")
    steps = [_steps(name, {index[i] for index in paths}) for i, name in enumerate(names)]
    for index in itertools.product(*steps):
        if index not in paths:
            path = _expected_path(template, dict(zip(names, index)), found[0][1])
            raise FileNotFoundError(f"there is a gap in {template}: {path} is missing")
    lowered = tuple(name.lower() if len(name) == 1 else name for name in names)
    channels = steps[lowered.index("c")] if "c" in lowered else [0]
    is_named = any(isinstance(c, str) or c >= _WAVELENGTHS_FROM for c in channels)
    ordered = [paths[index] for index in itertools.product(*steps)]
    shape = tuple(map(len, steps))
    return Listing(ordered, shape, lowered, tuple(map(str, channels)) if is_named else None)


def _expected_path(template: str, values: dict[str, int | str], like: dict[str, str]) -> str:
    """The template with `values` in its fields, padded with zeros as the fields of `like` are."""
    widths = {name: len(text) if text.isdecimal() else 0 for name, text in like.items()}
    texts = {name: str(value).zfill(widths[name]) for name, value in values.items()}
    return _FIELD.sub(lambda match: texts.get(match[1], match[0]), template)


def _steps(name: str, values: set[int | str]) -> Sequence[int | str]:
    """The values that an axis should have. Numbers count up evenly, but channels may be names."""
    numbers = sorted(value for value in values if isinstance(value, int))
    if len(numbers) < len(values) or (name.lower() == "c" and numbers[-1] >= _WAVELENGTHS_FROM):
        return sorted(values, key=lambda value: natural_order(str(value)))
    step = math.gcd(*(n - numbers[0] for n in numbers)) if len(numbers) > 2 else 1
    # One more value than there are files is enough to find the first gap.
    return range(numbers[0], numbers[-1] + 1, step)[: len(numbers) + 1]
