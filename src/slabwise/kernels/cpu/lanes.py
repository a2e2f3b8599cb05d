"""Vector instructions that kernels ask for by name. They exist only in compiled code.

Lanes are float64 values side by side. A sum of many terms of them stays in the processor's
registers, where a vectorised loop would go to memory and back. Each lane gets the bits that it
would get alone.
"""

from __future__ import annotations

from typing import Any

LANES, QUAD = 32, 4


def load_lanes(address: Any) -> Any:
    """The `LANES` values from `address` on. They take `+`, `-`, `*` and `/`, also by a float."""
    raise NotImplementedError


def load_quad(address: Any) -> Any:
    """The same for `QUAD` values."""
    raise NotImplementedError


def zero_lanes() -> Any:
    raise NotImplementedError


def load_every(address: Any, step: int) -> Any:
    """The first of each of `LANES` groups of `step` values, a constant. It reads all of them."""
    raise NotImplementedError


def weighed(total: Any, lanes: Any, weights: Any) -> Any:
    """`total + lanes * weights`, rounded only once on any processor of the last ten years."""
    raise NotImplementedError


def splat(value: Any) -> Any:
    """The same float in all lanes."""
    raise NotImplementedError


def floor_lanes(lanes: Any) -> Any:
    raise NotImplementedError


def clamp_lanes(lanes: Any, low: Any, high: Any) -> Any:
    """Between two floats. NaN becomes `low`."""
    raise NotImplementedError


def at_most(lanes: Any, others: Any) -> Any:
    """An int64 with a bit for each lane that is at most the other's. That never holds for NaN."""
    raise NotImplementedError


def chosen(bits: Any, lanes: Any, others: Any) -> Any:
    """`lanes` where their bit is set, and elsewhere `others`, bit for bit."""
    raise NotImplementedError


def store_lanes(address: Any, lanes: Any) -> None:
    raise NotImplementedError


def nonzero_bits(address: Any) -> Any:
    """A uint64 with a bit for each of the 64 bytes from `address` on that is not 0."""
    raise NotImplementedError


def use_wide_vectors() -> None:
    """Lets the calling kernel's loops use 512-bit vectors, which LLVM avoids on Intel's chips."""
    raise NotImplementedError
