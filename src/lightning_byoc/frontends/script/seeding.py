"""The seed of each call of a script's Trainers, from which all the random numbers within it derive."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from lightning_byoc.data.job_loaders import JobLoaders
from lightning_byoc.runtime.distributed import DistContext, Written
from lightning_byoc.runtime.seeds import derive_seed, seed_all


class ScriptSeeds:
    def __init__(self, seed: int) -> None:
        # The job's seed, and what this rank adds to it.
        self._seed, self._offset = seed, 0
        # What torch's seed is for as long as the script has not set one.
        self._left_behind: int | None = None
        self._has_fitted = False
        self._calls = 0

    @contextmanager
    def during_call(self, loaders: JobLoaders, ranks: DistContext, fits: bool) -> Iterator[None]:
        """Every rank must call this."""
        own = torch.initial_seed()
        firsts, is_new = ranks.broadcast((own, own != self._left_behind), 0)
        if is_new:
            self._seed, self._has_fitted = firsts, False
        elif fits and self._has_fitted:
            self._seed = derive_seed(self._seed, "next fit")
        if own != self._left_behind:
            self._offset = own - self._seed if ranks.written is Written.FOR_DDP else 0
        self._has_fitted |= fits
        loaders.seed, loaders.seed_offset = self._seed, self._offset
        try:
            yield
        finally:
            # Within a call, each rank draws its own numbers. The script's next draws must agree again.
            self._seed, self._calls = loaders.seed, self._calls + 1
            seed_all(derive_seed(loaders.rank_seed, "after", self._calls))
            self._left_behind = torch.initial_seed()
