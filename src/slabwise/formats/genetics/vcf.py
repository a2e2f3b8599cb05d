"""VCF and BCF. bio2zarr converts a file once, into a VCF Zarr in the default cache.

It runs as a program of its own. In ours, its workers would run the user's script again.
"""

from __future__ import annotations

import os
import subprocess
import sys

from slabwise.formats.bases.raw import content_head
from slabwise.formats.container import Container, Opened
from slabwise.formats.zarr.groups import ZarrGroup
from slabwise.formats.zarr.reading.opening import open_zarr
from slabwise.geometry.messages.warning import warn
from slabwise.runtime.extras import require_installed
from slabwise.runtime.options import setting
from slabwise.runtime.progress import is_wanted
from slabwise.storage.cache_folder import Folder, Unstorable, default_folder, mark_used
from slabwise.storage.files import File, require_local
from slabwise.storage.inflate import GZIP_MAGIC
from slabwise.storage.stamps import await_tick, digest
from slabwise.storage.stores import FolderStore, clean_key

CALLS = "call_genotype"
_BGZF_START, _BGZF_END = b"\x1f\x8b\x08\x04", b"BC\x02\0\x1b\0\x03\0" + bytes(8)
_SHARED_ABOVE_BYTES = 2**24
"""For a smaller file, starting worker processes takes longer than the work."""
_KEPT_OUTPUT_BYTES = 2**12
_INDEXING = """
import sys, pysam, pysam.bcftools as bcftools
kind, copy, source = sys.argv[1:]
bcftools.view("--no-version", kind, "-o", copy, source, catch_stdout=False)
try:
    bcftools.index(copy)
except pysam.SamtoolsError:
    sys.exit("its variants cannot be indexed")
"""


def open_file(file: File, key: str | int | None, level: int) -> Opened:
    return open_zarr(_converted(file), CALLS if key in (None, "") else clean_key(key), level)


def open_container(file: File, key: str) -> Container:
    return ZarrGroup(_converted(file), key)


def _converted(file: File) -> FolderStore:
    require_local(file, "VCF")
    folder, name = Folder(default_folder(), None, False), digest("VCF Zarr", file.guarded_path)
    await_tick([os.stat(file.path).st_mtime_ns])
    with folder.making(path := folder.path(name, digest(file.stamp))):
        if not os.path.isdir(path):
            folder.discard(name)
            try:
                with folder.adding(path, file.size) as draft:
                    _convert(file, draft)
                    file.check()
            except Unstorable as problem:
                raise OSError(
                    f"cannot convert {file.name} into the cache in {folder.parent}: {problem}; "
                    "choose another folder with SLABWISE_CACHE"
                ) from None
    mark_used(path)
    return FolderStore(path)


def _convert(file: File, target: str) -> None:
    require_installed(("bio2zarr", "cyvcf2", "pysam"), "genetics", f"reading {file.name}")
    is_gzip = file.head(2) == GZIP_MAGIC
    # htslib only warns of a file that was cut between two blocks.
    if file.head(4) == _BGZF_START and not (
        file.size > len(_BGZF_END)
        and file.read(file.size - len(_BGZF_END), len(_BGZF_END)).tobytes() == _BGZF_END
    ):
        raise OSError(
            f"{file.name} is damaged: it is truncated, since bgzip's last block is missing"
        )
    if file.head(2) == b"##" and file.read(file.size - 1, 1).tobytes() != b"\n":
        warn(f"{file.name} does not end in a line break, so its last variant may be cut short")
    source, folder = file.path, os.path.dirname(target)
    if not _has_index(source):
        # bio2zarr needs one for several contigs, and to share the work.
        is_binary = content_head(file, 3, is_gzip) == b"BCF"
        source = os.path.join(folder, "indexed.bcf" if is_binary else "indexed.vcf.gz")
        _run(file, ["-c", _INDEXING, "-Ob1" if is_binary else "-Oz1", source, file.path], folder)
    workers = setting("workers") if file.size > _SHARED_ABOVE_BYTES else 0
    options = f"--worker-processes={workers}", "--progress" if is_wanted() else "--no-progress"
    _run(file, ["-m", "bio2zarr", "vcf2zarr", "convert", source, target, *options], folder)
    for name in set(os.listdir(folder)) - {os.path.basename(target)}:
        os.remove(os.path.join(folder, name))


def _has_index(path: str) -> bool:
    """One that is older than its file may describe another version of it."""
    found = list(filter(os.path.exists, (f"{path}.csi", f"{path}.tbi")))
    return bool(found) and min(map(os.path.getmtime, found)) >= os.path.getmtime(path)


def _run(file: File, arguments: list[str], folder: str) -> None:
    said, shows = b"", is_wanted()
    with subprocess.Popen(
        [sys.executable, "-P", *arguments],
        bufsize=0,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        env={**os.environ, "TMPDIR": folder},
    ) as process:
        try:
            while process.stdout and (piece := process.stdout.read(_KEPT_OUTPUT_BYTES)):
                said = (said + piece)[-_KEPT_OUTPUT_BYTES:]
                if shows:
                    print(piece.decode(errors="replace"), end="", file=sys.stderr, flush=True)
        except BaseException:
            process.terminate()
            raise
    if process.returncode:
        last = (said.decode(errors="replace").strip().splitlines() or ["no message"])[-1]
        raise ValueError(
            f"cannot convert {file.name}, which may be truncated or unsorted, or lack lines in "
            f"its header ({last}); "
            "`bcftools sort` sorts a file, or names the line at fault"
        )
