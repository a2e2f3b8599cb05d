"""Epochs of 8 patches of 96^3 from each of 16 subjects, image and label, in batches of 4.

Each contestant runs with and without workers, and its best counts. Patches are random, so the
check is that each patch of one more epoch equals its place in the file, as nibabel reads it.
"""

import functools
import http.server
import multiprocessing
import os
import re
import shutil
import tempfile
import threading
import time
import urllib.request
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import nibabel
import numpy as np
import torch
from torch.utils.data import DataLoader

from benchmarks import harness, inputs

SIZE, PER_SUBJECT, BATCH = 96, 8, 4
KEYS = ("t1", "seg")


def subjects_in(root):
    names = sorted(map(str, Path(root).glob("*_t1.nii.gz")))
    return [{key: re.sub("t1(?=.nii.gz$)", key, name) for key in KEYS} for name in names]


def settings(workers):
    return {"num_workers": workers, "persistent_workers": workers > 0}


def with_slabwise(subjects, folder, workers, **cache):
    import slabwise as sw

    cache = sw.Cache(folder, **cache)
    patches = sw.Patches(subjects, SIZE, per_subject=PER_SUBJECT, labels=["seg"], cache=cache)
    loader = patches.loader(BATCH, **settings(workers))
    return loader, lambda b: (b["t1"], b["seg"], b["subject"], b["corner"])


