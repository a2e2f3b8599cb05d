"""Plans and runs the passes of one job, and lends them memory and scratch space."""

from __future__ import annotations

import contextlib
import functools
import math
import os
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from slabwise.engine.plan.plan import Plan
from slabwise.engine.plan.planner import Planner
from slabwise.engine.plan.spills import block_bytes, plan_with_spills
from slabwise.engine.run.cluster import cluster_in_force
from slabwise.engine.run.executor import execute
from slabwise.engine.run.journal import Journal, edges_of, name_of
from slabwise.engine.run.pass_sinks import sink_for
from slabwise.engine.run.sinks import Sink, TaskLog
from slabwise.geometry.grids import NaturalGrid
from slabwise.geometry.messages.remedies import spelled
from slabwise.geometry.messages.text import format_bytes
from slabwise.geometry.messages.warning import warn
from slabwise.geometry.tuning import tuning
from slabwise.graph.barriers.passes import Constraints, Pass
from slabwise.graph.barriers.results import Result
from slabwise.graph.node import Node, walk
from slabwise.graph.reader import Reader
from slabwise.runtime import budget
from slabwise.runtime.options import overriding, setting
from slabwise.runtime.progress import Progress
from slabwise.storage.scratch.folders import ScratchFolder

_ALARMING_HALO_GROWTH = 20
_NOTICEABLE_WORK = 2**28
_ALWAYS_HELD_BYTES = 2**10


class Outlined(NamedTuple):
    """A pass that `explain` has planned and not run."""

    purpose: str
    plan: Plan
    held_bytes: int
    is_spill: bool
    is_data_dependent: bool


