"""What napari calls to open a file or to save labels. `napari.yaml` declares it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from slabwise.array import opening
from slabwise.array.core import Array
from slabwise.formats.container import KeyNeeded
from slabwise.formats.paths import InFile, find
from slabwise.geometry.messages.warning import warn
from slabwise.viewer.alignment import Frame
from slabwise.viewer.inputs import Inputs, sort_out
from slabwise.viewer.window import arrange

MAX_SCENES = 16


def get_reader(path: str | list[str]) -> Callable[[str | list[str]], list[Any]]:
    return _read


def _read(path: str | list[str]) -> list[Any]:
    """Several files are one stack."""
    import napari

    from slabwise.viewer.layers.making import follow_display, make_layers

    source = path[0] if isinstance(path, list) and len(path) == 1 else path
    viewer = napari.current_viewer()
    beside = list(viewer.layers) if viewer else []
    frame, layers = make_layers(_inputs(source), beside)
    if any(_is_displaced(layer, frame) for layer in beside):
        warn("this image has axes that an open one lacks; to align them, open it first")

    def show(event: Any = None) -> None:
        """Once all are added the sliders can be set, and then no other plane is read."""
        if viewer and event.value is not layers[-1][0]:
            return
        if viewer:
            viewer.layers.events.inserted.disconnect(show)
        if viewer and not beside:
            arrange(viewer, frame)
        for layer, is_visible in layers:
            layer.visible = is_visible
            if viewer:
                follow_display(viewer, layer)

    if viewer:
        viewer.layers.events.inserted.connect(show, position="last")
    else:
        show()
    return [layer for layer, _ in layers]


def _inputs(source: str | list[str]) -> Inputs:
    """A drop has no place for a key, so each scene of a microscope's file gets its layers."""
    try:
        return sort_out([(None, source)])
    except KeyNeeded as error:
        found = find(source, None)
        if not (isinstance(found, InFile) and hasattr(found.kind.load(), "scenes")):
            raise
        keys = error.keys
    if len(keys) > MAX_SCENES:
        warn(f"showing {MAX_SCENES} of {len(keys):,} scenes; sw.open(path, key) gives any other")
    return sort_out((key, opening.open(source, key)) for key in keys[:MAX_SCENES])


def _is_displaced(layer: Any, frame: Frame) -> bool:
    """napari aligns layers by their last axes."""
    return "slabwise" in layer.metadata and list(layer.axis_labels) != frame.names[-layer.ndim :]


def write_labels(path: str, data: Any, state: dict[str, Any]) -> list[str]:
    """Saves a labels layer with its edits. As napari's writers do, it replaces an earlier file."""
    from slabwise.viewer.layers.labels import with_edits

    try:
        Array(with_edits(data, state)).with_meta(kind="labels").save(path, overwrite=True)
    except ValueError as error:
        # napari would hide the cause, and say that no plugin can write such a file.
        raise OSError(f"the labels were not saved: {error}") from error
    return [path]