class Mapped(torch.utils.data.Dataset):
    """What people write by hand: npy files in C order, mapped once."""

    def __init__(self, subjects, folder):
        self.arrays = []
        for number, subject in enumerate(subjects):
            paths = [f"{folder}/{number}{key}.npy" for key in KEYS]
            for key, path in zip(KEYS, paths):
                np.save(path, np.ascontiguousarray(nibabel.load(subject[key]).dataobj))
            self.arrays.append([np.load(path, mmap_mode="r") for path in paths])

    def __len__(self):
        return len(self.arrays) * PER_SUBJECT

    def __getitem__(self, index):
        arrays = self.arrays[number := index // PER_SUBJECT]
        corner = np.random.default_rng().integers(np.array(arrays[0].shape) - SIZE + 1)
        box = (None, *(slice(c, c + SIZE) for c in corner))
        return *(np.array(array[box]) for array in arrays), number, corner


def with_mapped(subjects, folder, workers):
    return DataLoader(Mapped(subjects, folder), BATCH, True, **settings(workers)), tuple


def downloading_reader(url, path):
    """TorchIO opens no URL, so this stands for a network file system."""
    import torchio

    with tempfile.TemporaryDirectory() as folder:
        local = urllib.request.urlretrieve(f"{url}/{path.name}", f"{folder}/{path.name}")[0]
        return torchio.io.read_image(local)


def with_torchio(subjects, folder, workers, **more):
    import torchio as tio

    dataset = tio.SubjectsDataset(
        [
            tio.Subject(
                t1=tio.ScalarImage(s["t1"], **more), seg=tio.LabelMap(s["seg"], **more), number=n
            )
            for n, s in enumerate(subjects)
        ]
    )
    length = len(subjects) * PER_SUBJECT
    queue = tio.Queue(dataset, length, PER_SUBJECT, tio.UniformSampler(SIZE), num_workers=workers)
    loader = tio.SubjectsLoader(queue, batch_size=BATCH)
    return loader, lambda b: (b["t1"]["data"], b["seg"]["data"], b["number"], b["location"][:, :3])


def with_monai(subjects, folder, workers):
    """All of a subject's patches are cut from one load, so its batches are of 8, and unmixed."""
    from monai import data, transforms

    steps = transforms.Compose(
        [
            transforms.LoadImaged(KEYS, dtype=None, ensure_channel_first=True),
            transforms.RandSpatialCropSamplesd(KEYS, SIZE, PER_SUBJECT, random_size=False),
        ]
    )
    numbered = [{**subject, "number": n} for n, subject in enumerate(subjects)]
    dataset = data.PersistentDataset(numbered, steps, folder, track_meta=True, weights_only=False)
    loader = data.DataLoader(dataset, batch_size=1, shuffle=True, **settings(workers))
    return loader, lambda b: (b["t1"], b["seg"], b["number"], b["t1"].affine[:, :3, 3])


def epoch(loader, unpack):
    started = time.perf_counter()
    for batch in loader:
        # As a model would, look at every page of the batch.
        for tensor in unpack(batch)[:2]:
            tensor.numpy()[..., ::8, 0].max()
    return time.perf_counter() - started


def check(loader, unpack, files):
    load = functools.cache(lambda path: np.asarray(nibabel.load(path).dataobj))
    numbers = []
    for batch in loader:
        for *patches, number, corner in zip(*unpack(batch)):
            box = (None, *(slice(int(c), int(c) + SIZE) for c in corner))
            for key, patch in zip(KEYS, patches):
                np.testing.assert_array_equal(patch, load(files[int(number)][key])[box])
            numbers.append(int(number))
    assert sorted(numbers) == sorted(list(range(len(files))) * PER_SUBJECT)


def epochs(contestant, subjects, files, folder, workers, count):
    warnings.simplefilter("ignore")
    if "fork" in multiprocessing.get_all_start_methods():
        multiprocessing.set_start_method("fork", force=True)
    os.makedirs(folder)
    try:
        loader, unpack = contestant(subjects, folder, workers)
        times = [epoch(loader, unpack) for _ in range(1 + count)]
        check(loader, unpack, files)
        return times[0], min(times[1:])
    finally:
        shutil.rmtree(folder)


def measure(*arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(epochs, *arguments).result()


class Throttled(http.server.SimpleHTTPRequestHandler):
    """One link of limited speed for all requests, each of which also waits for an answer."""

    def log_message(self, *arguments):
        pass

    def send_head(self):
        time.sleep(self.server.delay_s)
        return super().send_head()

    def copyfile(self, source, target):
        server = self.server
        while piece := source.read(2**18):
            with server.lock:
                server.free_at = max(server.free_at, time.monotonic()) + len(piece) / server.rate
                server.bytes_sent += len(piece)
                due = server.free_at
            time.sleep(max(due - time.monotonic(), 0))
            target.write(piece)


def serve(folder, rate):
    handler = functools.partial(Throttled, directory=folder)
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler, bind_and_activate=False)
    server.request_queue_size, server.lock = 128, threading.Lock()
    server.delay_s, server.rate, server.free_at, server.bytes_sent = 0.01, rate, 0, 0
    server.server_bind(), server.server_activate()
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return server


def main():
    given = harness.arguments(__doc__, megabytes_per_second=25)
    root = inputs.subjects(given.folder)
    files = subjects_in(root)
    scratch, count = os.path.join(given.folder, "training-cache"), len(files) * PER_SUBJECT
    shutil.rmtree(scratch, ignore_errors=True)
    choices = (0, harness.CORES)
    print("\nPatches per second in the best warm epoch")
    print(f"{'workers':<32}" + "".join(f"{n:>8}" for n in choices) + f"{'ratio':>8}")
    best = []
    for name, contestant in [
        ("slabwise", with_slabwise),
        ("slabwise, compressed", functools.partial(with_slabwise, compress=True)),
        ("memory-mapped npy, by hand", with_mapped),
        ("MONAI PersistentDataset", with_monai),
        ("TorchIO Queue", with_torchio),
    ]:
        rates = [
            count / measure(contestant, files, files, scratch, n, given.runs)[1] for n in choices
        ]
        best.append(max(rates))
        print(f"{name:<32}" + "".join(f"{r:>8.0f}" for r in rates) + f"{best[0] / best[-1]:>8.1f}")

    server = serve(root, given.megabytes_per_second * 1e6)
    url = f"http://127.0.0.1:{server.server_port}"
    remote = [{key: f"{url}/{os.path.basename(s[key])}" for key in KEYS} for s in files]
    stored = sum(os.path.getsize(path) for subject in files for path in subject.values())
    print(f"\nFrom {stored / 1e6:.0f} MB behind {given.megabytes_per_second} MB/s, with 4 workers")
    print(f"{'':<32}{'cold s':>8}{'warm s':>8}  times that the data crossed, in 4 epochs")
    reader = functools.partial(downloading_reader, url)
    for name, contestant, subjects in [
        ("slabwise", with_slabwise, remote),
        ("TorchIO Queue", functools.partial(with_torchio, reader=reader), files),
    ]:
        server.bytes_sent = 0
        cold, warm = measure(contestant, subjects, files, scratch, 4, 2)
        print(f"{name:<32}{cold:>8.2f}{warm:>8.2f}{server.bytes_sent / stored:>8.2f}")
    server.shutdown()


if __name__ == "__main__":
    main()
