"""The checkpoints that a script saves itself. Only rank 0 writes them, and every host must read them."""

import os
import pickle
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from lightning_byoc.checkpoints.file_places import model_checkpoints, relocate
from lightning_byoc.checkpoints.model_state import is_saveable
from lightning_byoc.compat.patching import patch_method
from lightning_byoc.runtime.protocols import StateDict
from lightning_byoc.runtime.stopwatch import Part
from lightning_byoc.sagemaker.archives import Version, version_of
from lightning_byoc.sagemaker.sync import until_complete
from lightning_byoc.training.run import Run

_CHUNK_BYTES = 64 * 2**20


class CheckpointFiles:
    def __init__(self, run: Run, copies: dict[Path, Version]) -> None:
        """`copies` collects the files that this host gets from the first, outside the checkpoint folder."""
        self._trainer = trainer = run.trainer
        self._ranks = ranks = run.ranks
        self._run, self._copies = run, copies
        self._patches, strategy = ExitStack(), trainer.strategy
        save, load = strategy.save_checkpoint, strategy.checkpoint_io.load_checkpoint
        self._stock_load = load

        def saving(checkpoint: StateDict, filepath: Any, storage_options: Any = None) -> None:
            with ranks.stopwatch.timing(Part.CHECKPOINTS):
                save(checkpoint, filepath, storage_options)
            ranks.stopwatch.count_save()
            if "://" not in str(filepath):
                run.files.trainers_saves[Path(filepath).absolute()] = None
                if trainer.state.status != "running":
                    self._send(Path(filepath))

        self._patches.enter_context(patch_method(strategy, "save_checkpoint", saving))
        self._patches.enter_context(patch_method(strategy.checkpoint_io, "load_checkpoint", self.load))

    @property
    def callbacks(self) -> list[ModelCheckpoint]:
        return model_checkpoints(self._trainer)

    def load(self, path: Any, *arguments: Any, **keywords: Any) -> StateDict:
        try:
            checkpoint = self._stock_load(path, *arguments, **keywords)
        except pickle.UnpicklingError:
            if (rest := _without_hyperparameters(path)) is None:
                raise
            checkpoint = rest | {"hyper_parameters": dict(self._trainer.lightning_module.hparams)}
        # A file from before a restart names the folder that its callback had then.
        writers = [it for it in self.callbacks if it.dirpath and Path(path).is_relative_to(it.dirpath)]
        relocate(checkpoint, writers)
        return checkpoint

    def share(self) -> None:
        """Let `load_from_checkpoint` find the best and the last after a fit. Every rank must call this."""
        names = [name for it in self.callbacks for name in (it.best_model_path, it.last_model_path)]
        chosen = [Path(name) for name in names if name and "://" not in name]
        folders = [it.dirpath for it in self.callbacks if it.dirpath]
        others = [
            path for path in self._run.files.trainers_saves if not any(map(path.is_relative_to, folders))
        ]
        # A callback names the first host's working folder, and the script itself may name its own.
        paths = dict.fromkeys([*chosen, *map(_relative, (*chosen, *others))])
        for path in self._ranks.broadcast(paths, 0):
            self._send(self._run.files.on_this_host(path))

    def _send(self, path: Path) -> None:
        ranks = self._ranks
        version = version_of(path)
        firsts = ranks.broadcast(version, 0)
        receives = ranks.local_rank == 0 and version != firsts
        if not firsts or not any(ranks.gather(receives)):
            return
        file: Any
        with ExitStack() as files:
            if receives:
                path.parent.mkdir(parents=True, exist_ok=True)
                file = files.enter_context(files.enter_context(until_complete(path)).open("wb"))
            elif ranks.rank == 0:
                file = files.enter_context(path.open("rb"))
            while chunk := ranks.broadcast(file.read(_CHUNK_BYTES) if ranks.rank == 0 else b"", 0):
                if receives:
                    file.write(chunk)
        if receives:
            # With the first host's time, the copy has its version and is not sent again.
            os.utime(path, ns=(firsts.changed_at_ns, firsts.changed_at_ns))
            # A deletion in the checkpoint folder would delete the first host's file in S3.
            if not path.resolve().is_relative_to(self._run.worker.workspace.checkpoints):
                self._copies[path.absolute()] = firsts
        ranks.barrier()


def _relative(path: Path) -> Path:
    """Each host has a working folder of its own."""
    return path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path


class _Skipped:
    def __init__(self, *_: Any, **__: Any) -> None: ...

    def __setstate__(self, _: Any) -> None: ...


def _without_hyperparameters(path: Any) -> StateDict | None:
    """Hydra projects save modules and functions as hyperparameters, which only a full unpickling could load.

    A Trainer restores no hyperparameters, so those objects are skipped. None if there are others too.
    """
    try:
        unsafe = torch.serialization.get_unsafe_globals_in_checkpoint(path)
        with torch.serialization.safe_globals([(type("Skipped", (_Skipped,), {}), name) for name in unsafe]):
            checkpoint = torch.load(path, "cpu", weights_only=True)
    except (pickle.UnpicklingError, OSError, ValueError):
        return None
    skipped = ("hyper_parameters", "hparams_type")
    rest = {key: it for key, it in checkpoint.items() if not key.endswith(skipped)}
    return rest if is_saveable(rest) else None
