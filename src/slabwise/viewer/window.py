"""The public `view`."""

from __future__ import annotations

import ctypes
import functools
import os
import sys
from typing import Any

from slabwise.geometry.messages.remedies import spelled
from slabwise.viewer.alignment import Frame
from slabwise.viewer.inputs import Inputs, setting_among, sort_out
from slabwise.viewer.scene import first_point


def view(*arrays: Any, block: bool | None = None, **named_arrays: Any) -> Any:
    """Opens napari on arrays, paths and tables of points, and returns its viewer.

    Only what is on the screen is computed, and a few neighbouring planes. Layers are aligned by
    axis name, channels are split, and a keyword names its layer; integers named `labels` are
    shown as labels, which can be painted on. In a script this waits until the window is closed;
    in a notebook or at a prompt it does not. `block` decides otherwise.
    """
    if not arrays and not named_arrays:
        raise TypeError("view needs an array, a path or a table of points")
    if name := setting_among(named_arrays):
        raise TypeError(
            f"a keyword of view names a layer, so {name}= sets nothing; set axes and spacing "
            "in sw.open, and the rest on the layers of the viewer that view returns"
        )
    napari = _napari()
    inputs = sort_out([*((None, array) for array in arrays), *named_arrays.items()])
    viewer = _opened(napari, inputs)
    if should_wait(block):
        napari.run(force=True)
    return viewer


def _opened(napari: Any, inputs: Inputs) -> Any:
    from qtpy.QtWidgets import QApplication

    from slabwise.viewer.layers.making import follow_display, make_layers

    frame, layers = make_layers(inputs)
    viewer = napari.Viewer(title="slabwise")
    for layer, _ in layers:
        viewer.add_layer(layer)
    arrange(viewer, frame)
    # Drawing once tells each layer which level, and which part of it, is on the screen.
    QApplication.processEvents()
    viewer.reset_view()
    viewer.screenshot(flash=False)
    for layer, is_visible in layers:
        layer.visible = is_visible
    for layer, _ in layers:
        follow_display(viewer, layer)
    if inputs.live:
        from slabwise.viewer.live import LiveLayers

        LiveLayers(viewer, inputs)
    return viewer


def arrange(viewer: Any, frame: Frame) -> None:
    """Sets the sliders, the camera and the scale bar for a first look."""
    from slabwise.viewer.napari_patches import choose_thread

    axes = [frame.axes[name] for name in frame.names]
    point = first_point(frame.names, tuple(frame.lengths[name] for name in frame.names))
    viewer.dims.axis_labels = frame.names
    viewer.dims.point = [axis.origin + axis.spacing * index for axis, index in zip(axes, point)]
    viewer.dims.last_used = max(len(axes) - 3, 0)
    viewer.dims.order = order = list(map(frame.names.index, frame.shown_order()))
    down, right = (frame.is_forwards(frame.names[axis]) for axis in order[-2:])
    viewer.scene.camera.orientation2d = "down" if down else "up", "right" if right else "left"
    viewer.canvas.overlays.scale_bar.visible = bool(axes[-1].unit)
    viewer.dims.events.connect(functools.partial(choose_thread, viewer), position="first")


def should_wait(block: bool | None) -> bool:
    """Unless the user says otherwise, a script waits, and a notebook or a prompt does not."""
    ipython = sys.modules.get("IPython")
    is_prompt = hasattr(sys, "ps1") or sys.flags.interactive or (ipython and ipython.get_ipython())
    return not is_prompt if block is None else block


def _napari() -> Any:
    instead = f"or draw a PNG with {spelled('snapshot')}"
    try:
        import napari
        import qtpy.QtWidgets  # noqa: F401
    except ImportError as error:
        raise ModuleNotFoundError(
            f"viewing needs napari and Qt ({error}), so run pip install 'slabwise[view]', "
            f"{instead}",
            name="napari",
        ) from None
    if not _has_display():
        raise OSError(f"there is no display, so use a desktop or ssh -X, {instead}")
    return napari


def _has_display() -> bool:
    """Qt would end the whole process on finding none."""
    if sys.platform in ("darwin", "win32") or os.environ.get("WAYLAND_DISPLAY"):
        return True
    if not os.environ.get("QT_QPA_PLATFORM", "xcb").startswith("xcb"):
        return True
    try:
        xcb = ctypes.CDLL("libxcb.so.1")
    except OSError:
        return False
    xcb.xcb_connect.restype = ctypes.c_void_p
    connection = ctypes.c_void_p(xcb.xcb_connect(None, None))
    is_broken = xcb.xcb_connection_has_error(connection)
    xcb.xcb_disconnect(connection)
    return not is_broken
