"""The public `compute` and `apply_gufunc`, each of which takes several arrays."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from numpy.typing import NDArray

from slabwise.array.core import Array
from slabwise.array.routines.gufuncs import gufunc_outputs
from slabwise.array.wrapping import to_expression
from slabwise.engine.computing import compute_nodes


def compute(*arrays: Any) -> tuple[NDArray[Any], ...]:
    """The values of several arrays, which share their reads.

    >>> import slabwise as sw
    >>> a = sw.asarray([1, 2, 3])
    >>> sw.compute(a + 1, a > 1)
    (array([2, 3, 4]), array([False,  True,  True]))
    """
    return tuple(compute_nodes([to_expression(array).node for array in arrays]))


def apply_gufunc(
    function: Callable[..., Any],
    signature: str,
    *arrays: Any,
    output_dtypes: Any = None,
    output_sizes: Mapping[str, int] | None = None,
    **keywords: Any,
) -> Any:
    """Applies `function` to blocks that are whole along their last, *core* axes, lazily.

    `signature` names the core axes of each array and of each result, as in "(i),(i,j)->(j)". The
    other axes broadcast, and are cut as the budget requires, so `function` must treat each position
    along them alone. It gets read-only arrays and `keywords`, on several threads, and is called for
    each result apart. `output_sizes` gives the lengths of axes that only results have. Without
    `output_dtypes`, it is tried once on ones.

    >>> import numpy as np, slabwise as sw
    >>> sw.apply_gufunc(lambda x: np.ptp(x, axis=-1), "(i)->()", [[1, 5, 2], [7, 7, 7]]).compute()
    array([4, 0])
    """
    results = gufunc_outputs(function, signature, arrays, output_dtypes, output_sizes, keywords)
    return Array(results[0]) if len(results) == 1 else tuple(map(Array, results))
