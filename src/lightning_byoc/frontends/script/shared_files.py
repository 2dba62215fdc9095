"""Hosts share no disk, so the files that a script writes are sent to the hosts that would have seen them."""

import os
import stat
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, NamedTuple

from lightning_byoc.checkpoints.file_places import moved, named_folders
from lightning_byoc.runtime.distributed import DistContext
from lightning_byoc.runtime.open_files import held_open
from lightning_byoc.runtime.workspace import Listing, Workspace, is_in, stamp_of
from lightning_byoc.sagemaker.archives import Version, version_of
from lightning_byoc.sagemaker.sync import until_complete

_CHUNK_BYTES = 64 * 2**20


class _Change(NamedTuple):
    rank: int
    # None for a folder, and for what is gone.
    version: Version | None
    is_folder: bool
    is_gone: bool
    # How long the file was before, if the host has appended to it.
    appended_at: int | None


class SharedFiles:
    """Every rank must call each public method. The first rank of each host does the work."""

    def __init__(self, workspace: Workspace, ranks: DistContext) -> None:
        self._workspace, self._ranks = workspace, ranks
        self._works = ranks.local_rank == 0 and ranks.world > ranks.per_host
        own = named_folders(workspace, None) | ({"private": workspace.private} if workspace.private else {})
        # The ranks name a file by the path that it has on the first host.
        self._to_firsts = {
            own[name]: folder for name, folder in ranks.broadcast(own, 0).items() if name in own
        }
        self._from_firsts = {folder: mine for mine, folder in self._to_firsts.items()}
        # Lightning hands every rank the first one's paths, and each host's working folder has a random name.
        firsts = self._to_firsts[workspace.scratch]
        if self._works and not firsts.exists():
            firsts.parent.mkdir(parents=True, exist_ok=True)
            firsts.symlink_to(workspace.scratch)
        ranks.barrier()
        # What this process has appended to since the last exchange, with its length before that.
        self.appended: dict[Path, int] = {}
        # What its Trainers have saved.
        self.saved: set[Path] = set()
        self._known = self._listing()
        self._copies = workspace.copies

    def exchange(self, only_firsts: bool = False) -> dict[Path, int]:
        """Give each host what the others have changed. Return how long each appended file was before."""
        ranks = self._ranks
        lengths = self._gather_appended()
        if ranks.world == ranks.per_host:
            return lengths[0]
        appended = set[Path]().union(*lengths[ranks.rank :][: ranks.per_host])
        now = self._listing()
        changes: dict[Path, list[_Change]] = {}
        for theirs in ranks.gather(self._changes(now, appended)):
            for path, change in theirs.items():
                changes.setdefault(moved(path, self._from_firsts), []).append(change)
        sent = [(path, change) for path, made in changes.items() for change in _to_send(made, only_firsts)]
        # A host that appends to a file may still hold it open, so it must not get a new one in its place.
        tails = [
            change.appended_at is not None
            and not only_firsts
            and len({rank // ranks.per_host for rank, theirs in enumerate(lengths) if path in theirs}) > 1
            for path, change in sent
        ]
        wanted = [
            self._works and self._needs(path, change, only_firsts, is_tail)
            for (path, change), is_tail in zip(sent, tails, strict=True)
        ]
        everyones = ranks.gather(wanted)
        for number, (path, change) in enumerate(sent):
            if any(theirs[number] for theirs in everyones):
                self._send(path, change, wanted[number], tails[number])
        self._known = self._listing() if sent else now
        ranks.barrier()
        arrived = [(path, change) for path, change in sent if version_of(path) == change.version]
        ranks.barrier()  # the host's first rank may append next
        return {path: change.appended_at for path, change in arrived if change.appended_at is not None}

    def _gather_appended(self) -> list[dict[Path, int]]:
        own = {moved(path, self._to_firsts): length for path, length in self.appended.items()}
        held = held_open(self.appended.__contains__).values() if own else ()
        self.appended = {path: path.stat().st_size for path in held}
        return [{moved(path, self._from_firsts): it[path] for path in it} for it in self._ranks.gather(own)]

    def pass_over_changes(self) -> None:
        """They stay on this host."""
        self._known, self.appended = self._listing(), {}

    def remove_copies(self) -> None:
        """The output holds each file once."""
        for file in filter(self._workspace.is_copy, self._copies):
            # A deletion in the checkpoint folder would delete the other host's file in S3.
            if not is_in(file, [self._workspace.checkpoints]):
                file.unlink()

    def _listing(self) -> Listing:
        return self._workspace.listing(self.saved) if self._works else {}

    def _changes(self, now: Listing, appended: set[Path]) -> dict[Path, _Change]:
        changes = {}
        # A folder is made before its content, and removed after it.
        for path in (*reversed([it for it in self._known if it not in now]), *now):
            stamp, then = now.get(path), self._known.get(path)
            is_folder = any(it.kind == stat.S_IFDIR for it in [stamp or then] if it)
            if stamp != then and (is_folder or stamp is None or path.is_file()):
                size = (then.size if then else 0) if path in appended else None
                changes[moved(path, self._to_firsts)] = _Change(
                    self._ranks.rank, version_of(path), is_folder, not stamp, size
                )
        return changes

    def _needs(self, path: Path, change: _Change, only_firsts: bool, is_tail: bool) -> bool:
        """A folder is made, and what is gone is removed, at once."""
        is_own = stamp_of(path) not in (
            None,
            self._workspace.at_start.get(path),
        ) and not self._workspace.is_copy(path)
        # A rank that repeats the first one has made its own such file, and will change it by itself.
        if change.rank == self._ranks.rank or (only_firsts and is_own):
            return False
        if change.is_gone and self._workspace.is_own(path):
            with suppress(OSError):  # it was never here, or holds this host's own files
                (path.rmdir if change.is_folder else path.unlink)()
        elif change.is_folder and not change.is_gone:
            with suppress(FileExistsError, NotADirectoryError):
                path.mkdir(parents=True)
        # On a disk that the hosts do share, the file is there already.
        return change.version not in (None, version_of(path)) or (is_tail and self._workspace.is_listed(path))

    def _send(self, path: Path, change: _Change, receives: bool, is_tail: bool) -> None:
        assert change.version
        ranks, start = self._ranks, (change.appended_at or 0) * is_tail
        file: Any = None
        with ExitStack() as files:
            if receives:
                path.parent.mkdir(parents=True, exist_ok=True)
                place = path if is_tail else files.enter_context(until_complete(path))
                file = files.enter_context(place.open("ab" if is_tail else "wb"))
            elif ranks.rank == change.rank:
                with suppress(FileNotFoundError):  # another program's temporary file
                    (file := files.enter_context(path.open("rb"))).seek(start)
            for offset in range(start, change.version.size, _CHUNK_BYTES):
                size = min(_CHUNK_BYTES, change.version.size - offset)
                chunk = ranks.broadcast(file.read(size) if file and not receives else b"", change.rank)
                if receives:
                    file.write(chunk)
        if receives:
            if not is_tail:  # with the other host's time, the copy has its version and is not sent again
                os.utime(path, ns=(change.version.changed_at_ns, change.version.changed_at_ns))
            if ranks.rank or not is_tail:
                self._copies[path] = stamp_of(path)


def _to_send(changes: list[_Change], only_firsts: bool) -> Iterable[_Change]:
    """Hosts that have each written a file of one name keep their own, unless they all appended to it."""
    if len(changes) == 1:
        return changes if changes[0].rank == 0 or not only_firsts else ()
    is_one_log = not only_firsts and all(it.appended_at is not None and it.version for it in changes)
    return changes if is_one_log else ()
