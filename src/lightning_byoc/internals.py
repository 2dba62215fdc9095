"""Every private name of Lightning, torch and torchmetrics that this project uses, each with its reason.

tests/training/test_internals.py checks the behaviour of each, so an upstream change fails there first.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from datetime import timedelta
from functools import partial
from typing import Any, Protocol

import torch
from lightning import Callback, LightningDataModule, LightningModule, Trainer
from lightning.fabric.utilities.init import _materialize_distributed_module
from lightning.pytorch.callbacks import ModelPruning, SpikeDetection
from lightning.pytorch.loggers import Logger, MLFlowLogger, WandbLogger
from lightning.pytorch.loops.fit_loop import _FitLoop
from lightning.pytorch.loops.training_epoch_loop import _TrainingEpochLoop
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy, Strategy
from lightning.pytorch.trainer.connectors.data_connector import _parse_num_batches
from lightning.pytorch.trainer.connectors.logger_connector.result import _ResultCollection
from lightning.pytorch.trainer.states import RunningStage
from lightning.pytorch.utilities import move_data_to_device, rank_zero_only
from lightning.pytorch.utilities.data import _update_dataloader
from torch.distributed.distributed_c10d import ProcessGroup, _set_pg_timeout
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import tree_unflatten
from torch.utils.data import DataLoader
from torchmetrics import Metric

# The name of Lightning's barrier between `prepare_data` and `setup`, where it has no hook.
BEFORE_SETUP = "pre_setup"


@contextmanager
def patch_method(owner: object, method: str, replacement: Any) -> Iterator[None]:
    """Shadow a method of one object for a while, where Lightning has no hook."""
    earlier = vars(owner).get(method)
    vars(owner)[method] = replacement
    try:
        yield
    finally:
        del vars(owner)[method]
        if earlier:
            vars(owner)[method] = earlier


# The Trainer


def set_rank(rank: int) -> None:
    """Lightning reads the rank once, as it is imported, which is before a worker is forked."""
    vars(rank_zero_only)["rank"] = rank


def callbacks_of(trainer: Trainer) -> list[Callback]:
    """The list itself, which Lightning documents but does not declare."""
    callbacks: list[Callback] = vars(trainer)["callbacks"]
    return callbacks


def set_callbacks(trainer: Trainer, callbacks: list[Callback]) -> None:
    """A new list, because Lightning may be going through the old one."""
    vars(trainer)["callbacks"] = callbacks


def datamodule_of(trainer: Trainer) -> LightningDataModule | None:
    datamodule: LightningDataModule | None = vars(trainer).get("datamodule")
    return datamodule


def ddp_options(strategy: Strategy) -> dict[str, Any]:
    """The arguments that a DDPStrategy was built with, which it keeps under private names."""
    if not isinstance(strategy, DDPStrategy):
        return {}
    names = ("ddp_comm_state", "ddp_comm_hook", "ddp_comm_wrapper", "model_averaging_period")
    return {name: getattr(strategy, f"_{name}") for name in names} | strategy._ddp_kwargs


def replace_strategy(trainer: Trainer, strategy: DDPStrategy) -> None:
    """A Trainer takes a strategy only in its constructor. This gives the new one the same plugins."""
    connector, earlier = trainer._accelerator_connector, trainer.strategy
    connector.precision_plugin, connector.checkpoint_io = earlier.precision_plugin, earlier._checkpoint_io
    connector.strategy, connector.use_distributed_sampler = strategy, False
    connector._lazy_init_strategy()
    # Lightning's SIGTERM handler starts a collective, which the other ranks never join.
    vars(trainer._signal_connector)["register_signal_handlers"] = lambda: None


def wrap_run(trainer: Trainer, around: Callable[[Any], AbstractContextManager[Any]]) -> None:
    """Surround each fit, validate, test and predict. `around` takes `ckpt_path`, and yields the one to use.

    No hook runs before Lightning reads `ckpt_path`.
    """
    run = trainer._run

    def wrapped(model: Any, ckpt_path: Any = None, weights_only: bool | None = None) -> Any:
        with around(ckpt_path) as chosen:
            return run(model, chosen, weights_only)

    vars(trainer)["_run"] = wrapped


def is_tuning(trainer: Trainer) -> bool:
    """The Tuner calls `fit` with a callback that ends it before any real training."""
    return any(getattr(callback, "_early_exit", False) for callback in callbacks_of(trainer))


def distributes_samplers(trainer: Trainer) -> bool:
    """The Trainer does not keep its `use_distributed_sampler` argument."""
    return trainer._accelerator_connector.use_distributed_sampler


def set_distributes_samplers(trainer: Trainer, distributes: bool) -> None:
    trainer._accelerator_connector.use_distributed_sampler = distributes


def syncs_batch_norm(trainer: Trainer) -> bool:
    """The Trainer does not keep its `sync_batchnorm` argument."""
    return bool(trainer._accelerator_connector._layer_sync)


def mesh_sizes(strategy: ModelParallelStrategy) -> tuple[int | str, int | str]:
    """The data-parallel and tensor-parallel sizes that it was built with."""
    return strategy._data_parallel_size, strategy._tensor_parallel_size


def set_device_mesh(model: LightningModule, mesh: Any) -> None:
    """`self.device_mesh` has no setter."""
    model._device_mesh = mesh


def materialize(model: LightningModule, device: torch.device) -> None:
    """What ModelParallelStrategy does with layers that were built on the meta device."""
    _materialize_distributed_module(model, device)


def tracker_run(logger: Logger) -> str | None:
    """The run that a logger writes to, for the trackers that can go on with one."""
    return str(logger.version) if isinstance(logger, MLFlowLogger | WandbLogger) else None


def continue_tracker_run(logger: Logger, run: str) -> None:
    """These loggers take a run only in their constructors. One that has been given a run keeps it."""
    if isinstance(logger, MLFlowLogger) and logger._run_id is None:
        logger._run_id = run
    elif isinstance(logger, WandbLogger) and logger._id is None:
        logger._id = logger._wandb_init["id"] = run


# The training loops


class LoopHooks(Protocol):
    """The moments that no callback hook marks."""

    @property
    def is_resuming(self) -> bool: ...

    def making_train_loader(self) -> AbstractContextManager[None]: ...

    def before_loops_load(self) -> None: ...

    def after_start_hooks(self) -> None: ...

    def before_first_batch(self) -> None: ...

    def after_batch(self, validation_is_next: bool) -> None: ...

    def restore(self) -> None: ...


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
            self.hooks.restore()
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
        return not self.hooks.is_resuming and super().skip

    @property
    def done(self) -> bool:
        return not self.epoch_loop.resumes and super().done

    def load_state_dict(self, state_dict: dict[str, Any], prefix: str = "") -> None:
        super().load_state_dict(state_dict, prefix)
        if not self.hooks.is_resuming:
            return
        self.hooks.before_loops_load()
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
        if self.hooks.is_resuming and not self.epoch_loop.resumes:
            self.hooks.restore()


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


# self.log


class LogSink(Protocol):
    def log(self, name: str, value: Any, **options: Any) -> None: ...

    def view(self, on_step: bool) -> Any: ...

    def clear(self) -> None: ...


class _Results(_ResultCollection):
    """Where `self.log` puts its values, and where loggers, callbacks and the progress bar read them.

    Lightning's own collection hangs when a rank has no batch, and forgets half an epoch on resume.
    """

    def __init__(self, training: bool, sink: LogSink) -> None:
        super().__init__(training)
        self._sink = sink

    def __bool__(self) -> bool:
        return True

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def log(self, fx: str, name: str, value: Any, add_dataloader_idx: bool = True, **options: Any) -> None:
        if add_dataloader_idx and self.dataloader_idx is not None:
            name += self.DATALOADER_SUFFIX.format(self.dataloader_idx)
        self._sink.log(name, value, **options)

    def metrics(self, on_step: bool) -> Any:
        return self._sink.view(on_step)

    def reset(self, metrics: bool | None = None, fx: str | None = None) -> None:
        if fx is None:
            self._sink.clear()


def redirect_logging(
    trainer: Trainer, training: LogSink, evaluation: LogSink, before_loggers: Callable[[bool], None]
) -> None:
    """`before_loggers` runs after each training step's last hook, and is told if the loggers are due."""
    epoch_loop, connector = trainer.fit_loop.epoch_loop, trainer._logger_connector
    epoch_loop._results = _Results(True, training)
    for loop in (epoch_loop.val_loop, trainer.validate_loop, trainer.test_loop):
        loop._results = _Results(False, evaluation)
    for loop in (trainer.validate_loop, trainer.test_loop):
        vars(loop)["on_run_end"] = partial(_results_by_loader, loop)
    update_loggers = connector.update_train_step_metrics

    def update() -> None:
        before_loggers(connector.should_update_logs)
        update_loggers()

    vars(connector)["update_train_step_metrics"] = update


