"""A schedule that was sized for one device's steps ends where it would there, though ranks take fewer."""

import inspect
import math
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from lightning import Trainer
from lightning.fabric.utilities.data import sized_len
from torch.utils.data import DataLoader, RandomSampler, SequentialSampler

from lightning_byoc.compat.loop_state import batch_index
from lightning_byoc.data.job_loaders import JobLoaders
from lightning_byoc.runtime.collectives import package_of
from lightning_byoc.runtime.user_state import UserState

# The lengths of loaders that the user's code has asked for.
_measured: set[int] = set()
# Among how many ranks a loader will be shared, for as long as its length should say so.
_sharers: list[int] = []
# The lengths that the last `configure_optimizers` was given. They count the ranks' steps already.
_shared_lengths: list[int] = []


def observe_loader_lengths() -> None:
    stock = DataLoader.__len__

    def length(loader: DataLoader[Any]) -> int:
        batches = stock(loader)
        if package_of(sys._getframe(1)) in ("lightning", "lightning_byoc"):
            return batches
        is_plain = type(loader.sampler) in (RandomSampler, SequentialSampler) and loader.batch_size
        if is_plain and _sharers and _sharers[0] > 1:
            _measured.discard(batches)
            _shared_lengths.append((math.floor if loader.drop_last else math.ceil)(batches / _sharers[0]))
            return _shared_lengths[-1]
        _measured.add(batches)
        return batches

    type.__setattr__(DataLoader, "__len__", length)


@contextmanager
def with_shared_lengths(replicas: int) -> Iterator[None]:
    """For `configure_optimizers`, where a loader's length can only mean the steps of an epoch."""
    _sharers.append(replicas)
    _shared_lengths.clear()
    try:
        yield
    finally:
        _sharers.clear()


class ScheduleStretch:
    """Create this once the loaders exist, and before a checkpoint is loaded into the schedulers."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        by_steps = [
            it.scheduler
            for it in trainer.lr_scheduler_configs
            if not it.reduce_on_plateau
            and (it.interval == "step" or not trainer.lightning_module.automatic_optimization)
        ]
        self._numbers = [(scheduler, _numbers_in(scheduler)) for scheduler in by_steps]
        # Lightning makes the loader this early only for code that asks for `estimated_stepping_batches`.
        self._estimate = trainer.estimated_stepping_batches if trainer.train_dataloader is not None else None
        self._positions: list[tuple[Any, int]] = []
        self._stretched: list[Any] = []

    def choose(self, loaders: JobLoaders) -> str:
        """Return a line for the log, if a schedule is stretched."""
        trainer, accumulated = self._trainer, self._trainer.accumulate_grad_batches
        lengths = {sized_len(it) or 0: sized_len(it.given) or 0 for it in loaders.train}
        shared = (
            trainer.num_training_batches
            if trainer.num_training_batches in lengths
            else max(lengths, default=0)
        )
        if shared in _shared_lengths or not 0 < shared < (alone := lengths.get(int(shared), 0)):
            return ""
        self._steps = math.ceil(alone / accumulated), math.ceil(shared / accumulated)
        epochs = max(trainer.max_epochs or 0, 0)
        per_epoch = {alone, self._steps[0], alone // accumulated} - {0}
        # `len(dataset) // batch_size` leaves out a short last batch.
        totals = {epochs * it for it in (*per_epoch, alone - 1)} | {epochs * alone // accumulated}
        totals -= {0, epochs * self._steps[1]}
        for scheduler, numbers in self._numbers:
            is_measured = alone in _measured and any(it % size == 0 for it in numbers for size in per_epoch)
            if (is_measured or numbers & totals) and not numbers & {trainer.max_steps, self._estimate}:
                self._stretched.append(scheduler)
        names = ", ".join(type(it).__name__ for it in self._stretched)
        return names and (
            f"{names} was sized for {self._steps[0]} steps in an epoch, and the ranks take {self._steps[1]}. "
            "It is stepped more often, so that it ends where it would on one device."
        )

    def before_batch(self) -> None:
        self._positions = [(it, it.last_epoch) for it in self._stretched]

    def after_batch(self) -> None:
        for scheduler, position in self._positions:
            if scheduler.last_epoch == position + 1:
                alone, shared = self._steps
                step = batch_index(self._trainer) // self._trainer.accumulate_grad_batches
                for _ in range((step + 1) * alone // shared - step * alone // shared - 1):
                    scheduler.step()


def _numbers_in(scheduler: Any) -> set[float]:
    """The whole numbers that it was built with, or that its functions and inner schedulers hold."""
    if not hasattr(scheduler, "last_epoch"):
        return set()
    own = {name: it for name, it in vars(scheduler).items() if name not in ("last_epoch", "_step_count")}
    roots = {"own": own}
    for place, function in enumerate(own.get("lr_lambdas", ())):
        with suppress(TypeError, ValueError):  # a partial, or another callable object
            roots[f"lambda {place}"] = dict(inspect.getclosurevars(function).globals)
    state = UserState(roots)
    numbers = {
        it for path, it in state.values.items() if type(it) in (int, float) and path not in state.sized
    }
    inner = [_numbers_in(it) for it in own.get("_schedulers", ())]
    return {it for it in numbers if it > 1 and it % 1 == 0}.union(*inner)
