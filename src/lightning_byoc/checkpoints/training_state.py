"""What a checkpoint holds: Lightning's state, and all that Lightning leaves out."""

from collections import deque
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from lightning import Trainer
from lightning.pytorch.utilities import move_data_to_device
from torch import Tensor

from lightning_byoc.checkpoints import consistency, serialization, shards
from lightning_byoc.checkpoints.fingerprint import Fingerprint
from lightning_byoc.checkpoints.kept_files import KeptFiles
from lightning_byoc.checkpoints.lost_state import LostState
from lightning_byoc.checkpoints.object_state import ObjectState
from lightning_byoc.checkpoints.optimizers import OptimizerState
from lightning_byoc.checkpoints.packs import packs_of
from lightning_byoc.checkpoints.serialization import (
    GRADIENTS,
    OWN_KEY,
    is_saveable,
    plain_hyperparameters,
    to_plain,
)
from lightning_byoc.checkpoints.staging import StagingBuffer, copy_to_cpu
from lightning_byoc.checkpoints.stored_objects import pickled
from lightning_byoc.checkpoints.upgrade import CHECKPOINT_VERSION
from lightning_byoc.compat.checkpoints import dump_checkpoint
from lightning_byoc.compat.loop_state import at_last_batch, fetched_ahead
from lightning_byoc.compat.pytorch import buffer_sync_flag
from lightning_byoc.compat.trainer import callbacks_of
from lightning_byoc.runtime import protocols
from lightning_byoc.runtime.distributed import DistContext
from lightning_byoc.runtime.protocols import StateDict
from lightning_byoc.runtime.seeds import random_state, seeded

# The sections that cannot differ between ranks.
_SHARED = ("optimizer_states", "lr_schedulers", "loops")
# Hooks may read the gradients of a step that is done. Larger ones are kept only for an epoch's end hooks.
_SPENT_GRADIENT_BYTES = 2**24


