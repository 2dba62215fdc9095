"""What a script writes during a fit is saved beside the job's checkpoints, and is back after a restart."""

import csv
import secrets
import shutil
from collections import deque
from pathlib import Path

from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger

from lightning_byoc.checkpoints.writer import KEEP
from lightning_byoc.frontends.script.checkpoint_files import CheckpointFiles
from lightning_byoc.runtime.protocols import StateDict
from lightning_byoc.sagemaker.archives import Version, own_files, unless_deleted, version_of
from lightning_byoc.sagemaker.sync import until_complete
from lightning_byoc.training.run import Run

# For all files together, except the checkpoints that the Trainer saves.
KEPT_LIMIT_MB = 100


class KeptFiles:
    def __init__(self, run: Run, checkpoints: CheckpointFiles) -> None:
        self._trainer, self._ranks, self._job = run.trainer, run.ranks, run.worker.job
        self._checkpoints = checkpoints
        self._store = self._job.checkpoint_dir / run.checkpoints.subfolder / "script-files"
        self._earlier_job = self._job.channels.get(run.worker.settings.resume_from or "")
        self._before: dict[Path, Version] = {}
        self._stored: dict[Path, tuple[Version | None, str]] = {}
        # What the checkpoints that may still be resumed from need.
        self._needed: deque[set[str]] = deque(maxlen=KEEP + 1)
        self._restored: set[Path] = set()
        self._warned = False

    def begin_fit(self) -> None:
        if self._ranks.rank == 0:
            self._before = {file: it for file, it in self._versions().items() if file not in self._restored}

    def save(self) -> StateDict:
        for logger in self._trainer.loggers:
            if isinstance(logger, CSVLogger):
                logger.save()
            elif isinstance(logger, TensorBoardLogger):
                logger.experiment.flush()
        changed = {file: it for file, it in self._versions().items() if it != self._before.get(file)}
        room, names = KEPT_LIMIT_MB * 2**20, {}
        for file in sorted(changed, key=changed.__getitem__):
            if file in self._checkpoints.saved or (room := room - changed[file].size) >= 0:
                with unless_deleted(file):
                    names[str(file)] = self._keep(file, changed[file])
            elif not self._warned:
                self._warned = True
                self._ranks.print(
                    f"Warning: the script's files pass {KEPT_LIMIT_MB} MB, so a restart loses {file.name}."
                )
        self._needed.append(set(names.values()))
        needed = set().union(*self._needed)
        for file in self._store.glob("*"):
            if len(self._needed) > KEEP and file.name.partition(".")[0] not in needed:
                file.unlink(missing_ok=True)
        return {
            "folders": [str(folder) for folder in self._folders()],
            "names": names,
            "checkpoints": [str(file) for file in self._checkpoints.saved if str(file) in names],
        }

    def restore(self, state: StateDict, checkpoint: StateDict) -> None:
        self._checkpoints.relocate(checkpoint, self._checkpoints.callbacks)
        if self._ranks.rank != 0 or not state:
            return
        # The innermost folder decides, because the name of a logger's folder often holds the time.
        moves = list(zip(map(Path, state["folders"]), self._folders(), strict=False))
        moves.sort(key=lambda move: -len(move[0].parts))
        earlier = self._earlier_job.folder.glob("**/script-files/*") if self._earlier_job else ()
        available = {file.name: file for file in (*earlier, *self._store.glob("*"))}
        for path, name in state["names"].items():
            places = [
                new / Path(path).relative_to(old) for old, new in moves if Path(path).is_relative_to(old)
            ]
            file = places[0] if places else None
            if not (file and name in available):
                self._ranks.print(f"Warning: the script's file {path} could not be put back.")
                continue
            # A file that this attempt has begun, such as a log, is the newer one.
            if path in state["checkpoints"] or not file.exists() or file.suffix == ".csv":
                file.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(available[name], file)
                self._restored.add(file)
                if available[name].parent == self._store:
                    self._stored[file] = (version_of(file), name)
            if path in state["checkpoints"]:
                self._checkpoints.saved[file] = None
        for logger in (it for it in self._trainer.loggers if isinstance(it, CSVLogger)):
            if (table := Path(logger.experiment.metrics_file_path).absolute()) in self._restored:
                with table.open(newline="") as rows:
                    logger.experiment.metrics_keys = next(csv.reader(rows), [])

    def _keep(self, file: Path, version: Version) -> str:
        """Each version gets a new name, because SageMaker's sync may be reading the old one."""
        if self._stored.get(file, (None,))[0] != version:
            self._store.mkdir(parents=True, exist_ok=True)
            stored = self._store / secrets.token_hex(8)
            with until_complete(stored) as unfinished:
                shutil.copyfile(file, unfinished)
            self._stored[file] = (version, stored.name)
        return self._stored[file][1]

    def _folders(self) -> list[Path]:
        """In the same order in every attempt, though each may have another path."""
        trainer, job = self._trainer, self._job
        logs = [it.log_dir for it in trainer.loggers if isinstance(it, CSVLogger | TensorBoardLogger)]
        named = [trainer.default_root_dir, *logs, *(it.dirpath for it in self._checkpoints.callbacks)]
        local = [Path(it).absolute() for it in named if it and "://" not in str(it)]
        return [job.source_dir, job.output_data_dir, job.model_dir, *local]

    def _versions(self) -> dict[Path, Version]:
        folders = set(self._folders())
        root = self._job.root
        outermost = [it for it in folders if folders.isdisjoint(it.parents) or it.is_relative_to(root)]
        files = {file: it for folder in outermost for file, it in own_files(folder, self._job.root).items()}
        # What is in the checkpoint folder gets to S3 by itself.
        return {file: it for file, it in files.items() if not file.is_relative_to(self._job.checkpoint_dir)}
