"""Training loops that go on from the exact batch, and the place that a loop has reached."""

import math
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, Protocol

from lightning import Trainer
from lightning.pytorch.loops.fit_loop import _FitLoop
from lightning.pytorch.loops.training_epoch_loop import _TrainingEpochLoop
from lightning.pytorch.trainer.connectors.data_connector import _parse_num_batches
from lightning.pytorch.trainer.states import RunningStage
from lightning.pytorch.utilities.data import _update_dataloader
from torch.utils._pytree import tree_unflatten
from torch.utils.data import DataLoader


class LoopHooks(Protocol):
    """The moments that no callback hook marks."""

    # The restart that is under way, or None.
    resume: Any

    def making_train_loader(self) -> AbstractContextManager[None]: ...

    def after_start_hooks(self) -> None: ...

    def before_first_batch(self) -> None: ...

    def after_batch(self, validation_is_next: bool) -> None: ...

    def finish_resume(self) -> None: ...


class EpochLoop(_TrainingEpochLoop):
    hooks: LoopHooks
    # Set while the checkpoint's unfinished epoch has yet to be entered.
    resumes = False

    def reset(self) -> None:
        if not self.resumes:
            super().reset()

    def on_run_start(self, data_fetcher: Any) -> None:
        """Tell the loader its place before any iterator, and so any prefetching worker, exists."""
        self.hooks.before_first_batch()
        if self.resumes:
            self.hooks.finish_resume()
        # Lightning makes the new iterator only in other cases.
        if self.trainer.current_epoch == 0 or self.restarting or self.trainer.fit_loop.is_resuming:
            iter(data_fetcher)
        super().on_run_start(data_fetcher)
        if self.resumes and self.batch_progress.current.ready:
            super().on_advance_end(data_fetcher)
        self.resumes = False

    def on_advance_end(self, data_fetcher: Any) -> None:
        """The batch is fully counted here, and its validation has not begun."""
        self.hooks.after_batch(self._should_check_val_fx(data_fetcher))
        super().on_advance_end(data_fetcher)

    def _broadcast_sigterm_tensor(self) -> None:
        """Lightning's broadcast makes every step wait for the GPU, and only hears rank 0."""

    def _should_check_val_fx(self, data_fetcher: Any) -> bool:
        """Validate where max-steps ends an epoch too, or its last steps could never be the best."""
        if self.global_step >= self.max_steps > 0:
            return bool(self.trainer.enable_validation)
        return super()._should_check_val_fx(data_fetcher)


class FitLoop(_FitLoop):
    """Lightning guesses where a checkpoint was taken, and repeats or skips hooks and scheduler steps.

    Ours are taken after a batch or after the last epoch, so the loops simply go on from there.
    """

    epoch_loop: EpochLoop
    hooks: LoopHooks

    @property
    def skip(self) -> bool:
        """A finished run gets its start and end hooks again, because they may change what is exported."""
        return not self.hooks.resume and super().skip

    @property
    def done(self) -> bool:
        return not self.epoch_loop.resumes and super().done

    def load_state_dict(self, state_dict: dict[str, Any], prefix: str = "") -> None:
        super().load_state_dict(state_dict, prefix)
        if not self.hooks.resume:
            return
        self.hooks.resume.before_loops_load()
        for loop in (self, self.epoch_loop, self.epoch_loop.val_loop):
            loop.on_iteration_done()  # forgets that it was restarted
        if self.epoch_progress.total.ready > self.epoch_progress.total.completed:
            self.epoch_loop.resumes = True
            # The unfinished epoch is counted again as it starts again.
            self.epoch_progress.total.reset_on_restart()
            self.epoch_progress.current.reset_on_restart()

    def setup_data(self) -> None:
        with self.hooks.making_train_loader():
            super().setup_data()
        self._last_train_dl_reload_epoch = loader_epoch(self.trainer)

    def on_run_start(self) -> None:
        super().on_run_start()
        self.hooks.after_start_hooks()
        if self.hooks.resume and not self.epoch_loop.resumes:
            self.hooks.finish_resume()


def install_loops(trainer: Trainer, hooks: LoopHooks) -> None:
    loop = FitLoop(trainer, trainer.min_epochs, trainer.max_epochs)
    loop.epoch_loop = EpochLoop(trainer, trainer.min_steps, trainer.max_steps)
    loop.hooks = loop.epoch_loop.hooks = hooks
    trainer.fit_loop = loop


def show_loaders_as(trainer: Trainer, view: Callable[[Any], Any]) -> None:
    """`trainer.train_dataloader` would give user code the very object that the loop is reading."""

    def set_up(loop: Any) -> None:
        type(loop).setup_data(loop)
        if (combined := loop._combined_loader) is not None:
            combined._iterables = tree_unflatten([*map(view, combined.flattened)], combined._spec)

    fit_loop = trainer.fit_loop
    for loop in (fit_loop, fit_loop.epoch_loop.val_loop, trainer.validate_loop, trainer.test_loop):
        vars(loop)["setup_data"] = partial(set_up, loop)


def with_sampler(loader: DataLoader[Any], sampler: Iterable[Any]) -> DataLoader[Any]:
    """Build a loader again, whatever its class, as Lightning does to give it a DistributedSampler."""
    return _update_dataloader(loader, sampler)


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


def evaluation_loaders(trainer: Trainer) -> list[Any]:
    combined = trainer._evaluation_loop._combined_loader
    return combined.flattened if combined is not None else []


def loaders_in_use(trainer: Trainer, training: bool, dataloader_idx: int = 0) -> list[Any]:
    """The loaders that make up one batch, however the user nested them."""
    combined = (trainer.fit_loop if training else trainer._evaluation_loop)._combined_loader
    if combined is None:
        return []
    return [combined.flattened[dataloader_idx]] if combined._mode == "sequential" else combined.flattened
