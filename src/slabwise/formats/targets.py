"""Tells from a target's name which format to write."""

from __future__ import annotations

import os
import re
from dataclasses import replace

from slabwise.formats import kinds
from slabwise.formats.updating import Updatable
from slabwise.formats.writer import SaveRequest, Writer, check_flag
from slabwise.formats.zarr.documents import split_at_root
from slabwise.formats.zarr.writing import labels, vcf
from slabwise.formats.zarr.writing.target import Target
from slabwise.formats.zarr.writing.transactions import (
    FolderTransaction,
    Transaction,
    ZipTransaction,
)
from slabwise.formats.zarr.writing.writer import ZarrWriter
from slabwise.geometry.messages.remedies import spelled
from slabwise.geometry.messages.warning import warn
from slabwise.geometry.metadata.space import Fill
from slabwise.storage.locations import (
    PathLike,
    StorageOptions,
    as_text,
    base_name,
    is_url,
    local_path,
    refuse_options,
)
from slabwise.storage.names import check_local_names, check_path, check_zarr_key, refuse_pattern
from slabwise.storage.remote.store import RemoteStore, remote_store
from slabwise.storage.stores import FolderStore, Store, clean_key, join

_ZARR_SUFFIXES = ("", ".zarr", ".zr", ".vcz", ".zip", ".ozx")
_ZIPPED = (".zip", ".ozx")
_INSIDE_HDF5 = re.compile(r"(.*?\.(?:h5|hdf5)):?[/\\](.+)", re.IGNORECASE)
_OME_NAME = re.compile(r"\.ome\.zarr(\.zip$|$|[/\\])|\.ozx$", re.IGNORECASE)
_CHOICES = ".zarr, .ome.zarr, .ozx, .h5, .tif, .ij.tif, .nii, .nii.gz, .mrc, .png or .npy"


def holds_only_numbers(target: PathLike) -> bool:
    """Whether the target is an image that cannot hold a structured dtype."""
    is_tiff = kinds.kind_by_name(base_name(target)) is kinds.TIFF
    return is_tiff or bool(_OME_NAME.search(as_text(target)))


def writer_for(
    target: PathLike, key: str | None, request: SaveRequest, options: StorageOptions
) -> Writer:
    """A writer that has checked the request, and has not yet changed anything."""
    target, key = _outside_hdf5(target, key)
    name = base_name(target)
    if not kinds.is_ome_tiff(name):
        request.refuse(name, "quality")
    if (make := kinds.writer_by_name(name)) is None:
        return _zarr_writer(target, key, request, options)
    request.refuse(name, "ome_version", *([] if kinds.is_ome_tiff(name) else ["levels"]))
    if request.resume:
        raise ValueError(f"only .zarr and .ome.zarr can resume, and not {name}")
    if is_url(target):
        raise ValueError(f"only Zarr can be saved to a URL; save {name} locally, and upload it")
    refuse_options(target, options)
    path = local_path(target)
    if kinds.kind_by_name(name) is kinds.HDF5:
        writer: Writer = make(path, "" if key is None else clean_key(key), request)
    elif key is None:
        writer = make(path, request)
    else:
        raise ValueError(f"{path} holds one array, and takes no key")
    return writer


def _outside_hdf5(target: PathLike, key: str | None) -> tuple[PathLike, str | None]:
    """Splits a path that leads into an HDF5 file, as "scan.h5/raw" does."""
    inside = not is_url(target) and _INSIDE_HDF5.fullmatch(as_text(target))
    if inside and not os.path.isdir(inside[1]):
        return inside[1], f"{inside[2]}/{key or ''}"
    return target, key


def updatable(target: PathLike, key: str | None, options: StorageOptions) -> Updatable:
    """The place of an array that is to be appended to, or to have a region replaced."""
    target, key = _outside_hdf5(target, key)
    name = base_name(target)
    is_hdf5 = kinds.kind_by_name(name) is kinds.HDF5
    if (
        is_url(target)
        or name.lower().endswith(_ZIPPED)
        or (kinds.writer_by_name(name) and not is_hdf5)
    ):
        raise ValueError(
            "only a local .zarr, .ome.zarr or .h5 can be appended to or written in regions, and "
            f"not {'a URL' if is_url(target) else name}; fill one of those, and then save a copy"
        )
    if is_hdf5:
        from slabwise.formats.hdf5.updates import Hdf5Place

        refuse_options(target, options)
        return Hdf5Place(local_path(target), "" if key is None else clean_key(key))
    from slabwise.formats.zarr.writing.updates import ZarrPlace

    return ZarrPlace(Target(*_located(target, key, options, ".zarr, .ome.zarr or .h5"), None))


