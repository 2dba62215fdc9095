"""A loader over an iterable, which must split its data among the ranks itself."""

import copy
import itertools
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from lightning.pytorch.utilities.data import extract_batch_size
from torch.utils.data import DataLoader

from lightning_byoc.compat.pytorch import reset_litdata
from lightning_byoc.data.batches import BatchWeight
from lightning_byoc.data.loaders import Loader
from lightning_byoc.runtime.distributed import DistContext
from lightning_byoc.runtime.seeds import derive_seed, seeded
from lightning_byoc.sagemaker.failure import JobError


class _Bookmark(NamedTuple):
    """A loader's own state after so many batches, and how many more to read and drop on resume.

    Loaders disagree on what the state after an epoch's last batch means. The state one batch earlier
    is never in doubt, and reading that batch again leaves the loader just as it was.
    """

    state: Any
    batches: int
    replayed: int


# The batches to come, the last real one, how many have been taken, and the bookmark for that place.
_Pass = tuple[Iterator[tuple[Any, int]], Any, int, _Bookmark | None]


def is_stateful(loader: Any) -> bool:
    return all(callable(getattr(loader, method, None)) for method in ("state_dict", "load_state_dict"))


class StreamLoader(Loader):
    """A rank whose stream ends first joins the remaining steps with no weight."""

    def __init__(
        self, original: Any, ranks: DistContext, training: bool, steps: int | None, seed: int
    ) -> None:
        super().__init__(original, ranks, training)
        self._length = steps
        self._seed = seed
        self.restores_itself = is_stateful(original)
        # Only the collate function knows how many samples a batch holds: its first dimension may be time.
        self._is_counted = type(original) is DataLoader and original.batch_size is not None
        self._source = copy.copy(original) if self._is_counted else original
        # For the last two steps, because Lightning may fetch one ahead.
        self._bookmarks: deque[tuple[int, _Bookmark]] = deque(maxlen=2)
        self._opened: _Pass | None = None

    def begin(self, epoch: int, position: int = 0, cycle: int = 0) -> None:
        super().begin(epoch, position, cycle)
        self._opened = None
        self._bookmarks.clear()

    def bookmark(self) -> Any:
        return next((tuple(it) for position, it in self._bookmarks if position == self.position), None)

    def open_at(self, bookmark: Any) -> None:
        # At once, because Lightning asks for no batch if the checkpoint is from the epoch's last.
        if bookmark and self.epoch is not None:
            self._opened = self._open(self.epoch, self.position, _Bookmark(*bookmark))
            self._bookmarks.append((self.position, _Bookmark(*bookmark)))

    def __len__(self) -> int:
        if self._length is None:
            raise TypeError("this iterable has no length")
        return self._length

    def _open(self, epoch: int, position: int, bookmark: _Bookmark | None) -> _Pass:
        if set_epoch := getattr(getattr(self.original, "dataset", None), "set_epoch", None):
            set_epoch(epoch)
        if bookmark:
            self.original.load_state_dict(copy.deepcopy(bookmark.state))
        elif self.training:
            reset_litdata(self.original)
        taken = bookmark.batches if bookmark else 0
        batches = self._seeded_batches(epoch, taken)
        filler = None
        for batch, _ in itertools.islice(batches, bookmark.replayed if bookmark else position):
            filler = filler if batch is None else batch
            taken = taken + 1
        return batches, filler, taken, bookmark

    def _steps(self, epoch: int, position: int) -> Iterator[tuple[Any, BatchWeight]]:
        batches, filler, taken, latest = self._opened or self._open(epoch, position, None)
        self._opened = None
        keeps_state = self.training and self.restores_itself
        for step in itertools.count(position + 1):
            before = self._state() if keeps_state and taken else None
            batch, samples = next(batches, (filler, 0))
            if keeps_state and samples:
                latest = _Bookmark(before, taken, 1) if taken else _Bookmark(self._state(), 1, 0)
                taken += 1
            if latest:
                self._bookmarks.append((step, latest))
            together = self.training or self.ranks.lockstep
            total, active = self.ranks.all_reduce_sum(samples, samples > 0) if together else (samples, 1)
            if not total:
                return
            if batch is None and not samples:
                raise JobError("the data gave this rank no batch at all.")
            filler = filler if batch is None else batch
            # Without a true count, the ranks weigh the same, as they do under plain DDP.
            share = None if self._is_counted else bool(samples) / active
            yield batch, BatchWeight(samples, int(total), share)

    def _state(self) -> Any:
        return copy.deepcopy(self.original.state_dict())

    def _seeded_batches(self, epoch: int, first: int) -> Iterator[tuple[Any, int]]:
        """The same seeds on every rank, so that a stream can shuffle first and then take its share."""
        if self._is_counted:
            self._source.collate_fn = partial(_with_count, self.original.collate_fn)
        with seeded(derive_seed(self._seed, "stream", self.training, epoch)):
            batches = iter(self._source)
        for number in itertools.count(first):
            with seeded(derive_seed(self._seed, "stream", self.training, epoch, number)):
                try:
                    batch = next(batches)
                except StopIteration:
                    return
            yield batch if self._is_counted else (batch, _guess_size(batch))


def _with_count(collate: Callable[[list[Any]], Any], samples: list[Any]) -> tuple[Any, int]:
    return collate(samples), len(samples)


def _guess_size(batch: Any) -> int:
    """Lightning's own guess, by which it weighs logged values. It finds none in a batch of text."""
    with suppress(Exception):
        return max(1, extract_batch_size(batch))
    return 1
