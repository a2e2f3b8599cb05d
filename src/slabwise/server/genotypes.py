"""Pages of a VCF Zarr's calls, by variant and sample, for a region and some samples."""

from __future__ import annotations

import csv
import fnmatch
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from slabwise.array.applying import compute
from slabwise.array.groups.group import Group
from slabwise.array.routines.names import names_in
from slabwise.formats.metadata.record import Json
from slabwise.formats.zarr.writing.vcf import INDEXED, POSITIONS
from slabwise.server.work import Refusal

CALLS = "call_genotype"
_PHASED = "call_genotype_phased"
_ALLELES = "variant_allele"
_IDS = "variant_id"
_CONTIGS = INDEXED[0]
_MISSING, _FILL = -1, -2
_REGIONS_KEPT = 8
_CONTIGS_LISTED = 200
MAX_PATTERNS = 20


class Genotypes:
    """Makes the pages of a group with `call_genotype`. Its other fields are optional."""

    def __init__(self, group: Group) -> None:
        self._group = group
        self._within = functools.lru_cache(_REGIONS_KEPT)(self._find)
        self._chosen = functools.lru_cache(1)(self._choose)

    @functools.cached_property
    def _samples(self) -> list[str]:
        if "sample_id" in self._group:
            return list(map(str, names_in(self._group["sample_id"]._expression)))
        return list(map(str, range(self._group[CALLS].shape[1])))

    def _find(self, region: str) -> Group:
        try:
            parts = [part for part in region.split(";") if part.strip()]
            return self._group.region(parts) if parts else self._group
        except ValueError as error:
            raise Refusal(400, str(error)) from None

    def _choose(self, text: str) -> Sequence[int]:
        """The positions of the samples with these names, or that fit patterns such as "NA12*"."""
        if not text.strip():
            return range(len(self._samples))
        known: dict[str, list[int]] = {}
        for position, name in enumerate(self._samples):
            known.setdefault(name, []).append(position)
        cells = next(csv.reader([" ".join(text.splitlines())], skipinitialspace=True))
        words = [
            w for cell in map(str.strip, cells) for w in ([cell] if cell in known else cell.split())
        ]
        patterns = [word for word in words if word not in known and "*" in word]
        if len(patterns) > MAX_PATTERNS:
            raise Refusal(400, f"there are more than the limit of {MAX_PATTERNS} patterns")
        chosen: dict[int, None] = {}
        for word in words:
            if word in known:
                names = [word]
            else:
                names = fnmatch.filter(known, word) if word in patterns else []
            if not names:
                examples = ", ".join(self._samples[:3])
                raise Refusal(400, f"no sample is named {word!r}; the first are {examples}")
            chosen |= dict.fromkeys(position for name in names for position in known[name])
        return list(chosen)

    def page(self, region: str, samples: str, rows: slice, columns: slice) -> Json:
        if (rank := self._group[CALLS].ndim) != 3:
            raise Refusal(400, f"{CALLS} has {rank} axes, and not variants, samples and ploidy")
        group, chosen = self._within(region), self._chosen(samples)
        shown = np.asarray(chosen[columns], int)
        wanted = {
            key: group[key][rows] for key in (_CONTIGS, POSITIONS, _IDS, _ALLELES) if key in group
        }
        wanted |= {
            key: group[key][rows].oindex[:, shown] for key in (CALLS, _PHASED) if key in group
        }
        fields = dict(zip(wanted, compute(*wanted.values())))
        calls, total = fields[CALLS], len(group[CALLS])
        phased = fields.get(_PHASED, np.zeros(calls.shape[:2], bool))
        headings = self._headings(fields) or {"Variant": list(map(str, range(total)[rows]))}
        return {
            "total": total,
            "total_samples": len(chosen),
            "contigs": self._group._contigs[:_CONTIGS_LISTED],
            "headings": list(headings),
            "variants": list(zip(*headings.values())),
            "samples": [self._samples[position] for position in shown],
            "calls": [list(map(_call, *row)) for row in zip(calls.tolist(), phased.tolist())],
        }

    def _headings(self, fields: dict[str, Any]) -> dict[str, list[str]]:
        """The columns that name each variant."""
        columns = {}
        if _CONTIGS in fields:
            names = self._group._contigs
            numbers = fields[_CONTIGS].tolist()
            columns["Contig"] = [names[n] if 0 <= n < len(names) else str(n) for n in numbers]
        if POSITIONS in fields:
            columns["Position"] = [f"{position:,}" for position in fields[POSITIONS].tolist()]
        if _IDS in fields:
            columns["ID"] = list(map(_text, fields[_IDS].tolist()))
        if _ALLELES in fields and fields[_ALLELES].ndim == 2:
            alleles = [list(map(_text, row)) for row in fields[_ALLELES].tolist()]
            columns["Ref"] = ["".join(row[:1]) for row in alleles]
            columns["Alt"] = [",".join(filter(None, row[1:])) or "." for row in alleles]
        return columns


def _text(cell: object) -> str:
    return cell.decode(errors="replace") if isinstance(cell, bytes) else str(cell)


def _call(alleles: list[int], is_phased: bool) -> str:
    """As a VCF file has it.

    >>> _call([0, 1], True), _call([-1, -1], False), _call([1, -2], False)
    ('0|1', './.', '1')
    """
    texts = ("." if allele <= _MISSING else str(allele) for allele in alleles if allele != _FILL)
    return ("|" if is_phased else "/").join(texts) or "."
