"""A job's plan as text."""

from __future__ import annotations

import math
from collections.abc import Mapping

from slabwise.engine.plan.footprint import Reads, footprint
from slabwise.engine.plan.plan import Plan
from slabwise.engine.run.activities import Goal
from slabwise.engine.run.cluster import Cluster
from slabwise.engine.run.jobs import Job
from slabwise.engine.run.runner import Outlined, Runner
from slabwise.geometry.grids import cell_count, cell_region, largest_shape, sample_cells
from slabwise.geometry.indices import union
from slabwise.geometry.messages.text import counted, format_bytes, printable
from slabwise.geometry.regions import Region
from slabwise.graph.device_chains import placed_on
from slabwise.graph.node import Node, walk
from slabwise.graph.reader import Reader
from slabwise.graph.schedule import Schedule
from slabwise.graph.steps import Step
from slabwise.kernels.devices.choosing import device_in_force
from slabwise.runtime.options import setting

_STEPS_SHOWN = 12
_REGIONS_COUNTED = 1000
_REGIONS_SCHEDULED = 64


def explain(goal: Goal, layout: str, is_save: bool, resumes: bool = False) -> str:
    """Plans the job as running it would, and reads nothing."""
    (node,), runner = goal.inputs, Runner("", resumes=resumes, is_outline=True)
    Job(runner).run([goal])
    rows = [("result", f"{node.dtype} {node.shape}, {format_bytes(node.nbytes)}")]
    rows += [("steps" if not i else "", step) for i, step in enumerate(steps_of(node))]
    if device := device_in_force():
        rows.append(("device", f"{device.name} is {device.model}"))
    has_barriers = sum(not each.is_spill for each in runner.outline) > 1
    cached: dict[Reader, Region] = {}
    for each, before in zip(runner.outline, [None, *runner.outline]):
        plan = each.plan
        if each.is_spill:
            size = format_bytes(plan.roots[0].nbytes)
            text = f"up to {size} through {setting('scratch')}, because the layouts clash"
            rows.append(("spill", text))
        elif has_barriers:
            more = "; more may follow, depending on the values" if each.is_data_dependent else ""
            rows.append(("pass", f"{each.purpose or 'the result'}{more}"))
        elif before:
            rows.append(("then", "from the spill"))
        rows += _pass_rows(plan, _cached_chunks(plan, cached), runner.cluster)
        if plan.total.cells:
            cached = plan.total.cells if plan.keeps_all_chunks and not plan.is_on_cluster else {}
    peak = format_bytes(max(map(_peak_bytes, runner.outline), default=0))
    memory = f"about {peak} at the peak, of a budget of {format_bytes(setting('memory'))}"
    rows.append(("memory", memory if is_save else f"{memory}, beside the result"))
    rows.append(("writes" if is_save else "if saved", layout))
    return "\n".join(f"{name:<9}{printable(text)}" for name, text in rows)


def _cached_chunks(plan: Plan, cached: Mapping[Reader, Region]) -> Reads:
    """The chunks that the pass before has left in the cache for this one."""
    found = Reads()
    for reader, cells in plan.total.cells.items() if plan.keeps_all_chunks else ():
        if reader in cached and not reader.reads_parts:
            both = zip(cells, cached[reader])
            chunks = math.prod(len(a) + len(b) - len(union([a, b])) for a, b in both)
            found += Reads(chunks, chunks * reader.chunk_bytes, chunks if reader.is_counted else 0)
    return found


def steps_of(node: Node) -> list[str]:
    """The expression in words, from its sources on."""
    steps, device = [], device_in_force()
    nodes = walk([node])
    placed = placed_on(device, nodes) if device else ()
    for step in nodes:
        text = step.describe()
        if step.reader:
            text += f", in chunks of {step.reader.chunks}"
        elif device:
            is_there = step in placed or (not step.joins_chains and step.runs_on(device))
            text += f", on {device.name if is_there else 'the CPU'}"
        steps.append(text)
    if len(steps) > _STEPS_SHOWN:
        half = _STEPS_SHOWN // 2
        steps[half:-half] = [f"... {len(steps) - _STEPS_SHOWN:,} more ..."]
    return steps


def _as_counted(plan: Plan) -> Reads:
    """The reads as `counters` counts them: each part of a chunk, and all that a stream passes."""
    reads, total, readers = plan.forecast.reads, plan.total, plan.total.readers
    if readers and all(reader.reads_parts and reader.is_counted for reader in readers):
        grid = plan.parts or plan.grid
        cells = sample_cells(grid, _REGIONS_COUNTED)
        parts = sum(footprint(plan.roots, cell_region(grid, c)).summed.counted for c in cells)
        count = parts * cell_count(grid) / len(cells)
    elif len(readers) == 1 and total.stream_bytes:
        passed = (total.stream_start + total.stream_bytes) // next(iter(readers)).chunk_bytes
        count = max(reads.counted, passed)
    else:
        return reads
    return Reads(count, reads.bytes, count)


def _pass_rows(plan: Plan, cached: Reads, cluster: Cluster | None) -> list[tuple[str, str]]:
    reads = _as_counted(plan) + cached * -1
    text = f"{counted(max(round(reads.counted), 0), 'chunk')}, "
    if blocks := max(round(reads.chunks - reads.counted), 0):
        text = f"{text[:-2]} and {counted(blocks, 'block')} of scratch space, "
    text += f"{format_bytes(max(reads.bytes, 0))} decoded, "
    text += f"read amplification {plan.amplification:.2f}"
    if cached.chunks:
        text += f"; {cached.chunks:,.0f} more are in the cache"
    regions = f"{cell_count(plan.grid):,} of up to {largest_shape(plan.grid)}"
    if plan.tasks:
        regions += f" in {counted(cell_count(plan.tasks), 'task')}"
    place = counted(plan.workers, "worker")
    if cluster and plan.is_on_cluster:
        place = f"a cluster of {counted(cluster.threads, 'thread')}"
    return [("reads", text), *_bus_rows(plan), ("regions", f"{regions}, on {place}")]


def _bus_rows(plan: Plan) -> list[tuple[str, str]]:
    """What crosses to the device and back, as the counters will count it, but for small tables."""
    if not (plan.device and plan.roots[0].size):
        return []
    grid, run = plan.parts or plan.grid, plan.start()
    cells, sent, returned = sample_cells(grid, _REGIONS_SCHEDULED), 0, 0
    for cell in cells:
        schedule = Schedule(plan.roots, cell_region(grid, cell))
        staying = [] if plan.parts else schedule.resident_steps(plan.resident)
        for chain in schedule.chains(run):
            sent += sum(map(_sent_bytes, chain.uploads))
            returned += sum(
                s.node.result_bytes(s.region) for s in chain.results if s not in staying
            )
    to, back = (format_bytes(size * cell_count(grid) / len(cells)) for size in (sent, returned))
    runs = ", beside the objects' runs" if plan.resident else ""
    return [("moves", f"{to} to the device and {back} from it{runs}")]


def _sent_bytes(step: Step) -> int:
    """What is broadcast crosses only once."""
    source = step.inputs[0] if step.node.returns_view and step.inputs else step
    return step.node.result_bytes(source.region)


def _peak_bytes(outlined: Outlined) -> float:
    plan = outlined.plan
    cache_bytes = min(plan.cache_bytes, plan.total.distinct.cached_bytes)
    return outlined.held_bytes + plan.workers * plan.worker_bytes + cache_bytes
