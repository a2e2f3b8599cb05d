"""A small chart of a sample's values, with marks where the sliders stand."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from qtpy.QtCore import QRectF
from qtpy.QtGui import QColor, QPainter
from qtpy.QtWidgets import QWidget

from slabwise.graph.node import Values

_BINS = 128
_HEIGHT = 90


class Histogram(QWidget):  # type: ignore[misc]
    """The Qt widget that draws the histogram above the window and threshold sliders."""

    def __init__(self) -> None:
        super().__init__()
        self.counts, self._range = np.zeros(_BINS, int), (0.0, 1.0)
        self._marks: Sequence[float] = ()
        self.setFixedHeight(_HEIGHT)
        self.setToolTip("Of the plane on the screen, on a logarithmic scale")

    def set_sample(self, sample: Values, span: tuple[float, float]) -> None:
        finite = sample[np.isfinite(sample)].astype(float)
        self.counts, self._range = np.histogram(finite.clip(*span), _BINS, span)[0], span
        self.update()

    def set_marks(self, marks: Sequence[float]) -> None:
        self._marks = marks
        self.update()

    def paintEvent(self, event: object) -> None:
        painter, width, (low, high) = QPainter(self), self.width(), self._range
        heights = _HEIGHT * np.log1p(self.counts) / np.log1p(max(self.counts.max(), 1))
        for number, height in enumerate(heights.tolist()):
            bar = QRectF(number * width / _BINS, _HEIGHT - height, width / _BINS, height)
            painter.fillRect(bar, QColor("gray"))
        for mark in self._marks:
            place = (mark - low) / (high - low) * (width - 2)
            painter.fillRect(QRectF(place, 0, 2, _HEIGHT), QColor("orange"))
        painter.end()
