"""What Lightning does to a DataLoader before it reads it."""

import copy
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import torch
from lightning import Trainer
from lightning.fabric.utilities.data import _auto_add_worker_init_fn
from lightning.pytorch.trainer.connectors.data_connector import _get_distributed_sampler, _worker_check
from lightning.pytorch.utilities.combined_loader import _shutdown_workers_and_reset_iterator
from lightning.pytorch.utilities.data import _extract_batch_size, _is_dataloader_shuffled, _update_dataloader
from torch.utils.data import BatchSampler, DataLoader


def with_sampler(loader: DataLoader[Any], sampler: Iterable[Any]) -> DataLoader[Any]:
    """Build a loader again, whatever its class, as Lightning does to give it a DistributedSampler."""
    return _update_dataloader(loader, sampler)


def with_ddps_sampler(loader: DataLoader[Any], trainer: Trainer, rank: int, replicas: int) -> DataLoader[Any]:
    """The loader that stock DDP would read. In training it shuffles, even if the user's own does not."""
    shuffle = trainer.training or _is_dataloader_shuffled(loader)
    split: dict[str, Any] = {"num_replicas": replicas, "rank": rank}
    sampler = _get_distributed_sampler(loader, shuffle, vars(trainer)["overfit_batches"], **split)
    if type(loader) is not DataLoader or type(loader.batch_sampler) is not BatchSampler:
        return with_sampler(loader, sampler)
    # Lightning cannot build a loader again that was given `shuffle` by position.
    batches = BatchSampler(sampler, loader.batch_sampler.batch_size, loader.batch_sampler.drop_last)
    vars(copied := copy.copy(loader)).update(sampler=sampler, batch_sampler=batches)
    return copied


def prepare_workers(loader: Any, trainer: Trainer, name: str) -> None:
    """Lightning advises on the workers and seeds them only where it finds a DataLoader, and not the job's."""
    _worker_check(trainer, loader, name)
    if isinstance(loader, DataLoader):
        _auto_add_worker_init_fn(loader, trainer.global_rank if torch.distributed.is_initialized() else 0)


def guess_batch_size(batch: Any) -> int:
    """Lightning's guess, by which it weighs logged values, without its warning. A batch of text has none."""
    with suppress(Exception):
        return next(_extract_batch_size(batch)) or 1
    return 1


def stop_workers(loader: Any) -> None:
    """Persistent ones would outlive the call."""
    _shutdown_workers_and_reset_iterator(loader)


def has_started_workers(loader: DataLoader[Any]) -> bool:
    """Only persistent workers are kept there."""
    return loader._iterator is not None


def has_own_iterator(loader: DataLoader[Any]) -> bool:
    """torchdata's loader only adds a position to torch's, and the job keeps that itself."""
    methods = (type(loader).__iter__, type(loader)._get_iterator)
    return any(method.__module__.partition(".")[0] not in ("torch", "torchdata") for method in methods)