class Runner(contextlib.ExitStack):
    """Plans and executes the passes that a `Job` hands it.

    Use it in a `with` block, at whose end it checks that no source has changed meanwhile.
    `draft` is a folder beside a save's files, which a cluster's workers can see. With
    `is_outline` the passes are only planned, and listed in `outline`.
    """

    def __init__(
        self,
        label: str,
        *,
        resumes: bool = False,
        journal: Journal | None = None,
        draft: str | None = None,
        is_outline: bool = False,
    ) -> None:
        super().__init__()
        self.journal, self.is_outline, self._label, self._draft = journal, is_outline, label, draft
        self.cluster = cluster_in_force()
        self.planner, self.account = Planner(self.cluster, resumes), budget.Account()
        self.outline: list[Outlined] = []
        self.has_used_draft = False
        self.unfinished: set[Loan] = set()
        self._replacements: dict[Reader, int] = {}
        self._unchecked: set[Reader] = set()

    def __enter__(self) -> Runner:
        if self.journal:
            self.enter_context(overriding({"memory": self.journal.budget_bytes}))
        self.enter_context(self.account)
        self.push(self._end)
        return self

    def _end(self, kind: object, *error: object) -> None:
        for loan in self.unfinished:
            loan.remove_files()
        self.unfinished.clear()
        if kind is None:
            self.watch(list(self._unchecked))

    def watch(self, readers: Iterable[Reader]) -> None:
        """Raises if a reader's store has been replaced since the job first looked at it."""
        for reader in readers:
            self._unchecked.add(reader)
            count = reader.replacements()
            if self._replacements.setdefault(reader, count) != count:
                raise OSError(f"{reader.name} was changed while it was being read; try again")

    def prepare(self, nodes: Sequence[Node]) -> None:
        """Makes sure of the cluster, unless the job is so small that it will run here."""
        if not self.cluster or self.is_outline:
            return
        if any(node.reader or node.nbytes > tuning.smallest_task_bytes for node in walk(nodes)):
            with Progress(self._label, 0) as progress:
                self.cluster.prepare(nodes, self._draft, lambda: progress.update(0))

    def new_folder(self) -> ScratchFolder:
        """A scratch folder that every process of the job can use."""
        folder = ScratchFolder()
        if not self.cluster or self.cluster.sees(folder.path):
            return folder
        folder.remove()
        if not self._draft:
            raise OSError(
                f"the job needs scratch space, and the cluster's workers cannot see "
                f"{setting('scratch')}; name a shared folder with {spelled('scratch')}"
            )
        self.has_used_draft = True
        return ScratchFolder(self._draft)

    def run(self, wanted: Sequence[tuple[Pass, Loan]], is_read_again: bool) -> list[Any]:
        """Runs passes of one shape, together if they can be, and gives their results."""
        members = [(sink_for(each, loan), loan) for each, loan in wanted]
        pending = members
        while pending:
            together = _compatible(pending)
            try:
                self._run_together(together, is_read_again or len(together) < len(members))
            except _TooLarge:
                together = pending[:1]
                self._run_together(together, True)
            pending = [member for member in pending if member not in together]
        return [sink.result() for sink, _ in members]

    def _run_together(self, members: Sequence[tuple[Sink, Loan]], is_read_again: bool) -> None:
        sinks, loans = [sink for sink, _ in members], [loan for _, loan in members]
        roots = [node for sink in sinks for node in sink.inputs]
        if not roots[0].size:
            return
        constraints = _combined(sinks, is_read_again)
        name = name_of([loan.name for loan in loans], roots[0].shape) if self.journal else None
        with contextlib.ExitStack() as spills:
            planning = plan_with_spills(self.planner, roots, constraints)
            stored = None
            while True:
                self.planner.held_bytes = self.account.held_bytes
                try:
                    spill: Any = planning.send(stored)
                except StopIteration as stop:
                    plan: Plan = stop.value
                    break
                except MemoryError:
                    if len(sinks) > 1 and (constraints.unit or constraints.tiles):
                        raise _TooLarge from None
                    raise
                loan = Loan(self, "spill")
                spills.callback(loan.remove_files)
                loan.name = name and name_of(name, spill.identity, edges_of(spill.blocks))
                sink = sink_for(spill, loan)
                self._execute(
                    self.planner.plan(sink.inputs, sink.constraints), [sink], [loan], loan.name
                )
                stored = sink.result()
            is_journalled = all(loan.name for loan in loans)
            self._execute(plan, sinks, loans, name if is_journalled else None, constraints)

    def _execute(
        self,
        plan: Plan,
        sinks: Sequence[Sink],
        loans: Sequence[Loan],
        name: str | None,
        constraints: Constraints | None = None,
    ) -> None:
        """`name` is the pass's in the journal. `constraints` allow planning it as it was before."""
        journal = self.journal if name and not any(n.dtype.hasobject for n in plan.roots) else None
        full_name = None
        if journal and name:
            if constraints and (grids := journal.grids(name)):
                with contextlib.suppress(MemoryError):
                    plan = self.planner.plan(
                        plan.roots, replace(constraints, grid=grids[0], tasks=grids[1])
                    )
            forms = [sink.form for sink in sinks], block_bytes(plan.budget_bytes)
            full_name = name_of(name, forms, edges_of(plan.grid), edges_of(plan.tasks))
        _warn_of_halos(plan)
        for number, (sink, loan) in enumerate(zip(sinks, loans)):
            sink.begin(plan, full_name and f"{full_name}-{number}")
            loan.workers = setting("workers") if plan.is_on_cluster else plan.workers
            loan.name = loan.name and name_of(loan.name, edges_of(plan.grid))
        purpose = ", ".join(dict.fromkeys(loan.purpose for loan in loans if loan.purpose))
        if self.is_outline:
            depends = any(loan.is_data_dependent for loan in loans)
            held_bytes = self.account.held_bytes
            self.outline.append(Outlined(purpose, plan, held_bytes, constraints is None, depends))
            return
        log = sinks[0].log or TaskLog()
        if journal and name and full_name:
            log = journal.replay(name, full_name, plan, sinks)
        self.watch(plan.total.readers)
        label = f"{self._label} ({purpose})" if purpose else self._label
        execute(plan, sinks, label, log, self.cluster)
        self.watch(plan.total.readers)
        self._unchecked = self._replacements.keys() - plan.total.cells.keys()


class _TooLarge(Exception):
    """Passes that would fit one by one do not fit together."""


