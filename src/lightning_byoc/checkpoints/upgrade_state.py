"""Up to format 5, a checkpoint lists some kinds of changed state, by paths that are text."""

import ast
import re
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from lightning import Trainer
from torch import Tensor, nn

from lightning_byoc.checkpoints.reparametrization import restore_pruning
from lightning_byoc.checkpoints.serialization import OWN_KEY, from_plain, to_plain
from lightning_byoc.compat.checkpoints import lottery_tickets
from lightning_byoc.compat.loop_state import fit_loaders
from lightning_byoc.compat.trainer import callbacks_of, datamodule_of
from lightning_byoc.runtime.checksums import checksum
from lightning_byoc.runtime.protocols import StateDict
from lightning_byoc.snapshot.inner_state import is_generator, write_state

_STEP = re.compile(r"\.([^.\[]+)|\[(\d+|'.*?')\]")


class ListedState:
    """It has the methods of ObjectRestore. What such a file does not list is left to the epoch's hooks."""

    def __init__(
        self, checkpoint: StateDict, this_rank: StateDict, trainer: Trainer, is_same_cluster: bool
    ) -> None:
        self._checkpoint, self._saved, self._rank = checkpoint, checkpoint[OWN_KEY], this_rank
        self._trainer, self._is_same_cluster = trainer, is_same_cluster
        self.lost: dict[str, str] = {}

    def restore_start(self, is_same_job: bool) -> None:
        """Those values are among the attributes."""

    def before_epoch_hooks(self, load_weights: Callable[[], None]) -> None:
        load_weights()
        self._restore_modules()
        self._regroup("groups_at_epoch_start")
        self._before_hooks = self._settings()

    def after_epoch_hooks(self) -> None:
        # On another cluster, what a hook has just set may depend on the rank.
        changed = {key for key, it in self._settings().items() if self._before_hooks.get(key) is not it}
        for settings in () if self._is_same_cluster else self._rank["data_settings"].values():
            for path, name in changed:
                settings.get(path, {}).pop(name, None)

    def restore_epoch_start(self) -> None:
        self._restore_data("at_epoch_start")
        for loader in fit_loaders(self._trainer)["train_dataloader"]:
            loader.catch_up(None, has_workers=False, replays=True)

    def finish(self, load_the_rest: Callable[[], None]) -> None:
        trainer, saved = self._trainer, self._saved["optimizers"]
        # Lightning's callback brings its SWALR back by itself, when the next epoch starts.
        built = [*trainer.optimizers, *(it.scheduler for it in trainer.lr_scheduler_configs)]
        for kind in {*saved["kinds"], *saved["scheduler_kinds"]} - {
            "SWALR",
            *(type(it).__name__ for it in built),
        }:
            self.lost[f"the Trainer's {kind}"] = "an earlier release did not save it"
        if not self.lost.keys() & {f"the Trainer's {kind}" for kind in saved["kinds"]}:
            self._regroup("groups")
        else:
            self._checkpoint["optimizer_states"] = []
        load_the_rest()
        self._restore_modules()
        self._restore_data("latest")

    def _restore_modules(self) -> None:
        model = self._trainer.lightning_module
        restore_pruning(model, self._saved["pruned"])
        for (weight, ticket), was_reset in zip(
            lottery_tickets(self._trainer), self._saved["reset"], strict=False
        ):
            if was_reset:
                ticket.data = weight.data
        for name, parameter in model.named_parameters():
            parameter.requires_grad_(self._saved["requires_grad"].get(name, parameter.requires_grad))
        for (path, name), entry in self._rank["attributes"].items():
            self._assign(path, name, entry)

    def _restore_data(self, moment: str) -> None:
        for path, entries in self._rank["data_settings"][moment].items():
            for name, entry in entries.items() if all("value" in it for it in entries.values()) else ():
                self._assign(path, name, entry)

    def _settings(self) -> dict[tuple[str, str], Any]:
        listed = self._rank["data_settings"]["latest"]
        return {
            (path, name): getattr(self._find(path), name, None) for path in listed for name in listed[path]
        }

    def _regroup(self, which: str) -> None:
        """Give each optimizer the parameter groups that training had added to it."""
        named = self._trainer.lightning_module.named_parameters()
        parameters = {name.removesuffix("_orig"): it for name, it in named}
        each = (
            self._trainer.optimizers,
            self._saved["optimizers"][which],
            self._checkpoint["optimizer_states"],
        )
        for optimizer, groups, state in zip(*each, strict=False):
            if all(name in parameters for names in groups for name in names):
                optimizer.param_groups = [
                    group | {"params": [parameters[name] for name in names]}
                    for names, group in zip(groups, state["param_groups"], strict=False)
                ]

    def _find(self, path: str) -> Any:
        trainer = self._trainer
        roots: dict[str, Any] = {"model": trainer.lightning_module, "datamodule": datamodule_of(trainer)}
        for name, loaders in fit_loaders(trainer).items():
            originals = [it.original for it in loaders]
            roots[name] = originals[0] if len(originals) == 1 else originals
        keys = [it.state_key for it in callbacks_of(trainer)]
        roots |= {
            key + "'" * keys[:n].count(key): it
            for n, (key, it) in enumerate(zip(keys, callbacks_of(trainer), strict=True))
        }
        root = max((it for it in roots if re.match(rf"{re.escape(it)}($|[.\[])", path)), key=len, default="")
        with suppress(AttributeError, LookupError, TypeError):
            owner: Any = roots[root]
            for name, key in _STEP.findall(path.removeprefix(root)):
                owner = getattr(owner, name) if name else owner[ast.literal_eval(key)]
            return owner

    def _assign(self, path: str, name: str, entry: StateDict) -> None:
        """In place where that is possible, because other objects may hold the same container."""
        if (owner := self._find(path)) is None:
            return
        device = self._trainer.strategy.root_device if entry.get("on_gpu") else "cpu"
        value = from_plain(to_plain(entry["value"], snapshot=partial(Tensor.to, device=device, copy=True)))
        current: Any = getattr(owner, name, None)
        if is_generator(current):
            write_state(current, value)
        elif isinstance(current, nn.Parameter) or (
            getattr(current, "requires_grad", False) and current.is_leaf
        ):
            current.data.copy_(value)
        elif isinstance(current, dict) and isinstance(value, dict):
            current.clear()
            current.update(value)
        elif isinstance(current, list) and isinstance(value, list):
            current[:] = value
        elif not (isinstance(current, Tensor) and checksum(current) == checksum(value)):  # it may be a view
            (setattr if isinstance(owner, nn.Module) else object.__setattr__)(owner, name, value)