def _results_by_loader(loop: Any) -> list[dict[str, Any]]:
    """The values are reduced after the last loader, so Lightning would list all of them under each."""
    verbose, loop.verbose = loop.verbose, False
    merged = {name: value for part in type(loop).on_run_end(loop) for name, value in part.items()}
    results = [
        {name: it for name, it in merged.items() if name.partition("/dataloader_idx_")[2] in ("", str(index))}
        for index in range(loop.num_dataloaders)
    ]
    if verbose and loop.trainer.is_global_zero:
        loop._print_results(results, loop._stage.value)
    return results


# Checkpoints


def dump_checkpoint(trainer: Trainer, weights_only: bool = False) -> dict[str, Any]:
    """What `save_checkpoint` would write, without the file."""
    return trainer._checkpoint_connector.dump_checkpoint(weights_only)


def restore_again(trainer: Trainer, checkpoint: dict[str, Any]) -> None:
    """Everything but the loops. The Trainer offers this only before its start hooks."""
    connector = trainer._checkpoint_connector
    connector._loaded_checkpoint = dict(checkpoint)
    connector.restore_model()
    connector.restore_datamodule()
    connector.restore_callbacks()
    connector.restore_optimizers_and_schedulers()
    connector._loaded_checkpoint = {}


def repair_spike_detection(trainer: Trainer) -> None:
    """Its `load_state_dict` looks for the running mean under a name that it does not have."""
    for callback in (it for it in callbacks_of(trainer) if isinstance(it, SpikeDetection)):
        vars(callback).setdefault("running", callback.running_mean)


