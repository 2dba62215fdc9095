"""Each host's files belong to a checkpoint, and a restart puts them back as they were then.

The user's code runs again from its first line, and so makes again what it made before the fit. A
checkpoint therefore holds what has changed since, and the names of what is gone.
"""

import stat
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from lightning import Trainer
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger

from lightning_byoc.checkpoints.file_names import PACKS
from lightning_byoc.checkpoints.file_places import (
    find_moves,
    model_checkpoints,
    moved,
    named_folders,
    relocate,
)
from lightning_byoc.checkpoints.file_restore import FileRestore
from lightning_byoc.checkpoints.hook_undo import HookUndo
from lightning_byoc.checkpoints.latest import LoadedCheckpoint
from lightning_byoc.checkpoints.packs import write_pack
from lightning_byoc.runtime import open_files, write_watch
from lightning_byoc.runtime.databases import owner_of
from lightning_byoc.runtime.distributed import DistContext
from lightning_byoc.runtime.protocols import StateDict
from lightning_byoc.runtime.workspace import Listing, Stamp, Workspace, is_in, stamp_of

# What was made before the fit may have another name next time, so the smallest such files are saved too.
_EARLIER_BYTES, _EARLIER_FILES = 100 * 2**20, 1000
# Smaller files share a pack. A pack stays for as long as any of its files is needed.
_SHARED_BYTES = 2**20
# A file's times advance in ticks of up to this length.
_TICK_SECONDS = 0.01
_SAGEMAKERS_FOLDER = Path("/opt/ml/checkpoints")


