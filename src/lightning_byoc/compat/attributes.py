"""Which attributes of Lightning's and torch's objects are the frameworks' own, and which hold user state."""

from functools import cache
from inspect import isfunction
from typing import Any

from lightning import LightningDataModule, LightningModule, Trainer
from lightning.pytorch import callbacks
from lightning.pytorch.core.optimizer import LightningOptimizer
from lightning.pytorch.loggers import Logger
from torch import nn
from torch.nn.parameter import is_lazy
from torch.utils.data import DataLoader
from torch.utils.hooks import RemovableHandle
from torchmetrics import Metric

from lightning_byoc.compat.metrics import METRICS_OWN

# What `register_hook` and `register_post_accumulate_grad_hook` fill.
TENSOR_HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")
# A hook may set these. They depend on the number of batches, which another cluster changes.
EPOCH_LENGTHS = ("val_check_batch", "fit_loop.max_batches")
TRAINER_SETTINGS = (
    *EPOCH_LENGTHS,
    *("accumulate_grad_batches", "gradient_clip_val", "gradient_clip_algorithm", "log_every_n_steps"),
    *("check_val_every_n_epoch", "val_check_interval", "reload_dataloaders_every_n_epochs"),
    *("limit_train_batches", "limit_val_batches", "limit_test_batches", "limit_predict_batches"),
    *("fit_loop.min_epochs", "fit_loop.epoch_loop.min_steps", "fit_loop.epoch_loop.max_steps"),
    *("fit_loop._skip_backward", "strategy.optimizers", "strategy.lr_scheduler_configs"),
)
# These hold clocks, consoles, connections and this attempt's paths, and restore what they need themselves.
_SELF_RESTORING = (
    *(Logger, callbacks.ProgressBar, callbacks.Timer, callbacks.ModelCheckpoint, callbacks.ModelSummary),
    *(callbacks.ThroughputMonitor, callbacks.LearningRateFinder),
)
_USERS = {*vars(nn.Module()), "_hparams", "_automatic_optimization", "_example_input_array"}
_MODULES_OWN = frozenset(
    {*vars(LightningModule()), *vars(LightningDataModule()), "_hparams_initial"} - _USERS
)


@cache
def frameworks_own(kind: type) -> frozenset[str]:
    if issubclass(kind, LightningModule | LightningDataModule):
        return _MODULES_OWN
    if issubclass(kind, DataLoader):
        return frozenset({"_iterator"})
    if issubclass(kind, _SELF_RESTORING):
        bases = [it for it in kind.__mro__ if it.__module__.startswith("lightning.")]
        methods = [getattr(it, "fget", it) for base in bases for it in vars(base).values()]
        return frozenset(name for it in methods if isfunction(it) for name in it.__code__.co_names)
    return frozenset()


def metrics_own(metric: Metric) -> set[str]:
    return {*METRICS_OWN, *metric.metric_state, "_to_sync", "_should_unsync", "_is_synced", "dist_sync_fn"}


def optimizer_wrappers(trainer: Trainer) -> list[LightningOptimizer]:
    """What `self.optimizers()` returns, and what a model may keep."""
    return trainer.strategy._lightning_optimizers


def edit_count(tensor: Any) -> int:
    """It counts the edits in place, other than those through `.data` or NumPy."""
    return 0 if is_lazy(tensor) or tensor.is_inference() else int(tensor._version)


def next_hook_id() -> int:
    return RemovableHandle.next_id


def reserve_hook_ids(next_id: int) -> None:
    """A hook that is added later would otherwise take the place of a restored one."""
    RemovableHandle.next_id = max(RemovableHandle.next_id, next_id)
