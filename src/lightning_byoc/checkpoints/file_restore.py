"""Put one host's files back on a restart, around the start hooks, which run again."""

import csv
import stat
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from lightning import Trainer
from lightning.pytorch.loggers import CSVLogger

from lightning_byoc.checkpoints.file_places import moved
from lightning_byoc.checkpoints.hook_undo import HookUndo, remove
from lightning_byoc.checkpoints.latest import LoadedCheckpoint
from lightning_byoc.checkpoints.packs import packs_of, put_back
from lightning_byoc.compat.loop_state import steps_taken
from lightning_byoc.runtime import open_files, write_watch
from lightning_byoc.runtime.distributed import DistContext
from lightning_byoc.runtime.protocols import StateDict
from lightning_byoc.runtime.workspace import Listing, Workspace, is_in, stamp_of
from lightning_byoc.sagemaker.log_lines import say

# A larger file is put back only once, and is not hidden from any hook.
_HIDDEN_BYTES = 64 * 2**20


class FileRestore:
    """Every rank must call each public method. Only the first rank of each host has files to put back."""

    def __init__(
        self,
        checkpoint: LoadedCheckpoint,
        find_moves: Callable[[StateDict], dict[Path, Path]],
        trainer: Trainer,
        ranks: DistContext,
        workspace: Workspace,
    ) -> None:
        self._trainer, self._ranks, self._workspace = trainer, ranks, workspace
        self.is_own = checkpoint.is_own
        # What the checkpoint says, with this attempt's paths.
        self._entries: dict[Path, StateDict] = {}
        self.paths: dict[str, list[Path]] = {"gone": [], "undo": [], "checkpoints": []}
        # What is back already, for the hooks to read.
        self._shown: Listing = {}
        self._replayed = HookUndo(workspace, notes_edits=True)
        cluster = ranks.cluster
        for node_rank, saved in enumerate(checkpoint.state["files"] if ranks.local_rank == 0 else ()):
            if node_rank == cluster.node_rank:
                self._take_own(saved, find_moves(saved))
            elif node_rank >= cluster.num_nodes and cluster.node_rank == 0:
                self._take_orphans(saved)
        self._packs = checkpoint.files.fetch(packs_of([{"entries": self._entries}]))

    def show(self) -> None:
        """For code that may read what training has made so far."""
        self._show([path for path in self._entries if not stamp_of(path)])
        self._ranks.barrier()

    def hide(self) -> None:
        """A fit's start hooks find the disk as they did the first time, unless they open a file by name."""
        for path in sorted(self._shown, reverse=True):
            if self._shown[path].size < _HIDDEN_BYTES:
                with suppress(OSError):  # a folder that is not empty
                    (path.rmdir if self._shown[path].kind == stat.S_IFDIR else path.unlink)()
                del self._shown[path]
        self._ranks.barrier()
        write_watch.listeners.append(self._show_if_read)

    def before_epochs_start_hooks(self, first_run: HookUndo) -> None:
        """What they made the first time is gone, and what they removed is back."""
        self.show()
        if self._ranks.local_rank == 0:
            self._replayed.record()  # first, because the undoing must be taken back too
            first_run.undo()
        self._ranks.barrier()

    def finish(self, unsteady: set[Path]) -> dict[Path, StateDict]:
        """Whatever the hooks did gives way to the checkpoint. Return the entries that are now on the disk."""
        with open_files.following_their_ends(self._workspace.holds_results):
            self._ranks.barrier()
            self._replayed.undo()
            for path in self._workspace.replaceable(self.paths["gone"]):
                remove(path)
            entries = self._to_put_back(unsteady | open_files.held_by_other_programs())
            intact = {path for path, stamp in self._shown.items() if stamp == stamp_of(path)}
            self._put_back({path: entry for path, entry in entries.items() if path not in intact})
            self._ranks.barrier()
        remove(self._replayed.copies)
        return entries

    def _take_own(self, saved: StateDict, moves: dict[Path, Path]) -> None:
        for path, entry in saved["entries"].items():
            link = {"link": str(moved(entry["link"], moves))} if "link" in entry else {}
            self._entries[moved(path, moves)] = entry | link
        self.paths = {key: [moved(path, moves) for path in saved[key]] for key in self.paths}

    def _take_orphans(self, saved: StateDict) -> None:
        """The files of a host that the cluster no longer has go straight to the output."""
        home, folders = self._workspace.output / saved["host"], saved["folders"]
        moves = {Path("/"): home / "absolute-path", folders["source"].parent: home / "parent-folder"}
        moves |= {folders["source"]: home, folders["output"]: home, folders["model"]: home / "model"}
        for path, entry in saved["entries"].items():
            if "pack" in entry and not is_in(Path(path), [folders["undo"]]):
                self._entries[moved(path, moves)] = entry

    def _to_put_back(self, unsteady: set[Path]) -> dict[Path, StateDict]:
        is_there = {path for path in self._entries.keys() - self._shown.keys() if stamp_of(path)}
        replaceable, entries = self._workspace.replaceable(is_there), {}
        for path, entry in self._entries.items():
            # What this attempt made before the fit may hold its paths.
            if path in is_there and (entry.get("is_earlier") or path not in replaceable):
                continue
            if path in unsteady and stamp_of(path) and not open_files.survives_rewriting(path):
                say(f"{path.name} is open, and cannot be rewritten. Its content so far is kept beside it.")
                path = path.with_name(f"{path.stem}.until-step-{steps_taken(self._trainer)}{path.suffix}")
            entries[path] = entry
        return entries

    def _show_if_read(self, path: Path, use: write_watch.Use) -> None:
        if use == "read" and path in self._entries and not stamp_of(path):
            self._show([path])

    def _show(self, paths: list[Path]) -> None:
        self._put_back({path: self._entries[path] for path in paths})
        self._shown |= {path: stamp for path in paths if (stamp := stamp_of(path))}

    def _put_back(self, entries: dict[Path, StateDict]) -> None:
        put_back(entries, self._packs)
        # CSVLogger knows the columns only of a table that it has written itself.
        for logger in (
            it for it in self._trainer.loggers if isinstance(it, CSVLogger) and self._ranks.rank == 0
        ):
            if (table := Path(logger.experiment.metrics_file_path).resolve()) in entries:
                with table.open(newline="") as rows:
                    logger.experiment.metrics_keys = next(csv.reader(rows), [])
