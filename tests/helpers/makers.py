"""Writes a 3D array in each format that slabwise reads, with that format's usual library.

Each maker returns what to pass to `sw.open`. A new format needs one row here.
"""

import bz2
import gzip
import json
import os
import shutil
from pathlib import Path

import h5py
import hdf5plugin
import mrcfile
import nibabel
import nrrd
import numpy as np
import pydicom
import SimpleITK
import tensorstore
import tifffile
from microscope_files import write_lif
from PIL import Image
from pydicom import uid
from pylibCZIrw import czi
from support import write_zarr

MAKERS = {}


def maker(name, path, **variants):
    def register(write):
        for variant, settings in (variants or {"": {}}).items():

            def make(values, settings=settings):
                write(values, path, **settings)
                return path

            MAKERS[f"{name} {variant}".strip()] = make
        return write

    return register


def big_endian(values):
    return values.astype(values.dtype.newbyteorder(">"))


@maker(
    "HDF5",
    "a.h5",
    contiguous={},
    gzip={"chunks": (2, 16, 20), "compression": "gzip", "shuffle": True},
    lzf={"chunks": (2, 16, 20), "compression": "lzf", "fletcher32": True},
    big_endian={"chunks": (3, 9, 7), "dtype": ">u2", "compression": "gzip"},
    blosc={"chunks": (2, 16, 20), **hdf5plugin.Blosc()},
    zstd={"chunks": (2, 16, 20), **hdf5plugin.Zstd()},
    lz4={"chunks": (2, 16, 20), "shuffle": True, **hdf5plugin.LZ4(nbytes=500)},
    bzip2={"chunks": (2, 16, 20), **hdf5plugin.BZip2()},
    bitshuffle={"chunks": (2, 16, 20), **hdf5plugin.Bitshuffle()},
)
def write_hdf5(values, path, **settings):
    with h5py.File(path, "w") as file:
        file.create_dataset("group/raw", data=values, **settings)


@maker(
    "TIFF",
    "a.tif",
    plain={},
    big={"bigtiff": True, "byteorder": ">"},
    strips={"compression": "lzw", "predictor": True, "rowsperstrip": 7},
    tiles={"compression": "zstd", "tile": (16, 16)},
    plain_tiles={"tile": (16, 32), "byteorder": ">"},
    volume={"tile": (2, 16, 16), "volumetric": True, "compression": "zlib"},
    imagej={"imagej": True, "metadata": {"axes": "ZYX"}},
    one_page={"imagej": True, "truncate": True, "metadata": {"axes": "ZYX"}},
    ome={"ome": True, "compression": "zlib", "metadata": {"axes": "ZYX"}},
)
def write_tiff(values, path, **settings):
    tifffile.imwrite(path, values, photometric="minisblack", **settings)


@maker("TIFF pages", "a.tif")
def write_with_pillow(values, path):
    first, *rest = map(Image.fromarray, values)
    first.save(path, save_all=True, append_images=rest)


@maker("OME-TIFF in files", "ome/0.ome.tif", own={}, companion={"has_companion": True})
def write_ome_files(values, path, has_companion=False):
    os.makedirs(folder := os.path.dirname(path), exist_ok=True)
    depth, rows, columns = values.shape
    head = '<OME xmlns="http://www.openmicroscopy.org/Schemas/OME/2016-06" UUID="urn:uuid:{}">'
    planes = "".join(
        f'<TiffData FirstZ="{z}" IFD="0" PlaneCount="1">'
        f'<UUID FileName="{z}.ome.tif">urn:uuid:{z}</UUID></TiffData>'
        for z in range(depth)
    )
    body = (
        f'<Image ID="Image:0"><Pixels ID="Pixels:0" DimensionOrder="XYZCT" Type="{values.dtype}" '
        f'SizeX="{columns}" SizeY="{rows}" SizeZ="{depth}" SizeC="1" SizeT="1" PhysicalSizeZ="3">'
        f'<Channel ID="Channel:0:0" SamplesPerPixel="1"/>{planes}</Pixels></Image></OME>'
    )
    if has_companion:
        Path(folder, "all.companion.ome").write_text(head.format("all") + body)
        body = '<BinaryOnly MetadataFile="all.companion.ome" UUID="urn:uuid:all"/></OME>'
    for z, plane in enumerate(values):
        settings = {"description": head.format(z) + body, "metadata": None, "ome": False}
        tifffile.imwrite(
            f"{folder}/{z}.ome.tif", plane, compression="zlib" * (z % 2) or None, **settings
        )


