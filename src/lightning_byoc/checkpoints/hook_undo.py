"""A restart runs an epoch's start hooks again, and must be able to take back what they did to files."""

import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

from lightning_byoc.runtime import write_watch
from lightning_byoc.runtime.workspace import Workspace


class HookUndo:
    def __init__(self, workspace: Workspace, notes_edits: bool) -> None:
        """Without `notes_edits`, it notes only what appears or goes, and so copies no growing log."""
        self._workspace, self._notes_edits = workspace, notes_edits
        self.copies = Path(tempfile.mkdtemp(dir=workspace.scratch))
        # The copy of what each was before, if it was there, is named after its place among these.
        self.paths: dict[Path, None] = {}

    def record(self) -> None:
        """From now on, until the watch's listeners are cleared."""
        for number in range(len(self.paths)):
            remove(self.copies / str(number))
        self.paths = {}
        write_watch.listeners.append(self._before_use)

    def undo(self) -> None:
        for number, path in reversed([*enumerate(self.paths)]):
            if self._workspace.is_own(path):
                copy = self.copies / str(number)
                # A file is rewritten in place, because it may be open.
                if copy.is_symlink() or not (copy.is_file() and path.is_file()):
                    remove(path)
                _copy(copy, path)

    def _before_use(self, path: Path, use: write_watch.Use) -> None:
        counts = use in ("make", "remove") or (use == "edit" and self._notes_edits)
        if counts and self._workspace.is_own(path) and path not in self.paths:
            self.paths[path] = None
            _copy(path, self.copies / str(len(self.paths) - 1))


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        with suppress(FileNotFoundError, NotADirectoryError):
            path.unlink()


def _copy(source: Path, destination: Path) -> None:
    if source.is_dir() and not source.is_symlink():
        shutil.copytree(source, destination, symlinks=True)
    elif source.is_file() or source.is_symlink():
        destination.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(source, destination, follow_symlinks=False)
