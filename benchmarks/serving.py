"""Planes and pages of genotypes from `sw.serve` and from xpublish, and a crowd of clients.

Each server has its own process. A time runs from the request until the client holds the decoded
values. xpublish gets a Dask array with a task for each plane, and our compressor.
"""

import contextlib
import http.client
import json
import multiprocessing
import os
import random
import shutil
import socket
import sys
import tempfile
import threading
import time
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import urlsplit

import numcodecs
import numpy as np

from benchmarks.harness import arguments, peak_bytes
from benchmarks.window import windowed

SLAB, PLANE = 55, (1000, 1000)
VARIANTS, CHUNK, PAGE = 20_000_000, 10_000, (50, 40)
CLIENTS, BUDGET_MB = 64, 256


def ours(path, memory=None):
    import slabwise as sw

    sw.options(memory=memory).__enter__()
    if path.endswith(".vcz"):
        return sw.serve(path, block=False).url + "api/genotypes/0"
    return sw.serve(windowed(sw.open(path, axes="tzyx")), block=False).urls["0"] + "/0/c"


def theirs(path):
    import dask.array as da
    import uvicorn
    import xarray as xr
    import xpublish
    from zarr.codecs import BloscCodec

    if path.endswith(".vcz"):
        array = xr.DataArray(da.from_zarr(f"{path}/call_genotype"))
    else:
        array = xr.DataArray(windowed(da.from_zarr(path, chunks=(1, 1, *PLANE))))
    array.encoding["compressors"] = [BloscCodec(cname="zstd", clevel=1)]
    rest = xpublish.SingleDatasetRest(xr.Dataset({"a": array}), cache_kws={"available_bytes": 1e9})
    listener = socket.create_server(("127.0.0.1", 0))
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    server = uvicorn.Server(uvicorn.Config(rest.app, log_level="error", timeout_keep_alive=120))
    threading.Thread(target=server.run, args=([listener],), daemon=True).start()
    return f"http://127.0.0.1:{listener.getsockname()[1]}/zarr/a/c"


def _host(pipe, start, *given):
    pipe.send(start(*given))
    while pipe.recv():
        pipe.send(peak_bytes())


@contextlib.contextmanager
def hosted(start, *given):
    """The server's URL, and a function that gives its peak memory."""
    context = multiprocessing.get_context("spawn")
    pipe, other = context.Pipe()
    (process := context.Process(target=_host, args=(other, start, *given), daemon=True)).start()
    try:
        yield pipe.recv(), lambda: pipe.send(True) or pipe.recv()
    finally:
        pipe.send(False)
        process.join()


class Client:
    def __init__(self, url):
        self.path = urlsplit(url).path
        self.connection = http.client.HTTPConnection(urlsplit(url).netloc, timeout=120)

    def get(self, rest):
        self.connection.request("GET", self.path + rest)
        response = self.connection.getresponse()
        if response.status != 200:
            raise OSError(f"{response.status}: {response.read()}")
        return response.read()

    def chunk(self, cell, shape, dtype):
        data = numcodecs.Blosc().decode(self.get("".join(f"/{index}" for index in cell)))
        return np.frombuffer(data, dtype).reshape(shape)

    def plane(self, t, z):
        return self.chunk((t, z, 0, 0), PLANE, "u1")


def medians(function, runs):
    """In milliseconds, for each run of arguments; and a digest of all the results."""
    figures, digest = [], 0
    for run in runs:
        times = []
        for given in run:
            started = time.perf_counter()
            values = function(*given)
            times.append(time.perf_counter() - started)
            digest = zlib.crc32(np.ascontiguousarray(values), digest)
        figures.append(1000 * np.median(times))
    return figures, digest


def report(title, columns, results):
    print(f"\n{title}; medians in ms\n{'':<24}" + "".join(f"{name:>12}" for name in columns))
    for name, (figures, _) in results.items():
        print(f"{name:<24}" + "".join(f"{figure:>12.1f}" for figure in figures[1:]))
    if len({digest for _, digest in results.values()}) > 1:
        sys.exit("the contestants gave different values")


def in_process(path, runs):
    import slabwise as sw

    array = windowed(sw.open(path, axes="tzyx"))
    return medians(lambda t, z: array[t, z].compute(), runs)


def time_planes(path):
    # The first run only warms up.
    runs = [[(t, 0) for t in range(4)], [(t, SLAB) for t in range(4, 20)]]
    runs += [[(19, SLAB + z) for z in range(1, 31)]] * 2
    # A virtual machine is slow to give memory that it has not given before.
    for _ in range(2):
        with hosted(in_process, path, runs) as (figures, _):
            results = {"slabwise, in process": figures}
    for name, start in {"sw.serve": ours, "xpublish": theirs}.items():
        with hosted(start, path) as (url, _):
            results[name] = medians(Client(url).plane, runs)
    report("A plane of the windowed movie", ("new frame", "next plane", "cached"), results)


