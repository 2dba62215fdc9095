"""Some real batches of each stage, as the loaders gave them. The export is tried on these."""

from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from typing import Any

from lightning import Trainer
from lightning_utilities import apply_to_collection
from torch import Tensor

from lightning_byoc.compat.loop_state import combined_loaders, fit_loaders
from lightning_byoc.compat.patching import patch_method
from lightning_byoc.data.view import users_own
from lightning_byoc.inference.objects.attributes import lists_of
from lightning_byoc.runtime.seeds import seeded


class Examples:
    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        # By stage, for the latest call of the Trainer. Only the first batch is a copy.
        self.first: dict[str, Any] = {}
        self.last: dict[str, Any] = {}
        self.lists_at_start: dict[str, tuple[int, ...]] = {}

    def watching(self) -> AbstractContextManager[None]:
        """Lightning gives each batch to the precision plugin, before any hook."""
        self.first, self.last, plugin = {}, {}, self._trainer.precision_plugin
        return patch_method(plugin, "convert_input", _Tap(plugin.convert_input, self._see))

    def note_lists(self) -> None:
        """Those that `setup` and the start hooks have filled are no outputs of training."""
        self.lists_at_start = lists_of(self._trainer.lightning_module)

    def _see(self, batch: Any) -> None:
        stage = str(getattr(self._trainer.state.stage, "value", "")).replace("sanity_check", "validate")
        if batch is not None:
            self.last[stage] = batch
            if stage not in self.first:
                self.first[stage] = copied(batch)

    def loaders(self) -> list[Any]:
        """The user's own, with those of training first."""
        return [users_own(it) for combined in combined_loaders(self._trainer) for it in combined.flattened]

    def first_loaders(self) -> dict[str, Any]:
        """Of the fit, by stage. The Trainer's next call forgets them."""
        stages = zip(("train", "validate"), fit_loaders(self._trainer).values(), strict=True)
        return {stage: users_own(loaders[0]) for stage, loaders in stages if loaders}

    def drawn_from(self, loaders: dict[str, Any]) -> dict[str, Any]:
        """For a job that had finished before its restart, and so has seen no batch."""
        batches = {}
        for stage, loader in loaders.items():
            with suppress(Exception), seeded(0):
                batches[stage] = self._trainer.precision_plugin.convert_input(next(iter(loader)))
        return batches


def copied(batch: Any, change: Callable[[Tensor], Tensor] = Tensor.clone) -> Any:
    with suppress(Exception):  # such as a frozen dataclass
        return apply_to_collection(batch, Tensor, lambda it: change(it.detach()))
    return batch


class _Tap:
    def __init__(self, convert: Any, see: Callable[[Any], None]) -> None:
        self._convert, self._see = convert, see

    def __call__(self, batch: Any) -> Any:
        self._see(batch := self._convert(batch))
        return batch

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the Trainer gets the plugin's own method."""
        return getattr, (self._convert.__self__, "convert_input")
