"""An array's summary, as text and as HTML. Neither reads any data."""

from __future__ import annotations

import html

from slabwise.array.expression import Expression
from slabwise.geometry.messages.text import format_bytes, printable
from slabwise.geometry.regions import Shape
from slabwise.graph.nodes.sources import Source, readers_of

_NAMES_SHOWN = 8


def _some(names: list[str], shown: int = _NAMES_SHOWN) -> str:
    more = f" and {len(names) - shown:,} more" if len(names) > shown else ""
    return ", ".join(names[:shown]) + more


def summary(array: Expression, chunks: Shape) -> list[tuple[str, str]]:
    """Labelled lines, with what is unknown or usual left out."""
    meta, readers = array.meta, readers_of([array.node])
    is_stored = isinstance(array.node, Source)
    is_calibrated = any(axis.is_calibrated for axis in meta.axes)
    shards = readers[0].shards if is_stored else None
    spacing = [f"{axis.spacing:.6g} {axis.unit or ''}".strip() for axis in meta.axes]
    usual = tuple(i for i, name in enumerate(meta.usual_names) if name not in ("t", "c"))
    rows = {
        "axes": meta.names and ", ".join(name or "?" for name in meta.names),
        "spatial": meta.spatial_axes != usual
        and (", ".join(meta.axes[i].name or str(i) for i in meta.spatial_axes) or "none"),
        "spacing": is_calibrated and ", ".join(spacing),
        "origin": any(a.origin for a in meta.axes)
        and ", ".join(f"{a.origin:.6g}" for a in meta.axes),
        "affine": meta.affine is not None and str(meta.affine[:3].round(4).tolist()),
        "kind": meta.kind != "image" and meta.kind,
        "channels": _some(list(meta.channel_names or ())),
        "attrs": _some(list(map(str, meta.attrs))),
        "chunks": readers and f"{chunks}{f' in shards of {shards}' if shards else ''}",
        "stored in" if is_stored else "lazy, from": _some([r.name for r in readers], 2) or "memory",
    }
    return [(label, printable(str(text))) for label, text in rows.items() if text]


def _headline(array: Expression) -> str:
    size = format_bytes(array.node.size * array.dtype.itemsize)
    return printable(f"slabwise.Array {array.shape} {array.dtype}, {size}")


def as_text(array: Expression, chunks: Shape) -> str:
    lines = [f"  {label:<11}{text}" for label, text in summary(array, chunks)]
    return "\n".join([_headline(array), *lines])


def as_html(array: Expression, chunks: Shape) -> str:
    left = 'style="text-align: left"'
    rows = "".join(
        f"<tr><th {left}>{label}</th><td {left}>{html.escape(text)}</td></tr>"
        for label, text in summary(array, chunks)
    )
    head = f'<tr><th colspan="2" {left}>{html.escape(_headline(array))}</th></tr>'
    return f"<table><thead>{head}</thead><tbody>{rows}</tbody></table>"
