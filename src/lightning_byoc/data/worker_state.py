"""What a loader worker changes in its copy of a dataset is out of a checkpoint's reach."""

import random
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from lightning import Callback, LightningModule, Trainer

from lightning_byoc.runtime.checksums import checksum
from lightning_byoc.runtime.seeds import derive_seed
from lightning_byoc.runtime.user_modules import users_modules
from lightning_byoc.snapshot.baseline import Baseline
from lightning_byoc.snapshot.inner_state import is_generator, split_state

# Reading a tensor on a GPU would crash a forked worker.
_SKIPPED = (LightningModule, Trainer, Callback, torch.optim.Optimizer, torch.Tensor)


class WorkerState(Baseline):
    """So the data's own random generators get a seed for each batch, as the global ones do."""

    def __init__(self, dataset: Any, collate: Any) -> None:
        super().__init__(lambda it: None if issubclass(type(it), _SKIPPED) else ())
        self._found: dict[int, Any] = {}
        self._generators: list[tuple[Any, int]] = []
        self._is_first = True
        # Whether the first batch has raised a number and filled no cache, as a warm-up's counter would.
        self.counts = False
        self._search({"dataset": dataset, "collate_fn": collate, **users_modules()})

    def name_of(self, value: Any) -> int | None:
        """This sees the generators within an object that can only be looked into through its pickle."""
        if is_generator(value):
            self._found[id(value)] = value
        return id(value) if issubclass(type(value), _SKIPPED) else super().name_of(value)

    def load(self, load_batch: Callable[[], Any], seed: int) -> Any:
        for generator, number in self._generators:
            _seed(generator, derive_seed(seed, "generator", number))
        batch = load_batch()
        if not self._is_first:
            return batch
        self._is_first = False
        changes = {
            it: parts for it, parts in self.changes(lambda _: False).items() if not is_generator(it.value)
        }
        values = [it for parts in changes.values() for it in parts.values()]
        are_sums = any(it.is_summed for it in changes)
        self.counts = bool(values) and not are_sums and all(type(it) in (int, float) for it in values)
        # A dataset may make its generator when it is first used.
        known = len(self._generators)
        self._search({})
        return self.load(load_batch, seed) if len(self._generators) > known else batch

    def _search(self, roots: dict[str, Any]) -> None:
        self.start_again(roots, "worker", reads=False)
        self._found |= {key: it.value for key, it in self.nodes.items() if is_generator(it.value)}
        states: dict[int, int] = {}
        for generator in [
            it for it in self._found.values() if all(it is not old for old, _ in self._generators)
        ]:
            is_on_gpu = isinstance(generator, torch.Generator) and generator.device.type != "cpu"
            if not (is_on_gpu or isinstance(generator, random.SystemRandom)):
                # Those that were in step, as an image's and its mask's are, stay in step.
                number = states.setdefault(checksum(split_state(generator)[1]), len(self._generators))
                self._generators.append((generator, number))


def _seed(generator: Any, seed: int) -> None:
    if isinstance(generator, torch.Generator):
        generator.manual_seed(seed)
    elif isinstance(generator, np.random.Generator | np.random.BitGenerator):
        bits: Any = getattr(generator, "bit_generator", generator)
        bits.state = type(bits)(seed).state
    else:
        generator.seed(seed)
