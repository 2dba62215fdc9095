"""What hooks assign to datasets, transforms and samplers, as in `dataset.augment = False` at epoch 90.

What the loading itself assigns is left out. That is mostly a cache or an open file, which the restarted job
must make for itself.
"""

import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cache
from inspect import isroutine
from itertools import islice
from types import ModuleType
from typing import Any

import numpy as np
from lightning import Callback, LightningDataModule, LightningModule, Trainer
from torch import Tensor
from torch.utils.data import Dataset

from lightning_byoc.checkpoints.loading_watch import assigned_by_loading
from lightning_byoc.checkpoints.serialization import Unsaveable, from_plain, to_plain
from lightning_byoc.checkpoints.staging import copy_to_cpu
from lightning_byoc.compat.loop_state import evaluation_loaders, loaders_in_use
from lightning_byoc.compat.trainer import datamodule_of
from lightning_byoc.runtime.checksums import checksum
from lightning_byoc.runtime.distributed import DistContext
from lightning_byoc.runtime.protocols import JobLoader, StateDict

_NOT_DATA = (type, ModuleType, Tensor, Trainer, LightningModule, LightningDataModule, Callback, JobLoader)
# How far to follow attributes from a loader, and how many items of a container to look at.
_DEPTH, _ITEMS = 6, 30
# A value with more numbers than this is data, and does not belong in a checkpoint.
_LARGEST = 100_000

# For each object's path, its assigned attributes. Each has a "value", or else a "description".
Changes = dict[str, dict[str, StateDict]]


class DataSettings:
    """Create this once the start hooks have run."""

    def __init__(self, trainer: Trainer, ranks: DistContext) -> None:
        self._trainer, self._print_once = trainer, cache(ranks.print)
        # By id, each object with those attributes that it has kept since it was first seen.
        self._untouched: dict[int, tuple[Any, dict[str, Any]]] = {}
        # The paths and names that a restart leaves as this job's hooks have set them.
        self._left_to_hooks: set[tuple[str, str]] = set()
        self.begin_epoch()

    def begin_epoch(self) -> None:
        """The epoch's length and order depend on what is set now, whatever a hook assigns later."""
        self._at_epoch_start = self._changes()

    def state_dict(self) -> dict[str, Changes]:
        return {"at_epoch_start": self._at_epoch_start, "latest": self._changes()}

    def restore(self, saved: Changes, hooks_decide: bool) -> None:
        """On another cluster, the epoch's start hooks decide, as their values may depend on the rank."""
        owners = self._owners()
        set_again = self._assigned(owners)
        for path, entries in saved.items():
            current = vars(owners[path]) if path in owners else {}
            lost = [
                name
                for name, entry in entries.items()
                if path not in owners
                or ("description" in entry and entry["description"] != _describe(current.get(name)))
            ]
            # One object's attributes belong together, as a shard's number and its samples do.
            if lost:
                self._print_once(
                    f"Warning: {path}.{lost[0]} was replaced during training and cannot be saved, so a "
                    "restart loses it. Let your code set it at the start of every later epoch too."
                )
                continue
            for name, entry in entries.items():
                if "value" not in entry or (path, name) in self._left_to_hooks:
                    continue
                value = from_plain(to_plain(entry["value"], snapshot=copy_to_cpu))
                if name in current and checksum(current[name]) == checksum(value):
                    continue
                if hooks_decide and name in set_again[path]:
                    self._left_to_hooks.add((path, name))
                    self._print_once(
                        f"Warning: the number of ranks has changed, so {path}.{name} stays as your hook has "
                        "just set it, though the checkpoint holds another value. If the hook builds on the "
                        "earlier value, let it compute the value from current_epoch instead."
                    )
                else:
                    current[name] = value

    def _changes(self) -> Changes:
        owners = self._owners()
        return {
            path: {name: _entry(vars(owners[path])[name]) for name in sorted(names)}
            for path, names in self._assigned(owners).items()
            if names
        }

    def _assigned(self, owners: dict[str, Any]) -> dict[str, set[str]]:
        """The names of the attributes that hooks have assigned. A new object is watched from now on."""
        earlier, self._untouched = self._untouched, {}
        names = {}
        for path, owner in owners.items():
            now = vars(owner)
            _, before = earlier.get(id(owner), (owner, now))
            kept = {name: value for name, value in before.items() if now.get(name) is value}
            self._untouched[id(owner)] = (owner, kept)
            names[path] = now.keys() - kept.keys() - assigned_by_loading(type(owner))
        return names

    def _owners(self) -> dict[str, Any]:
        trainer, model = self._trainer, self._trainer.lightning_module
        holders = {"model": model, "datamodule": datamodule_of(trainer)}
        datasets = [
            (f"{path}.{name}", value)
            for path, holder in holders.items()
            for name, value in getattr(holder, "__dict__", {}).items()
            if isinstance(value, Dataset)
        ]
        train = _named("train_dataloader", loaders_in_use(trainer, training=True))
        loaders = train + _named("val_dataloader", evaluation_loaders(trainer))
        seen = set(map(id, model.modules()))
        for path, loader in loaders:
            # Persistent workers never see what a hook assigns, and a stream with a state restores itself.
            if loader.restores_itself or getattr(loader.original, "persistent_workers", False):
                list(_walk([(path, loader.original)], seen))
        originals = [(path, loader.original) for path, loader in loaders]
        # The validation loaders come last, because a restarted job may not have made them yet.
        groups = originals[: len(train)], datasets, originals[len(train) :]
        return {path: owner for roots in groups for path, owner in _walk(roots, seen)}


