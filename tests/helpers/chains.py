"""Hypothesis strategies for chains of operations that run alike on NumPy and on slabwise."""

import operator

import numpy as np
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp
from support import Chunked, noise

import slabwise as sw
from slabwise.graph.nodes.sources import readers_of

DTYPES = ["?", "i1", "u1", "i2", "u2", ">u2", "i4", "u4", "i8", "u8", "f2", "f4", ">f4", "f8", "c8"]
_BINARY = [
    *(operator.add, operator.sub, operator.mul, operator.truediv, operator.floordiv, operator.mod),
    *(operator.lt, operator.ge, operator.eq, operator.ne, operator.and_, operator.xor),
    *(np.minimum, np.maximum, np.logical_or, np.copysign),
]
_UNARY = [
    operator.neg,
    abs,
    operator.invert,
    np.sqrt,
    np.floor,
    np.sign,
    np.isnan,
    np.real,
    np.rint,
]
_SCALARS = [0, 1, 3, -2, 300, 0.5, -1e3, True, np.uint8(7), np.int64(-5), np.float32(2.5)]


@st.composite
def sources(draw, shape=None, dtypes=DTYPES):
    """A NumPy array and a slabwise array of the same values, chunked somehow."""
    if shape is None:
        sides = st.sampled_from([0, 1, 1, 2, 3, 3, 4, 5, 5, 7, 7, 8, 12, 12, 19])
        shape = tuple(draw(st.lists(sides, max_size=4)))
    values = noise(shape, draw(st.sampled_from(dtypes)), draw(st.integers(0, 9)))
    chunks = tuple(draw(st.integers(1 + n // 6, n + 2)) for n in shape)
    holder = draw(st.sampled_from(["chunked", "chunked", "chunked", "sliced", "memory"]))
    if holder == "memory":
        return values, sw.asarray(values)
    return values, sw.asarray(Chunked(values, chunks if holder == "chunked" else None))


_WITHOUT_AXIS = [
    lambda a, b: np.roll(a, 5),
    lambda a, b: np.append(a, a),
    lambda a, b: np.cumsum(a.real > 3, dtype="i2"),
    lambda a, b: np.digitize(a.real, [-1, 0, 40]),
]


def _finite(a):
    return np.clip(np.nan_to_num(a.real.astype("f8")), -1e9, 1e9)


def _ends_of_lines(a):
    if isinstance(a, np.ndarray):
        return a[..., [-1, 0]]
    return sw.apply_gufunc(_ends_of_lines, "(n)->(m)", a, output_sizes={"m": 2})


def _is_complex(*values):
    return any(np.iscomplexobj(value) for value in values)


@st.composite
def steps(draw, values):
    """A function of one array, with any second operand as a pair for `_call` to choose from."""
    shape, rank = values.shape, values.ndim
    axis = draw(st.integers(-rank, rank - 1)) if rank else None
    kinds = ["index", "index", "scalar", "array", "self", "unary", "astype", "clip", "where"]
    kinds += ["transpose", "stack", "broadcast"] + ["flip", "concatenate", "pad", "shift"] * bool(
        rank
    )
    kinds += ["reshape", "reshape", "tile"] + ["repeat", "diff", "sort", "segments"] * bool(rank)
    kinds += ["whole", "whole"] + ["product", "quantile", "block", "gufunc"] * bool(rank)
    kind = draw(st.sampled_from(kinds))
    if kind == "whole":
        return draw(st.sampled_from(_WITHOUT_AXIS)), None
    if kind == "product":
        # Sums of small whole numbers are exact in any order.
        other = draw(sources((shape[-1], draw(st.integers(1, 4))), ["?", "i1", "u2"]))
        multiply = draw(st.sampled_from([np.matmul, np.dot, lambda a, b: np.tensordot(a, b, 1)]))
        dtype = draw(st.sampled_from(["i2", "f4"]))
        return lambda a, b: multiply((a.real > 3).astype(dtype), b % 5), other
    if kind == "quantile" and values.size:
        q, keep = draw(st.sampled_from([0.5, [0, 0.3]])), draw(st.booleans())
        return lambda a, b: np.quantile(_finite(a), q, axis, keepdims=keep), None
    if kind == "block":
        return lambda a, b: np.block([[a, b], [b, a]]), draw(sources(shape, DTYPES[:-1]))
    if kind == "gufunc" and values.size:
        return lambda a, b: _ends_of_lines(a), None
    if kind == "reshape":
        lengths, rest = [], values.size
        for _ in range(draw(st.integers(0, 3))):
            lengths.append(draw(st.sampled_from([n for n in range(1, 25) if rest % n == 0])))
            rest //= lengths[-1]
        new, order = draw(st.permutations([*lengths, -1])), draw(st.sampled_from("CCF"))
        return lambda a, b: a.reshape(new, order=order), None
    if kind == "tile":
        counts = draw(st.lists(st.integers(0, 2), max_size=3))
        return lambda a, b: np.tile(a, counts), None
    if kind == "repeat":
        counts = draw(st.sampled_from([2, [3], np.arange(shape[axis]) % 3]))
        return lambda a, b: np.repeat(a, counts, axis), None
    if kind == "diff":
        order, first = draw(st.integers(0, 2)), draw(st.sampled_from([{}, {"prepend": 1}]))
        return lambda a, b: np.diff(a, order, axis, **first), None
    if kind == "sort":
        return lambda a, b: np.take_along_axis(a, np.argsort(a, axis, stable=True), axis), None
    if kind == "segments":
        starts = draw(st.lists(st.integers(0, max(shape[axis] - 1, 0)), min_size=1, max_size=6))
        return lambda a, b: np.maximum.reduceat(a.real, starts, axis), None
    # Complex products and quotients round differently in NumPy's own vector and scalar loops.
    binary = draw(st.sampled_from(_BINARY[:2] if _is_complex(values) else _BINARY))
    real = DTYPES[:-1]
    if kind == "index":
        index = draw(hnp.basic_indices(shape, allow_newaxis=True))
        return lambda a, b: a[index], None
    if kind == "scalar":
        scalar, is_left = draw(st.sampled_from(_SCALARS)), draw(st.booleans())
        return lambda a, b: binary(scalar, a) if is_left else binary(a, scalar), None
    if kind == "array":
        other = draw(hnp.broadcastable_shapes(shape, max_dims=min(rank + 1, 4), max_side=3))
        return binary, draw(sources(draw(st.sampled_from([shape, other])), real))
    if kind == "self":
        return lambda a, b: binary(a, np.flip(a, axis)), None
    if kind == "shift":
        return lambda a, b: binary(a[1:], a[:-1]), None
    if kind == "unary":
        unary = np.real if _is_complex(values) else draw(st.sampled_from(_UNARY))
        return lambda a, b: unary(a), None
    if kind == "astype":
        # Floats beyond an integer's range have no defined cast, so they are kept within it.
        dtype = np.dtype(draw(st.sampled_from(DTYPES))).newbyteorder("=")
        if values.dtype.kind in "fc" and dtype.kind != "c":
            return lambda a, b: np.clip(np.nan_to_num(a.real), 0, 100).astype(dtype), None
        return lambda a, b: a.astype(dtype), None
    if kind == "clip":
        low, high = (draw(st.sampled_from([None, 0, 5, 90, 1000, 2.5])) for _ in range(2))
        return lambda a, b: np.clip(a.real, low, high), None
    if kind == "where":
        return lambda a, b: np.where(a.real > 3, b, a), draw(sources(shape, real))
    if kind == "transpose":
        order = draw(st.permutations(range(rank)))
        return lambda a, b: a.transpose(order), None
    if kind == "flip":
        return lambda a, b: np.flip(a, axis), None
    if kind == "broadcast":
        return lambda a, b: np.broadcast_to(a, (2, *(3 if n == 1 else n for n in shape))), None
    if kind == "stack":
        position = draw(st.integers(-rank - 1, rank))
        return lambda a, b: np.stack([a, b, a], position), draw(sources(shape, real))
    if kind == "concatenate":
        other = list(shape)
        other[axis] = draw(st.integers(0, 6))
        return lambda a, b: np.concatenate([b, a, b], axis), draw(sources(tuple(other), real))
    widths = [(draw(st.integers(0, 2)), draw(st.integers(0, 2))) for _ in shape]
    widths[axis] = (draw(st.integers(0, 15)), draw(st.integers(0, 15)))
    mode = draw(st.sampled_from(["constant", "edge", "reflect", "symmetric", "wrap"]))
    extra = {"constant_values": [(i + 1, i + 5) for i in range(rank)]} if mode == "constant" else {}
    return lambda a, b: np.pad(a, widths, mode, **extra), None


def draw_chain(data, values, array, more_steps=None):
    """Applies up to six steps to both. Where NumPy refuses one, slabwise must refuse it at once."""
    for _ in range(data.draw(st.integers(1, 6))):
        choices = steps(values) | more_steps(values) if more_steps else steps(values)
        function, operand = data.draw(choices)
        other_values, other_array = operand or (None, None)
        try:
            expected = np.asarray(function(values, other_values))
        except (TypeError, ValueError, OverflowError, IndexError) as error:
            kind = next(k for k in type(error).__mro__ if k.__module__ == "builtins")
            try:
                function(array, other_array)
            except kind:
                continue
            raise AssertionError(f"NumPy raised {error!r}, and slabwise did not") from None
        if expected.size > 60_000 or expected.ndim > 6:
            break
        values, array = expected, function(array, other_array)
    return values, array


def budgets():
    return st.fixed_dictionaries(
        {"workers": st.integers(1, 4), "memory": st.sampled_from(["20kB", "60kB", "400kB", "1GB"])}
    )


def roomy(array, budget):
    """The budget, raised if one chunk of a source would not fit in it."""
    largest = max((r.decoding_bytes for r in readers_of([array._expression.node])), default=0)
    with sw.options(**budget) as now:
        return {**budget, "memory": now.memory + largest}
