"""Optimizers and schedulers of a job that goes on with another length or learning rate."""

import copy
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from lightning import Trainer
from lightning.pytorch.utilities.types import LRSchedulerConfig
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from lightning_byoc.checkpoints.serialization import without_functions
from lightning_byoc.compat.loop_state import steps_left
from lightning_byoc.runtime.checksums import checksum
from lightning_byoc.runtime.protocols import StateDict


class OptimizerState:
    """Create this once the optimizers exist, and before a checkpoint is loaded into them."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._schedulers = [config.scheduler for config in trainer.lr_scheduler_configs]
        self.fresh_schedulers = [copy.deepcopy(without_functions(it.state_dict())) for it in self._schedulers]
        self._fresh_groups = [[*map(_options, it.param_groups)] for it in trainer.optimizers]
        self._first_options = [
            [
                type(optimizer).__name__,
                *(
                    checksum([it for it in group.values() if isinstance(it, float | tuple)])
                    for group in groups[:1]
                ),
            ]
            for optimizer, groups in zip(trainer.optimizers, self._fresh_groups, strict=True)
        ]
        # Lightning makes the loader this early only for code that asks for `estimated_stepping_batches`.
        self._length = trainer.estimated_stepping_batches if trainer.train_dataloader is not None else None

    def state_dict(self) -> StateDict:
        return {
            "initial_rates": [[float(it["lr"]) for it in each if "lr" in it] for each in self._fresh_groups],
            "initial_options": self._first_options,
            "initial_schedulers": [checksum(state) for state in self.fresh_schedulers],
            "length": self._length,
        }

    def follow_changes(self, saved: StateDict, rate_changed: bool) -> bool:
        """Apply this job's learning rate and length to the loaded state. Return if a schedule moved."""
        now = self.state_dict()
        resized = self._length not in (None, saved["length"])
        replayed = []
        each = zip(self._trainer.lr_scheduler_configs, self._schedulers, self.fresh_schedulers, strict=False)
        for place, (config, scheduler, fresh) in enumerate(each):
            can_replay = isinstance(scheduler, LRScheduler) and not isinstance(scheduler, ReduceLROnPlateau)
            rebuilt = [now["initial_schedulers"][place]] != saved["initial_schedulers"][place : place + 1]
            if config.scheduler is scheduler and can_replay and (resized or rebuilt or rate_changed):
                if scheduler.optimizer not in replayed:
                    replayed.append(scheduler.optimizer)
                    self._reset_options(scheduler.optimizer)
                self._replay(config, fresh, resized)
        for place, optimizer in enumerate(self._trainer.optimizers):
            if rate_changed and optimizer not in replayed:
                _scale_rates(optimizer, now["initial_rates"][place], saved["initial_rates"][place])
        return bool(replayed)

    def _reset_options(self, optimizer: Optimizer) -> None:
        fresh = self._fresh_groups[self._trainer.optimizers.index(optimizer)]
        for group, options in zip(optimizer.param_groups, fresh, strict=False):
            group.update(copy.deepcopy(options))

    def _replay(self, config: LRSchedulerConfig, fresh: StateDict, resized: bool) -> None:
        """Step a scheduler from its fresh state to the same point of this job's schedule."""
        scheduler: Any = config.scheduler
        steps = scheduler.last_epoch
        # Under manual optimization, only the count shows that a scheduler is stepped after each batch.
        follows_batches = config.interval == "step" or steps > self._trainer.current_epoch + 1
        if resized and self._length and follows_batches:
            steps = int(max(0, self._length - steps_left(self._trainer))) // config.frequency
        scheduler.load_state_dict(copy.deepcopy(fresh))
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # torch expects an optimizer step before each of these
            for _ in range(steps):
                scheduler.step()


@contextmanager
def keeping_groups(optimizers: list[Optimizer]) -> Iterator[None]:
    """Loading a state makes new parameter groups, while a wrapper or the user's code holds the old ones."""
    held = [(it, vars(it)["param_groups"]) for it in optimizers if "param_groups" in vars(it)]
    yield
    loaded = [(optimizer, groups, optimizer.param_groups) for optimizer, groups in held]
    for optimizer, groups, new_groups in loaded:
        for old, new in zip(groups, new_groups, strict=False):
            old.update(new)
        optimizer.param_groups = groups


def _options(group: StateDict) -> StateDict:
    return {key: copy.deepcopy(value) for key, value in group.items() if key != "params"}


def _scale_rates(optimizer: Optimizer, new_rates: list[float], old_rates: list[float]) -> None:
    """A group that training added follows the first one."""
    ratios = [new / (old or 1) for new, old in zip(new_rates, old_rates, strict=False)]
    for number, group in enumerate(optimizer.param_groups):
        group["lr"] *= ratios[number if number < len(ratios) else 0]
