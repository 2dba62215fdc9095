"""Whole batches, each loaded under its own seed: so it is the same in whichever process loads it."""

import ctypes
import multiprocessing
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, Dataset, get_worker_info

from lightning_byoc.data.worker_state import WorkerState
from lightning_byoc.runtime.seeds import seeded

# A batch, with the two numbers of its BatchWeight.
Loaded = tuple[Any, int, int]


@dataclass(frozen=True)
class BatchWeight:
    """This rank's samples in one step, out of all ranks'. With none, its batch is only a filler."""

    samples: int
    total: int
    # This rank's part of the gradient, where the samples could only be guessed.
    given_share: float | None = None

    @property
    def share(self) -> float:
        return self.samples / self.total if self.given_share is None else self.given_share


class BatchRequest(NamedTuple):
    indices: Any
    seed: int
    weight: BatchWeight


class Batches(Dataset[Loaded]):
    def __init__(self, loader: DataLoader[Any]) -> None:
        self.dataset = loader.dataset
        self.collate = loader.collate_fn
        self.are_collated = loader.batch_sampler is not None
        # Workers set this, so it is in shared memory.
        self._counts = multiprocessing.RawValue(ctypes.c_bool) if loader.num_workers else None
        self._in_worker: WorkerState | None = None

    @property
    def workers_count(self) -> bool:
        return self._counts is not None and self._counts.value

    def enter_worker(self) -> None:
        self._in_worker = WorkerState(self.dataset, self.collate)

    def __getitem__(self, request: BatchRequest) -> Loaded:
        return self.load(request.indices, request.seed), request.weight.samples, request.weight.total

    def load(self, indices: Any, seed: int) -> Any:
        if indices is None:
            return None
        if not self._in_worker:
            return self._load(indices, seed)
        batch = self._in_worker.load(partial(self._load, indices, seed), seed)
        if self._in_worker.counts and self._counts is not None:
            self._counts.value = True
        return batch

    def _load(self, indices: Any, seed: int) -> Any:
        with seeded(seed):
            return self.collate(self._fetch(indices))

    def _fetch(self, indices: Any) -> Any:
        if not self.are_collated:
            return self.dataset[indices]
        if fetch_many := getattr(self.dataset, "__getitems__", None):
            return fetch_many(indices)
        return [self.dataset[index] for index in indices]


class BatchRequests:
    """A sampler whose epoch can be swapped under persistent workers."""

    issue: Callable[[], Iterator[BatchRequest]]
    # A step pushes the planning code out of the CPU's cache, so it is quicker to plan many batches at once.
    planned_at_once = 64

    def __iter__(self) -> Iterator[BatchRequest]:
        requests = self.issue()
        while planned := list(islice(requests, self.planned_at_once)):
            yield from planned


def loader_like(original: DataLoader[Any], batches: Batches, requests: BatchRequests) -> DataLoader[Any]:
    return DataLoader(
        batches,
        batch_size=None,
        sampler=requests,
        collate_fn=_unchanged,
        num_workers=original.num_workers,
        pin_memory=original.pin_memory,
        timeout=original.timeout,
        worker_init_fn=partial(start_worker, original.worker_init_fn),
        multiprocessing_context=original.multiprocessing_context,
        # Without one, making an iterator would draw from the model's generator.
        generator=torch.Generator(),
        prefetch_factor=original.prefetch_factor,
        persistent_workers=original.persistent_workers,
    )


def _unchanged(batch: Any) -> Any:
    return batch


def start_worker(recipes_own: Callable[[int], None] | None, worker: int) -> None:
    info: Any = get_worker_info()
    batches = info.dataset
    # The recipe expects to find its own dataset there, and WorkerInfo refuses plain assignment.
    object.__setattr__(info, "dataset", batches.dataset)
    if recipes_own:
        recipes_own(worker)
    batches.enter_worker()
