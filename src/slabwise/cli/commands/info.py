"""`slabwise info`: what a store holds, and whether its layout serves it well."""

import itertools
import math

import slabwise as sw
from slabwise.array.wrapping import from_reader
from slabwise.cli import parameters as p
from slabwise.formats.container import MAX_KEYS_SHOWN
from slabwise.formats.paths import InStore, find, is_group, open_container, open_path
from slabwise.formats.zarr import ome
from slabwise.formats.zarr.documents import Entry
from slabwise.formats.zarr.reading import opening
from slabwise.geometry.grids import cell_count
from slabwise.geometry.layouts import plane_axes
from slabwise.geometry.messages.text import counted, format_bytes, printable
from slabwise.storage.locations import StorageOptions

_SMALL_CHUNK_BYTES = 2**15
_LARGE_CHUNK_BYTES = 2**26
_MANY_FILES = 1000
_DEEP_CHUNK_PLANES = 32
_WORTH_ADVICE_BYTES = 2**24


def info(
    source: p.Source,
    key: p.Key = None,
    level: p.Level = 0,
    axes: p.Axes = None,
    spatial: p.Spatial = None,
    storage_option: p.StorageOption = None,
) -> None:
    """Show an array's shape, layout and stored size, with advice if the layout is poor.

    Example: slabwise info movie.zarr
    """
    options = p.parse_storage_options(storage_option, source)
    found, entry = find(source, key, options), None
    if isinstance(found, InStore) and not found.is_n5:
        entry = opening.find_entry(found.store, found.key)
    if is_group(source, key, options):
        _list_group(source, key, options, entry)
        return
    reader, meta = open_path(source, key, level, options)
    array = sw.asarray(from_reader(reader, meta), axes=axes, spatial=p.parse_axes(spatial))
    usage = reader.usage()
    is_image = entry is not None and ome.is_image(entry)
    rows = [("format", f"OME-{reader.format}" if is_image else reader.format)]
    if usage:
        files, size = usage
        ratio = f" (ratio {array.nbytes / size:.1f})" if array.nbytes > size > 0 else ""
        chunks = (
            f"{counted(cell_count(reader.grid), 'chunk')} of {format_bytes(reader.chunk_bytes)}"
        )
        rows.append(
            ("on disk", f"{format_bytes(size)}{ratio} in {counted(files, 'file')}; {chunks}")
        )
    if is_image or (entry is None and _level_shape(source, key, 1, options)):
        shapes = (_level_shape(source, key, number, options) for number in itertools.count())
        rows.append(("levels", ", ".join(itertools.takewhile(bool, shapes))))
    if entry and is_image:
        rows += [("also holds", other.key) for other in opening.items(entry)]
    print(array)
    for label, text in rows:
        print(f"  {label:<11}{printable(text)}")
    is_plain = reader.reads_parts or reader.format.partition(", ")[2] in ("uncompressed", "crc32c")
    faults = advice(array, usage[0] if usage else 1, is_compressed=not is_plain)
    if reader.stream_order and array.nbytes >= _WORTH_ADVICE_BYTES:
        faults.append("It is compressed as a whole, so reading a part inflates all before it.")
    if faults:
        print("Advice", *(f"  - {fault}" for fault in faults), sep="\n")
        print("  `slabwise convert SOURCE NEW.zarr` writes a better layout; see its --access.")


def _level_shape(source: str, key: str | None, level: int, options: StorageOptions) -> str:
    """The shape of a pyramid level as text, which is empty past the last level."""
    try:
        return str(open_path(source, key, level, options)[0].shape)
    except FileNotFoundError:
        return "missing"
    except IndexError:
        return ""


def _list_group(source: str, key: str | None, options: StorageOptions, group: Entry | None) -> None:
    container = open_container(source, key, options)
    if group:
        items = itertools.islice(opening.items(group), MAX_KEYS_SHOWN + 1)
        keys = [entry.key.removeprefix(group.key).lstrip("/") for entry in items]
    else:
        keys = container.contents().arrays
    print(printable(f"{container.format} group {container.name}"))
    for name in keys[:MAX_KEYS_SHOWN]:
        try:
            reader, _ = open_path(source, f"{key}/{name}" if key else name, 0, options)
            summary = f"{reader.shape} {reader.dtype}"
        except (ValueError, OSError, ImportError) as error:
            summary = f"unreadable: {error}"
        print(printable(f"  {name}  {summary}"))
    if len(keys) > MAX_KEYS_SHOWN:
        print("  and more")
    print("Choose one with --key." if keys else "It holds no array.")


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
        plane = plane_axes(array.shape, array._expression.meta)
        depth = math.prod(edge for axis, edge in enumerate(chunks) if axis not in plane)
        if array.ndim > 3 and depth > _DEEP_CHUNK_PLANES:
            faults.append(f"Viewing one plane decodes {depth:,} planes, which slows scrolling.")
        if not is_compressed:
            faults.append("The chunks are not compressed; most images shrink to half or less.")
    return faults
