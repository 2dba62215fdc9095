"""A restart, phase by phase.

Lightning loads a checkpoint before the start hooks have added their layers and parameter groups. So it
first loads what it can, the hooks then run again, and `finish` loads everything over what they did.
"""

import copy
from contextlib import ExitStack
from typing import Any

from lightning_byoc.checkpoints import consistency, reparametrization, shards
from lightning_byoc.checkpoints.latest import LoadedCheckpoint
from lightning_byoc.checkpoints.serialization import GRADIENTS
from lightning_byoc.checkpoints.training_state import TrainingState
from lightning_byoc.checkpoints.upgrade import upgrade_schedulers
from lightning_byoc.compat.checkpoints import lottery_tickets, restore_again
from lightning_byoc.compat.loop_state import steps_taken
from lightning_byoc.compat.patching import patch_method
from lightning_byoc.runtime.protocols import StateDict
from lightning_byoc.runtime.seeds import derive_seed, seed_all, set_random_state
from lightning_byoc.sagemaker.failure import JobError
from lightning_byoc.sagemaker.log_lines import resuming_line


class Resume:
    """Every rank must call each public method, in the order in which they stand here."""

    def __init__(self, checkpoint: LoadedCheckpoint, state: TrainingState) -> None:
        """Refuse a checkpoint that this job cannot continue."""
        self._checkpoint = checkpoint
        self._state = state
        self._trainer = state.trainer
        self._ranks = state.ranks
        self._content = checkpoint.content
        self._this_rank = self._saved["ranks"][state.ranks.rank % len(self._saved["ranks"])]
        self._is_same_cluster = len(self._saved["ranks"]) == state.ranks.world
        self._changed_rates = state.fingerprint.check_resume_compatible(checkpoint, state.ranks.print)
        self._check_length()
        state.ranks.peers.lessons.has_resumed = True

    @property
    def _saved(self) -> StateDict:
        """The container's part of the checkpoint. The rest of `_content` is Lightning's."""
        return self._checkpoint.state

    @property
    def monitor_mode(self) -> str | None:
        mode: str | None = self._saved["best"]["mode"]
        return mode

    def begin_first_load(self) -> ExitStack:
        """Until the result is closed, Lightning finds the checkpoint even on a host that lacks its file."""
        # A script that seeds itself from the clock must still go on in the same order.
        self._state.loaders.seed = self._saved["seed"]
        self._state.loaders.follows_ddp = self._saved["follows_ddp"]
        self._state.sharing.load_state_dict(self._saved["sharing"])
        if self._saved["shards"] and not self._state.strategy.splits_model:
            self._content.update(shards.read_all(self._content))
        consistency.apply_differences(self._content, self._this_rank["differences"])
        # A new model has no masks yet, so its weights are loaded first and pruned afterwards.
        weights = self._content["state_dict"]
        for key, (original, mask) in self._saved["pruned"].items():
            if weights.pop(f"{key}_orig", None) is not None:
                del weights[f"{key}_mask"]
                weights[key] = original * mask

        load_weights = self._trainer.strategy.load_model_state_dict
        replacements = {
            "load_checkpoint": self._for_first_load,
            "load_model_state_dict": lambda content, strict: load_weights(content, strict=False),
            "load_optimizer_state_dict": lambda _: None,
        }
        patches = ExitStack()
        for method, replacement in replacements.items():
            patches.enter_context(patch_method(self._trainer.strategy, method, replacement))
        return patches

    def before_start_hooks(self) -> None:
        """The model and its optimizers are built."""
        upgrade_schedulers(self._content, self._state.optimizers)
        self._restore_modules()

    def before_loops_load(self) -> None:
        """A callback may have added epochs, and Lightning refuses a checkpoint that is past the last."""
        if self._state.asked_epochs > 0 and self._saved["added_epochs"]:
            self._trainer.fit_loop.max_epochs = self._state.asked_epochs + self._saved["added_epochs"]

    def after_start_hooks(self) -> None:
        """`on_train_epoch_start` runs again next, and must find what it found the first time."""
        self._restore_modules()
        self._state.optimizers.regroup(self._saved["optimizers"], self._content, at_epoch_start=True)

    def before_first_batch(self) -> None:
        """The epoch's start hooks have run, and the loaders are about to plan the epoch."""
        settings = self._this_rank["data_settings"]["at_epoch_start"]
        self._state.data_settings.restore(settings, hooks_decide=not self._is_same_cluster)

    def finish(self) -> None:
        """Reload the weights, the optimizers, the place in the data and the random state."""
        state = self._state
        self._ranks.print(resuming_line(steps_taken(self._trainer), self._checkpoint.name))
        timer_expired = self._trainer.should_stop
        state.optimizers.regroup(self._saved["optimizers"], self._content, at_epoch_start=False)
        for kind in state.optimizers.lost_schedulers(self._saved["optimizers"]):
            self._ranks.print(
                f"Warning: training had switched to the scheduler {kind}, and a restart loses it. "
                "Let your code set it at the start of every later epoch too."
            )
        restore_again(self._trainer, self._content)
        self._restore_modules()
        self._restore_gradients()
        state.data_settings.restore(self._this_rank["data_settings"]["latest"], hooks_decide=False)
        state.history.load_state_dict(self._saved["history"])
        state.best.load_state_dict(self._saved["best"] | {"is_own": self._checkpoint.is_own})
        self._trainer.should_stop = self._saved["should_stop"] or timer_expired
        self._trainer.callback_metrics.update(self._this_rank["callback_metrics"])
        self._restore_epoch()
        if state.optimizers.follow_changes(self._saved["optimizers"], bool(self._changed_rates)):
            self._ranks.print("The learning rate schedule now follows this job's length and rate.")
        if self._is_same_cluster:
            set_random_state(self._this_rank["random"])
        else:
            seed_all(
                derive_seed(state.loaders.seed, "rank", state.loaders.drawing_rank, self._trainer.global_step)
            )
        state.files.finish_resume()
        # Its tensors would otherwise stay in memory for the whole job.
        self._content.clear()
        self._checkpoint.files.close()

    def _check_length(self) -> None:
        trainer = self._trainer
        name = self._checkpoint.name
        epochs = self._content["epoch"] + self._saved["mid_epoch"] - self._saved["added_epochs"]
        if epochs > (trainer.max_epochs or -1) > 0:
            raise JobError(f"epochs is {trainer.max_epochs}, but {name} has reached epoch {epochs}.")
        if self._content["global_step"] > trainer.max_steps > 0:
            raise JobError(f"max-steps is {trainer.max_steps}, but {name} is past that.")

    def _for_first_load(self, *_: Any, **__: Any) -> StateDict:
        """The `setup` hooks have run, and Lightning is about to load what this returns."""
        self._state.files.begin_fit()
        self._state.files.begin_resume(self._checkpoint)
        self._content["state_dict"] = self._state.strategy.own_part(self._content["state_dict"])
        # A callback may empty the state that it is given.
        return self._content | {"callbacks": copy.deepcopy(self._content["callbacks"])}

    def _restore_modules(self) -> None:
        model = self._trainer.lightning_module
        reparametrization.restore_pruning(model, self._saved["pruned"])
        tickets = lottery_tickets(self._trainer)
        for (weight, ticket), was_reset in zip(tickets, self._saved["reset"], strict=False):
            if was_reset:
                ticket.data = weight.data
        for name, parameter in model.named_parameters():
            parameter.requires_grad_(self._saved["requires_grad"].get(name, parameter.requires_grad))
        self._state.attributes.load_state_dict(self._this_rank["attributes"])

    def _restore_gradients(self) -> None:
        gradients = self._state.strategy.own_part(self._content[GRADIENTS])
        for name, parameter in self._trainer.lightning_module.named_parameters():
            if name in gradients:
                parameter.grad = gradients[name].to(parameter.device, copy=True)

    def _restore_epoch(self) -> None:
        bookmarks = self._this_rank["bookmarks"] if self._is_same_cluster else []
        keeps_totals = not self._saved["mid_epoch"] or self._state.loaders.seek(self._saved, bookmarks)
        self._state.metrics.load_state_dicts(self._saved["ranks"] if keeps_totals else [])
