"""Optimizers and schedulers on resume, when they are no longer what the job built at its start."""

import copy
import warnings
from typing import Any

from lightning import Trainer
from lightning.pytorch.utilities.types import LRSchedulerConfig
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from lightning_byoc.checkpoints.serialization import without_functions
from lightning_byoc.compat.loops import steps_left
from lightning_byoc.runtime.checksums import checksum
from lightning_byoc.runtime.protocols import StateDict
from lightning_byoc.sagemaker.failure import JobError

# For each optimizer, the names of the parameters in each of its groups.
Groups = list[list[list[str | None]]]
# Where torch's schedulers keep their length.
_LENGTHS = ("total_steps", "T_max", "total_iters")


class OptimizerState:
    """Create this once the optimizers exist, and before a checkpoint is loaded into them."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._schedulers = [config.scheduler for config in trainer.lr_scheduler_configs]
        self._fresh_schedulers = [
            copy.deepcopy(without_functions(it.state_dict())) for it in self._schedulers
        ]
        self._fresh_groups = [
            [
                {key: copy.deepcopy(it) for key, it in group.items() if key != "params"}
                for group in optimizer.param_groups
            ]
            for optimizer in trainer.optimizers
        ]
        # Lightning makes the loader this early only for code that asks for `estimated_stepping_batches`.
        self._length = trainer.estimated_stepping_batches if trainer.train_dataloader is not None else None
        self._at_epoch_start = self._groups()

    def begin_epoch(self) -> None:
        self._at_epoch_start = self._groups()

    def state_dict(self) -> StateDict:
        return {
            "kinds": [type(optimizer).__name__ for optimizer in self._trainer.optimizers],
            "scheduler_kinds": self._scheduler_kinds(),
            "groups": self._groups(),
            "groups_at_epoch_start": self._at_epoch_start,
            "initial_rates": [
                [float(group["lr"]) for group in groups if "lr" in group] for groups in self._fresh_groups
            ],
            "initial_schedulers": [checksum(state) for state in self._fresh_schedulers],
            "length": self._length,
        }

    def regroup(self, saved: StateDict, states: list[StateDict], at_epoch_start: bool) -> None:
        """Give each optimizer the parameter groups that training had added to it."""
        if not saved:
            return
        optimizers, current = self._trainer.optimizers, self._groups()
        if not at_epoch_start and saved["kinds"] != (kinds := [type(it).__name__ for it in optimizers]):
            raise JobError(
                f"the checkpoint's optimizers are {saved['kinds']}, but the model builds {kinds}. Code that "
                "replaces an optimizer must do so at the start of every later epoch too."
            )
        parameters = {name: parameter for parameter, name in self._names().items()}
        wanted = saved["groups_at_epoch_start" if at_epoch_start else "groups"]
        for optimizer, now, groups, state in zip(optimizers, current, wanted, states, strict=False):
            if now != groups and all(name in parameters for names in groups for name in names):
                optimizer.param_groups = [
                    copy.deepcopy(options) | {"params": [parameters[name] for name in names]}
                    for names, options in zip(groups, state["param_groups"], strict=False)
                ]
        self._at_epoch_start = saved["groups_at_epoch_start"]

    def lost_schedulers(self, saved: StateDict) -> list[str]:
        """The kinds that training had put in place, and that the restarted job's hooks have not."""
        # Lightning's callback brings its SWALR back by itself, when the next epoch starts.
        return sorted({*saved.get("scheduler_kinds", ())} - {*self._scheduler_kinds(), "SWALR"})

    def follow_changes(self, saved: StateDict, states: list[StateDict], rate_changed: bool) -> bool:
        """Apply this job's learning rate and length to the loaded state. Return if a schedule moved."""
        trainer, own = self._trainer, self.state_dict()
        replayed = set()
        for place, config in enumerate(trainer.lr_scheduler_configs[: len(self._schedulers)]):
            scheduler, fresh = config.scheduler, self._fresh_schedulers[place]
            if scheduler is not self._schedulers[place] or isinstance(scheduler, ReduceLROnPlateau):
                continue
            if saved:
                resized = self._length != saved["length"] and self._length is not None
                rebuilt = (
                    own["initial_schedulers"][place : place + 1]
                    != saved["initial_schedulers"][place : place + 1]
                )
            else:  # release 0.1.0 did not record how the schedulers began
                resized = any(fresh.get(key) != getattr(scheduler, key, None) for key in _LENGTHS)
                rebuilt = False
            if (resized or rebuilt or rate_changed) and isinstance(scheduler, LRScheduler):
                self._replay(config, fresh, resized, first=id(scheduler.optimizer) not in replayed)
                replayed.add(id(scheduler.optimizer))
        for place, optimizer in enumerate(trainer.optimizers) if rate_changed else ():
            if id(optimizer) not in replayed:
                before = (
                    saved["initial_rates"][place]
                    if saved
                    else [group.get("initial_lr", group["lr"]) for group in states[place]["param_groups"]]
                )
                ratios = [
                    now / (then or 1) for now, then in zip(own["initial_rates"][place], before, strict=False)
                ]
                for number, group in enumerate(optimizer.param_groups):
                    group["lr"] *= ratios[number if number < len(ratios) else 0]
        return bool(replayed)

    def _replay(self, config: LRSchedulerConfig, fresh: StateDict, resized: bool, first: bool) -> None:
        """Step a scheduler from its fresh state to the same point of this job's schedule."""
        scheduler: Any = config.scheduler
        steps = scheduler.last_epoch
        # Under manual optimization, only the count shows that a scheduler is stepped after each batch.
        if (
            resized
            and self._length
            and (config.interval == "step" or steps > self._trainer.current_epoch + 1)
        ):
            steps = int(max(0, self._length - steps_left(self._trainer))) // config.frequency
        fresh_groups = self._fresh_groups[self._trainer.optimizers.index(scheduler.optimizer)]
        for group, options in (
            zip(scheduler.optimizer.param_groups, fresh_groups, strict=False) if first else ()
        ):
            group.update(copy.deepcopy(options))
        scheduler.load_state_dict(copy.deepcopy(fresh))
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # torch expects an optimizer step before each of these
            for _ in range(steps):
                scheduler.step()

    def _scheduler_kinds(self) -> list[str]:
        return [type(config.scheduler).__name__ for config in self._trainer.lr_scheduler_configs]

    def _names(self) -> dict[Any, str]:
        # Pruning renames a parameter, and keeps the object.
        named = self._trainer.lightning_module.named_parameters()
        return {parameter: name.removesuffix("_orig") for name, parameter in named}

    def _groups(self) -> Groups:
        names = self._names()
        return [
            [[names.get(parameter) for parameter in group["params"]] for group in optimizer.param_groups]
            for optimizer in self._trainer.optimizers
        ]
