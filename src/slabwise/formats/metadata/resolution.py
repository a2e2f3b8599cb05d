"""Tells a pixel's size from the dots per inch that most programs write for screens and printers."""

from __future__ import annotations

import math

_MOST_PRINTED_DOTS = 2400
_USUAL_DOTS = (72, 75, 96, 100, 120, 144, 150, 192, 200, 240, 300, 360, 400, 600, 720, 1200, 2400)


def is_for_printing(micrometres: float, is_in_inches: bool) -> bool:
    """Whether a pixel of this size is only a setting, which says nothing of the scene.

    A file that counts in centimetres could mean 0.1 mm by 254 dots per inch, so there only the
    usual settings are taken for a printer's.

    >>> is_for_printing(10_000 / 28.35, False), is_for_printing(100, False)
    (True, False)
    """
    dots = 25_400 / micrometres
    is_whole = dots <= _MOST_PRINTED_DOTS and abs(dots - round(dots)) < 0.02
    is_usual = any(math.isclose(dots, usual, rel_tol=1e-3) for usual in _USUAL_DOTS)
    return is_usual or (is_whole and is_in_inches)
