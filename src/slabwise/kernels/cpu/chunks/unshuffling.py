"""Undoes Blosc's byte shuffle, and its bit shuffle of single bytes, as of genotypes and masks.

Blosc's own routines take as long as the decompression before them. With the shuffle's flag taken
out of a chunk's header, Blosc leaves the planes as they are.
"""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from slabwise.kernels.cpu.jit import compiled
from slabwise.kernels.cpu.pointers import address_of, pointer

BYTE_SHUFFLE, BIT_SHUFFLE = 1, 4
SHUFFLES = BYTE_SHUFFLE | BIT_SHUFFLE


def has_planes(version: int, flags: int, item_bytes: int, size: int, block_bytes: int) -> bool:
    """Whether a Blosc header states such a shuffle, in whole words, and no other filter."""
    is_bytes = flags & 15 == BYTE_SHUFFLE and (item_bytes == 2 or item_bytes == 4)
    is_bits = flags & 15 == BIT_SHUFFLE and item_bytes == 1
    word = 8 if is_bits else max(item_bytes, 1)
    is_whole = block_bytes > 0 and size % word == 0 and block_bytes % word == 0
    return version == 2 and is_whole and (is_bytes or is_bits)


def unshuffle_at(source: int, target: int, size: int, block_bytes: int, item_bytes: int) -> None:
    """Each block holds one plane for each byte of an item, or for each bit of a single byte."""
    for start in range(0, size, block_bytes):
        planes, length = pointer(source + start, np.uint8), min(block_bytes, size - start)
        if item_bytes == 2:
            pairs, n = pointer(target + start, np.uint16), length >> 1
            for j in range(n):
                pairs[j] = planes[j] | planes[n + j] << 8
        elif item_bytes == 4:
            fours, n = pointer(target + start, np.uint32), length >> 2
            for j in range(n):
                low = planes[j] | planes[n + j] << 8
                fours[j] = low | planes[2 * n + j] << 16 | planes[3 * n + j] << 24
        else:
            words, n = pointer(target + start, np.uint64), length >> 3
            for j in range(n):
                # Byte `j` of the eight planes makes an 8x8 matrix of bits, which is transposed.
                x = np.uint64(0)
                for bit in range(8):
                    x |= np.uint64(planes[bit * n + j]) << np.uint64(8 * bit)
                t = (x ^ (x >> np.uint64(7))) & np.uint64(0x00AA00AA00AA00AA)
                x ^= t ^ (t << np.uint64(7))
                t = (x ^ (x >> np.uint64(14))) & np.uint64(0x0000CCCC0000CCCC)
                x ^= t ^ (t << np.uint64(14))
                t = (x ^ (x >> np.uint64(28))) & np.uint64(0x00000000F0F0F0F0)
                words[j] = x ^ t ^ (t << np.uint64(28))


def unshuffle(
    planes: NDArray[np.uint8], block_bytes: int, item_bytes: int, out: NDArray[np.uint8]
) -> None:
    """Unshuffles a chunk for which `has_planes` is true into `out`.

    Both arrays must be contiguous and of one size, and the machine must be little-endian.
    """
    kernel = compiled(unshuffle_at, *["int64"] * 5)
    kernel(address_of(planes), address_of(out), len(out), block_bytes, item_bytes)
