"""Compares each of a device's kernels with SciPy or NumPy, on small arrays."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from slabwise.geometry.interpolation.folding import folding
from slabwise.geometry.interpolation.splines import Border
from slabwise.kernels.cpu.objects.balls import Shapes
from slabwise.kernels.cpu.objects.envelopes import DISTANCES, MASK, SQUARES
from slabwise.kernels.devices import balls, blending, envelopes, footprints, runs, sampling
from slabwise.kernels.devices.device import Device
from slabwise.kernels.devices.formulas import Formula
from slabwise.kernels.devices.lines import Line, run_passes
from slabwise.kernels.devices.session import DeviceArray, Session

_FLOAT32_TOLERANCE = 1e-5
_SHAPE = 50, 90

Values = NDArray[Any]
Results = tuple[DeviceArray | Values | None, Values]
"""What the device gave, and what it should have."""


def faults_of(device: Device) -> Iterator[tuple[str, str | None]]:
    """The name of each kernel that the device can run, and what is wrong with it, if anything."""
    values = np.random.default_rng(0).random(_SHAPE).astype(device.real)
    for name, (check, tolerance, needs_float64) in _CHECKS.items():
        if needs_float64 and not device.has_float64:
            continue
        try:
            with device.session() as session:
                found, expected = check(device, session, values)
                found = session.download(found) if isinstance(found, DeviceArray) else found
        except (OSError, MemoryError) as failure:
            yield name, str(failure)
            continue
        if found is None or found.shape != expected.shape:
            yield name, "DIFFERS from the CPU"
            continue
        if check is _filter and not device.has_float64:
            tolerance = _FLOAT32_TOLERANCE
        error = np.abs(found.astype(float) - expected).max()
        cause = (
            "; its compiler fuses multiplications with additions" if check is _arithmetic else ""
        )
        yield name, None if error <= tolerance else f"DIFFERS from the CPU by {error:g}{cause}"


def _arithmetic(device: Device, session: Session, values: Values) -> Results:
    """A square less its own rounded value is 0, unless the two steps are fused into one."""
    program = session.program(
        "elementwise.c",
        INPUTS="GLOBAL const OUT *roots, GLOBAL const OUT *squares",
        BODY="const OUT result = roots[i] * roots[i] - squares[i];",
        OUT=f"f{8 * values.itemsize}",
    )
    roots, squares = session.upload(values), session.upload(values * values)
    out = session.empty(_SHAPE, values.dtype)
    session.launch(program, "evaluate", out.size, roots, squares, roots, out, out, out.size)
    return out, np.zeros(_SHAPE)


def _elementwise(device: Device, session: Session, values: Values) -> Results:
    formula = Formula(device, [values.dtype])
    scaled = formula.call(np.multiply, [formula.inputs[0], 300.1])
    whole = formula.cast(formula.call(np.add, [scaled, 0.3]), np.dtype(np.uint16))
    found = formula.run(session, [session.upload(values)], whole)
    return found, (values * 300.1 + 0.3).astype(np.uint16)


def _filter(device: Device, session: Session, values: Values) -> Results:
    """Its result is in the widest float, where a fused multiplication shows in the last bit."""
    weights, lines, expected = np.array([0.34, 0.23, 0.1]), [], values
    for axis, length in enumerate(_SHAPE):
        rows = Border(length, "reflect").fold(np.arange(-2, length + 2))
        lines.append(Line("FILTER", axis, rows, 5, values.dtype, weights))
        taps = [expected.take(rows[k : k + length], axis) for k in range(5)]
        expected = weights[0] * taps[2] + weights[2] * (taps[0] + taps[4])
        expected += weights[1] * (taps[1] + taps[3])
    return run_passes(session, lines, session.upload(values), np.zeros((), values.dtype)), expected


def _median(device: Device, session: Session, values: Values) -> Results:
    windows = np.lib.stride_tricks.sliding_window_view(values, (3, 3))
    found = footprints.ranked(session, session.upload(values), np.ones((3, 3), bool), 4)
    return found, np.median(windows, (2, 3))


def _label(device: Device, session: Session, values: Values) -> Results:
    from scipy import ndimage

    own, there = runs.find_runs(session, session.upload(values < 0.55), True)
    expected, count = ndimage.label(values < 0.55)
    rows = np.repeat(np.arange(_SHAPE[0]), np.diff(own.starts))
    labels, begun = runs.connect(session, own, _SHAPE[:1], np.array([[-1, 0, 0]]), there)
    ends = expected[rows, own.firsts], expected[rows, own.lasts]
    return np.r_[labels + 1, labels + 1, begun[-1]], np.r_[*ends, count]


def _balls(device: Device, session: Session, values: Values) -> Results:
    centres = np.floor(values[:20, :3].astype(float) * (1, *_SHAPE))
    boxes = np.tile([[0, 1], [0, _SHAPE[0]], [0, _SHAPE[1]]], (20, 1, 1))
    shapes = Shapes(boxes, centres, np.ones((20, 3)), np.full(20, 25.0), np.arange(1, 21))
    positions = [np.arange(n, dtype=float) for n in (1, *_SHAPE)]
    found = balls.draw(session, positions, np.ones(3), [[shapes]], np.dtype("i4"), lambda: None)
    voxels = np.moveaxis(np.indices((1, *_SHAPE)), 0, -1)
    squares = np.square(voxels[..., None, :] - centres).sum(-1)
    return found, np.where(squares.min(-1) <= 25, squares.argmin(-1) + 1, 0)[None]


def _affine(device: Device, session: Session, values: Values) -> Results:
    from scipy import ndimage

    # No point lies on an edge, where SciPy's versions round to different sides.
    matrix = np.array([[0.8, 0.3, -4.25], [-0.3, 0.8, 9.15]])
    folds = np.array([[*folding(length, 1, "constant", 0, 0), 0] for length in _SHAPE], float)
    points = sampling.Points(matrix, dict(enumerate(map(np.arange, _SHAPE))), (0, 1), folds)
    out = session.empty(_SHAPE, float)
    sampling.sample(session, session.upload(values), points, 1, np.zeros(()), False, out)
    return out, ndimage.affine_transform(values, matrix, order=1)


def _blend(device: Device, session: Session, values: Values) -> Results:
    """The first tile's weight is its row plus one, and the second's is 3."""
    faces, box = np.array([[[1.0, 0, 0, 0]], [[0, 0, 2, 0]]]), tuple(slice(0, n) for n in _SHAPE)
    tiles = [(session.upload(own), box) for own in (values, 1 - values)]
    found = blending.blended(session, "linear", tiles, faces, [*map(np.arange, _SHAPE)])
    weights = np.arange(1, _SHAPE[0] + 1)[:, None]
    return found, (values * weights + (1 - values) * 3) / (weights + 3)


def _distances(device: Device, session: Session, values: Values) -> Results:
    from scipy import ndimage

    found = session.upload(values > 0.01)
    for axis, kinds in enumerate([(MASK, SQUARES), (SQUARES, DISTANCES)]):
        found = envelopes.transform(session, found, axis, kinds, (1, 1), np.dtype(float))
    return found, ndimage.distance_transform_edt(values > 0.01)


_CHECKS: dict[str, tuple[Callable[[Device, Session, Values], Results], float, bool]] = {
    "arithmetic": (_arithmetic, 0, False),
    "element-wise": (_elementwise, 0, False),
    "filter": (_filter, 0, False),
    "median": (_median, 0, False),
    "label": (_label, 0, False),
    "balls": (_balls, 0, False),
    "affine": (_affine, 1e-12, True),
    "blend": (_blend, 1e-12, True),
    "distances": (_distances, 0, True),
}
"""Each check, how far its result may be off, and whether it needs float64."""
