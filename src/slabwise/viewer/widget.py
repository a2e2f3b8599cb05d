"""The dock widget: window or threshold a layer, see the result at once, and save all of it."""

from __future__ import annotations

import contextlib
import functools
import os
import threading
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import napari
import numpy as np
from qtpy import QtWidgets
from qtpy.QtCore import Qt, QTimer, Signal
from superqt import QLabeledDoubleRangeSlider, QLabeledDoubleSlider

from slabwise.array.core import Array
from slabwise.array.elementwise import apply_ufunc
from slabwise.array.expression import Expression
from slabwise.array.wrapping import to_expression
from slabwise.graph.reader import ChannelDisplay
from slabwise.image.window import window
from slabwise.runtime.progress import observed
from slabwise.runtime.threads import Cancelled
from slabwise.viewer.histogram import Histogram
from slabwise.viewer.layers import making as layers
from slabwise.viewer.layers.placement import placed_as
from slabwise.viewer.layers.planes import Planes
from slabwise.viewer.napari_patches import unwrapped
from slabwise.viewer.scene import Picture

_SETTLE_MS = 30
_STEPS = 1000
_WIDTH = 260


class WindowWidget(QtWidgets.QWidget):  # type: ignore[misc]
    """Previews and saves a window or a threshold of the image layer that was selected last."""

    _progressed = Signal(str, float)
    _finished = Signal(str)

    def __init__(self, napari_viewer: Any) -> None:
        super().__init__()
        self._viewer = unwrapped(napari_viewer)
        self._layer: Any = None
        self._picture: Picture | None = None
        self.preview: Any = None
        self._change: Callable[[Expression], Expression] | None = None
        self._stop: threading.Event | None = None
        self._build()
        self._viewer.layers.selection.events.active.connect(self._follow_selection)
        self._viewer.dims.events.point.connect(self._recount_soon)
        images = [layer for layer in self._viewer.layers if isinstance(layer, napari.layers.Image)]
        active = self._viewer.layers.selection.active
        if images:
            self._work_on(active if active in images else images[0])

    def _build(self) -> None:
        self.title, self.status = QtWidgets.QLabel("Select an image layer"), QtWidgets.QLabel()
        for label in (self.title, self.status):
            label.setTextFormat(Qt.TextFormat.PlainText)
            label.setWordWrap(True)
        self.histogram = Histogram()
        self.setMinimumWidth(_WIDTH)
        self.window_slider = QLabeledDoubleRangeSlider(Qt.Orientation.Horizontal)
        self.threshold_slider = QLabeledDoubleSlider(Qt.Orientation.Horizontal)
        self.button, self.progress = QtWidgets.QPushButton("Save…"), QtWidgets.QProgressBar()
        self.progress.setRange(0, _STEPS)
        self.button.setEnabled(False)
        column = QtWidgets.QVBoxLayout(self)
        for part in (
            *(self.title, self.histogram, QtWidgets.QLabel("Window"), self.window_slider),
            *(QtWidgets.QLabel("Threshold"), self.threshold_slider),
            *(self.button, self.progress, self.status),
        ):
            column.addWidget(part)
        column.addStretch()
        self._redraw, self._recount = QTimer(self), QTimer(self)
        for timer, work in (self._redraw, self._show_preview), (self._recount, self._count):
            timer.setSingleShot(True)
            timer.timeout.connect(work)
        self.window_slider.valueChanged.connect(self._window_moved)
        self.threshold_slider.valueChanged.connect(self._threshold_moved)
        self.button.clicked.connect(self._clicked)
        self._progressed.connect(self._show_progress)
        self._finished.connect(self._show_end)

    def _follow_selection(self, event: Any) -> None:
        layer = event.value
        if isinstance(layer, napari.layers.Image) and layer not in (self._layer, self.preview):
            self._work_on(layer)

    def _work_on(self, layer: Any) -> None:
        if self._layer is not None:
            self._layer.events.data.disconnect(self._start_again)
        layer.events.data.connect(self._start_again)
        self._layer, self._picture = layer, None if layer.rgb else _picture_of(layer)
        self.preview = self._change = None
        self.title.setText(f"{layer.name}: split its colours first" if layer.rgb else layer.name)
        self.button.setEnabled(self._stop is not None)
        if self._picture is None:
            return
        (low, high), span = layer.contrast_limits, layer.contrast_limits_range
        is_whole = self._picture.array.dtype.kind != "f"
        decimals = 0 if is_whole else max(3 - int(np.log10(span[1] - span[0])), 0)
        for slider, value in (self.window_slider, (low, high)), (self.threshold_slider, low):
            slider.blockSignals(True)
            slider.setDecimals(decimals)
            slider.setRange(*span)
            slider.setValue(value)
            slider.blockSignals(False)
        self._decimals = decimals
        self._count()

    def _start_again(self, event: object) -> None:
        self._work_on(self._layer)

    def _recount_soon(self, event: object) -> None:
        self._recount.start(10 * _SETTLE_MS)

    def _count(self) -> None:
        if self._picture and self._layer in self._viewer.layers:
            point = self._layer.world_to_data(self._viewer.dims.point)
            sample = self._picture.middle_of_plane(point)
            finite, slider = sample[np.isfinite(sample)].astype(float), self.threshold_slider
            # The sliders reach all that has been seen.
            span = (
                float(finite.min(initial=slider.minimum())),
                float(finite.max(initial=slider.maximum())),
            )
            for slider in (self.window_slider, self.threshold_slider):
                slider.blockSignals(True)
                slider.setRange(*span)
                slider.blockSignals(False)
            self.histogram.set_sample(sample, span)

    def _window_moved(self, limits: tuple[float, float]) -> None:
        low, high = (round(limit, self._decimals or None) for limit in limits)
        self._propose(lambda a: to_expression(window(a, low, high)), f"sw.window(a, {low}, {high})")
        self.histogram.set_marks((low, high))

    def _threshold_moved(self, value: float) -> None:
        value = round(value, self._decimals or None)
        self._propose(lambda a: apply_ufunc(np.greater, [a, value]), f"a > {value}")
        self.histogram.set_marks((value,))

    def _propose(self, change: Callable[[Expression], Expression], code: str) -> None:
        if self._picture:
            self._change = change
            self.status.setText(code)
            self.button.setEnabled(True)
            if not self._redraw.isActive():
                self._redraw.start(_SETTLE_MS)

    def _show_preview(self) -> None:
        if not (self._picture and self._change):
            return
        is_new = self.preview not in self._viewer.layers
        if is_new:
            picture = replace(
                self._picture,
                name=f"{self._picture.name} preview",
                display=ChannelDisplay("FFFFFF", (0, 1)),
            )
            self.preview = layers.layer_of(picture)
            for name in ("scale", "translate", "rotate", "shear", "affine", "units", "axis_labels"):
                setattr(self.preview, name, getattr(self._layer, name))
            self.preview.corner_pixels = self._layer.corner_pixels
            if self.preview.multiscale and self._layer.multiscale:
                self.preview.data_level = min(self._layer.data_level, len(self.preview.data) - 1)
            self._viewer.add_layer(self.preview)
        is_mask = self._change(self._picture.array).dtype == bool
        self.preview.colormap = "red" if is_mask else "gray"
        self.preview.blending = "additive" if is_mask else "translucent_no_depth"
        layers.show_changed(self.preview, self._picture, self._change)
        self.preview.contrast_limits_range = (0, 255)
        self.preview.contrast_limits = (0, 1 if is_mask else 255)
        self.preview.visible = True

    def _clicked(self) -> None:
        if self._stop:
            self._stop.set()
            return
        dialogs = QtWidgets.QFileDialog
        unasked = dialogs.Option.DontConfirmOverwrite
        path, _ = dialogs.getSaveFileName(self, "Save as", "result.ome.zarr", options=unasked)
        if exists := os.path.exists(path):
            answer = QtWidgets.QMessageBox.question(self, "Replace?", "It exists. Replace it?")
            path = path if answer == QtWidgets.QMessageBox.StandardButton.Yes else ""
        if path:
            self.save(path, overwrite=exists)

    def save(self, path: str, overwrite: bool = False) -> None:
        """Starts to save what the preview shows, at full resolution, on another thread."""
        assert self._picture
        assert self._change
        result, self._stop = Array(self._change(self._picture.source)), threading.Event()
        if result.dtype == bool and not path.rstrip("/").endswith((".zarr", ".npy")):
            result = result.astype(np.uint8)
        self.button.setText("Stop")
        self.progress.setValue(0)
        # Not a daemon, so that closing the window does not cut the save short.
        work = functools.partial(self._save, result, path, overwrite, self._stop)
        threading.Thread(target=work, name="slabwise").start()

    def _save(self, result: Array, path: str, overwrite: bool, stop: threading.Event) -> None:
        def observe(label: str, fraction: float) -> None:
            if stop.is_set():
                raise Cancelled
            self._emit("_progressed", label, fraction)

        try:
            with observed(observe):
                result.save(path, overwrite=overwrite)
            self._emit("_progressed", "", 1.0)
            self._emit("_finished", f"Saved {path}")
        except Cancelled:
            self._emit("_finished", "Stopped; nothing was saved")
        except Exception as error:
            self._emit("_finished", f"Not saved: {error}")

    def _emit(self, signal: str, *values: object) -> None:
        """A save goes on when the widget is gone."""
        with contextlib.suppress(RuntimeError):
            getattr(self, signal).emit(*values)

    def _show_progress(self, label: str, fraction: float) -> None:
        self.progress.setValue(int(fraction * _STEPS))
        self.status.setText(label)

    def _show_end(self, message: str) -> None:
        self._stop = None
        self.button.setText("Save…")
        self.button.setEnabled(self._change is not None)
        self.status.setText(message)


def _picture_of(layer: Any) -> Picture:
    """The picture that an image layer shows, also if slabwise did not make the layer."""
    data = layer.data[0] if layer.multiscale else layer.data
    if isinstance(data, Planes) and layers.KEY in layer.metadata:
        picture: Picture = layer.metadata[layers.KEY]
        return picture
    array = placed_as(to_expression(data), layer.as_layer_data_tuple()[1])
    return Picture(layer.name, array, array, ChannelDisplay(), is_labels=False)
