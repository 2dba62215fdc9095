"""The checkpoints that a script saves and loads through its Trainer."""

import pickle
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from lightning_byoc.checkpoints.file_places import model_checkpoints, relocate
from lightning_byoc.checkpoints.serialization import is_saveable
from lightning_byoc.compat.patching import patch_method
from lightning_byoc.frontends.script.meetings import Meetings
from lightning_byoc.runtime.protocols import StateDict
from lightning_byoc.runtime.stopwatch import Part
from lightning_byoc.runtime.workspace import is_in
from lightning_byoc.runtime.write_watch import located
from lightning_byoc.training.run import Run


class CheckpointFiles(ExitStack):
    """Surrounds one call of the Trainer."""

    def __init__(self, run: Run, meetings: Meetings) -> None:
        super().__init__()
        self._trainer = trainer = run.trainer
        ranks, strategy = run.ranks, trainer.strategy
        save, self._stock_load = strategy.save_checkpoint, strategy.checkpoint_io.load_checkpoint

        def note_saves() -> None:
            """Some are in a temporary folder, or were made before a restart."""
            meetings.files.saved.update(map(located, run.files.trainers_saves) if ranks.rank == 0 else ())

        def saving(checkpoint: StateDict, filepath: Any, storage_options: Any = None) -> None:
            path = None if "://" in str(filepath) else located(filepath)
            folders = [Path(it.dirpath).resolve() for it in self.callbacks if it.dirpath]
            meetings.saved_routinely = not path or is_in(path, folders)
            with ranks.stopwatch.timing(Part.CHECKPOINTS):
                save(checkpoint, filepath, storage_options=storage_options)
                # The hook's next line may load it, and the first rank does not wait for the others.
                if ranks.repeats_first_rank and not meetings.saved_routinely:
                    strategy.checkpoint_io.save_checkpoint(checkpoint, filepath, storage_options)
            ranks.stopwatch.count_save()
            if path:
                run.files.trainers_saves[Path(filepath).absolute()] = None
                note_saves()

        self.callback(note_saves)
        self.callback(setattr, meetings, "saved_routinely", False)
        self.enter_context(patch_method(strategy, "save_checkpoint", saving))
        self.enter_context(
            patch_method(
                strategy.checkpoint_io, "load_checkpoint", lambda *given, **named: self.load(*given, **named)
            )
        )

    @property
    def callbacks(self) -> list[ModelCheckpoint]:
        return model_checkpoints(self._trainer)

    def load_own(self, path: str) -> StateDict:
        """A file that this job's Trainer has saved may hold any of its objects."""
        return self.load(path, weights_only=False)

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
