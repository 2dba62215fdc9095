"""The Trainer's arguments, callbacks, strategy and loggers, where it has no public way to reach them."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from lightning import Callback, LightningDataModule, LightningModule, Trainer
from lightning.fabric.utilities.init import _materialize_distributed_module
from lightning.pytorch.loggers import CSVLogger, Logger, MLFlowLogger, TensorBoardLogger, WandbLogger
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy, Strategy, ddp
from lightning.pytorch.utilities import rank_zero_only

from lightning_byoc.compat.patching import patch_method

# The names of Lightning's barriers around `setup` and after a checkpoint, where it has no hook.
BEFORE_SETUP, AFTER_SETUP, AFTER_SAVING = "pre_setup", "post_setup", "Trainer.save_checkpoint"
# The endings of the names of its other barriers.
ROUTINE_BARRIERS = ("_dataloader()", "run-stage", "resume_end")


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
    if earlier.lightning_module:  # a copy of a Trainer gets its strategy only within its first call
        strategy.connect(earlier.lightning_module)


def leaving_signals_alone(trainer: Trainer) -> AbstractContextManager[None]:
    """Lightning's SIGTERM handler starts a collective, which the other ranks never join."""
    return patch_method(trainer._signal_connector, "register_signal_handlers", lambda: None)


def without_weight_sync() -> AbstractContextManager[None]:
    """Before any call but `fit`, Lightning's DDP sends rank 0's weights to the others."""
    return patch_method(ddp, "_sync_module_states", lambda _: None)


def wrap_run(owner: Any, around: Callable[[Trainer, Any], AbstractContextManager[Any]]) -> None:
    """Surround each fit, validate, test and predict of one Trainer, or of the class.

    No hook runs before Lightning reads `ckpt_path`. `around` takes it, and yields the one to use.
    """
    run = Trainer._run

    def wrapped(trainer: Trainer, model: Any, ckpt_path: Any = None, weights_only: bool | None = None) -> Any:
        with around(trainer, ckpt_path) as chosen:
            return run(trainer, model, chosen, weights_only)

    owner._run = wrapped if owner is Trainer else partial(wrapped, owner)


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


def folder_version(logger: Logger) -> int | str | None:
    """Each rank numbers such a logger's folder by what it finds on its own disk."""
    return logger.version if isinstance(logger, CSVLogger | TensorBoardLogger) else None


def set_folder_version(logger: Logger, version: int | str | None) -> None:
    if version is not None:
        vars(logger)["_version"] = version


def tracker_run(logger: Logger) -> str | None:
    """The run that a logger writes to, for the trackers that can go on with one."""
    is_tracker = isinstance(logger, MLFlowLogger | WandbLogger) and logger.experiment  # this starts its run
    return str(logger.version) if is_tracker else None


def continue_tracker_run(logger: Logger, run: str) -> None:
    """These loggers take a run only in their constructors. One that has been given a run keeps it."""
    if isinstance(logger, MLFlowLogger) and logger._run_id is None:
        logger._run_id = run
    elif isinstance(logger, WandbLogger) and logger._id is None:
        logger._id = logger._wandb_init["id"] = run
