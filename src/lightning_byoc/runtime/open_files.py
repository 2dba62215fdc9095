"""The files that this process holds open for writing, whose latest content may still be in memory."""

import bz2
import fcntl
import gc
import gzip
import io
import lzma
import os
import sys
import tarfile
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from lightning_byoc.runtime.databases import is_database

# The abstract class is ten times as slow to test.
_FILE = io.IOBase.__mro__[1]
# These keep an index or a checksum of what they have written, under this attribute.
_CONTAINERS = {
    gzip.GzipFile: "fileobj",
    bz2.BZ2File: "_fp",
    lzma.LZMAFile: "_fp",
    zipfile.ZipFile: "fp",
    tarfile.TarFile: "fileobj",
}


def flush_all(commits: bool = False) -> set[int]:
    """Return the descriptors of the files that are plain streams of bytes or text."""
    plain, contained = set(), set()
    database = getattr(sys.modules.get("sqlite3"), "Connection", ()) if commits else ()
    # The other containers are files.
    kinds = (_FILE, database, zipfile.ZipFile, tarfile.TarFile)
    for holder in [it for it in gc.get_objects() if issubclass(type(it), kinds)]:
        kind = type(holder)
        with suppress(Exception):  # it is closed, or another thread's
            if issubclass(kind, _FILE):
                holder.flush()
            if issubclass(kind, database):
                holder.commit()
            elif kind is io.FileIO:
                plain.add(holder.fileno())
            elif kind in _CONTAINERS:
                contained.add(getattr(holder, _CONTAINERS[kind]).fileno())
    return plain - contained


def flush_results(holds_results: Callable[[Path], bool]) -> set[Path]:
    """Return the open files that are more than a plain stream, such as a memory map or a database."""
    held = held_open(holds_results)
    # Finding the objects takes a while, so that is done only if there are any.
    plain = flush_all(commits=True) if held else set()
    return {path for descriptor, path in held.items() if descriptor not in plain}


def held_by_other_programs() -> set[Path]:
    """The files that this process's children write to, such as a tracker's uploader. Only Linux tells."""
    held = set()
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            held |= {file.path for file in child.open_files() if getattr(file, "mode", "r") != "r"}
    return set(map(Path, held - {file.path for file in psutil.Process().open_files()}))


def survives_rewriting(path: Path) -> bool:
    """A memory map and SQLite notice that their file has changed. Other holders would damage it."""
    maps = Path("/proc/self/maps")
    return is_database(path) or (maps.exists() and os.fsencode(path) + b"\n" in maps.read_bytes())


@contextmanager
def following_their_ends(holds_results: Callable[[Path], bool]) -> Iterator[None]:
    """A writer that stands at the end of its file stands at the new end afterwards."""
    at_end = [it for it in held_open(holds_results) if os.lseek(it, 0, os.SEEK_CUR) == os.fstat(it).st_size]
    yield
    for descriptor in at_end:
        with suppress(OSError):
            os.lseek(descriptor, 0, os.SEEK_END)


def redirect_writers(old: Path, new: Path) -> None:
    """What this process holds open for writing goes on in another file, at the same place."""
    for descriptor in held_open(old.__eq__):
        reopened = os.open(new, fcntl.fcntl(descriptor, fcntl.F_GETFL))
        os.lseek(reopened, os.lseek(descriptor, 0, os.SEEK_CUR), os.SEEK_SET)
        os.dup2(reopened, descriptor, inheritable=False)
        os.close(reopened)


def held_open(holds_results: Callable[[Path], bool]) -> dict[int, Path]:
    held = {}
    for file in psutil.Process().open_files():
        with suppress(OSError):  # another thread has closed it
            is_written = fcntl.fcntl(file.fd, fcntl.F_GETFL) & (os.O_WRONLY | os.O_RDWR)
            if is_written and file.fd > 2 and holds_results(Path(file.path)):
                held[file.fd] = Path(file.path)
    return held