def lottery_tickets(trainer: Trainer) -> list[tuple[torch.Tensor, torch.Tensor]]:
    """Each weight that ModelPruning resets, with the copy that it resets it to.

    The first reset makes the two share their memory, which a resumed job must do again.
    """
    pairs = []
    for callback in (it for it in callbacks_of(trainer) if isinstance(it, ModelPruning)):
        for layer in (callback._original_layers or {}).values():
            for place, name in layer["names"]:
                module = callback._parameters_to_prune[place][0]
                pairs.append(
                    (getattr(module, f"{name}_orig", getattr(module, name)), getattr(layer["data"], name))
                )
    return pairs


# torchmetrics and torch


def batch_value(metric: Metric) -> Any:
    """What the metric's last `forward` returned, which is the value that Lightning logs for a step."""
    return metric._forward_cache


def restore_metric(metric: Metric, states: list[dict[str, Any]]) -> None:
    """The public `merge_state` refuses any metric that does not declare `full_state_update`."""
    metric.reset()
    for name, value in (states[0] if states else {}).items():
        setattr(metric, name, value)
    for state in states[1:]:
        metric._update_count += 1
        metric._reduce_states(state)


def exchanging_complete_state(
    metric: Metric, gather: Callable[[Any], list[Any]]
) -> AbstractContextManager[None]:
    """torchmetrics sends a list one element at a time, which hangs if the ranks' lists differ in length."""

    def exchange(*_: Any, **__: Any) -> None:
        states = move_data_to_device(gather(move_data_to_device(metric.metric_state, "cpu")), metric.device)
        for name, reduce in metric._reductions.items():
            parts = [state[name] for state in states]
            joined: Any = (
                [it for part in parts for it in part] if isinstance(parts[0], list) else torch.stack(parts)
            )
            setattr(metric, name, reduce(joined) if callable(reduce) and len(joined) else joined)

    return patch_method(metric, "_sync_dist", exchange)


def fix_gradient_buckets(model: DistributedDataParallel) -> None:
    """DDP regroups gradients after its first step, so a resumed job would add them in another order."""
    model.reducer._push_all_rebuilt_params()
    model.reducer._rebuild_buckets()


def time_buffer_exchange(model: DistributedDataParallel, timed: Callable[..., Any]) -> None:
    """DDP broadcasts the buffers before each forward pass, and has no hook around that."""
    vars(model)["_sync_buffers"] = partial(timed, model._sync_buffers)


def release(model: DistributedDataParallel) -> None:
    """A wrapper that is being replaced would go on exchanging gradients until it was collected."""
    model._remove_autograd_hooks()


def set_timeout(group: ProcessGroup, timeout: timedelta) -> None:
    """A device mesh makes its groups with torch's default, and in torch 2.7 takes no other."""
    _set_pg_timeout(timeout, group)


def is_view(tensor: torch.Tensor) -> bool:
    """FSDP loses its hook on a view that is changed in place, and no public call tells a view."""
    return tensor._is_view()


def reset_litdata(loader: Any) -> None:
    """After an epoch that was cut short, litdata and its persistent workers would resume a second time."""
    if any(kind.__module__.startswith("litdata.") for kind in type(loader).__mro__):
        loader.restore, loader._iterator = False, None
