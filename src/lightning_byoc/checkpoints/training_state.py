"""What a checkpoint holds: Lightning's state, and all that Lightning leaves out."""

import copy
from collections import deque
from contextlib import suppress
from dataclasses import dataclass, field

from lightning import Trainer
from lightning.pytorch.utilities import move_data_to_device
from torch import Tensor

from lightning_byoc.checkpoints import consistency, reparametrization, shards
from lightning_byoc.checkpoints.attributes import PlainAttributes
from lightning_byoc.checkpoints.data_settings import DataSettings
from lightning_byoc.checkpoints.fingerprint import Fingerprint
from lightning_byoc.checkpoints.latest import FORMAT_VERSION, LoadedCheckpoint
from lightning_byoc.checkpoints.model_state import is_saveable
from lightning_byoc.checkpoints.optimizers import OptimizerState
from lightning_byoc.checkpoints.serialization import (
    OWN_KEY,
    plain_hyperparameters,
    tensor_bytes,
    to_plain,
    without_functions,
)
from lightning_byoc.checkpoints.staging import StagingBuffer, copy_to_cpu
from lightning_byoc.compat.checkpoints import dump_checkpoint, lottery_tickets, restore_again
from lightning_byoc.runtime.distributed import DistContext
from lightning_byoc.runtime.protocols import (
    JobStrategy,
    LocalFiles,
    RankStateful,
    StateDict,
    Stateful,
    TrainingData,
)
from lightning_byoc.runtime.seeds import derive_seed, random_state, seed_all, seeded, set_random_state
from lightning_byoc.sagemaker.failure import JobError

# The sections that cannot differ between ranks.
_SHARED = ("optimizer_states", "lr_schedulers", "loops")


