"""Undoes Blosc's bit shuffle of single bytes, the usual filter for genotypes and masks.

Blosc's own routine takes as long as the decompression before it.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from slabwise.kernels.cpu.jit import compiled


def _unshuffle(planes: Any, words: Any) -> None:
    """Byte `j` of each of a block's eight bit planes makes an 8x8 matrix, which is transposed."""
    for block in range(planes.shape[0]):
        rows, out = planes[block], words[block]
        for j in range(out.shape[0]):
            x = np.uint64(0)
            for bit in range(8):
                x |= np.uint64(rows[bit, j]) << np.uint64(8 * bit)
            t = (x ^ (x >> np.uint64(7))) & np.uint64(0x00AA00AA00AA00AA)
            x ^= t ^ (t << np.uint64(7))
            t = (x ^ (x >> np.uint64(14))) & np.uint64(0x0000CCCC0000CCCC)
            x ^= t ^ (t << np.uint64(14))
            t = (x ^ (x >> np.uint64(28))) & np.uint64(0x00000000F0F0F0F0)
            out[j] = x ^ t ^ (t << np.uint64(28))


def unshuffle_bits(data: NDArray[np.uint8], block_bytes: int, out: NDArray[np.uint8]) -> None:
    """For data and blocks whose sizes are multiples of eight, on a little-endian machine."""
    kernel = compiled(_unshuffle, ("uint8", 3, "C", False), ("uint64", 2, "C", True))
    whole = len(data) // block_bytes * block_bytes
    for part, size in ((slice(whole), block_bytes), (slice(whole, None), len(data) - whole)):
        if size:
            kernel(
                data[part].reshape(-1, 8, size // 8), out[part].view("u8").reshape(-1, size // 8)
            )
