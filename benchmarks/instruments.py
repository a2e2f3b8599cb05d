"""Converting a 1 GB CZI to OME-Zarr, and selecting from a PLINK .bed file."""

import shutil
import timeit
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from benchmarks.harness import CORES, arguments, compare

CZI_SHAPE = 4, 2, 15, 2048, 2048
BED_SHAPE = 10_000, 100_000
BUDGET = "256MB"


def make_czi(path):
    from pylibCZIrw import czi

    rng, (rows, columns) = np.random.default_rng(0), np.ogrid[:2048, :2048]
    plane = rng.poisson(100 + 800 * (np.sin(rows / 40) * np.sin(columns / 50)).clip(0)).astype("u2")
    with czi.create_czi(path, compression_options="zstd1:ExplicitLevel=1") as file:
        for number, index in enumerate(np.ndindex(CZI_SHAPE[:3])):
            file.write(np.roll(plane, 7 * number, 0), plane=dict(zip("TCZ", index)))
        file.write_metadata(scale_x=1e-7, scale_y=1e-7, scale_z=1e-6)


def convert_with_slabwise(path):
    import slabwise as sw

    def job():
        with sw.options(memory=BUDGET):
            saved = sw.open(path).save(f"{path}.ours.ome.zarr", overwrite=True, levels=4)
            return saved[-1, -1, -1].compute()

    return job


def convert_with_bioio(path):
    import bioio
    import ngff_zarr
    import zarr

    def job():
        image = ngff_zarr.to_ngff_image(bioio.BioImage(path).dask_data, list("tczyx"))
        factors = [{"z": 1, "y": factor, "x": factor} for factor in (2, 4, 8)]
        method, chunks = ngff_zarr.Methods.ITKWASM_BIN_SHRINK, (1, 1, 1, 2048, 2048)
        levels = ngff_zarr.to_multiscales(image, factors, method, chunks, cache=False)
        shutil.rmtree(target := f"{path}.theirs.ome.zarr", ignore_errors=True)
        codec = zarr.codecs.BloscCodec(cname="zstd", clevel=1, shuffle="shuffle")
        ngff_zarr.to_ngff_zarr(target, levels, version="0.5", compressors=[codec])
        return ngff_zarr.from_ngff_zarr(target).images[0].data[-1, -1, -1].compute()

    return job


def decode_and_encode(path):
    """Each plane and three strided levels of it, in threads, with nothing written."""
    import numcodecs.blosc
    from pylibCZIrw import czi

    def job():
        def work(index):
            plane = file.read(plane=dict(zip("TCZ", index)))[..., 0]
            for step in (1, 2, 4, 8):
                numcodecs.blosc.compress(np.ascontiguousarray(plane[::step, ::step]), b"zstd", 1, 1)
            return plane if index == planes[-1] else None

        planes = list(np.ndindex(CZI_SHAPE[:3]))
        with czi.open_czi(path) as file, ThreadPoolExecutor(CORES) as pool:
            return list(pool.map(work, planes))[-1]

    return job


def make_bed(path):
    samples, variants = BED_SHAPE
    packed = np.random.default_rng(0).bytes(variants * samples // 4)
    path.with_suffix(".fam").write_text("".join(f"f s{n} 0 0 0 0\n" for n in range(samples)))
    path.with_suffix(".bim").write_text("".join(f"1 v{n} 0 {n + 1} A C\n" for n in range(variants)))
    path.write_bytes(b"l\x1b\1" + packed)


def time_bed(path, runs):
    from bed_reader import open_bed

    import slabwise as sw

    rng, (samples, variants) = np.random.default_rng(1), BED_SHAPE
    selections = {
        "10,000 adjacent variants": (slice(None), slice(40_000, 50_000)),
        "a tenth of the variants": (slice(None), np.flatnonzero(rng.random(variants) < 0.1)),
        "1,000 scattered variants": (slice(None), np.sort(rng.choice(variants, 1000, False))),
        "500 scattered samples": (np.sort(rng.choice(samples, 500, False)), slice(None)),
    }
    for name, index in selections.items():

        def ours(index=index):
            return sw.open(path).oindex[index].compute()

        def theirs(index=index):
            return open_bed(path).read(index, "int8", num_threads=CORES)

        assert np.array_equal(ours(), theirs())
        mine, other = (min(timeit.repeat(job, number=1, repeat=runs)) for job in (ours, theirs))
        print(f"{name}: {mine:.3f} s, and with bed-reader {other:.3f} s ({other / mine:.1f}x)")


def main():
    given = arguments(__doc__, runs=2, only="")
    movie, bed = Path(given.folder, "movie.czi"), Path(given.folder, "cohort.bed")
    if given.only != "bed":
        if not movie.exists():
            make_czi(str(movie))
        contenders = {
            "slabwise": convert_with_slabwise,
            "decoding and encoding alone": decode_and_encode,
            "bioio with ngff-zarr": convert_with_bioio,
        }
        compare("A 1 GB CZI to OME-Zarr with four levels", contenders, (str(movie),), given.runs)
    if given.only != "czi":
        if not bed.exists():
            make_bed(bed)
        time_bed(bed, 3 * given.runs)


if __name__ == "__main__":
    main()
