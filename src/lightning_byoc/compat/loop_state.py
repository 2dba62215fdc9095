"""The place that a loop has reached, the loaders that it reads, and their lengths."""

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from lightning import Trainer
from lightning.fabric.utilities.data import sized_len
from lightning.pytorch.loops.evaluation_loop import _EvaluationLoop
from lightning.pytorch.trainer.connectors.data_connector import _parse_num_batches
from lightning.pytorch.trainer.states import RunningStage


def combined_loaders(trainer: Trainer) -> Iterable[Any]:
    """Each may be the user's own CombinedLoader, in which Lightning has put the job's loaders."""
    loops: list[Any] = [trainer.fit_loop, *evaluation_loops(trainer)]
    return [loop._combined_loader for loop in loops if loop._combined_loader is not None]


def evaluation_loops(trainer: Trainer) -> list[_EvaluationLoop]:
    return [trainer.fit_loop.epoch_loop.val_loop, trainer.validate_loop, trainer.test_loop]


def _fit_loops(trainer: Trainer) -> dict[str, Any]:
    return {"train_dataloader": trainer.fit_loop, "val_dataloader": trainer.fit_loop.epoch_loop.val_loop}


def given_loaders(trainer: Trainer) -> dict[str, Any]:
    """What `fit` was given for each hook: loaders, or the module that makes them."""
    return {name: loop._data_source.instance for name, loop in _fit_loops(trainer).items()}


def fit_loaders(trainer: Trainer) -> dict[str, list[Any]]:
    """The loaders that each hook has made so far."""
    made = {name: loop._combined_loader for name, loop in _fit_loops(trainer).items()}
    return {name: [] if it is None else it.flattened for name, it in made.items()}


def makes_loaders(trainer: Trainer, name: str) -> bool:
    """Whether the loop is about to call that hook."""
    loop = _fit_loops(trainer)[name]
    return loop._combined_loader is None or getattr(loop, f"_should_reload_{name.partition('_')[0]}_dl")


def make_loaders(trainer: Trainer, name: str) -> None:
    loop, stage = _fit_loops(trainer)[name], trainer.state.stage
    loop._combined_loader = None
    trainer.state.stage = RunningStage.TRAINING if loop is trainer.fit_loop else RunningStage.VALIDATING
    loop.setup_data()
    trainer.state.stage = stage


def drop_validation_loaders(trainer: Trainer) -> None:
    trainer.fit_loop.epoch_loop.val_loop._combined_loader = None


def last_validation_reload(trainer: Trainer) -> float:
    return trainer.fit_loop.epoch_loop.val_loop._last_val_dl_reload_epoch


def set_last_validation_reload(trainer: Trainer, epoch: float) -> None:
    trainer.fit_loop.epoch_loop.val_loop._last_val_dl_reload_epoch = epoch


def reloads_loaders(trainer: Trainer) -> int:
    every: int = vars(trainer)["reload_dataloaders_every_n_epochs"]
    return every


def loader_epoch(trainer: Trainer) -> int:
    """When a job that was never interrupted would have made the training loader that is now in use."""
    every = reloads_loaders(trainer)
    return trainer.current_epoch // every * every if every else 0


def set_epoch(trainer: Trainer, epoch: int) -> None:
    """For a Trainer that never runs, but whose `current_epoch` a data module reads."""
    trainer.fit_loop.epoch_progress.current.completed = epoch


@contextmanager
def in_epoch(trainer: Trainer, epoch: int) -> Iterator[None]:
    now = trainer.current_epoch
    set_epoch(trainer, epoch)
    try:
        yield
    finally:
        set_epoch(trainer, now)


@contextmanager
def at_step(trainer: Trainer, step: int) -> Iterator[None]:
    loop = trainer.fit_loop.epoch_loop
    counts = [
        loop.automatic_optimization.optim_progress.optimizer.step.total,
        loop.manual_optimization.optim_step_progress.total,
    ]
    count, now = counts[not trainer.lightning_module.automatic_optimization], trainer.global_step
    count.completed = step
    try:
        yield
    finally:
        count.completed = now


def batch_index(trainer: Trainer) -> int:
    return trainer.fit_loop.epoch_loop.batch_idx


