"""`slabwise info`: what a store holds, and whether its layout serves it well."""

import itertools
import math

import slabwise as sw
from slabwise.array.wrapping import from_reader
from slabwise.cli import parameters as p
from slabwise.formats.paths import find_store
from slabwise.formats.zarr import ome, opening
from slabwise.formats.zarr.documents import Entry, read_entry
from slabwise.formats.zarr.reader import ZarrReader
from slabwise.geometry.grids import cell_count
from slabwise.geometry.layouts import plane_axes
from slabwise.geometry.text import counted, format_bytes, printable

_SMALL_CHUNK_BYTES = 2**15
_LARGE_CHUNK_BYTES = 2**26
_MANY_FILES = 1000
_DEEP_CHUNK_PLANES = 32
_WORTH_ADVICE_BYTES = 2**24


def info(source: p.Source, key: p.Key = None, level: p.Level = 0) -> None:
    """Show an array's shape, layout and stored size, with advice if the layout is poor.

    Example: slabwise info movie.zarr
    """
    entry = opening.find_entry(*find_store(source, key))
    if not entry.is_array and not ome.is_image(entry):
        _list_group(entry)
        return
    stored = opening.level_entry(entry, level)
    reader, meta = opening.open_array(stored)
    array = sw.Array(from_reader(reader, meta))
    files, stored_bytes = stored.store.usage(stored.key)
    codecs = reader.spec.codec_names if isinstance(reader, ZarrReader) else None
    ratio = f" (ratio {array.nbytes / stored_bytes:.1f})" if array.nbytes > stored_bytes else ""
    name = f"{'OME-' if ome.is_image(entry) else ''}Zarr v{stored.zarr_format}"
    chunks = f"{counted(cell_count(reader.grid), 'chunk')} of {format_bytes(reader.chunk_bytes)}"
    rows = [
        ("format", name if codecs is None else f"{name}, {', '.join(codecs) or 'uncompressed'}"),
        ("on disk", f"{format_bytes(stored_bytes)}{ratio} in {counted(files, 'file')}; {chunks}"),
    ]
    if ome.is_image(entry):
        levels = (read_entry(entry.store, level_key) for level_key in ome.level_keys(entry))
        shapes = [str(tuple(level.document["shape"])) if level else "missing" for level in levels]
        rows.append(("levels", ", ".join(shapes)))
        rows += [("also holds", other.key) for other in opening.items(entry)]
    print(array)
    for label, text in rows:
        print(f"  {label:<11}{printable(text)}")
    faults = advice(array, files, is_compressed=codecs is None or bool(set(codecs) - {"crc32c"}))
    if faults:
        print("Advice", *(f"  - {fault}" for fault in faults), sep="\n")
        print("  `slabwise convert SOURCE NEW.zarr` writes a better layout; see its --access.")


def _list_group(group: Entry) -> None:
    found = list(itertools.islice(opening.items(group), opening.MAX_KEYS_SHOWN + 1))
    print(printable(f"Zarr v{group.zarr_format} group {group.path}"))
    for entry in found[: opening.MAX_KEYS_SHOWN]:
        try:
            reader, _ = opening.open_array(opening.level_entry(entry, 0))
            summary = f"{reader.shape} {reader.dtype}"
        except (ValueError, OSError) as error:
            summary = f"unreadable: {error}"
        print(printable(f"  {entry.key.removeprefix(group.key).lstrip('/')}  {summary}"))
    if len(found) > opening.MAX_KEYS_SHOWN:
        print("  and more")
    print("Choose one with --key." if found else "It holds no array.")


def advice(array: sw.Array, files: int, is_compressed: bool) -> list[str]:
    """What is wrong with a layout, in plain words."""
    chunks = tuple(map(min, array.chunks, array.shape))
    chunk_bytes = math.prod(chunks) * array.itemsize
    count = math.prod(-(-n // max(edge, 1)) for n, edge in zip(array.shape, chunks))
    faults = []
    if chunk_bytes < _SMALL_CHUNK_BYTES and count > _MANY_FILES:
        faults.append(f"Chunks of {format_bytes(chunk_bytes)} take longer to find than to read.")
    if chunk_bytes > _LARGE_CHUNK_BYTES:
        faults.append(f"Reading even one value decodes a chunk of {format_bytes(chunk_bytes)}.")
    if files > _MANY_FILES and not array.shards:
        faults.append(f"{files:,} files are slow to copy and on network drives; shards need few.")
    if array.nbytes >= _WORTH_ADVICE_BYTES:
        plane = plane_axes(array.shape, array.axes or (None,) * array.ndim)
        depth = math.prod(edge for axis, edge in enumerate(chunks) if axis not in plane)
        if array.ndim > 3 and depth > _DEEP_CHUNK_PLANES:
            faults.append(f"Viewing one plane decodes {depth:,} planes, which slows scrolling.")
        if not is_compressed:
            faults.append("The chunks are not compressed; most images shrink to half or less.")
    return faults
