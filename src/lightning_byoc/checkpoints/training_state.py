"""What a checkpoint holds: Lightning's state, and all that Lightning leaves out."""

from collections import deque
from contextlib import suppress
from dataclasses import dataclass

from lightning import Trainer
from lightning.pytorch.utilities import move_data_to_device
from torch import Tensor

from lightning_byoc.checkpoints import consistency, reparametrization, serialization, shards
from lightning_byoc.checkpoints.attributes import PlainAttributes
from lightning_byoc.checkpoints.data_settings import DataSettings
from lightning_byoc.checkpoints.fingerprint import Fingerprint
from lightning_byoc.checkpoints.kept_files import KeptFiles
from lightning_byoc.checkpoints.model_state import is_saveable
from lightning_byoc.checkpoints.optimizers import OptimizerState
from lightning_byoc.checkpoints.packs import packs_of
from lightning_byoc.checkpoints.serialization import GRADIENTS, OWN_KEY, plain_hyperparameters, to_plain
from lightning_byoc.checkpoints.staging import StagingBuffer, copy_to_cpu
from lightning_byoc.checkpoints.upgrade import CHECKPOINT_VERSION
from lightning_byoc.compat.checkpoints import dump_checkpoint, lottery_tickets
from lightning_byoc.runtime import protocols
from lightning_byoc.runtime.distributed import DistContext
from lightning_byoc.runtime.protocols import StateDict
from lightning_byoc.runtime.seeds import random_state, seeded

# The sections that cannot differ between ranks.
_SHARED = ("optimizer_states", "lr_schedulers", "loops")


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

    def before_start_hooks(self) -> None:
        """The model and its optimizers are built. What changes from now on must be saved."""
        self.attributes = PlainAttributes(self.trainer, self.ranks, self.strategy.splits_model)
        self.optimizers = OptimizerState(self.trainer)
        self.asked_epochs = self.trainer.max_epochs or 0

    def after_start_hooks(self) -> None:
        self.attributes.begin_training()
        self.data_settings = DataSettings(self.trainer, self.ranks)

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
        to_plain(checkpoint)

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
        this_rank = self._rank_state()
        checkpoint = self._lightning_checkpoint()
        # Under manual optimization, only the model knows whether it still needs them.
        needed = model.named_parameters() if has_gradients or not model.automatic_optimization else ()
        checkpoint[GRADIENTS] = {name: it.grad for name, it in needed if it.grad is not None}
        if self.ranks.world > 1:
            weights = ["state_dict", GRADIENTS] if splits_model else dict(model.named_parameters())
            differing = consistency.differences(checkpoint, {*_SHARED, *weights}, self.ranks)
            this_rank["differences"] = to_plain(differing, snapshot=copy_to_cpu)
        if self.strategy.has_replicas:
            consistency.check_replicas_agree(model, self.ranks)
        files = self.files.save()  # after the hooks of `_lightning_checkpoint`, which may write some
        everyones = self.ranks.gather_on_first((move_data_to_device(this_rank, "cpu"), files))
        checkpoint[OWN_KEY] = {
            "ranks": [state for state, _ in everyones],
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
        plain = {key: to_plain(it, f"checkpoint[{key!r}]", staging.copy) for key, it in checkpoint.items()}
        plain[OWN_KEY]["best"] = to_plain(best)
        return plain, pieces, packs_of(files)

    def _rank_state(self) -> StateDict:
        return {
            "random": random_state(),
            "callback_metrics": dict(self.trainer.callback_metrics),
            "attributes": self.attributes.state_dict(),
            "data_settings": self.data_settings.state_dict(),
            "bookmarks": [it if is_saveable(it) else None for it in self.loaders.bookmarks()],
            "differences": {},
            **self.metrics.state_dict(),
        }

    def _shared_state(self) -> StateDict:
        model = self.trainer.lightning_module
        tickets = lottery_tickets(self.trainer)
        return {
            "format_version": CHECKPOINT_VERSION,
            "shards": 0,
            "index": {},
            "fingerprint": self.fingerprint.values,
            "code": self.fingerprint.code,
            "inputs": self.fingerprint.inputs,
            "seed": self.loaders.seed,
            "added_epochs": (self.trainer.max_epochs or 0) - self.asked_epochs,
            "requires_grad": {name: parameter.requires_grad for name, parameter in model.named_parameters()},
            "pruned": reparametrization.pruning_state(model),
            "reset": [weight.data_ptr() == ticket.data_ptr() for weight, ticket in tickets],
            "optimizers": self.optimizers.state_dict(),
            "history": self.history.state_dict(),
            "best": self.best.state_dict(),
            "sharing": self.sharing.state_dict(),
            **self.loaders.state_dict(),
        }

    def _lightning_checkpoint(self) -> StateDict:
        checkpoint = dump_checkpoint(self.trainer)
        for key in list(checkpoint):
            if key in ("callbacks", "lr_schedulers"):
                checkpoint[key] = serialization.without_functions(checkpoint[key])
            elif key in ("hyper_parameters", "datamodule_hyper_parameters"):
                checkpoint[key] = plain_hyperparameters(checkpoint[key])
            elif key in ("hparams_type", "datamodule_hparams_type"):
                del checkpoint[key]
        return checkpoint
