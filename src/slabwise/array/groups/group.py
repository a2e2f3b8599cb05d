"""The public `Group`: a container's arrays, selected and saved together."""

from __future__ import annotations

import copy
import functools
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from slabwise.array.core import Array
from slabwise.array.expression import Expression
from slabwise.array.genetics import regions, vcf_index
from slabwise.array.groups.blocked import dataset_of
from slabwise.array.groups.members import (
    Lazy,
    as_field,
    fitted,
    opened,
    rebuilt_index,
    renumbered,
    selected,
    with_dimensions,
)
from slabwise.array.migration_hints import explaining_keywords
from slabwise.array.routines.index_items import Item, parse_along, warn_if_mask_like
from slabwise.array.routines.indexing import select_along
from slabwise.array.routines.names import are_names, names_in, positions_of
from slabwise.array.saving.storing import request_for
from slabwise.array.wrapping import to_expression
from slabwise.engine.save.room import check_room
from slabwise.engine.save.saving import refuse_own_source, save_node
from slabwise.formats.container import Container
from slabwise.formats.metadata.unapplied import warn_of_attributes
from slabwise.formats.paths import open_container
from slabwise.formats.targets import group_transaction
from slabwise.formats.zarr import ome
from slabwise.formats.zarr.groups import GroupWriter
from slabwise.formats.zarr.missing import for_version
from slabwise.formats.zarr.writing import vcf
from slabwise.geometry.messages.text import counted, printable
from slabwise.graph.node import Values
from slabwise.storage.locations import PathLike, StorageOptions
from slabwise.storage.stores import clean_key, join

_KEYS_SHOWN = 50
_MOST_INDEXED = 2**17


