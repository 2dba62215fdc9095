"""Every rank repeats the file calls of a script for one device, and each must take effect only once.

The ranks of one host share its disk, so all but the first write to private copies. On another host, the
first host's files are there before the script's own line would make them.
"""

import builtins
import os
import shutil
import tempfile
from collections.abc import Callable
from contextlib import closing, suppress
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from lightning_byoc.compat.patching import wrap_file_function
from lightning_byoc.frontends.script.shared_files import SharedFiles
from lightning_byoc.runtime import write_watch
from lightning_byoc.runtime.databases import is_database
from lightning_byoc.runtime.distributed import DistContext
from lightning_byoc.runtime.open_files import redirect_writers
from lightning_byoc.runtime.workspace import Workspace, is_in


class RepeatedWrites:
    def __init__(self, workspace: Workspace, ranks: DistContext, files: SharedFiles) -> None:
        self._workspace, self._ranks, self._files = workspace, ranks, files
        # How long each file was before the first rank appended to it, with the lines that this rank now runs.
        self.appended_by_first: dict[Path, int] = {}
        self._private: dict[Path, Path] = {}
        # The files that no other rank of the host writes, such as those that are named after this one.
        self._own: set[Path] = set()
        self._folder = Path(tempfile.mkdtemp(dir=workspace.scratch))
        self.is_paused = False
        # Until a Trainer shows what the script is for, the first length of each copy that it appends to.
        self._undecided: dict[Path, int] | None = {} if ranks.local_rank else None

    def install(self) -> None:
        wrap_file_function(builtins, "open", self._open)
        wrap_file_function(torch, "save", self._save)
        for name in ("sqlite3", "sqlite3.dbapi2") if find_spec("_sqlite3") else ():
            wrap_file_function(import_module(name), "connect", self._connect)
        for module, name in (
            (os, "mkdir"),
            (os, "remove"),
            (os, "unlink"),
            (os, "rmdir"),
            (shutil, "rmtree"),
        ):
            wrap_file_function(module, name, self._make_or_remove)
        for name in ("rename", "replace"):
            wrap_file_function(os, name, self._rename)
        for name in vars(os).keys() & {
            "stat",
            "access",
            "chmod",
            "utime",
            "listxattr",
            "getxattr",
            "setxattr",
        }:
            wrap_file_function(os, name, self._use_attributes)

    def decide(self, is_repeat: bool) -> None:
        """A log is often opened before the first Trainer. Unless this rank is a repeat, its lines count."""
        undecided, self._undecided = self._undecided or {}, None
        for path, length in () if is_repeat else undecided.items():
            private = self._private.pop(path)
            with path.open("ab") as file:
                file.write(private.read_bytes()[length:])
            redirect_writers(private, path)

    def publish(self) -> None:
        """Call this once the host's first rank has got as far, and with the writes paused."""
        for path, private in self._private.items():
            if private.exists() and not path.exists():
                path.parent.mkdir(parents=True, exist_ok=True)
                shutil.copy2(private, path)
                redirect_writers(private, path)
                self._own.add(path)
            if not is_database(private):  # an open connection would refuse to write
                private.unlink(missing_ok=True)
        self._private, self.appended_by_first = {}, {}

    def _result(self, name: Any) -> Path | None:
        """Its full path, if it names something that the script could keep."""
        if self.is_paused or not isinstance(name, str | bytes | os.PathLike):
            return None
        path = write_watch.located(name)
        is_kept = self._workspace.holds_results(path) or is_in(path, [self._workspace.checkpoints])
        return path if is_kept else None

    def _repeated(self, name: Any) -> Path | None:
        path = self._result(name) if self._ranks.repeats_first_rank else None
        return None if path in self._own else path

    def _open(self, stock: Callable[..., Any], file: Any, mode: str = "r", *given: Any, **named: Any) -> Any:
        if "a" in mode and (path := self._result(file)):
            self._files.appended.setdefault(path, path.stat().st_size if path.exists() else 0)
        if self._undecided is not None and (path := self._result(file)):
            if "a" in mode and path not in self._undecided and path.parent.is_dir():
                self._private[path] = copy = self._copy_of(path)
                copy.touch()
                self._undecided[path] = copy.stat().st_size
            return stock(self._private.get(path, file), mode, *given, **named)
        writes = not set(mode).isdisjoint("wax+")
        # An opener, such as tempfile's, decides by itself what the name means.
        if (writes or self._private) and not named.get("opener"):
            file = self._place(file, writes, keeps_content="w" not in mode and "x" not in mode)
        return stock(file, mode, *given, **named)

    def _save(self, stock: Callable[..., Any], obj: Any, f: Any, *given: Any, **named: Any) -> Any:
        return stock(obj, self._place(f, writes=True, keeps_content=False), *given, **named)

    def _connect(self, stock: Callable[..., Any], database: Any, *given: Any, **named: Any) -> Any:
        is_file = database not in ("", ":memory:") and not named.get("uri")
        if is_file and self._ranks.local_rank and (path := self._repeated(database)):
            if path not in self._private:
                self._private[path] = copy = Path(tempfile.mkdtemp(dir=self._folder), path.name)
                with closing(stock(copy)) as new:
                    if os.path.lexists(path):  # unlike a copy of the file, this waits for a writer
                        with closing(stock(path)) as old:
                            old.backup(new)
            database = self._place(database, writes=True, keeps_content=False)
        return stock(database, *given, **named)

    def _place(self, name: Any, writes: bool, keeps_content: bool) -> Any:
        if not (path := self._repeated(name)):
            return name
        if not writes:
            return self._private.get(path, name)
        write_watch.written.add(path)
        if self._ranks.local_rank and path not in self._private:
            self._private[path] = self._copy_of(path if keeps_content else None)
        place = self._private.get(path, name)
        if (length := self.appended_by_first.pop(path, None)) is not None and keeps_content:
            os.truncate(place, length)
        return place

    def _copy_of(self, path: Path | None) -> Path:
        copy = Path(tempfile.mkdtemp(dir=self._folder), path.name if path else "file")
        if path and path.is_file():
            shutil.copyfile(path, copy)
        return copy

    def _use_attributes(self, stock: Callable[..., Any], path: Any, *given: Any, **named: Any) -> Any:
        """The host's first rank may not have written the real file yet."""
        # The name is compared first, because finding a full path calls `stat` too.
        if self._private and any(str(path).endswith(it.name) for it in list(self._private)):
            path = self._place(path, writes=False, keeps_content=True)
        return stock(path, *given, **named)

    def _make_or_remove(self, stock: Callable[..., Any], path: Any, *given: Any, **named: Any) -> None:
        if named.get("dir_fd") is not None or not (repeated := self._repeated(path)):
            stock(path, *given, **named)
        elif self._ranks.local_rank and stock.__name__ != "mkdir":
            self._private.pop(repeated, None)
        elif not self._ranks.local_rank:
            with suppress(FileExistsError if stock.__name__ == "mkdir" else FileNotFoundError):
                stock(path, *given, **named)

    def _rename(self, stock: Callable[..., Any], src: Any, dst: Any, **named: Any) -> None:
        old, new = self._repeated(src), self._repeated(dst)
        if any(it is not None for it in named.values()) or not new:
            stock(self._private.pop(old, src) if old else src, dst, **named)
        elif not self._ranks.local_rank:
            with suppress(FileNotFoundError):
                stock(src, dst)
        elif old in self._private:
            self._private[new] = self._private.pop(old)
        elif not old:
            stock(src, self._place(dst, writes=True, keeps_content=False))
