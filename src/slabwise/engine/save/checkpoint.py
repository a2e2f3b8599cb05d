"""The record of a save that can be resumed: what it is of, and which batches are finished.

It is one JSON document inside the draft, replaced in one step. A batch enters it only after all of
its files stand in the draft, and counts on resuming only if they still do.
"""

from __future__ import annotations

import json
import sys
import time
from typing import Any

from slabwise.engine.fingerprints.fingerprint import fingerprint
from slabwise.engine.run.journal import Journal
from slabwise.formats.states import Survey
from slabwise.formats.writer import ANYWAY, BatchWriter, ManifestEntry, OtherLayout, Writer
from slabwise.geometry.messages.remedies import spelled
from slabwise.geometry.messages.warning import warn
from slabwise.graph.node import Node
from slabwise.graph.nodes.sources import readers_of
from slabwise.graph.reader import GENERATION
from slabwise.storage.locations import quoted_for_shell
from slabwise.storage.staging import naming_failures
from slabwise.storage.stamps import digest

FORMAT = 1
_LARGEST_BYTES = 2**30
_IDLE_FACTOR = 20
"""The record is not written again until this many times as long as that last took."""
_CHANGES = {
    "layout": "its shape, dtype or layout has",
    "version": "the version of slabwise has",
    "expression": "the expression has",
    "sources": "the sources' files have",
}


class Checkpoint:
    """Reads and writes a save's record. It refuses to resume a save of something else."""

    def __init__(self, node: Node, writer: Writer, resume: bool | str) -> None:
        self._store, self._key, layout = writer.record()
        self._path, self._due, self._is_written = writer.path, 0.0, True
        found = fingerprint(node, Survey(), reads_code=True)
        self._facts = {
            "layout": digest(json.dumps(layout, sort_keys=True)),
            "version": sys.modules["slabwise"].__version__,
            "expression": found.name,
            "sources": found.version,
            "generation": GENERATION,
        }
        self._arrays: dict[str, list[ManifestEntry]] = {}
        if earlier := self._read():
            self._compare(earlier, ["layout"] if resume == ANYWAY else list(_CHANGES))
            if found.unknown and resume != ANYWAY:
                warn(f"cannot tell whether {found.unknown[0]} has changed; resuming as if not")
            elif earlier.get("generation") != GENERATION and resume != ANYWAY:
                self._warn_of_other_readers(node)
            for name, entries in earlier["arrays"].items():
                self._arrays[name] = [ManifestEntry(*entry) for entry in entries]

    def _read(self) -> dict[str, Any] | None:
        data = self._store.read(self._key, _LARGEST_BYTES)
        if data is None or not len(data):
            return None
        try:
            document = dict(json.loads(data.tobytes()))
            version = document["format"]
        except (ValueError, TypeError, KeyError):
            raise self._refusal("its record is damaged") from None
        if version != FORMAT:
            raise self._refusal(
                f"its record has format {version}, and this slabwise reads {FORMAT}"
            )
        return document

    def _compare(self, earlier: dict[str, Any], names: list[str]) -> None:
        for name in (name for name in names if earlier[name] != self._facts[name]):
            if name == "layout":
                raise self._refusal(f"{_CHANGES[name]} changed", kind=OtherLayout)
            more = f"if the finished part is still right, pass {spelled('resume anyway')}; "
            raise self._refusal(f"{_CHANGES[name]} changed", more)

    def _warn_of_other_readers(self, node: Node) -> None:
        """Readers of another generation may have put the same files or frames in another order."""
        if doubtful := [reader for reader in readers_of([node]) if not reader.has_fixed_layout]:
            warn(
                f"another release of slabwise began {self._path}, and may have put the planes of "
                f"{doubtful[0].name} in another order; resuming as if not. To be sure, save it "
                f"again with {spelled('overwrite')}"
            )

    def _refusal(
        self, cause: str, remedy: str = "", kind: type[ValueError] = ValueError
    ) -> ValueError:
        return kind(
            f"cannot resume {self._path}, because {cause}; {remedy}to start afresh, run: "
            f"slabwise clean --resumable {quoted_for_shell(self._path)}"
        )

    def journal(self, folder: str) -> Journal:
        """The journal of the save's barriers. Only a draft with a record outlasts its run."""

        def begin() -> None:
            self._is_written = False
            self.write()

        return Journal(folder, self._facts, begin)

    def finished(self, name: str, writer: BatchWriter) -> list[ManifestEntry]:
        """The finished batches of one array. The array's other files are removed."""
        self._arrays[name] = writer.keep_only(self._arrays.get(name, []))
        return list(self._arrays[name])

    def add(self, name: str, entry: ManifestEntry) -> None:
        self._arrays[name].append(entry)
        self._is_written = False
        if time.monotonic() >= self._due:
            self.write()

    def write(self) -> None:
        if not self._is_written:
            started = time.monotonic()
            document = {"format": FORMAT, **self._facts, "arrays": self._arrays}
            with naming_failures(self._path):
                self._store.put(self._key, json.dumps(document).encode())
            self._is_written = True
            self._due = time.monotonic() + _IDLE_FACTOR * (time.monotonic() - started)
