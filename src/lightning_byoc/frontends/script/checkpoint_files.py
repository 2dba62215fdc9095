"""The checkpoints that a script saves itself. Only rank 0 writes them, and every host must read them."""

import os
import pickle
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from lightning import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint

from lightning_byoc.checkpoints.model_state import is_saveable
from lightning_byoc.compat.patching import patch_method
from lightning_byoc.runtime.distributed import DistContext
from lightning_byoc.runtime.moved_folder import with_moved_folder
from lightning_byoc.runtime.protocols import StateDict
from lightning_byoc.runtime.stopwatch import Part
from lightning_byoc.sagemaker.archives import version_of

_CHUNK_BYTES = 64 * 2**20


class CheckpointFiles:
    def __init__(self, trainer: Trainer, ranks: DistContext, copies: list[Path]) -> None:
        """`copies` collects the files that this host gets from the first."""
        self._trainer, self._ranks, self._copies = trainer, ranks, copies
        # Every path that the Trainer was asked to save to, as this rank would write it.
        self.saved: dict[Path, None] = {}
        self._patches, strategy = ExitStack(), trainer.strategy
        save, load = strategy.save_checkpoint, strategy.checkpoint_io.load_checkpoint
        self._stock_load = load

        def saving(checkpoint: StateDict, filepath: Any, storage_options: Any = None) -> None:
            with ranks.stopwatch.timing(Part.CHECKPOINTS):
                save(checkpoint, filepath, storage_options)
            ranks.stopwatch.count_save()
            if "://" not in str(filepath):
                self.saved[Path(filepath).absolute()] = None
                if trainer.state.status != "running":
                    self._send(Path(filepath))

        self._patches.enter_context(patch_method(strategy, "save_checkpoint", saving))
        self._patches.enter_context(patch_method(strategy.checkpoint_io, "load_checkpoint", self.load))

    @property
    def callbacks(self) -> list[ModelCheckpoint]:
        return [it for it in self._trainer.checkpoint_callbacks if isinstance(it, ModelCheckpoint)]

    def load(self, path: Any, *arguments: Any, **keywords: Any) -> StateDict:
        try:
            checkpoint = self._stock_load(path, *arguments, **keywords)
        except pickle.UnpicklingError:
            if (rest := _without_hyperparameters(path)) is None:
                raise
            checkpoint = rest | {"hyper_parameters": dict(self._trainer.lightning_module.hparams)}
        # A file from before a restart names the folder that its callback had then.
        writers = [it for it in self.callbacks if it.dirpath and Path(path).is_relative_to(it.dirpath)]
        self.relocate(checkpoint, writers)
        return checkpoint

    def relocate(self, checkpoint: StateDict, callbacks: list[ModelCheckpoint]) -> None:
        for callback in callbacks:
            if state := checkpoint.get("callbacks", {}).get(callback.state_key):
                moved = with_moved_folder(state, state["dirpath"], callback.dirpath)
                checkpoint["callbacks"][callback.state_key] = moved

    def share(self) -> None:
        """Let `load_from_checkpoint` find the best and the last after a fit. Every rank must call this."""
        names = [name for it in self.callbacks for name in (it.best_model_path, it.last_model_path)]
        chosen = [Path(name) for name in names if name and "://" not in name]
        folders = [it.dirpath for it in self.callbacks if it.dirpath]
        others = [path for path in self.saved if not any(map(path.is_relative_to, folders))]
        # A callback names the first host's working folder, and the script itself may name its own.
        relative = self._ranks.broadcast([_relative(path) for path in (*chosen, *others)], 0)
        for path in dict.fromkeys([*chosen, *relative]):
            self._send(path)

    def _send(self, path: Path) -> None:
        ranks = self._ranks
        version = version_of(path)
        firsts = ranks.broadcast(version, 0)
        receives = ranks.local_rank == 0 and version != firsts
        if not firsts or not any(ranks.gather(receives)):
            return
        with ExitStack() as files:
            if receives:
                path.parent.mkdir(parents=True, exist_ok=True)
                self._copies.append(path.absolute())
            if receives or ranks.rank == 0:
                file = files.enter_context(path.open("wb" if receives else "rb"))
            while chunk := ranks.broadcast(file.read(_CHUNK_BYTES) if ranks.rank == 0 else b"", 0):
                if receives:
                    file.write(chunk)
        if receives:
            # With the first host's time, the copy has its version and is not sent again.
            os.utime(path, ns=(firsts.changed_at_ns, firsts.changed_at_ns))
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