def callset(calls, folder):
    """The calls as a VCF Zarr, with a variant every 10 bases."""
    import zarr

    import slabwise as sw

    root = zarr.open_group(path := f"{folder}/calls.vcz", zarr_format=2)
    shutil.copytree(
        calls, f"{path}/call_genotype", copy_function=os.link, ignore=lambda *_: [".zattrs"]
    )
    root["call_genotype"].attrs["_ARRAY_DIMENSIONS"] = ["variants", "samples", "ploidy"]
    fields = {
        "variant_contig": (np.zeros(VARIANTS, "i1"), ["variants"]),
        "variant_position": (np.arange(VARIANTS, dtype="i4") * 10, ["variants"]),
        "variant_length": (np.ones(VARIANTS, "i1"), ["variants"]),
        "variant_allele": (
            np.broadcast_to(np.array([*"ACGT"], "S1"), (VARIANTS, 4)),
            ["variants", "alleles"],
        ),
        "contig_id": (np.array(["chr1"], "T"), ["contigs"]),
        "sample_id": (np.array([f"S{number}" for number in range(200)], "T"), ["samples"]),
    }
    for key, (values, names) in fields.items():
        attributes = {"_ARRAY_DIMENSIONS": names}
        root.create_array(
            key, data=values, chunks=(CHUNK, *values.shape[1:]), attributes=attributes
        )
    root.create_array("region_index", shape=(1, 6), dtype="i4")
    index = sw.open_group(path).isel(variants=slice(None))["region_index"].compute()
    root.create_array("region_index", data=index, overwrite=True)
    return path


def time_genotypes(path):
    """xpublish knows no regions, so its client is told the rows, and reads only the calls."""
    starts = [123_400 * number // CHUNK * CHUNK + 500 for number in range(20)]
    runs = [[(row, 0) for row in part] for part in (starts[:4], starts[4:])]
    runs.append([(starts[-1], PAGE[0] * number) for number in range(1, 17)])
    results = {}
    with hosted(ours, path) as (url, _):
        client = Client(url)

        def page(row, start):
            asked = f"?region=chr1:{10 * row}-&start={start}&count={PAGE[0]}&sample_count={PAGE[1]}"
            calls = json.loads(client.get(asked))["calls"]
            alleles = "/".join(map("/".join, calls)).replace(".", "-1").split("/")
            return np.array(alleles, "i1").reshape(*PAGE, 2)

        results["sw.serve"] = medians(page, runs)
    with hosted(theirs, path) as (url, _):
        client = Client(url)

        def cut(row, start):
            calls = client.chunk((row // CHUNK, 0, 0), (CHUNK, 100, 2), "i1")
            return calls[row % CHUNK + start :][: PAGE[0], : PAGE[1]]

        results["xpublish, calls only"] = medians(cut, runs)
    report("50 of 20 million variants, for 40 samples", ("new region", "next page"), results)


def crowd(path, seconds):
    """Each client scrolls from a plane of its own, and hangs up on a fifth of its requests."""
    import zarr

    stored = zarr.open_array(path, mode="r")
    right = [[zlib.crc32(windowed(plane)) for plane in stored[t]] for t in range(4)]

    def scroll(seed):
        rng, client, waits, dropped = random.Random(seed), Client(url), [], 0
        t, z = rng.randrange(4), rng.randrange(220)
        while time.monotonic() < deadline:
            z, started = (z + 1) % 220, time.monotonic()
            if rng.random() < 0.2:
                client.connection.request("GET", f"{client.path}/{t}/{z}/0/0")
                time.sleep(rng.random() * 0.05)
                client.connection.close()
                dropped += 1
            elif zlib.crc32(client.plane(t, z)) != right[t][z]:
                raise ValueError(f"the plane {t, z} is wrong")
            else:
                waits.append(time.monotonic() - started)
        return waits, dropped

    with hosted(ours, path, f"{BUDGET_MB}MB") as (url, its_peak_bytes):
        deadline = time.monotonic() + seconds
        with ThreadPoolExecutor(CLIENTS) as pool:
            waits, dropped = zip(*pool.map(scroll, range(CLIENTS)))
        status = json.loads(Client(url.partition("/zarr3")[0]).get("/api/status"))
        waits = np.concatenate(waits)
        print(f"\n{CLIENTS} clients for {seconds} s got {len(waits):,} planes, all of them right.")
        print(f"They hung up {sum(dropped):,} times, and waited {waits.max():.1f} s at most.")
        print(f"The server had {len(status['failures'])} failures.")
        print(f"Its peak was {its_peak_bytes() / 1e6:.0f} MB, with a budget of {BUDGET_MB} MB.")


def main():
    from benchmarks import inputs

    given = arguments(__doc__, seconds=60)
    movie = inputs.movie(given.folder, 10)
    for file in Path(movie).rglob("*"):
        # Into the system's page cache.
        file.is_file() and file.read_bytes()
    time_planes(movie)
    with tempfile.TemporaryDirectory(dir=given.folder) as folder:
        time_genotypes(callset(inputs.genotypes(given.folder, 1), folder))
    crowd(movie, given.seconds)


if __name__ == "__main__":
    main()
