"""Draws what zooming chunk by chunk does to an image, beside what slabwise gives.

Usage: python seams.py PICTURE.png
"""

import sys
import tempfile

import imagecodecs
import numpy as np
from scipy import ndimage

import slabwise as sw

CHUNK, FACTOR = 20, 3


def main(target):
    y, x = np.indices((100, 100))
    image = 127 + 120 * np.cos(np.hypot(y - 50, x - 50) / 1.6)
    whole = ndimage.zoom(image, FACTOR, mode="mirror")
    starts = range(0, 100, CHUNK)
    chunks = [[image[i : i + CHUNK, j : j + CHUNK] for j in starts] for i in starts]
    apart = np.block([[ndimage.zoom(chunk, FACTOR) for chunk in row] for row in chunks])
    with tempfile.TemporaryDirectory() as folder:
        ours = sw.zoom(sw.asarray(image).save(f"{folder}/a.zarr", chunks=CHUNK), FACTOR).compute()
    panels = [apart, 3 * np.abs(apart - whole), ours, 3 * np.abs(ours - whole)]
    picture = np.hstack([np.pad(panel, 4, constant_values=255) for panel in panels])
    imagecodecs.imwrite(target, picture.clip(0, 255).astype("uint8") // 8 * 8)
    errors = [np.abs(zoomed - whole).max() for zoomed in (apart, ours)]
    print(f"Worst error: {errors[0]:.0f} chunk by chunk, and {errors[1]:.0e} with slabwise")


if __name__ == "__main__":
    main(*sys.argv[1:])