def _named(name: str, loaders: list[Any]) -> list[tuple[str, Any]]:
    return [(f"{name}[{place}]" if len(loaders) > 1 else name, it) for place, it in enumerate(loaders)]


def _walk(level: list[tuple[str, Any]], seen: set[int]) -> Iterator[tuple[str, Any]]:
    for _ in range(_DEPTH + 1):
        following = []
        for path, value in level:
            if id(value) not in seen:
                if _has_settings(value):
                    seen.add(id(value))
                    yield path, value
                following += [(path + step, member) for step, member in _members(value)]
        level = following


def _has_settings(value: Any) -> bool:
    is_plain = isinstance(getattr(value, "__dict__", None), dict) and not isroutine(value)
    return is_plain and not isinstance(value, _NOT_DATA) and type(value).__module__ != "logging"


def _members(value: Any) -> list[tuple[str, Any]]:
    if isinstance(value, dict | list | tuple):
        items: Iterable[tuple[Any, Any]] = value.items() if isinstance(value, dict) else enumerate(value)
        return [(f"[{key!r}]", item) for key, item in islice(items, _ITEMS)]
    attributes = vars(value) if _has_settings(value) else {}
    # Lightning keeps a loader's arguments a second time, under such names.
    return [(f".{name}", item) for name, item in attributes.items() if not name.startswith("__")]


def _entry(value: Any) -> StateDict:
    with suppress(Unsaveable):
        if _numbers_in(value) <= _LARGEST:
            return {"value": to_plain(value, snapshot=copy_to_cpu)}
    return {"description": _describe(value)}


def _numbers_in(value: Any) -> int:
    if isinstance(value, Mapping | list | tuple | set) and len(value) <= _LARGEST:
        return sum(map(_numbers_in, value.values() if isinstance(value, Mapping) else value))
    if isinstance(value, Tensor | np.ndarray):
        return math.prod(value.shape)
    return len(value) if isinstance(value, Mapping | list | tuple | set | bytes) else 1


def _describe(value: Any, depth: int = 3) -> int:
    """The same for a value that the restarted job has made again in the same way."""
    if isinstance(value, Tensor | np.ndarray):
        return checksum([tuple(value.shape), value[:_ITEMS] if value.ndim else value])
    if isinstance(value, int | float | str | bytes):
        return checksum(value)
    members = [_describe(member, depth - 1) for _, member in _members(value)] if depth else []
    return checksum([(value if isroutine(value) else type(value)).__qualname__, members])