class Loan:
    """What one generator has borrowed from its job. It is the generator's `Context`."""

    def __init__(
        self,
        runner: Runner,
        purpose: str = "",
        earlier: Result | None = None,
        is_data_dependent: bool = False,
    ) -> None:
        self._runner, self._earlier = runner, earlier
        self.purpose, self.is_data_dependent = purpose, is_data_dependent
        self.name: str | None = None
        """The name of its next pass in the journal."""
        self.budget_bytes, self.task_bytes = int(setting("memory")), runner.planner.budget_bytes
        self.is_outline, self.is_on_cluster = runner.is_outline, runner.cluster is not None
        self.workers, self.held_bytes = 1, 0
        self._folders: list[ScratchFolder] = []
        runner.unfinished.add(self)

    def take_earlier(self) -> Node | None:
        if not self._earlier:
            return None
        self._take(self._earlier.held_bytes)
        return self._earlier.node

    def free_bytes(self) -> int:
        """Each job may hold its share, and all jobs together twice that."""
        share = max(int(self.budget_bytes * tuning.held_share), _ALWAYS_HELD_BYTES)
        return max(min(share - self._runner.account.held_bytes, 2 * share - budget.held_bytes()), 0)

    def hold(self, size_bytes: int) -> bool:
        if fits := size_bytes <= max(self.free_bytes(), _ALWAYS_HELD_BYTES):
            self._take(size_bytes)
        return fits

    def release(self, size_bytes: int) -> None:
        self._take(-size_bytes)

    def _take(self, size_bytes: int) -> None:
        self.held_bytes += size_bytes
        self._runner.account.held_bytes += size_bytes

    def new_folder(self) -> ScratchFolder:
        self._folders.append(self._runner.new_folder())
        return self._folders[-1]

    def lasting_folder(self, name: str) -> str:
        assert self._runner.journal
        self._runner.has_used_draft = True
        os.makedirs(path := os.path.join(self._runner.journal.folder, name), exist_ok=True)
        return path

    def finish(self) -> bool:
        """Leaves its files to the arrays that use them, and says whether there are any."""
        self._runner.unfinished.discard(self)
        has_files, self._folders, self._earlier = bool(self._folders), [], None
        return has_files

    def remove_files(self) -> None:
        while self._folders:
            self._folders.pop().remove()


def _compatible(members: Sequence[tuple[Sink, Loan]]) -> list[tuple[Sink, Loan]]:
    """The first pass, and those that can use the same regions in the same order."""
    first = members[0][0].constraints
    inner_axes = next(
        (s.constraints.inner_axes for s, _ in members if s.constraints.inner_axes), ()
    )
    return [
        members[0],
        *(
            (sink, loan)
            for sink, loan in members[1:]
            if sink.constraints.inner_axes in ((), inner_axes)
            and first.grid is sink.constraints.grid is None
        ),
    ]


def _combined(sinks: Sequence[Sink], is_read_again: bool) -> Constraints:
    """The constraints of sinks that take each region in turn."""
    each = [sink.constraints for sink in sinks]
    units = [own.unit for own in each if own.unit]
    tiles = [own.tiles for own in each if own.tiles]
    resident = (
        r for sink in sinks for r in sink.constraints.resident or [False] * len(sink.inputs)
    )
    return replace(
        each[0],
        tiles=functools.reduce(_in_common, tiles) if tiles else None,
        unit=tuple(map(math.lcm, *units)) if units else None,
        bytes_per_value=max(own.bytes_per_value for own in each),
        fixed_bytes=max(own.fixed_bytes for own in each),
        grace_bytes=max(own.grace_bytes for own in each),
        region_bytes=max(own.region_bytes for own in each),
        states=tuple(state for own in each for state in own.states),
        inner_axes=max((own.inner_axes for own in each), key=len),
        device_per_value=max(own.device_per_value for own in each),
        keeps_chunks=is_read_again or any(own.keeps_chunks for own in each),
        no_cache_hint=all(own.no_cache_hint for own in each),
        placed=tuple(sink.has_places for sink in sinks for _ in sink.inputs),
        resident=tuple(resident) if any(own.resident for own in each) else (),
        returned_per_value=sum(own.returned_per_value for own in each),
    )


def _in_common(one: NaturalGrid, other: NaturalGrid) -> NaturalGrid:
    return tuple(mine.common(theirs) if mine else theirs for mine, theirs in zip(one, other))


def _warn_of_halos(plan: Plan) -> None:
    if plan.halo_growth > _ALARMING_HALO_GROWTH and plan.work > _NOTICEABLE_WORK:
        warn(
            f"the memory budget of {format_bytes(int(setting('memory')))} leaves regions that are "
            f"mostly halo, which takes {plan.halo_growth:,.0f} times the work; raise it with "
            f"{spelled('memory')}"
        )
