"""A job's plan as text."""

from __future__ import annotations

from slabwise.engine.plan.planner import Plan
from slabwise.engine.plan.spills import Stages
from slabwise.engine.run.jobs import Job
from slabwise.geometry.grids import cell_count, largest_shape
from slabwise.geometry.text import counted, format_bytes, printable
from slabwise.graph.node import Node, walk
from slabwise.graph.sources import Source
from slabwise.kernels.devices.choosing import device_in_force
from slabwise.runtime.options import setting

_STEPS_SHOWN = 12


def explain(node: Node, job: Job, layout: str, is_save: bool) -> str:
    rows = [("result", f"{node.dtype} {node.shape}, {format_bytes(node.nbytes)}")]
    rows += [("steps" if not i else "", step) for i, step in enumerate(_steps(node))]
    if device := device_in_force():
        rows.append(("device", f"{device.name} is {device.model}"))
    peak_bytes = 0.0
    for work in job.passes:
        if len(job.passes) > 1:
            rows.append(("pass", work.purpose or "the result"))
        rows += _stage_rows(work.stages)
        for plan in (*(spill.plan for spill in work.stages.spills), work.stages.final):
            peak_bytes = max(peak_bytes, work.held_bytes + _peak_bytes(plan))
    peak = format_bytes(peak_bytes)
    memory = f"about {peak} at the peak, of a budget of {format_bytes(setting('memory'))}"
    rows.append(("memory", memory if is_save else f"{memory}, beside the result"))
    rows.append(("writes" if is_save else "if saved", layout))
    return "\n".join(f"{name:<9}{printable(text)}" for name, text in rows)


def _stage_rows(stages: Stages) -> list[tuple[str, str]]:
    rows = []
    for spill in stages.spills:
        size = format_bytes(spill.plan.roots[0].nbytes)
        rows.append(
            ("spill", f"up to {size} through {setting('scratch')}, because the layouts clash")
        )
        rows += _pass_rows(spill.plan)
    if stages.spills:
        rows.append(("then", "from the spill"))
    return rows + _pass_rows(stages.final)


def _steps(node: Node) -> list[str]:
    steps, device = [], device_in_force()
    for step in walk([node]):
        text = step.describe()
        if isinstance(step, Source):
            text += f", in chunks of {step.reader.chunks}"
        elif device:
            text += f", on {device.name if step.runs_on(device) else 'the CPU'}"
        steps.append(text)
    if len(steps) > _STEPS_SHOWN:
        half = _STEPS_SHOWN // 2
        steps[half:-half] = [f"... {len(steps) - _STEPS_SHOWN:,} more ..."]
    return steps


def _pass_rows(plan: Plan) -> list[tuple[str, str]]:
    reads, place = plan.forecast.reads, counted(plan.workers, "worker")
    if plan.cluster:
        place = f"a cluster of {counted(plan.cluster.threads, 'thread')}"
    return [
        (
            "reads",
            f"{counted(round(reads.chunks), 'chunk')}, {format_bytes(reads.bytes)} decoded, "
            f"read amplification {plan.amplification:.2f}",
        ),
        ("regions", f"{cell_count(plan.grid):,} of up to {largest_shape(plan.grid)}, on {place}"),
    ]


def _peak_bytes(plan: Plan) -> float:
    return plan.working_bytes + min(plan.cache_bytes, plan.total.distinct.cached_bytes)
