"""What the Trainer iterates over in place of a user's loader: this rank's part of each step."""

import time
from collections import deque
from collections.abc import Callable, Iterator, Sized
from dataclasses import replace
from functools import partial
from inspect import isbuiltin
from typing import Any

import numpy as np
from torch.utils.data import DataLoader, default_collate

from lightning_byoc.data.batches import Batches, BatchRequest, BatchRequests, BatchWeight, Loaded, loader_like
from lightning_byoc.data.sampler import EpochSampler
from lightning_byoc.data.shard_plan import ShardPlan
from lightning_byoc.runtime.checksums import bit_sum
from lightning_byoc.runtime.distributed import DistContext
from lightning_byoc.runtime.protocols import JobLoader
from lightning_byoc.runtime.seeds import derive_seed, drop_spare_normal
from lightning_byoc.runtime.stopwatch import Part


class Loader(JobLoader):
    """It knows how far the epoch has got, and what each batch weighs."""

    # Where the container decides the order of the samples.
    order: EpochSampler | None = None
    ranks: DistContext

    def __init__(self, original: Any, ranks: DistContext, training: bool) -> None:
        self.original = original
        self.ranks = ranks
        self.training = training
        self.epoch: int | None = None if training else 0
        # How much has been trained on, in which pass of this epoch. Prefetched batches do not count.
        self.position = self.cycle = 0
        self.stride = 1
        self.shard_sizes: list[int] = []
        # The weight of the batch in use, and the samples and the checksum of an evaluation so far.
        self.weight = BatchWeight(1, 1)
        self.scored = (0, 0)
        self.waited_seconds = 0.0
        # Whether a rank with no samples still runs the model, and so needs a batch that is not stale.
        self.needs_real_filler = False
        # Whether the model takes its batches itself, through `dataloader_iter`.
        self.counts_on_yield = False
        # Whether a batch can be None, which tells Lightning to skip the step.
        self.may_skip = True
        self._fetched: deque[BatchWeight] = deque()

    def begin(self, epoch: int, position: int = 0, cycle: int = 0) -> None:
        self.epoch = epoch
        self.position = position
        self.cycle = cycle
        self._fetched.clear()

    def steps_left(self) -> int:
        return len(self) - self.position

    def bookmark(self) -> Any:
        """What this rank needs, besides the position, to go on without reading the epoch again."""
        return None

    def open_at(self, bookmark: Any) -> None:
        """Go on from a bookmark, after `begin` has been given the position where it was made."""

    def consume(self) -> bool:
        """Count the oldest fetched batch as used. Return False if there is none."""
        if not self._fetched:
            return False
        self.position += self.stride
        self.weight = self._fetched.popleft()
        drop_spare_normal()
        return True

    def __len__(self) -> int:
        raise NotImplementedError

    def __iter__(self) -> Iterator[Any]:
        # Lightning makes an iterator before it knows the epoch; that one must load nothing.
        if self.epoch is None:
            return
        if not self.training:
            self.begin(0)
            self.scored = (0, 0)
        elif self.position and self.shard_sizes and not self.steps_left():
            self.begin(self.epoch, 0, self.cycle + 1)  # Lightning repeats a short loader beside a longer one
        # A stream agrees with the other ranks as it loads, and that wait is counted already.
        stopwatch = self.ranks.stopwatch
        asked_at = time.monotonic()
        for_ranks = stopwatch.total(Part.OTHER_RANKS)
        for batch, weight in self._steps(self.epoch, self.position):
            self._fetched.append(weight)
            if self.counts_on_yield:
                self.consume()
            if weight.samples and not self.training:
                self.scored = (self.scored[0] + weight.samples, self.scored[1] + bit_sum(batch))
            self.waited_seconds += (waited := time.monotonic() - asked_at)
            stopwatch.waited(Part.DATA, waited - (stopwatch.total(Part.OTHER_RANKS) - for_ranks))
            yield batch
            asked_at = time.monotonic()
            for_ranks = stopwatch.total(Part.OTHER_RANKS)

    def _steps(self, epoch: int, position: int) -> Iterator[tuple[Any, BatchWeight]]:
        raise NotImplementedError

    def __getattr__(self, name: str) -> Any:
        # Lightning reads `sampler` and the like. It must not find a loader state to save,
        # because the position is the state.
        if name.startswith("_") or name in ("original", "state_dict"):
            raise AttributeError(name)
        return getattr(self.original, name)