@maker("folder", "planes", tif={"suffix": "tif"}, png={"suffix": "png"}, npy={"suffix": "npy"})
def write_planes(values, path, suffix):
    os.makedirs(path, exist_ok=True)
    for z, plane in enumerate(values):
        name = f"{path}/z{z}.{suffix}"
        if suffix == "tif":
            tifffile.imwrite(name, plane, compression="lzw" * (z % 2) or None, rowsperstrip=z + 3)
        elif suffix == "png":
            Image.fromarray(plane).save(name)
        else:
            np.save(name, plane)


@maker("NIfTI", "a.nii", one={}, two={"kind": nibabel.Nifti2Image}, big_endian={"order": ">"})
@maker("NIfTI gzip", "a.nii.gz")
@maker("NIfTI pair", "a.img", plain={"kind": nibabel.Nifti1Pair})
def write_nifti(values, path, kind=nibabel.Nifti1Image, order="<"):
    header = kind.header_class(endianness=order)
    kind(values, np.eye(4), header, dtype=values.dtype).to_filename(path)


@maker("NRRD", "a.nrrd", **{name: {"encoding": name} for name in ("raw", "gzip", "bzip2", "ascii")})
@maker("NRRD detached", "a.nhdr", big_endian={"encoding": "raw", "is_big": True})
def write_nrrd(values, path, encoding, is_big=False):
    nrrd.write(
        path, big_endian(values) if is_big else values, {"encoding": encoding}, index_order="C"
    )


@maker("MetaImage", "a.mha", plain={}, zlib={"useCompression": True})
@maker("MetaImage detached", "a.mhd", plain={}, zlib={"useCompression": True})
def write_with_itk(values, path, **settings):
    SimpleITK.WriteImage(SimpleITK.GetImageFromArray(values), path, **settings)


def dicom_slice(plane, position, syntax=uid.ExplicitVRLittleEndian, **fields):
    dataset = pydicom.Dataset()
    dataset.SOPClassUID, dataset.SOPInstanceUID = uid.CTImageStorage, uid.generate_uid()
    dataset.SeriesInstanceUID, dataset.SeriesNumber, dataset.Modality = "1.2.3", 1, "CT"
    dataset.PatientName = "Private"
    dataset.ImagePositionPatient = list(position)
    dataset.ImageOrientationPatient, dataset.PixelSpacing = [1, 0, 0, 0, 1, 0], [0.5, 0.25]
    dataset.set_pixel_data(plane, "MONOCHROME2", fields.pop("BitsStored", 8 * plane.itemsize))
    dataset.update(fields)
    if syntax == uid.RLELossless:
        dataset.compress(syntax)
    dataset.file_meta.TransferSyntaxUID = syntax
    return dataset


@maker(
    "DICOM",
    "series",
    explicit={},
    implicit={"syntax": uid.ImplicitVRLittleEndian},
    deflated={"syntax": uid.DeflatedExplicitVRLittleEndian},
    rle={"syntax": uid.RLELossless},
)
def write_dicom(values, path, heights=None, **settings):
    os.makedirs(path, exist_ok=True)
    for z, plane in enumerate(values):
        dataset = dicom_slice(plane, (10, 20, heights[z] if heights else 2 * z), **settings)
        dataset.InstanceNumber = 100 - z
        dataset.save_as(f"{path}/{dataset.SeriesNumber}IM{z * 7 % 11}", enforce_file_format=True)


