"""Training loops that go on from the exact batch."""

import warnings
from contextlib import AbstractContextManager, ExitStack, suppress
from functools import lru_cache, partial
from typing import Any, Protocol

from lightning import Trainer
from lightning.pytorch.loops import training_epoch_loop
from lightning.pytorch.loops.evaluation_loop import _EvaluationLoop
from lightning.pytorch.loops.fit_loop import _FitLoop
from lightning.pytorch.loops.optimization.automatic import _AutomaticOptimization
from lightning.pytorch.loops.training_epoch_loop import _TrainingEpochLoop
from lightning.pytorch.trainer.call import (
    _call_callback_hooks,
    _call_lightning_module_hook,
    _call_strategy_hook,
)
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature
from torch.utils._pytree import tree_unflatten

from lightning_byoc.compat.loop_state import evaluation_loops, loader_epoch, loaders_in_use
from lightning_byoc.compat.patching import extend, patch_method
from lightning_byoc.compat.trainer import callbacks_of


class LoopHooks(Protocol):
    """The moments that no callback hook marks."""

    # The restart that is under way, or None.
    resume: Any
    validates_at_max_steps: bool

    def making_train_loader(self) -> AbstractContextManager[None]: ...

    def making_evaluation_loaders(self) -> AbstractContextManager[None]: ...

    def view_of(self, loader: Any) -> Any:
        """`trainer.train_dataloader` would give user code the very object that the loop is reading."""

    def after_start_hooks(self) -> None: ...

    def before_first_batch(self) -> None: ...

    def after_batch(self, validation_is_next: bool) -> None: ...

    def before_validation_steps(self) -> None: ...

    def finish_resume(self) -> None: ...


class EpochLoop(_TrainingEpochLoop):
    hooks: LoopHooks
    # Set while the checkpoint's unfinished epoch has yet to be entered.
    resumes = False
    _validates: bool | None = None

    def reset(self) -> None:
        if self.resumes:
            return
        if self.restarting and all(map(_restores_itself, loaders_in_use(self.trainer, training=True))):
            # Lightning sees the job's readers, and not that the streams behind them resume.
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", ".*your dataloader is not resumable")
                super().reset()
        else:
            super().reset()

    def on_run_start(self, data_fetcher: Any) -> None:
        """Tell the loader its place before any iterator, and so any prefetching worker, exists."""
        self.hooks.before_first_batch()
        if self.resumes:
            self.hooks.resume.seek()
        # Lightning makes the new iterator only in other cases.
        if self.trainer.current_epoch == 0 or self.restarting or self.trainer.fit_loop.is_resuming:
            iter(data_fetcher)
        super().on_run_start(data_fetcher)
        if self.resumes:  # only now, because the saved state shows the batch that Lightning fetches ahead
            self.hooks.finish_resume()
        if self.resumes and self.batch_progress.current.ready:
            super().on_advance_end(data_fetcher)
        self.resumes = False

    def on_advance_end(self, data_fetcher: Any) -> None:
        """The batch is fully counted here, and its validation has not begun."""
        decided = self.trainer.should_stop, self._should_check_val_fx(data_fetcher)
        self.hooks.after_batch(decided[1])
        # A clock may decide on validation, so a second look could give another answer.
        self._validates = decided[1] if self.trainer.should_stop == decided[0] else None
        super().on_advance_end(data_fetcher)

    def _broadcast_sigterm_tensor(self) -> None:
        """Lightning's broadcast makes every step wait for the GPU, and only hears rank 0."""

    def _should_check_val_fx(self, data_fetcher: Any) -> bool:
        """Validate where max-steps ends an epoch too, or its last steps could never be the best."""
        decided, self._validates = self._validates, None
        if decided is not None:
            return decided
        if self.hooks.validates_at_max_steps and self.global_step >= self.max_steps > 0:
            return bool(self.trainer.enable_validation)
        return super()._should_check_val_fx(data_fetcher)