@dataclass
class TrainingState:
    """Every rank must call each of these methods. They are listed in the order of a resumed job."""

    trainer: Trainer
    ranks: DistContext
    strategy: JobStrategy
    loaders: TrainingData
    metrics: RankStateful
    history: Stateful
    best: Stateful
    fingerprint: Fingerprint
    # What a script has written to this host's disk.
    files: LocalFiles | None = None
    _changed: list[str] = field(default_factory=list)

    def accept(self, checkpoint: LoadedCheckpoint) -> None:
        """Refuse a checkpoint that this job cannot continue. Otherwise make it this rank's own."""
        trainer, content, own = self.trainer, checkpoint.content, checkpoint.state
        self._changed = self.fingerprint.check_resume_compatible(checkpoint, self.ranks.print)
        epochs = content["epoch"] + own["mid_epoch"] - own.get("added_epochs", 0)
        if epochs > (trainer.max_epochs or -1) > 0:
            raise JobError(
                f"epochs is {trainer.max_epochs}, but {checkpoint.name} has reached epoch {epochs}."
            )
        if content["global_step"] > trainer.max_steps > 0:
            raise JobError(f"max-steps is {trainer.max_steps}, but {checkpoint.name} is past that.")
        # A script that seeds itself from the clock must still go on in the same order.
        self.loaders.seed = own.get("seed", self.loaders.seed)
        if "shards" in own and not self.strategy.splits_model:
            content.update(shards.read_all(content))
        consistency.apply_differences(content, self._this_rank(checkpoint).get("differences", {}))
        # A new model has no masks yet, so its weights are loaded first and pruned afterwards.
        for key, (original, mask) in own.get("pruned", {}).items():
            if content["state_dict"].pop(f"{key}_orig", None) is not None:
                del content["state_dict"][f"{key}_mask"]
                content["state_dict"][key] = original * mask

    def before_first_load(self, checkpoint: LoadedCheckpoint) -> StateDict:
        """The `setup` hooks have run, and Lightning is about to load what this returns."""
        if self.files:
            self.files.restore(checkpoint.state.get("files", {}), checkpoint.content)
        checkpoint.content["state_dict"] = self.strategy.own_part(checkpoint.content["state_dict"])
        # A callback may empty the state that it is given.
        return checkpoint.content | {"callbacks": copy.deepcopy(checkpoint.content["callbacks"])}

    def begin_fit(self, checkpoint: LoadedCheckpoint | None) -> None:
        """The model and its optimizers are built, and no start hook has run."""
        self._attributes = PlainAttributes(self.trainer, self.ranks, self.strategy.splits_model)
        self._optimizers = OptimizerState(self.trainer)
        self._asked_epochs = self.trainer.max_epochs or 0
        if self.files:
            self.files.begin_fit()
        if checkpoint:
            self._restore_modules(checkpoint)

    def extend_epochs(self, checkpoint: LoadedCheckpoint) -> None:
        """A callback may have added epochs."""
        if self._asked_epochs > 0 and (added := checkpoint.state.get("added_epochs")):
            self.trainer.fit_loop.max_epochs = self._asked_epochs + added

    def begin_training(self, checkpoint: LoadedCheckpoint | None) -> None:
        """The start hooks have run. `on_train_epoch_start` runs again next, and needs what it had before."""
        self._attributes.begin_training()
        self._data_settings = DataSettings(self.trainer, self.ranks)
        if checkpoint:
            self._restore_modules(checkpoint)
            saved = checkpoint.state.get("optimizers", {})
            self._optimizers.regroup(saved, checkpoint.content["optimizer_states"], at_epoch_start=True)
        else:
            self._try_saving()

    def begin_epoch(self) -> None:
        self._optimizers.begin_epoch()

    def before_first_batch(self, checkpoint: LoadedCheckpoint | None) -> None:
        """The epoch's start hooks have run, and the loaders are about to plan the epoch."""
        if checkpoint:
            is_other_cluster = len(checkpoint.state["ranks"]) != self.ranks.world
            self._restore_data_settings(checkpoint, "at_epoch_start", hooks_decide=is_other_cluster)
        self._data_settings.begin_epoch()

    def restore(self, checkpoint: LoadedCheckpoint) -> None:
        """The hooks have set things up again. This undoes whatever else they changed."""
        trainer, content, own = self.trainer, checkpoint.content, checkpoint.state
        timer_expired, saved = trainer.should_stop, own.get("optimizers", {})
        self._optimizers.regroup(saved, content["optimizer_states"], at_epoch_start=False)
        for kind in self._optimizers.lost_schedulers(saved):
            self.ranks.print(
                f"Warning: training had switched to the scheduler {kind}, and a restart loses it. "
                "Let your code set it at the start of every later epoch too."
            )
        restore_again(trainer, content)
        self._restore_modules(checkpoint)
        self._restore_data_settings(checkpoint, "latest", hooks_decide=False)
        self.history.load_state_dict(own["history"])
        self.best.load_state_dict(own["best"] | {"is_own": checkpoint.is_own})
        trainer.should_stop = own["should_stop"] or timer_expired
        rank, world = self.ranks.rank, self.ranks.world
        trainer.callback_metrics.update(self._this_rank(checkpoint)["callback_metrics"])
        bookmarks = own["ranks"][rank].get("bookmarks", []) if len(own["ranks"]) == world else []
        keeps_totals = not own["mid_epoch"] or self.loaders.seek(own, bookmarks)
        self.metrics.load_state_dicts(own["ranks"][rank::world] if keeps_totals else [])
        if self._optimizers.follow_changes(saved, content["optimizer_states"], bool(self._changed)):
            self.ranks.print("The learning rate schedule now follows this job's length and rate.")
        if len(own["ranks"]) == world:
            set_random_state(own["ranks"][rank]["random"], trainer.strategy.root_device)
        else:
            seed_all(derive_seed(self.loaders.seed, "rank", self.ranks.replica, trainer.global_step))

    def bytes_to_copy(self) -> int:
        if self.strategy.splits_model:
            return 0
        optimizers = [optimizer.state_dict() for optimizer in self.trainer.optimizers]
        return tensor_bytes([self.trainer.lightning_module.state_dict(), *optimizers])

    def capture(
        self, mid_epoch: bool, should_stop: bool, staging: StagingBuffer
    ) -> tuple[StateDict, deque[Tensor]]:
        """The checkpoint, which only rank 0 gets, and this rank's pieces of a split model."""
        trainer, ranks, model = self.trainer, self.ranks, self.trainer.lightning_module
        this_rank = {
            "random": random_state(trainer.strategy.root_device),
            "callback_metrics": dict(trainer.callback_metrics),
            "attributes": self._attributes.state_dict(),
            "data_settings": self._data_settings.state_dict(),
            "bookmarks": [it if is_saveable(it) else None for it in self.loaders.bookmarks()],
            **self.metrics.state_dict(),
        }
        checkpoint = self._lightning_checkpoint()
        if ranks.world > 1:
            weights = ["state_dict"] if self.strategy.splits_model else dict(model.named_parameters())
            differing = consistency.differences(checkpoint, {*_SHARED, *weights}, ranks)
            this_rank["differences"] = to_plain(differing, snapshot=copy_to_cpu)
        if self.strategy.has_replicas:
            consistency.check_replicas_agree(model, ranks)
        checkpoint[OWN_KEY] = {
            "format_version": FORMAT_VERSION if self.strategy.splits_model else 1,
            "fingerprint": self.fingerprint.values,
            "code": self.fingerprint.code,
            "seed": self.loaders.seed,
            "mid_epoch": mid_epoch,
            "should_stop": should_stop,
            "added_epochs": (trainer.max_epochs or 0) - self._asked_epochs,
            "frozen": [name for name, parameter in model.named_parameters() if not parameter.requires_grad],
            "pruned": reparametrization.pruning_state(model),
            "reset": [weight.data_ptr() == ticket.data_ptr() for weight, ticket in lottery_tickets(trainer)],
            "optimizers": self._optimizers.state_dict(),
            "ranks": ranks.gather_on_first(move_data_to_device(this_rank, "cpu")),
            "history": self.history.state_dict(),
            "best": self.best.state_dict(),
            **self.loaders.state_dict(),
        }
        pieces = deque[Tensor]()
        if ranks.rank == 0 or self.strategy.splits_model:
            consistency.check_finite(checkpoint["state_dict"], model, trainer.global_step)
        if self.strategy.splits_model:
            checkpoint, pieces = shards.split_off(checkpoint, ranks)
        if ranks.rank != 0:
            return {}, pieces
        # The file may be written while training goes on, so what training changes is copied.
        best = checkpoint[OWN_KEY].pop("best")
        plain = {key: to_plain(it, f"checkpoint[{key!r}]", staging.copy) for key, it in checkpoint.items()}
        plain[OWN_KEY] |= {"best": to_plain(best), "files": self.files.save() if self.files else {}}
        return plain, pieces

    def _lightning_checkpoint(self) -> StateDict:
        checkpoint = dump_checkpoint(self.trainer)
        for key in list(checkpoint):
            if key in ("callbacks", "lr_schedulers"):
                checkpoint[key] = without_functions(checkpoint[key])
            elif key in ("hyper_parameters", "datamodule_hyper_parameters"):
                checkpoint[key] = plain_hyperparameters(checkpoint[key])
            elif key in ("hparams_type", "datamodule_hparams_type"):
                del checkpoint[key]
        return checkpoint

    def _try_saving(self) -> None:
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

    def _restore_modules(self, checkpoint: LoadedCheckpoint) -> None:
        model, own = self.trainer.lightning_module, checkpoint.state
        reparametrization.restore_pruning(model, own.get("pruned", {}))
        for (weight, ticket), is_reset in zip(
            lottery_tickets(self.trainer), own.get("reset", []), strict=False
        ):
            ticket.data = weight.data if is_reset else ticket.data
        if "frozen" in own:
            frozen = set(own["frozen"])
            for name, parameter in model.named_parameters():
                parameter.requires_grad_(name not in frozen)
        self._attributes.load_state_dict(self._this_rank(checkpoint).get("attributes", {}))

    def _restore_data_settings(self, checkpoint: LoadedCheckpoint, moment: str, hooks_decide: bool) -> None:
        saved = self._this_rank(checkpoint).get("data_settings", {}).get(moment, {})
        self._data_settings.restore(saved, hooks_decide)

    def _this_rank(self, checkpoint: LoadedCheckpoint) -> StateDict:
        saved: list[StateDict] = checkpoint.state["ranks"]
        return saved[self.ranks.rank % len(saved)]