@maker(
    "N5",
    "a.n5",
    **{name: {"type": name} for name in ("raw", "gzip", "bzip2", "xz", "zstd")},
    zlib={"type": "gzip", "useZlib": True},
    blosc={"type": "blosc", "cname": "lz4", "clevel": 5, "shuffle": 1},
)
def write_n5(values, path, **compression):
    metadata = {"blockSize": [20, 16, 2], "compression": compression}
    folder = {"driver": "file", "path": os.path.abspath(path).replace(os.sep, "/") + "/raw/"}
    spec = {"driver": "n5", "kvstore": folder, "metadata": metadata}
    settings = {"shape": values.shape[::-1], "dtype": values.dtype, "delete_existing": True}
    tensorstore.open(spec, create=True, **settings).result().write(values.T).result()
    Path(path, "attributes.json").write_text(json.dumps({"n5": "2.0.0"}))


@maker("npy", "a.npy", c={}, fortran={"change": np.asfortranarray}, big={"change": big_endian})
def write_npy(values, path, change=np.asarray):
    np.save(path, change(values))


@maker("npz", "a.npz", plain={"save": np.savez}, deflated={"save": np.savez_compressed})
def write_npz(values, path, save):
    save(path, only=np.asfortranarray(values))


@maker("Zarr", "a.zarr", v2={"zarr_format": 2}, sharded={"shards": (4, 32, 20)})
def write_folder(values, path, **settings):
    write_zarr(path, values, (2, 16, 20), overwrite=True, **settings)


@maker("zipped Zarr", "a.zip")
def write_zip(values, path):
    write_folder(values, "unzipped", shards=(4, 32, 20))
    shutil.make_archive(path.removesuffix(".zip"), "zip", "unzipped")
    shutil.rmtree("unzipped")


@maker("NRRD in streams", "a.nrrd", gzip={"module": gzip}, bzip2={"module": bz2})
def write_joined_streams(values, path, module):
    sizes, encoding = " ".join(map(str, values.shape[::-1])), module.__name__
    header = (
        f"NRRD0004\r\ntype: unsigned short\r\ndimension: 3\r\nsizes: {sizes}\r\n"
        f"endian: little\r\nencoding: {encoding}\r\nbyte skip: 3\r\n\r\n"
    )
    parts = [b"abc", *(plane.tobytes() for plane in values)]
    Path(path).write_bytes(header.encode() + b"".join(map(module.compress, parts)))


@maker("CZI", "a.czi", plain={}, mosaic={"cut": 20, "compression": "zstd1:ExplicitLevel=1"})
def write_czi(values, path, cut=None, compression=None):
    Path(path).unlink(missing_ok=True)
    with czi.create_czi(path, compression_options=compression) as file:
        for z, plane in enumerate(values):
            for left, tile in zip((-7, 13), np.split(plane, [cut] if cut else [], 1)):
                file.write(tile, (left, 5), {"Z": z})


@maker("LIF", "a.lif")
def write_lif_stack(values, path):
    write_lif(path, {"stack": (np.ascontiguousarray(values), "ZYX")})


@maker("MRC", "a.mrc", plain={}, big_endian={"change": big_endian})
@maker("MRC gzip", "a.map.gz", plain={"compression": "gzip"})
def write_mrc(values, path, change=np.asarray, compression=None):
    mrcfile.new(path, change(values), compression, overwrite=True).close()


@maker("MGH", "a.mgh")
@maker("MGZ", "a.mgz")
def write_mgh(values, path):
    nibabel.MGHImage(values, np.eye(4)).to_filename(path)


@maker("installed reader", "a.toy")
def write_toy(values, path):
    Path(path).write_bytes(b"TOY!" + np.array(values.shape, "<u4").tobytes() + values.tobytes())
