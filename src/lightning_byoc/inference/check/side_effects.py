"""A step that is run only for a check must leave nothing in the log or in the user's files."""

import gc
import io
import os
import shutil
import sys
import tempfile
import warnings
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout, suppress
from pathlib import Path
from typing import Any

from lightning_byoc.runtime import write_watch


@contextmanager
def without_side_effects(handles: Iterable[Any] = ()) -> Iterator[None]:
    """It hears of the files that `write_watch` tells of. `handles` are what the model holds open."""
    sys.stdout.flush()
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

        for file in filter(None, map(_file_behind, [*handles, sys.__stdout__, sys.__stderr__])):
            with suppress(OSError, ValueError):  # it is closed
                _divert(file, undo)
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


def _file_behind(handle: Any) -> Any:
    """A CSV writer holds its file's `write`."""
    holders = [handle, *(getattr(it, "__self__", None) for it in gc.get_referents(handle))]
    return next((it for it in holders if isinstance(it, io.IOBase)), None)


def _divert(file: Any, undo: ExitStack) -> None:
    """Cutting the file back afterwards would also cut what another process has appended."""
    if file.writable() and not file.readable():
        file.flush()
        undo.callback(os.close, original := os.dup(file.fileno()))
        undo.callback(os.dup2, original, file.fileno(), inheritable=False)
        undo.callback(lambda: file.closed or file.flush())
        with Path(os.devnull).open("wb") as nowhere:
            os.dup2(nowhere.fileno(), file.fileno())