@dataclass
class TrainingState:
    """The parts of a job that a checkpoint saves. Every rank must call each of these methods."""

    trainer: Trainer
    ranks: DistContext
    strategy: protocols.JobStrategy
    loaders: protocols.TrainingData
    metrics: protocols.RankStateful
    history: protocols.Stateful
    best: protocols.Stateful
    fingerprint: Fingerprint
    files: KeptFiles
    sharing: protocols.SharedSteps
    lost: LostState
    # What tells this fit of a script from its others.
    fit: StateDict | None = None

    def begin_fit(self) -> None:
        """The `setup` hooks have run, and no checkpoint has been loaded."""
        if odd := [
            type(it).__name__ for it in callbacks_of(self.trainer) if not isinstance(it.state_key, str)
        ]:
            raise TypeError(f"the state_key of the callback {odd[0]} must be text.")
        self.files.begin_fit()
        self.objects = ObjectState(self.trainer, self.ranks, self.files, self.strategy.splits_model)

    def before_start_hooks(self) -> None:
        """The model and its optimizers are built."""
        self.objects.before_start_hooks()
        self.optimizers = OptimizerState(self.trainer)
        self.asked_epochs = self.trainer.max_epochs or 0
        self._asked_steps = self.trainer.max_steps

    def after_start_hooks(self) -> None:
        strides = [it.stride for it in self.objects.watched.loaders("train_dataloader").values()]
        # A value that a hook has computed from these must follow them, if they change.
        self.job = [
            self.ranks.world,
            self.asked_epochs,
            self._asked_steps,
            self.trainer.num_training_batches,
            strides,
        ]

    def try_saving(self) -> None:
        """Find what cannot be saved before any training depends on it."""
        hyperparameters = self.trainer.lightning_module.hparams
        if left_out := sorted(hyperparameters.keys() - plain_hyperparameters(hyperparameters).keys()):
            self.ranks.print(
                f"Checkpoints cannot hold {left_out}. Give them to load_from_checkpoint yourself."
            )
        checkpoint = {}
        # A hook may need something that only training provides. The first real checkpoint will tell.
        with suppress(Exception), seeded(0):
            checkpoint = self._lightning_checkpoint()
        to_plain(checkpoint, pickles=True)

    def bytes_to_copy(self) -> int:
        if self.strategy.splits_model:
            return 0
        optimizers = [optimizer.state_dict() for optimizer in self.trainer.optimizers]
        return serialization.tensor_bytes([self.trainer.lightning_module.state_dict(), *optimizers])

    def capture(
        self, mid_epoch: bool, should_stop: bool, has_gradients: bool, staging: StagingBuffer
    ) -> tuple[StateDict, deque[Tensor] | None, set[str]]:
        """The checkpoint, which only rank 0 gets, this rank's pieces of a split model, and its packs."""
        model = self.trainer.lightning_module
        splits_model = self.strategy.splits_model
        self.sharing.check()
        checkpoint = self._lightning_checkpoint()
        this_rank = self._rank_state() | {"ahead": self._batches_ahead() if mid_epoch else []}
        objects = self.objects.state_dict(checkpoint, mid_epoch)
        self.lost.after_saving(objects)
        gradients = {name: it.grad for name, it in model.named_parameters() if it.grad is not None}
        may_be_read = not splits_model and (
            serialization.tensor_bytes(gradients) < _SPENT_GRADIENT_BYTES
            or (mid_epoch and at_last_batch(self.trainer))
        )
        # Under manual optimization, only the model knows whether it still needs them.
        checkpoint[GRADIENTS] = (
            gradients if has_gradients or may_be_read or not model.automatic_optimization else {}
        )
        if self.ranks.world > 1:
            weights = ["state_dict", GRADIENTS] if splits_model else dict(model.named_parameters())
            differing = consistency.differences(checkpoint, {*_SHARED, *weights}, self.ranks)
            this_rank["differences"] = to_plain(differing, snapshot=copy_to_cpu, pickles=True)
        if self.strategy.has_replicas:
            consistency.check_replicas_agree(model, self.ranks)
        files = self.files.save()  # after the hooks of `_lightning_checkpoint`, which may write some
        everyones = self.ranks.gather_on_first((move_data_to_device(this_rank, "cpu"), files))
        snapshots = consistency.gather_without_copies(objects, self.ranks)
        checkpoint[OWN_KEY] = {
            "ranks": [state | {"objects": it} for (state, _), it in zip(everyones, snapshots, strict=True)],
            "files": [host for _, hosts in everyones for host in hosts],
            "mid_epoch": mid_epoch,
            "should_stop": should_stop,
        }
        checkpoint[OWN_KEY] |= self._shared_state()
        pieces = None
        if (self.ranks.rank == 0 or splits_model) and not consistency.stops_when_diverged(
            self.trainer, self.ranks
        ):
            consistency.check_finite(checkpoint["state_dict"], model, self.trainer.global_step)
        if splits_model:
            checkpoint, pieces = shards.split_off(checkpoint, self.ranks)
        if self.ranks.rank != 0:
            return {}, pieces, packs_of(files)
        # The file may be written while training goes on, so all but the best weights is copied.
        best = checkpoint[OWN_KEY].pop("best")
        plain = {
            key: to_plain(it, f"checkpoint[{key!r}]", staging.copy, pickles=True)
            for key, it in checkpoint.items()
        }
        staging.end_copies()
        plain[OWN_KEY]["best"] = to_plain(best)
        return plain, pieces, packs_of(files)

    def _rank_state(self) -> StateDict:
        return {
            "random": random_state(),
            "callback_metrics": dict(self.trainer.callback_metrics),
            "bookmarks": [it if is_saveable(it) else None for it in self.loaders.bookmarks()],
            "differences": {},
            **self.metrics.state_dict(),
        }

    def _batches_ahead(self) -> list[Any]:
        """Reading again gives another batch if training feeds the stream, as it does a replay buffer."""
        batches: list[Any] = []
        if not any(it.has_workers for it in self.objects.watched.loaders("train_dataloader").values()):
            with suppress(Exception):  # a batch that cannot be pickled is read again
                batches = [pickled(it[0], copy_to_cpu) for it in fetched_ahead(self.trainer)]
        return batches

    def _shared_state(self) -> StateDict:
        return {
            "format_version": CHECKPOINT_VERSION,
            "shards": 0,
            "index": {},
            "fingerprint": self.fingerprint.values,
            "code": self.fingerprint.code,
            "inputs": self.fingerprint.inputs,
            "seed": self.loaders.seed,
            "added_epochs": (self.trainer.max_epochs or 0) - self.asked_epochs,
            "job": self.job,
            "fit": self.fit,
            "syncs_buffers": buffer_sync_flag(self.trainer.model),
            "lessons": self.ranks.peers.lessons.state_dict(),
            "optimizers": self.optimizers.state_dict(),
            "history": self.history.state_dict(),
            "best": self.best.state_dict(),
            "sharing": self.sharing.state_dict(),
            **self.loaders.state_dict(),
        }

    def _lightning_checkpoint(self) -> StateDict:
        checkpoint = dump_checkpoint(self.trainer)
        for key in list(checkpoint):
            if key == "lr_schedulers":
                checkpoint[key] = serialization.without_functions(checkpoint[key])
            elif key in ("hyper_parameters", "datamodule_hyper_parameters"):
                checkpoint[key] = plain_hyperparameters(checkpoint[key])
            elif key in ("hparams_type", "datamodule_hparams_type"):
                del checkpoint[key]
        return checkpoint
