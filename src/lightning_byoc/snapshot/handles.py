"""How another process can open the same file, database or kind of lock."""

import csv
import gc
import io
import logging
import mmap
import os
import sys
import threading
from contextlib import suppress
from typing import Any

import numpy as np

from lightning_byoc.snapshot import rebuild
from lightning_byoc.snapshot.inner_state import reduced
from lightning_byoc.snapshot.kinds import LOCKS

FILES = (io.TextIOWrapper, io.BufferedReader, io.BufferedWriter, io.BufferedRandom, io.FileIO)
_CSV_WRITER = type(csv.writer(io.StringIO()))
_CSV_OPTIONS = ("delimiter", "doublequote", "escapechar", "lineterminator", "quotechar", "quoting")
_PICKLED_AS_USUAL = (logging.Logger, threading.Condition, threading.Event, threading.Semaphore)


def reopening(handle: Any) -> tuple[Any, ...] | None:
    """A function and its arguments, or None for a handle that the user's code has to make again."""
    cls, sqlite = type(handle), sys.modules.get("sqlite3")
    if cls in LOCKS:
        return rebuild.lock, (cls is LOCKS[1],)
    if issubclass(cls, _PICKLED_AS_USUAL):
        return tuple(reduced(handle))
    if cls in FILES:
        return _reopening_file(handle)
    if cls is _CSV_WRITER:
        (write,) = (it for it in gc.get_referents(handle) if hasattr(it, "__self__"))
        options = {name: getattr(handle.dialect, name) for name in _CSV_OPTIONS}
        return rebuild.csv_writer, (write.__self__, options)
    if cls is np.memmap and isinstance(handle.base, mmap.mmap):
        mode = handle.mode.replace("w+", "r+")
        return np.memmap, (str(handle.filename), handle.dtype, mode, handle.offset, handle.shape)
    if sqlite and cls is sqlite.Cursor:
        return (sqlite.Cursor, (handle.connection,)) if reopening(handle.connection) else None
    if sqlite and cls is sqlite.Connection:
        with suppress(sqlite.Error):  # it is closed, or another thread's
            if name := handle.execute("pragma database_list").fetchone()[2]:
                return rebuild.database, (name, handle.isolation_level, handle.row_factory)
    return None


def _reopening_file(file: Any) -> tuple[Any, ...] | None:
    name = getattr(file, "name", None)
    if file.closed or not isinstance(name, str | os.PathLike) or not os.path.isfile(name):  # noqa: PTH113
        return None
    # `tell` refuses a text file that is being iterated over, which then counts as lost.
    position = file.tell()
    is_at_end = file.writable() and position >= os.fstat(file.fileno()).st_size
    return rebuild.file, (
        os.fspath(name),
        file.mode,
        None if is_at_end else position,
        getattr(file, "encoding", None),
    )
