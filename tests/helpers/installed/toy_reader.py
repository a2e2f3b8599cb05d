"""Another package's reader, which `conftest.py` installs. It imports nothing of slabwise's."""

import numpy as np


def is_mine(file):
    return file.head(4) == b"TOY!" or file.name.endswith(".toy")


def open_image(file, scene, level):
    return Planes(file)


class Planes:
    dtype = "<u2"

    def __init__(self, file):
        self.file, self.shape = file, tuple(file.read(4, 12).view("<u4").tolist())
        self.chunks = (1, *self.shape[1:])
        self.metadata = {"axes": "zyx", "spacing": (2, 0.5, 0.5), "units": "um"}

    def read(self, box):
        size = 2 * int(np.prod(self.chunks))
        return self.file.read(16 + box[0].start * size, size).view("<u2").reshape(self.chunks)
