"""Where the user's code writes on this host, and what it has changed there."""

import os
import shutil
import stat
import sys
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from lightning_byoc.sagemaker.job import SOURCE_CHANNEL, TRACE_VARIABLE, Job
from lightning_byoc.sagemaker.model_folder import BESIDE_OWN
from lightning_byoc.sagemaker.settings import Settings

_SYSTEM_FOLDERS = ("/dev", "/proc", "/sys", "/run", "/usr", sys.prefix, sys.base_prefix)
_CACHE_VARIABLES = (
    "_CACHE",
    "_CACHE_DIR",
    "_CACHE_HOME",
    "HF_HOME",
    "TORCH_HOME",
    "MPLCONFIGDIR",
    "CACHEPREFIX",
)
_ROOM_TO_CHECK_BYTES = 2**30
# A script's workers list here which of this host's names in the output folder no earlier host has.
UNIQUE_NAMES = "unique-names.json"


class Stamp(NamedTuple):
    """Tells a file, a link or a folder from what it was before. A folder's content does not count."""

    kind: int
    size: int = 0
    # No program can set this time back.
    changed_at_ns: int = 0
    inode: int = 0


Listing = dict[Path, Stamp]


class Workspace:
    """The working folder and SageMaker's output folders are listed. What is written elsewhere is noted."""

    def __init__(self, job: Job, scratch: Path, private: Path | None) -> None:
        """`private` surrounds a working folder that is the job's own copy of the source."""
        self.job, self.scratch, self.private = job, scratch.resolve(), private
        self.source, self.output = job.source_dir.resolve(), job.output_data_dir.resolve()
        self.model, self.checkpoints = job.model_dir.resolve(), job.checkpoint_dir.resolve()
        self.channels = {name: it.folder.resolve() for name, it in job.channels.items()}
        self.channels.pop(SOURCE_CHANNEL, None)
        self.runs_script = bool(job.command) and Settings.read(job.hyperparameters).task == "fit"
        # Nobody else writes in these, so a restart may put them back exactly as they were.
        self._own = [self.output, self.model, *filter(None, [private])]
        self._listed = [*self._own, *[self.source] * (not private and bool(job.has_source or job.command))]
        self._skipped = {
            job.root.resolve(),
            self.checkpoints,
            self.output / BESIDE_OWN,
            self.model / BESIDE_OWN,
        }
        # In the user's own folder, such names are those of version control, environments and editors.
        self._skipped |= set() if private else {*self.source.glob(".*")}
        self._skipped |= set() if job.command else {self.output / "tensorboard"}
        # Where an export is checked. A container's temporary folder may be tiny.
        has_room = shutil.disk_usage(self.scratch).free > _ROOM_TO_CHECK_BYTES
        self.check_folder = (self.scratch if has_room else self.output / BESIDE_OWN) / "export-check"
        self._notes = self.scratch / "written-elsewhere"
        self._notes.touch()
        self.began_at_ns = self._notes.stat().st_ctime_ns
        # A channel on the output's disk is this host's own download, and not a disk that others write to.
        disk = None if job.on_laptop else self.output.stat().st_dev
        downloads = [it for it in self.channels.values() if it.is_dir() and it.stat().st_dev == disk]
        self._channel_folders = {Path(folder) for it in downloads for folder, _, _ in os.walk(it)}
        self.at_start = self.listing()
        # In a worker, what a restart gets from the source or from the checkpoints of earlier fits.
        self.restorable = dict(self.at_start)
        # In a worker, the files that another host has sent, as they were then.
        self.copies: dict[Path, Stamp | None] = {}

    def listing(self, more: Iterable[Path] = ()) -> Listing:
        found: Listing = {}
        for path in (*self._listed, *sorted({*self.noted(), *self._new_in_channels(), *more})):
            if path not in found:
                found |= list_tree(path, self._skipped)
        return found

    def changed(self) -> Listing:
        return {path: stamp for path, stamp in self.listing().items() if stamp != self.at_start.get(path)}

    def is_copy(self, path: Path) -> bool:
        """A file that the user's code has written since is no copy."""
        return path in self.copies and self.copies[path] == stamp_of(path)

    def is_listed(self, path: Path) -> bool:
        return is_in(path, self._own) or (is_in(path, self._listed) and not is_in(path, self._skipped))

    def is_own(self, path: Path) -> bool:
        """Whether it is in a listed folder, and nobody but this job can have put it there."""
        return is_in(path, self._own) or (self.is_listed(path) and path not in self.at_start)

    def holds_results(self, path: Path) -> bool:
        """As opposed to temporary files, caches and the settings of tools, which hold their keys."""
        if self.is_listed(path) or is_in(path, self.channels.values()):
            return True
        is_hidden = any(part.startswith(".") or part in ("__pycache__", "Caches") for part in path.parts)
        return not (is_hidden or is_in(path, self._no_results))

    def note(self, path: Path, is_new: bool) -> None:
        """Any of the host's processes may call this. `is_new` says that no earlier content is left."""
        with self._notes.open("ab", buffering=0) as notes:
            notes.write(b"%d%s\0" % (is_new, os.fsencode(path)))

    def noted(self) -> dict[Path, bool]:
        notes = sorted(self._notes.read_bytes().split(b"\0")[:-1])
        return {Path(os.fsdecode(note[1:])): note.startswith(b"1") for note in notes}

    def forget_new(self) -> None:
        """To restarted workers, what the failed ones wrote elsewhere is there from before."""
        noted = self.noted()
        self._notes.write_bytes(b"")
        for path in noted:
            self.note(path, is_new=False)

    def replaceable(self, paths: Iterable[Path]) -> set[Path]:
        """Those in which nothing can be lost, because their content comes from this attempt."""
        made = {self.scratch, *(path for path, is_new in self.noted().items() if is_new)}
        return {it for it in paths if is_in(it, made) or self.is_own(it)}

    def _new_in_channels(self) -> Iterator[Path]:
        """Whoever made them. Only a folder that has changed is read, because a channel may be huge."""
        for folder in self._channel_folders:
            with suppress(FileNotFoundError, NotADirectoryError):
                for path in folder.iterdir() if folder.stat().st_ctime_ns > self.began_at_ns else ():
                    if path not in self._channel_folders and path.lstat().st_ctime_ns > self.began_at_ns:
                        yield path

    @cached_property
    def _no_results(self) -> set[Path]:
        job = self.job
        caches = [it for name, it in os.environ.items() if name.endswith((*_CACHE_VARIABLES, TRACE_VARIABLE))]
        # The other hosts of a rehearsal have their disks beside this one's.
        temporary = self.scratch.parent if job.cluster.rehearsal else self.scratch
        folders = [*_SYSTEM_FOLDERS, *caches, temporary, job.root, job.checkpoint_dir, job.tensorboard_dir]
        return {Path(it).resolve() for it in folders if it}


def is_in(path: Path, folders: Collection[Path]) -> bool:
    return path in folders or any(parent in folders for parent in path.parents)


def stamp_of(path: Path) -> Stamp | None:
    """None if nothing is there, or only something like a socket."""
    with suppress(FileNotFoundError, NotADirectoryError):
        kind = stat.S_IFMT((status := path.lstat()).st_mode)
        if kind in (stat.S_IFREG, stat.S_IFLNK):
            return Stamp(kind, status.st_size, status.st_ctime_ns, status.st_ino)
        if kind == stat.S_IFDIR:
            return Stamp(kind)
    return None


def list_tree(top: Path, skipped: Collection[Path] = ()) -> Listing:
    """A folder comes before its content. No link is followed."""
    found, pending = {}, [top]
    while pending:
        if stamp := stamp_of(path := pending.pop()):
            found[path] = stamp
        if stamp and stamp.kind == stat.S_IFDIR:
            with suppress(FileNotFoundError):
                pending += [it for it in path.iterdir() if it.name != "__pycache__" and it not in skipped]
    return found