class IndexedLoader(Loader):
    """Distributes an ordinary DataLoader over a map-style dataset."""

    order: EpochSampler

    def __init__(
        self,
        original: DataLoader[Any],
        order: EpochSampler,
        plan: ShardPlan,
        measure_shards: Callable[[int], tuple[int, ...]],
        ranks: DistContext,
        training: bool,
        seed: int,
    ) -> None:
        super().__init__(original, ranks, training)
        self.order = order
        self.plan = plan
        self._measure_shards = measure_shards
        self._seed = seed
        self.stride = plan.stride
        self.shard_sizes = list(plan.shard_sizes)
        self.may_skip = original.collate_fn is not default_collate and not isbuiltin(original.collate_fn)
        # Beside other training loaders, a rank that gets none of a last batch repeats a sample instead.
        self.pads = False
        self.batches = Batches(original)
        self._requests = BatchRequests()
        # With neither workers nor pinning, a DataLoader would only add overhead.
        plain = not original.num_workers and not original.pin_memory
        workers = None if plain else loader_like(original, self.batches, self._requests)
        # Turns an epoch's requests into its batches. An extension may load them somewhere else.
        self.load: Callable[[BatchRequests], Iterator[Loaded]] = lambda requests: (
            map(self.batches.__getitem__, requests) if workers is None else iter(workers)
        )

    def plan_epoch(self, epoch: int) -> None:
        """A curriculum, or a sampler that packs by tokens, changes the length. Every rank must call this."""
        self.plan = replace(self.plan, shard_sizes=self._measure_shards(len(self.order.for_epoch(epoch))))
        self.shard_sizes = list(self.plan.shard_sizes)

    def __len__(self) -> int:
        """The same on every rank, though in validation a rank with less data ends sooner."""
        return self.plan.steps_from(0)

    def steps_left(self) -> int:
        return self.plan.steps_from(self.position)

    def read_own_part(self) -> Iterator[Any]:
        """This rank's batches of the current epoch, for user code that reads the loader itself."""
        requests = BatchRequests()
        requests.issue = partial(self._issue, self.epoch or 0, 0, 0)
        return (batch for batch, samples, _ in loader_like(self.original, self.batches, requests) if samples)

    def _steps(self, epoch: int, position: int) -> Iterator[tuple[Any, BatchWeight]]:
        self.batches.collate = self.original.collate_fn  # a hook may have replaced it
        self._requests.issue = partial(self._issue, epoch, self.cycle, position)
        filler = self._borrowed_filler() if self.ranks.lockstep and 0 in self.shard_sizes else None
        # Where all ranks of a replica run a step to its end, the metrics of only one of them count.
        if self.ranks.repeats_steps:
            counts = self.ranks.model_parallel_rank == 0
        else:
            counts = self.training or self.ranks.model_parallel_rank == self.ranks.model_parallel_size - 1
        for batch, samples, total in self.load(self._requests):
            filler = filler if batch is None else batch
            weight = BatchWeight(samples, total) if counts else BatchWeight(0, total, samples / (total or 1))
            yield batch if samples else filler, weight

    def _borrowed_filler(self) -> Any:
        """For the ranks of a host that has no samples, and must run the model all the same."""
        lender = self.shard_sizes.index(max(self.shard_sizes)) * self.plan.ranks_per_shard
        first = next(self._issue(0, 0, 0), None) if self.ranks.rank == lender else None
        return self.ranks.broadcast(first and self.batches[first][0], lender)

    def _issue(self, epoch: int, cycle: int, first: int) -> Iterator[BatchRequest]:
        order = self.order.for_epoch(epoch, cycle)
        plan = self.plan
        shard = self.ranks.replica // plan.ranks_per_shard
        for position in range(first, first + plan.steps_from(first) * self.stride, self.stride):
            span = plan.span(self.ranks.replica, position)
            weight = self._weight(order, span, position)
            if not (span or self.training or self.ranks.lockstep):
                return
            if not span and (self.pads or not self.training):
                span = range(min(plan.smallest_batch, len(order)))
            elif not span and (self.needs_real_filler or position == first):
                span = range(min(plan.batch_size, len(order)))
            indices = order[span.start : span.stop]
            indices = indices.tolist() if isinstance(indices, np.ndarray) else list(indices)
            place = cycle * len(order) + span.start
            seed = derive_seed(self._seed, "batch", self.training, epoch, shard, place)
            if span and self.order.of_batches:
                indices = indices[0]
            yield BatchRequest(indices if span else None, seed, weight)

    def _weight(self, order: Any, span: range, position: int) -> BatchWeight:
        if self.pads:
            sizes = [len(self.plan.span(replica, position)) or 1 for replica in range(self.ranks.replicas)]
            return BatchWeight(sizes[self.ranks.replica], sum(sizes))
        if self.order.of_batches and len(self.plan.shard_sizes) == 1:
            batches = order[position : position + self.stride]
            sizes = [len(batch) if isinstance(batch, Sized) else 1 for batch in batches]
            return BatchWeight(sizes[span.start - position] if span else 0, sum(sizes))
        return BatchWeight(len(span), self.plan.samples_at(position))
