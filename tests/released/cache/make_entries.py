"""Makes the cache entries beside this file, with the release at commit 8d0ac98.

    PYTHONPATH=THAT_COMMIT/src python tests/released/cache/make_entries.py

An entry's name and version are digests of its source's path and modification time. So they are
stored with placeholders, which `plant` fills in by that release's rule. This script checks that
the rule gives what the release wrote.
"""

import hashlib
import json
import os
import shutil
import tempfile
from pathlib import Path

import h5py
import nibabel
import numpy as np
import pydicom
import tifffile
import zarr

HERE = Path(__file__).resolve().parent
VALUES = np.arange(1, 97, dtype="u2").reshape(4, 4, 6)
SOURCES = ("plain.nii.gz", "sized.tif", "sparse.zarr", "lost.zarr", "parts.h5", "ct")


def write_sources():
    nibabel.Nifti1Image(VALUES, np.eye(4)).to_filename("plain.nii.gz")
    settings = {"resolution": (20000, 20000), "resolutionunit": "centimeter", "metadata": None}
    description = "ImageJ=1.51s\nimages=4\nslices=4\nunit=um\nspacing=2.0\n"
    tags = [(51123, "s", 0, json.dumps({"PixelSizeUm": 0.5}), True)]
    tifffile.imwrite(
        "sized.tif", VALUES, photometric=1, description=description, extratags=tags, **settings
    )
    for name, stored in ("sparse.zarr", slice(1, 4)), ("lost.zarr", slice(4)):
        array = zarr.create_array(name, shape=VALUES.shape, dtype="u2", chunks=(1, 4, 6))
        array[stored] = VALUES[stored]
    layout = h5py.VirtualLayout(VALUES.shape, "u2")
    for name, rows in ("top.h5", slice(0, 2)), ("bottom.h5", slice(2, 4)):
        with h5py.File(name, "w") as file:
            file["raw"] = VALUES[:, rows]
        layout[:, rows] = h5py.VirtualSource(name, "raw", (4, 2, 6))
    with h5py.File("parts.h5", "w") as file:
        file.create_virtual_dataset("raw", layout)
    write_series("ct")


def write_series(folder):
    os.mkdir(folder)
    for z, plane in enumerate(VALUES):
        dataset = pydicom.Dataset()
        dataset.SOPClassUID = pydicom.uid.CTImageStorage
        dataset.SOPInstanceUID, dataset.SeriesInstanceUID = f"1.2.{z}", "1.2"
        dataset.ImagePositionPatient, dataset.PixelSpacing = [0, 0, 2 * z], [1, 1]
        dataset.ImageOrientationPatient = [1, 0, 0, 0, 1, 0]
        dataset.set_pixel_data(plane, "MONOCHROME2", 16, generate_instance_uid=False)
        dataset.save_as(f"{folder}/{z}.dcm", enforce_file_format=True)


def digest(*values):
    return hashlib.sha256(repr(values).encode()).hexdigest()[:32]


def state_of(paths):
    """A folder stands for its files, and a key in a file for that file."""
    files = set()
    for path in map(Path, paths):
        files |= set(path.rglob("*")) if path.is_dir() else {path, path.parent}
    found = ((str(f), f.stat().st_size, f.stat().st_mtime_ns) for f in files if f.is_file())
    return digest(sorted(found))


def placeholders(source, paths):
    path = os.path.abspath(source)
    names = {"FOLDER": os.getcwd(), "NAME": digest(path, None, 0)}
    return names | {"SEEN": state_of([path]), "VERSION": state_of(paths)}


def plant(source, cache):
    """Puts the entry of a source in the working folder into a cache, and returns its folder."""
    record = (HERE / source / "source.json").read_text()
    record = record.replace("FOLDER/", json.dumps(os.path.join(os.getcwd(), ""))[1:-1])
    paths = list(map(os.path.normpath, json.loads(record)["array"]["paths"]))
    own = placeholders(source, paths)
    entry = Path(cache, "slabwise-cache-1", "entries", own["NAME"])
    entry.mkdir(parents=True, exist_ok=True)
    for placeholder, text in own.items():
        record = record.replace(placeholder, text)
    (entry / "source.json").write_text(record)
    for block in (HERE / source).glob("VERSION*"):
        shutil.copy(block, entry / block.name.replace("VERSION", own["VERSION"]))
    return entry


def fill_cache():
    import slabwise as sw
    from slabwise.cache import core, description

    cache = sw.Cache("cache")
    for source in ("plain.nii.gz", "sized.tif", "sparse.zarr", "ct"):
        cache(source)
    core.SMALL_BYTES, description._SMALLEST_PIECE_BYTES = 0, 1
    lost = cache("lost.zarr")
    parts = cache("parts.h5")
    # It is evicted, and so fetched again while a part is away.
    (block,) = Path("cache").glob(f"*/entries/{placeholders('parts.h5', [])['NAME']}/[0-9a-f]*")
    block.unlink()
    for array, path in (lost, "lost.zarr/c/2"), (parts, "bottom.h5"):
        os.rename(path, "away")
        assert not array.compute().all()
        os.rename("away", path)


def main():
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        write_sources()
        fill_cache()
        for source in SOURCES:
            (entry,) = Path("cache").glob(f"*/entries/{placeholders(source, [])['NAME']}")
            record = (entry / "source.json").read_text()
            own = placeholders(source, json.loads(record)["array"]["paths"])
            shutil.rmtree(HERE / source, ignore_errors=True)
            (HERE / source).mkdir()
            assert all(text in record for text in own.values()), source
            for placeholder, text in own.items():
                record = record.replace(text, placeholder)
            (HERE / source / "source.json").write_text(record)
            for block in entry.glob(f"{own['VERSION']}*"):
                shutil.copy(block, HERE / source / block.name.replace(own["VERSION"], "VERSION"))


if __name__ == "__main__":
    main()