class FitLoop(_FitLoop):
    """Lightning guesses where a checkpoint was taken, and repeats or skips hooks and scheduler steps.

    Ours are taken after a batch or after the last epoch, so the loops simply go on from there.
    """

    epoch_loop: EpochLoop
    hooks: LoopHooks
    saves_streams = True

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
        _show_views(self)

    def on_save_checkpoint(self) -> dict[str, Any]:
        """A checkpoint that the user's code saves holds the states of its streams, as it always does."""
        state = super().on_save_checkpoint()
        if self.saves_streams and (streams := self._stateful_streams()):
            state["combined_loader"] = [stream.state_dict() for stream in streams]
        return state

    def _load_combined_loader_states(self) -> None:
        if self.restarting:
            for stream, state in zip(
                self._stateful_streams(), self._combined_loader_states_to_load, strict=False
            ):
                stream.load_state_dict(state)
            self._combined_loader_states_to_load = []

    def _stateful_streams(self) -> list[Any]:
        loaders = loaders_in_use(self.trainer, training=True)
        return [it.original for it in loaders if _restores_itself(it)]

    def on_advance_start(self) -> None:
        with (
            _forgiving(self.trainer) if self.hooks.resume and self.hooks.resume.undoes_hooks else ExitStack()
        ):
            super().on_advance_start()

    def on_run_start(self) -> None:
        super().on_run_start()
        self.hooks.after_start_hooks()
        if self.hooks.resume and not self.epoch_loop.resumes:
            self.hooks.finish_resume()


class EvaluationLoop(_EvaluationLoop):
    hooks: LoopHooks

    def setup_data(self) -> None:
        with self.hooks.making_evaluation_loaders():
            super().setup_data()
        _show_views(self)

    def on_run_start(self) -> None:
        """The start hooks may swap buffers in, as weight averaging does, so sharing those comes after."""
        super().on_run_start()
        if not self.trainer.testing:
            self.hooks.before_validation_steps()

    def on_run_end(self) -> list[dict[str, Any]]:
        """Shared values are reduced after the last loader, so Lightning would list all of them under each."""
        if self._trainer_fn == TrainerFn.FITTING or getattr(self._results, "is_stock", True):
            return super().on_run_end()
        verbose, self.verbose = self.verbose, False
        merged = {name: value for part in super().on_run_end() for name, value in part.items()}
        self.verbose = verbose
        results = [
            {
                name: it
                for name, it in merged.items()
                if name.partition("/dataloader_idx_")[2] in ("", str(index))
            }
            for index in range(self.num_dataloaders)
        ]
        if verbose and self.trainer.is_global_zero:
            self._print_results(results, self._stage.value)
        return results


class _MaySkipSteps(_AutomaticOptimization):
    def _training_step(self, kwargs: Any) -> Any:
        output = _call_strategy_hook(self.trainer, "training_step", *kwargs.values())
        self.trainer.strategy.post_training_step()
        return self.output_result_cls.from_training_step_output(output, self.trainer.accumulate_grad_batches)


def _forgiving(trainer: Trainer) -> ExitStack:
    """An epoch's start hook that runs again may find its work done, as when it adds a parameter group."""

    def forgive(hook: Any, *arguments: Any) -> None:
        with suppress(Exception):
            hook(*arguments)

    patches, name = ExitStack(), "on_train_epoch_start"
    for owner in (*callbacks_of(trainer)[1:], trainer.lightning_module):
        patches.enter_context(patch_method(owner, name, partial(forgive, getattr(owner, name))))
    return patches


def call_epoch_start_hooks(trainer: Trainer) -> None:
    """Those of the user's code, without the job's own callback, which is the first."""
    with _forgiving(trainer), patch_method(trainer, "callbacks", callbacks_of(trainer)[1:]):
        _call_callback_hooks(trainer, "on_train_epoch_start")
        _call_lightning_module_hook(trainer, "on_train_epoch_start")


def _restores_itself(loader: Any) -> bool:
    return getattr(loader, "restores_itself", False) is True


def install_loops(trainer: Trainer, hooks: LoopHooks) -> None:
    extend(trainer.fit_loop, FitLoop, hooks=hooks)
    extend(trainer.fit_loop.epoch_loop, EpochLoop, hooks=hooks)
    for loop in evaluation_loops(trainer):
        extend(loop, EvaluationLoop, hooks=hooks)


def allow_skipped_steps(trainer: Trainer) -> None:
    """On several ranks, Lightning refuses a `training_step` that returns None, even if all of them do."""
    extend(trainer.fit_loop.epoch_loop.automatic_optimization, _MaySkipSteps)


def remembering_signatures() -> AbstractContextManager[None]:
    """Lightning inspects `training_step` again at every batch, which takes 2% of a small model's step."""
    remembering = lru_cache(1)(is_param_in_hook_signature)
    return patch_method(training_epoch_loop, "is_param_in_hook_signature", remembering)


def _show_views(loop: Any) -> None:
    if (combined := loop._combined_loader) is not None:
        combined._iterables = tree_unflatten([*map(loop.hooks.view_of, combined.flattened)], combined._spec)