def _zarr_writer(
    target: PathLike, key: str | None, request: SaveRequest, options: StorageOptions
) -> Writer:
    store, inner = _located(target, key, options, _CHOICES)
    image = labels.image_of(store, inner)
    is_ome = bool(image) or bool(_OME_NAME.search(store.locate(inner)))
    if is_ome and not image and inner.split("/")[-2:-1] == [labels.FOLDER]:
        raise FileNotFoundError(
            f"{store.locate(inner)} would be labels of no image; save that first"
        )
    if labels.image_of(store, join(inner, "NAME")):
        warn(
            f"other programs expect {store.locate(inner)} to be a list of label images, and will "
            'not find this one; save it under a key such as "labels/cells"'
        )
    if is_ome and request.zarr_format == 2 and (request.ome_version or store.path.endswith(".ozx")):
        raise ValueError("an .ozx file, and OME-Zarr from version 0.5 on, need Zarr version 3")
    formats, holds = (request.zarr_format, 3), "image" if is_ome else "array"
    transaction = _transaction(
        store, inner, formats, holds, request.overwrite, bool(request.resume)
    )
    if is_ome:
        from slabwise.formats.zarr.writing.ome_writer import OmeWriter

        return OmeWriter(transaction, request, image)
    request.refuse("plain Zarr (a pyramid's name ends in .ome.zarr)", "levels", "ome_version")
    has_dimensions = key and transaction.zarr_format == 2 and request.meta.names
    if has_dimensions and request.meta.fill_value is None:
        # In a group that xarray may open, a fill value of 0 would turn each 0 into NaN.
        request = replace(request, meta=replace(request.meta, fill_value=Fill.NULL))
    return ZarrWriter(transaction, vcf.fitted(request, store, inner))


def group_transaction(
    target: PathLike,
    key: str | None,
    formats: tuple[int | None, int],
    overwrite: bool,
    options: StorageOptions,
) -> Transaction:
    """`formats` are the version that the user asked for, and the one to use otherwise."""
    check_flag("overwrite", overwrite)
    if base_name(target).lower().endswith(".ozx"):
        raise ValueError("an .ozx file holds one image; save a group as .zarr or .zip")
    store, inner = _located(target, key, options, ".zarr or .zip, as a group must")
    return _transaction(store, inner, formats, "group", overwrite)


def _located(
    target: PathLike, key: str | None, options: StorageOptions, choices: str
) -> tuple[Store, str]:
    name, inner = base_name(target), "" if key is None else clean_key(key)
    store: Store
    if is_url(target):
        refuse_pattern(name)
        store, outer = remote_store(as_text(target), options)
        if store.connection.is_http or name.endswith(_ZIPPED):
            raise ValueError(f"cannot save to {store.path}; only Zarr folders on S3 and the like")
    else:
        refuse_options(target, options)
        path = local_path(target)
        root, outer = (path, "") if name.endswith(_ZIPPED) else split_at_root(path)
        store = FolderStore(root)
    suffix = os.path.splitext(name)[1]
    # Within a group a name may be any key, such as "0.5", but not what looks like a file's.
    if suffix not in _ZARR_SUFFIXES and (not outer or suffix[1:2].isalpha()):
        raise ValueError(
            f"cannot tell a format that slabwise writes from {name!r}; end it in {choices}"
        )
    check_zarr_key(inner := join(outer, inner).rstrip("/"))
    if not is_url(target):
        # Joined to a path, a key such as "c:x" would be taken for a drive.
        check_local_names(inner)
        check_path(store.locate(inner))
    return store, inner


def _transaction(
    store: Store,
    key: str,
    formats: tuple[int | None, int],
    holds: str,
    overwrite: bool,
    resumes: bool = False,
) -> Transaction:
    if formats[0] not in (None, 2, 3):
        raise ValueError(f"{spelled('zarr_format')} must be 2 or 3, not {formats[0]!r}")
    if isinstance(store, RemoteStore):
        from slabwise.formats.zarr.writing.uploading import RemoteTarget, RemoteTransaction

        return RemoteTransaction(
            RemoteTarget(store, key, *formats, holds=holds), overwrite, resumes
        )
    if store.path.lower().endswith(_ZIPPED) and not os.path.isdir(store.path):
        if key:
            raise ValueError(f"a zip file is written whole, so {store.path} cannot take a key")
        if resumes:
            raise ValueError(f"a zip file is written whole, so {store.path} cannot be resumed")
        return ZipTransaction(store.path, formats[0] or formats[1], overwrite)
    return FolderTransaction(Target(store, key, *formats, holds=holds), overwrite, resumes)