class Group(Mapping[str, Array]):
    """A container's arrays by key, made by `open_group`. Nested keys hold slashes.

    >>> import numpy as np, slabwise as sw
    >>> _ = sw.asarray(np.eye(3), axes=["variants", "samples"]).save("cohort.zarr", "calls")
    >>> _ = sw.asarray([10, 20, 30], axes=["variants"]).save("cohort.zarr", "position")
    >>> subset = sw.open_group("cohort.zarr").isel(variants=[0, 2]).save("subset.zarr")
    >>> subset["calls"].shape, subset["position"].compute()
    ((2, 3), array([10, 30]))
    """

    def __init__(
        self, source: Container, members: dict[str, Lazy], groups: dict[str, dict[str, Any]]
    ) -> None:
        self._source, self._members, self._groups = source, members, groups

    __eq__ = object.__eq__
    __hash__ = object.__hash__

    def __len__(self) -> int:
        return len(self._members)

    def __iter__(self) -> Iterator[str]:
        return iter(self._members)

    def __contains__(self, key: object) -> bool:
        return isinstance(key, str) and key.strip("/") in self._members

    def __getitem__(self, key: str | list[str]) -> Any:
        """An array, an inner group, or for a list of keys a group of only those."""
        if isinstance(key, list):
            return self._chosen(key)
        key = clean_key(key)
        if key in self._members:
            array = self._members[key].member.array
            warn_of_attributes(join(self._source.name, key), array.meta)
            return Array(array)
        if key not in self._groups:
            keys = ", ".join(map(repr, list(self)[:_KEYS_SHOWN])) or "none"
            more = " and more" if len(self) > _KEYS_SHOWN else ""
            raise KeyError(f"{self._source.name} has no key {key!r}; its keys are {keys}{more}")
        groups = {"": self._groups[key], **_below(self._groups, key)}
        return Group(self._source, _below(self._members, key), groups)

    def _chosen(self, keys: list[str]) -> Group:
        wanted = {clean_key(key) for key in keys}
        for key in wanted - self._members.keys():
            self[key]
        folders = tuple(join(key, "") for key in wanted)
        members = {k: m for k, m in self._members.items() if k in wanted or k.startswith(folders)}
        groups = {
            key: attrs
            for key, attrs in self._groups.items()
            if not key or any(name.startswith(join(key, "")) for name in members)
        }
        group = Group(self._source, members, groups)
        return group if len(members) == len(self) else group._with_new_index()

    def assign(self, fields: Mapping[str, Any] | None = None, /, **named: Any) -> Group:
        """A group with these arrays added or replaced. Nothing is written until it is saved.

        An axis without a name takes that of the one dimension that has its length. The arrays get
        the group's chunks along "variants" and "samples", which readers of VCF Zarr need.
        """
        self._refuse_images("add to")
        group = self
        for key, value in {**(fields or {}), **named}.items():
            if (key := clean_key(key)) in self._groups:
                raise ValueError(f"{key!r} is a group, and cannot be replaced by an array")
            others = {k: lazy for k, lazy in group._members.items() if k != key}
            lengths = Group(self._source, others, self._groups)._lengths()
            array = with_dimensions(key, as_field(value), lengths)
            members = {**group._members, key: Lazy(fitted, array, others)}
            group = Group(self._source, members, self._groups)
            group = group._with_new_index() if key.rpartition("/")[2] in vcf.INDEXED else group
        return group

    def region(self, *wanted: Any) -> Group:
        """The variants of a VCF Zarr that overlap any of the regions, each once and in their order.

        A region is "chr20", "chr20:100", "chr20:100-" or "chr20:1-2,000,000". Positions count from
        1, and both ends are included. As with `bcftools view -r`, a deletion that begins before a
        region and reaches into it counts, if the store has `variant_length`.
        """
        if missing := [key for key in vcf.INDEXED[:2] if key not in self]:
            raise ValueError(f"{self._source.name} has no {missing[0]!r}, which regions need")
        if self[vcf.POSITIONS].ndim != 1:
            raise ValueError("one variant was selected by its number; select it in a list instead")
        if not self._contigs:
            raise ValueError(f"{self._source.name} has no 'contig_id', which regions need")
        texts = [x for own in wanted for x in (own if np.ndim(own) else [own])]
        spans = [regions.parsed(text, self._contigs) for text in texts]
        fields = [self[key] for key in vcf.INDEXED if key in self]
        index = self._region_index
        if index is None:
            found = regions.joined(spans, lambda span: regions.by_bisection(span, fields))
        else:
            found = regions.joined(spans, lambda span: regions.by_index(span, index, fields))
        item = parse_along(found, 0, fields[0].shape, repr(vcf.VARIANTS))
        return self._selected({vcf.VARIANTS: item})

    @functools.cached_property
    def _contigs(self) -> list[str]:
        """The names of the contigs. Older stores list them in an attribute."""
        if "contig_id" not in self:
            return list(map(str, self._groups[""].get(vcf_index.CONTIGS, ())))
        return list(map(str, names_in(self._members["contig_id"].member.array)))

    @functools.cached_property
    def _region_index(self) -> Values | None:
        if vcf.INDEX in self:
            return np.asarray(self[vcf.INDEX])
        if vcf.INDEXED[2] not in self:
            return None
        arrays = {key: self._members[key].member.array for key in vcf.INDEXED}
        edge = min(self[vcf.POSITIONS].chunks[0], _MOST_INDEXED)
        return vcf_index.cached_index(arrays, edge)

    def to_xarray(self) -> Any:
        """A lazy `xarray.Dataset` of the arrays outside inner groups, computed by slabwise.

        The values are the stored ones, and `xarray.decode_cf` applies scales, masks and dates. A
        VCF Zarr's `region_index` is left out, since xarray would not keep it up to date.
        """
        keys = (key for key in self if "/" not in key and not self._is_vcf_index(key))
        outer = {key: self._members[key].member for key in keys}
        return dataset_of(outer, self.attrs)

    @property
    def attrs(self) -> dict[str, Any]:
        return copy.deepcopy(self._groups[""])

    @property
    def sizes(self) -> dict[str, int]:
        """The length of each named dimension, where all arrays agree on it."""
        found = self._lengths()
        return {name: next(iter(keys)) for name, keys in found.items() if len(keys) == 1}

    def _lengths(self) -> dict[str, dict[int, str]]:
        """For each dimension, each length that it has and the key of an array that has it."""
        lengths: dict[str, dict[int, str]] = {}
        for key, lazy in self._members.items():
            # Asking for a selection's index would rebuild it.
            if not self._is_vcf_index(key):
                array = lazy.member.array
                for axis, length in zip(array.meta.axes, array.shape):
                    if axis.name:
                        lengths.setdefault(axis.name, {}).setdefault(length, key)
        return lengths

    def _is_vcf_index(self, key: str) -> bool:
        parent, _, name = key.rpartition("/")
        return name == vcf.INDEX and join(parent, vcf.POSITIONS) in self._members

    def isel(self, selections: Mapping[str, Any] | None = None, /, **named: Any) -> Group:
        """Selects along named dimensions, in every array that has them, as `oindex` does.

        Each takes an integer, a slice, a list or a mask, which may be lazy and is then read once.
        It may also take names, where an array such as `sample_id` has them for "samples".
        In a VCF Zarr, selecting "contigs" keeps only the variants on them.
        """
        wanted, lengths = {**(selections or {}), **named}, self._lengths()
        self._refuse_images("select in")
        items = {}
        for name, item in wanted.items():
            if name not in lengths:
                known = ", ".join(map(repr, lengths)) or "not named"
                raise ValueError(f"no array has a dimension {name!r}; the dimensions are {known}")
            if len(lengths[name]) > 1:
                listing = " and ".join(f"{n:,} in {key!r}" for n, key in lengths[name].items())
                raise ValueError(
                    f"the dimension {name!r} has the lengths {listing}; select in one inner group"
                )
            (length,) = lengths[name]
            if are_names(item):
                item = positions_of(item, name, self._names_along(name))
            items[name] = parse_along(item, 0, (length,), repr(name))
            warn_if_mask_like(items[name], length, repr(name))
        group = self._selected(items)
        for name, item in items.items():
            (length,) = lengths[name]
            for key in (key for key in group if vcf_index.refers_to(key, name)):
                group = group._with_right_numbers(key, name, item, length)
        return group

    def _with_right_numbers(self, key: str, dimension: str, item: Item, length: int) -> Group:
        """Renumbers or checks the array `key`, whose values are positions along `dimension`.

        `item` has been selected along that dimension, which had `length` positions before.
        """
        kept = Array(select_along(to_expression(np.arange(length)), {0: item})).compute()
        if np.array_equal(kept, np.arange(length)):
            return self
        if key != vcf_index.CONTIG_NUMBERS or self[key].axes != (vcf.VARIANTS,):
            # One number drops the dimension, as to get the reference allele, and leaves no table
            # in which a call could be looked up.
            if kept.ndim or key == vcf_index.CONTIG_NUMBERS:
                vcf_index.check_numbers(key, self[key], dimension, kept)
            return self
        if not kept.ndim:
            raise ValueError("a VCF Zarr keeps its contigs as a dimension, so select one in a list")
        members = {**self._members, key: Lazy(renumbered, self._members[key], kept, length)}
        attrs = dict(self._groups[""])
        # Older stores list the contigs' names in an attribute.
        if isinstance(names := attrs.get(dimension), list) and len(names) == length:
            attrs[dimension] = [names[number] for number in kept]
        group = Group(self._source, members, {**self._groups, "": attrs})
        return group.isel({vcf.VARIANTS: group[key] >= 0})

    def _selected(self, items: dict[str, Item]) -> Group:
        members = {key: Lazy(selected, lazy, items) for key, lazy in self._members.items()}
        group = Group(self._source, members, self._groups)
        return group._with_new_index() if vcf.VARIANTS in items else group

    def _with_new_index(self) -> Group:
        members = dict(self._members)
        for key in filter(self._is_vcf_index, self._members):
            old = members.pop(key)
            siblings = _below(members, key.rpartition("/")[0])
            needed = siblings.keys() & {*vcf.INDEXED}
            if vcf_index.can_rebuild({k: siblings[k].member.array for k in needed}):
                members[key] = Lazy(rebuilt_index, old, siblings)
        ordered = {key: members[key] for key in self._members if key in members}
        return Group(self._source, ordered, self._groups)

    def _names_along(self, dimension: str) -> Expression:
        """The array that names a dimension's positions.

        For "samples", that is "sample_id" in a VCF Zarr, and "samples" in what xarray writes.
        """
        for key in (f"{dimension.removesuffix('s')}_id", dimension):
            if key in self._members:
                array = self._members[key].member.array
                if array.meta.names == (dimension,) and array.dtype.kind in "OSTU":
                    return array
        raise IndexError(f"no array names the {dimension}, so select them by position or mask")

    def _refuse_images(self, action: str) -> None:
        for key, attrs in self._groups.items():
            if ome.describes_image(attrs):
                raise ValueError(
                    f"cannot {action} {join(self._source.name, key).rstrip('/')} as a group: it "
                    "is an OME-Zarr image, whose scales would no longer fit; use sw.open"
                )

    @explaining_keywords
    def save(
        self,
        target: PathLike,
        key: str | None = None,
        *,
        overwrite: bool = False,
        compression: str | None = "auto",
        zarr_format: int | None = None,
        storage_options: StorageOptions = None,
    ) -> Group:
        """Writes every array to a Zarr folder or zip file, and returns the saved group, opened.

        The Zarr version and each array's chunk shape are the source's. The target appears, or
        with `overwrite` is replaced, only once all of it is complete.
        """
        source_format = self._source.zarr_format
        formats = zarr_format, source_format or 3
        transaction = group_transaction(target, key, formats, overwrite, storage_options)
        writer = GroupWriter(transaction, self._members, self._groups)
        if writer.zarr_format != source_format:
            self._refuse_images("change the version of")
        members = {name: lazy.member for name, lazy in self._members.items()}
        nodes = [member.array.node for member in members.values()]
        refuse_own_source(nodes, writer.path, can_persist=False)
        writers = {}
        for name, member in members.items():
            array, shards = member.array, member.shards if writer.zarr_format == 3 else None
            meta = for_version(array.meta, array.dtype, source_format, writer.zarr_format)
            request = request_for(
                replace(array, meta=meta),
                chunks=member.chunks,
                shards=shards or (False if source_format else None),
                compression=compression,
                zarr_format=writer.zarr_format,
            )
            writers[name] = writer.array_writer(name, request)
        check_room(writer.path, [(members[name].array.node, writers[name]) for name in members])
        try:
            writer.begin()
            for number, (name, member) in enumerate(members.items(), 1):
                save_node(member.array.node, writers[name], f"{name} ({number} of {len(self)})")
            writer.commit(self._source.is_consolidated)
        finally:
            writer.abort()
        return _group_of(writer.reopen())

    def __repr__(self) -> str:
        lines = [f"slabwise.Group of {counted(len(self), 'array')}, from {self._source.name}"]
        lines += [f"  {key}  {self._summary(key)}" for key in list(self)[:_KEYS_SHOWN]]
        if len(self) > _KEYS_SHOWN:
            lines.append("  and more")
        return "\n".join(map(printable, lines))

    def _summary(self, key: str) -> str:
        if self._is_vcf_index(key):
            return "an index of the variants"
        try:
            array = self._members[key].member.array
        except (ValueError, OSError) as error:
            return f"unreadable: {error}"
        names = ", ".join(name or "?" for name in array.meta.names or ())
        return f"{array.shape} {array.dtype}{f' [{names}]' if names else ''}"


def _below(items: dict[str, Any], key: str) -> dict[str, Any]:
    prefix = join(key, "")
    return {k.removeprefix(prefix): item for k, item in items.items() if k.startswith(prefix)}


def _group_of(source: Container) -> Group:
    arrays, groups = source.contents()
    return Group(source, {key: Lazy(opened, source, key) for key in arrays}, groups)


@explaining_keywords
def open_group(
    source: PathLike, key: str | None = None, *, storage_options: StorageOptions = None
) -> Group:
    """The arrays of a container, or of its group `key`. Only metadata is read. See `Group`."""
    return _group_of(open_container(source, key, storage_options))