def batches_done_in_epoch(trainer: Trainer) -> int:
    """Between two epochs, Lightning still shows the last one's count."""
    epochs = trainer.fit_loop.epoch_progress.total
    return batch_index(trainer) + 1 if epochs.ready > epochs.completed else 0


def steps_taken(trainer: Trainer) -> int:
    """`global_step` stays 0 if a model steps a plain optimizer, or none. Each batch then counts as a step."""
    if trainer.global_step or trainer.lightning_module.automatic_optimization:
        return trainer.global_step
    return trainer.fit_loop.epoch_loop.batch_progress.total.completed


def steps_left(trainer: Trainer) -> float:
    """Infinite if the Trainer has no limit in steps, and the length of an epoch is not known."""
    left = [trainer.max_steps - trainer.global_step] if trainer.max_steps > 0 else []
    if (trainer.max_epochs or -1) > 0 and math.isfinite(batches := trainer.num_training_batches):
        accumulated, done = trainer.accumulate_grad_batches, batches_done_in_epoch(trainer)
        per_epoch = math.ceil(batches / accumulated)
        steps_done = per_epoch if done >= batches else done // accumulated
        left.append(((trainer.max_epochs or 0) - trainer.current_epoch) * per_epoch - steps_done)
    return min(left, default=math.inf)


def fetched_ahead(trainer: Trainer) -> list[Any]:
    """The list itself. Lightning fetches one batch ahead from a loader with no length."""
    batches: list[Any] = getattr(trainer.fit_loop._data_fetcher, "batches", [])
    return batches


def at_last_batch(trainer: Trainer) -> bool:
    return trainer.fit_loop.epoch_loop._num_ready_batches_reached()


def epoch_is_ending(trainer: Trainer) -> bool:
    """Tells the validation that ends an epoch from one in its middle."""
    return trainer.fit_loop.epoch_loop.done


def recount_batches(trainer: Trainer, done: int) -> None:
    """With another batch size or cluster, the same place in an epoch is another batch number."""
    loop, was_last = trainer.fit_loop.epoch_loop, at_last_batch(trainer)
    loop.batch_progress.current.reset()
    loop.batch_progress.current.increment_by(int(min(done, trainer.num_training_batches)))
    if at_last_batch(trainer) and not was_last:
        loop.update_lr_schedulers("epoch", update_plateau_schedulers=False)


def measure_epoch(trainer: Trainer) -> None:
    """Lightning asks a loader for its length once, and would cut a longer epoch short."""
    loop = trainer.fit_loop
    combined = loop._combined_loader
    assert combined is not None
    combined.limits = [
        _parse_num_batches(RunningStage.TRAINING, len(loader), trainer.limit_train_batches)
        for loader in combined.flattened
    ]
    iter(combined)  # its length comes from its iterator, which holds the limits
    loop.max_batches = len(combined)
    if isinstance(trainer.val_check_interval, float):
        trainer.val_check_batch = max(1, int(loop.max_batches * trainer.val_check_interval))


def measure_evaluation(trainer: Trainer, batches_per_step: int) -> None:
    """A limit counts the steps of a shared loop. A loop that runs whole takes several batches for each."""
    loop = trainer._evaluation_loop
    limit = trainer.limit_test_batches if trainer.testing else trainer.limit_val_batches
    loop._max_batches = []
    for loader in evaluation_loaders(trainer):
        batches = sized_len(loader)
        steps = math.inf if batches is None else math.ceil(batches / batches_per_step)
        allowed = _parse_num_batches(loop._stage, steps, limit) * batches_per_step
        loop._max_batches.append(allowed if batches is None else min(batches, allowed))


def evaluates_in_turn(trainer: Trainer) -> bool:
    """As opposed to a batch of each loader at every step."""
    return trainer._evaluation_loop._is_sequential


def evaluation_loaders(trainer: Trainer) -> list[Any]:
    combined = trainer._evaluation_loop._combined_loader
    return combined.flattened if combined is not None else []


def loaders_in_use(trainer: Trainer, training: bool, dataloader_idx: int = 0) -> list[Any]:
    """The loaders that make up one batch, however the user nested them."""
    combined = (trainer.fit_loop if training else trainer._evaluation_loop)._combined_loader
    if combined is None:
        return []
    return [combined.flattened[dataloader_idx]] if combined._mode == "sequential" else combined.flattened
