"""What napari calls when a file is dropped on it. `napari.yaml` declares it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from slabwise.viewer.inputs import sort_out


def get_reader(path: str | list[str]) -> Callable[[str | list[str]], list[Any]]:
    return _read


def _read(path: str | list[str]) -> list[Any]:
    """Several files are one stack."""
    import napari

    from slabwise.viewer.layers import follow_display, make_layers

    source = path[0] if isinstance(path, list) and len(path) == 1 else path
    _, layers = make_layers(sort_out([(None, source)]))
    viewer = napari.current_viewer()
    for layer, is_visible in layers:
        if viewer is None:
            layer.visible = is_visible
            continue
        follow_display(viewer, layer)
        if is_visible:
            _show_once_added(viewer, layer)
    return [layer for layer, _ in layers]


def _show_once_added(viewer: Any, layer: Any) -> None:
    """By then the sliders stand where they will stay, and no other plane is read."""

    def show(event: Any) -> None:
        if event.value is layer:
            viewer.layers.events.inserted.disconnect(show)
            layer.visible = True

    viewer.layers.events.inserted.connect(show, position="last")
