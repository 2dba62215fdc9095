"""An epoch's order, which depends on the seed and the epoch alone and is the same on every rank."""

import copy
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from lightning.fabric.utilities.data import sized_len
from lightning.fabric.utilities.distributed import DistributedSamplerWrapper
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, RandomSampler, SequentialSampler

from lightning_byoc.runtime.checksums import checksum
from lightning_byoc.runtime.distributed import DistContext
from lightning_byoc.runtime.seeds import derive_seed, seeded

_COMPARED_ENTRIES = 100
DISTRIBUTED = (DistributedSampler, DistributedSamplerWrapper)


class EpochSampler:
    """Stands in for a DataLoader's sampler."""

    def __init__(self, loader: DataLoader[Any], seed: int, follows_ddp: bool = False) -> None:
        """With `follows_ddp`, a DistributedSampler gives its own order, and not one of the job's."""
        batches: Any = loader.batch_sampler
        plain = type(batches) is BatchSampler
        self._seed = seed
        self._latest: tuple[Any, list[Any]] = (None, [])
        sampler: Any = batches.sampler if plain else loader.sampler if batches is None else batches
        self._sampler = sampler
        # With a custom batch sampler or `batch_size=None`, each entry of the order is a whole batch.
        self.of_batches = not plain
        self.batch_size: int = batches.batch_size if plain else 1
        self.drop_last: bool = plain and batches.drop_last
        self.name = type(self._sampler).__name__
        # A DistributedSampler only means "split this among the ranks", which happens anyway.
        self._is_distributed = type(self._sampler) in DISTRIBUTED
        self._follows_ddp = follows_ddp and self._is_distributed
        self._counted: Any = sampler.dataset if self._is_distributed else sampler
        self.has_length = sized_len(self._counted) is not None

    @property
    def own_split(self) -> tuple[int | None, int] | None:
        """The rank and the number of ranks, if the sampler gives only one rank's part of the data."""
        for part in _with_inner(self._sampler):
            replicas = getattr(part, "num_replicas", None) or getattr(part, "world_size", None)
            if isinstance(replicas, int) and replicas > 1 and not self._is_distributed:
                return getattr(part, "rank", None), replicas
        return None

    @property
    def draws(self) -> bool:
        """Whether the order may depend on more than the number of samples."""
        return type(self._sampler) not in (SequentialSampler, RandomSampler, DistributedSampler)

    @property
    def size(self) -> int:
        """A hook may change the dataset's length between epochs."""
        return len(self._counted)

    def for_epoch(self, epoch: int, cycle: int = 0) -> Any:
        """Dataset indices, as a range, an array or a list.

        `cycle` counts the passes that a short loader makes in one epoch, beside a longer one.
        """
        sampler = self._sampler
        kind = type(self._sampler)
        seed = derive_seed(self._seed, "order", epoch, *([cycle] if cycle else []))
        is_replaced = kind is DistributedSampler and not self._follows_ddp
        if kind is SequentialSampler or (is_replaced and not sampler.shuffle):
            return range(self.size)
        permutes = kind is RandomSampler and not sampler.replacement and self.size == len(sampler.data_source)
        if permutes or is_replaced:
            # NumPy promises never to change this generator's stream, so an upgrade keeps the order.
            return np.random.RandomState(seed).permutation(self.size)
        if self._latest[0] != (epoch, cycle):
            self._latest = (epoch, cycle), self._draw(epoch, seed)
        return self._latest[1]

    def agree(self, epoch: int, ranks: DistContext) -> None:
        """A sampler may draw from a generator that nobody seeds. Every rank must call this."""
        order = self.for_epoch(epoch)
        if ranks.world > 1 and isinstance(order, list) and len(set(ranks.gather(_order_checksum(order)))) > 1:
            self._latest = (epoch, 0), ranks.broadcast(order, 0)

    def skip_epochs(self, epochs: range) -> None:
        """Bring a sampler up to date whose state no snapshot holds."""
        if not type(self._sampler).__module__.startswith("torch."):
            for epoch in epochs:
                self.for_epoch(epoch)

    def _draw(self, epoch: int, seed: int) -> list[Any]:
        sampler = self._sampler
        if self._is_distributed:
            # All ranks' samples, in the order in which it deals them.
            size = self.size - self.size % sampler.num_replicas * sampler.drop_last
            sampler = copy.copy(sampler)
            vars(sampler).update(rank=0, num_replicas=1, num_samples=size, total_size=size)
        for part in _with_inner(sampler):
            if set_epoch := getattr(part, "set_epoch", None):
                set_epoch(epoch)
            if isinstance(generator := getattr(part, "generator", None), torch.Generator):
                generator.manual_seed(seed)
        with seeded(seed):
            # A sampler may yield the same list again and again, refilled.
            return [entry.copy() if isinstance(entry, list) else entry for entry in sampler]


class RankSampler:
    """One rank's part of an epoch's order. Unlike a DistributedSampler, it repeats no sample."""

    def __init__(self, order: EpochSampler, rank: int, num_replicas: int) -> None:
        self.order = order
        self.rank = rank
        self.num_replicas = num_replicas
        self._epoch = 0

    def set_epoch(self, epoch: int) -> None:
        self._epoch = epoch

    def __len__(self) -> int:
        return len(range(self.rank, self.order.size, self.num_replicas))

    def __iter__(self) -> Iterator[Any]:
        indices = self.order.for_epoch(self._epoch)[self.rank :: self.num_replicas]
        yield from indices.tolist() if isinstance(indices, np.ndarray) else indices


def _order_checksum(order: list[Any]) -> int:
    return checksum([len(order), order[:_COMPARED_ENTRIES], order[-_COMPARED_ENTRIES:]])


def _with_inner(sampler: Any) -> tuple[Any, Any]:
    """A batch sampler may draw from another sampler."""
    return sampler, getattr(sampler, "sampler", None)
