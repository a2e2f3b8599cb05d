"""Where the regions of a pass go.

On plain threads a sink takes each region at once. If the pass runs in tasks, each task has a
collector, which may be on another machine. The sink then takes what that returns, exactly once.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

from slabwise.engine.plan.plan import Plan
from slabwise.geometry.regions import Region, bounds_of, box_of, crop, region_in
from slabwise.graph.barriers.passes import Constraints, Pass
from slabwise.graph.node import Node, Run, Values
from slabwise.runtime.buffers import item_bytes


class Collector(Protocol):
    """Takes the regions of one task, from several threads at once."""

    def add(self, region: Region, values: Sequence[Values], run: Run) -> None:
        """It gets one array for each input, and must not change them."""

    def finish(self) -> Any:
        """The task's result, once all of its regions are added."""

    def close(self) -> None:
        """Removes whatever is unfinished."""


Opener = Callable[[Region, Any], Collector]
"""Makes a task's collector, from the task and from the sink's `argument`. It must pickle."""


class TaskLog:
    """Knows which tasks an earlier run has finished. This one remembers nothing."""

    done = 0.0
    """The fraction of the pass that is finished."""

    def has(self, task: Region) -> bool:
        return False

    def add(self, task: Region, results: Sequence[Any]) -> None:
        """Learns of a task that has just been finished, with its result for each sink."""


class Sink:
    """Takes the values of a pass, region by region, and makes the pass's result of them.

    Its methods are called from several threads at once, for regions that do not overlap.
    """

    open: Opener
    has_places = False
    zeros: Values | None = None
    """The array of zeros that `place` gives parts of, if there is one."""
    log: TaskLog | None = None
    """The sink's own record of finished tasks, as a save that resumes has."""
    tasks: Sequence[Region] | None = None
    """The only tasks to run, if not all are wanted."""
    form: Any = None
    """What the form of its tasks' results depends on, beside the pass and the plan."""

    def __init__(self, inputs: Sequence[Node], constraints: Constraints) -> None:
        self.inputs, self.constraints = tuple(inputs), constraints

    def begin(self, plan: Plan, name: str | None) -> None:
        """`name` is the pass's in the journal, if it has one."""

    def place(self, region: Region) -> Values | None:
        """Where the region's values belong, if the sink `has_places`."""
        return None

    def add(self, region: Region, values: Sequence[Values], run: Run) -> None:
        raise NotImplementedError

    def argument(self, task: Region) -> Any:
        """What to send along with a task."""

    def take(self, task: Region, result: Any, run: Run) -> None:
        """Is given what a task's collector returned."""

    def can_take(self, result: Any) -> bool:
        """Whether a result from the journal is still of use."""
        return True

    def result(self) -> Any:
        """What the pass gives."""


Mapper = Callable[[Region, Sequence[Values], Run], Any]
Receiver = Callable[[Region, Any, Run], None]


class Mapped(Sink):
    """Calls `mapper` where a region's values are, and `receiver` here with what that returns."""

    def use(self, mapper: Mapper, receiver: Receiver) -> None:
        self._mapper, self._receiver = mapper, receiver
        self.open = functools.partial(Parts, mapper)

    def add(self, region: Region, values: Sequence[Values], run: Run) -> None:
        self._receiver(region, self._mapper(region, values, run), run)

    def take(self, task: Region, result: Any, run: Run) -> None:
        for bounds, part in result:
            self._receiver(region_in(bounds), part, run)


class Parts:
    """The collector that lists what a mapper returns for each region."""

    def __init__(self, mapper: Mapper, task: Region, argument: Any) -> None:
        self._mapper, self._parts = mapper, list[Any]()

    def add(self, region: Region, values: Sequence[Values], run: Run) -> None:
        self._parts.append((bounds_of(region), self._mapper(region, values, run)))

    def finish(self) -> list[Any]:
        return self._parts

    def close(self) -> None:
        self._parts = []


def unchanged(region: Region, values: Sequence[Values], run: Run) -> list[Values]:
    """The mapper of a sink that needs the values themselves."""
    return list(values)


class Streamed(Mapped):
    """Hands each region's values to `receive`, in this process."""

    def __init__(self, node: Node, constraints: Constraints, receive: Receiver) -> None:
        super().__init__([node], replace(constraints, returned_per_value=item_bytes(node.dtype)))
        self.use(unchanged, receive)


class IntoArray(Streamed):
    """Threads fill their regions straight into an array of zeros."""

    has_places = True

    def __init__(self, node: Node, constraints: Constraints, zeros: Values) -> None:
        super().__init__(node, constraints, functools.partial(copy_into, zeros))
        self._result = self.zeros = zeros

    def place(self, region: Region) -> Values:
        return crop(self._result, box_of(region))

    def add(self, region: Region, values: Sequence[Values], run: Run) -> None:
        """They are in their place already."""


def copy_into(result: Values, region: Region, values: Sequence[Values], run: Run) -> None:
    crop(result, box_of(region))[...] = values[0]


@dataclass
class Output(Pass):
    """The pass that makes what the user asked for, such as an array in memory or a saved one."""

    sink: Sink