class KeptFiles:
    """Every rank must call each public method. The first rank of each host does the work."""

    def __init__(self, trainer: Trainer, ranks: DistContext, workspace: Workspace) -> None:
        self._trainer, self._ranks, self._workspace = trainer, ranks, workspace
        self._works = ranks.local_rank == 0
        # Every path that a script's Trainer was asked to save to.
        self.trainers_saves: dict[Path, None] = {}
        self._restore: FileRestore | None = None
        # The folder for this fit's packs.
        self.packs = workspace.checkpoints / PACKS

    def begin_fit(self) -> None:
        """The `setup` hooks have run."""
        self._give_callbacks_this_hosts_folder()
        self._undo = HookUndo(self._workspace, notes_edits=False)
        self._folders = named_folders(self._workspace, self._trainer if self._ranks.rank == 0 else None)
        self._folders["undo"] = self._undo.copies
        self._before = self._listing() if self._works else {}
        made = self._before.keys() - self._workspace.at_start.keys()
        self._made = sorted(made, key=lambda it: (len(it.parts), it))[:_EARLIER_FILES]
        # A restart makes these again, and must remove those that training has deleted.
        self._made_again = set(self._before)
        self._restorable = dict(self._workspace.restorable)
        # What is in a pack, as it was when it went there. With no stamp, it may have changed unseen.
        self._packed: dict[Path, tuple[Stamp | None, StateDict]] = {}

    def on_this_host(self, path: Path) -> Path:
        """Real hosts each have a checkpoint folder of their own, at one path. A rehearsal's paths differ."""
        return moved(path, self._checkpoint_folders)

    def places(self) -> StateDict:
        """What `mover` needs, to tell where this attempt's paths are in a later one."""
        return {
            "folders": {name: str(it) for name, it in self._folders.items()},
            "made": [*map(str, self._made)],
        }

    def mover(self, places: StateDict) -> Callable[[str], str]:
        moves = find_moves(places, self._folders, self._made)

        def move(text: str) -> str:
            new = moved(text, moves)
            return text if new == Path(text) else f"{new}{'/' * text.endswith('/')}"

        return move if any(old != new for old, new in moves.items()) else str

    def _give_callbacks_this_hosts_folder(self) -> None:
        """Lightning has sent every rank the first one's path."""
        own = self._workspace.checkpoints
        self._checkpoint_folders = {self._ranks.broadcast(own, 0): own}
        if not own.is_relative_to(_SAGEMAKERS_FOLDER):
            self._checkpoint_folders[_SAGEMAKERS_FOLDER] = own
        for callback in model_checkpoints(self._trainer):
            if callback.dirpath and is_in(Path(callback.dirpath), self._checkpoint_folders):
                callback.dirpath = str(self.on_this_host(Path(callback.dirpath)))

    # Saving

    def save(self) -> list[StateDict]:
        """This host's state on its first rank, and nothing on the others."""
        unsteady = self._flush()
        if not self._works:
            return []
        now = self._listing()
        # A database's changes may all be in the files beside it, which its copy takes in.
        side_files = {path: owner for path in now if (owner := owner_of(path))}
        unsteady = (unsteady | set(side_files.values())) - side_files.keys()
        changed = {path: it for path, it in now.items() if it != self._before.get(path) or path in unsteady}
        wanted = self._earlier(now, changed) | changed
        wanted = {path: stamp for path, stamp in wanted.items() if path not in side_files}
        entries = self._pack(wanted, unsteady)
        self._packed = {path: (wanted[path], entry) for path, entry in entries.items()}
        self._packed |= {path: (None, entries[path]) for path in unsteady.intersection(entries)}
        self._workspace.restorable |= wanted
        gone = (self._made_again | self._undo.paths.keys()) - now.keys()
        state = {
            "host": self._ranks.cluster.current_host,
            "folders": self._folders,
            "entries": {str(path): it | {"is_earlier": path not in changed} for path, it in entries.items()},
            "made": [str(path) for path in self._made],
            "gone": [str(path) for path in gone if not owner_of(path)],
            "undo": [str(path) for path in self._undo.paths],
            "checkpoints": [str(path) for path in self.trainers_saves],
        }
        return [state]

    def _flush(self) -> set[Path]:
        """Return the open files that may change with no new stamp, and that cannot simply be rewritten."""
        for logger in self._trainer.loggers if self._ranks.rank == 0 else ():
            if isinstance(logger, CSVLogger):
                logger.save()
            elif isinstance(logger, TensorBoardLogger) and self._workspace.runs_script:
                logger.experiment.flush()
        everyones = self._ranks.gather(open_files.flush_results(self._workspace.holds_results))
        return set().union(*everyones[self._ranks.rank :][: self._ranks.per_host])

    def _listing(self) -> Listing:
        # A Trainer's folder counts even if it is a temporary one, because its best checkpoint is there.
        scratch = self._workspace.scratch
        folders = [it for name, it in self._folders.items() if name.startswith(("trainer", "undo"))]
        listing = self._workspace.listing(it for it in folders if scratch in it.parents)
        return {path: stamp for path, stamp in listing.items() if not self._workspace.is_copy(path)}

    def _earlier(self, now: Listing, changed: Listing) -> Listing:
        made = [path for path in now if path not in changed and now[path] != self._restorable.get(path)]
        room, chosen = _EARLIER_BYTES, {}
        for path in sorted(made, key=lambda it: now[it].size)[:_EARLIER_FILES]:
            if (room := room - now[path].size) >= 0:
                chosen[path] = now[path]
        return chosen

    def _pack(self, wanted: Listing, unsteady: set[Path]) -> dict[Path, StateDict]:
        entries: dict[Path, StateDict] = {}
        shared, alone = [], []
        for path, stamp in wanted.items():
            then, entry = self._packed.get(path, (None, {}))
            if stamp.kind == stat.S_IFDIR:
                entries[path] = {}
            elif stamp == then and path not in unsteady:
                entries[path] = entry
            elif stamp.kind == stat.S_IFLNK:
                entries |= {path: {"link": str(path.readlink())}} if path.is_symlink() else {}
            elif stamp.size < _SHARED_BYTES and path not in self._packed:
                shared.append(path)
            else:
                alone.append([path])
        for files in filter(None, [shared, *alone]):
            entries |= write_pack(files, self.packs)
        if shared or alone:
            time.sleep(_TICK_SECONDS)  # so that the next change gets another stamp
        return entries

    # The hooks that a restart runs again

    def before_loaders(self) -> None:
        self.after_hooks()
        if self._restore:
            self._restore.show()

    def before_fits_start_hooks(self) -> None:
        self.after_hooks()
        if self._restore:
            self._restore.hide()

    def after_fits_start_hooks(self) -> None:
        self.after_hooks()
        if self._works:
            self._made_again.update(self._listing())

    def before_epochs_start_hooks(self) -> None:
        self.after_hooks()
        if self._restore:
            self._restore.before_epochs_start_hooks(self._undo)
        elif self._works:
            self._undo.record()

    def after_hooks(self) -> None:
        write_watch.listeners.clear()

    # A restart

    def begin_resume(self, checkpoint: LoadedCheckpoint) -> None:
        """Lightning is about to load the checkpoint."""
        relocate(checkpoint.content, model_checkpoints(self._trainer))
        moves = partial(find_moves, folders=self._folders, made=self._made)
        self._restore = FileRestore(checkpoint, moves, self._trainer, self._ranks, self._workspace)
        self._undo.paths = dict.fromkeys(self._restore.paths["undo"])
        self.trainers_saves |= dict.fromkeys(self._restore.paths["checkpoints"])
        self._restore.show()

    def finish_resume(self) -> None:
        assert self._restore
        self.after_hooks()
        for path, entry in self._restore.finish(self._flush()).items():
            if stamp := stamp_of(path):
                self._workspace.restorable[path] = stamp
                # Another job's packs are not in this job's folder.
                self._packed[path] = (stamp if self._restore.is_own else None, entry)
        self._restore = None
