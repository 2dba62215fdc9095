"""A step that is run only for a check must leave nothing in the log or in the user's files."""

import io
import os
import shutil
import sys
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout, suppress
from pathlib import Path

from lightning_byoc.runtime import write_watch
from lightning_byoc.runtime.open_files import flush_all, held_open


@contextmanager
def without_side_effects() -> Iterator[None]:
    """It hears of the files that `write_watch` tells of, and sees those that are open already."""
    with ExitStack() as undo:
        copies, seen = Path(undo.enter_context(tempfile.TemporaryDirectory())), set()

        def before_use(path: Path, use: write_watch.Use) -> None:
            if use == "read" or path in seen or path.is_relative_to(copies) or "__pycache__" in path.parts:
                return
            seen.add(path)
            if path.is_file():
                undo.callback(shutil.copyfile, shutil.copyfile(path, copies / str(len(seen))), path)
            elif use == "make":
                undo.callback(_remove, path)

        if held := held_open(Path.is_file):
            flush_all()
            for descriptor in held:
                undo.callback(_cut_back, descriptor, os.fstat(descriptor).st_size)
            undo.callback(flush_all)
        sys.stdout.flush()
        with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            write_watch.listeners.append(before_use)
            try:
                yield
            finally:
                write_watch.listeners.remove(before_use)


def _remove(path: Path) -> None:
    with suppress(OSError):
        path.rmdir() if path.is_dir() else path.unlink()


def _cut_back(descriptor: int, size: int) -> None:
    with suppress(OSError):
        if os.lseek(descriptor, 0, os.SEEK_CUR) == os.fstat(descriptor).st_size > size:
            os.ftruncate(descriptor, size)
            os.lseek(descriptor, size, os.SEEK_SET)
