"""The plain attributes that training changes, such as a counter or a list of step outputs.

Lightning saves none of them. They are found by comparing with the start of training, and are put back
into the objects that the resumed job has built, so nothing is ever unpickled.
"""

import random
from collections import deque
from collections.abc import Iterator, Mapping
from functools import cache, partial
from inspect import isroutine
from types import ModuleType
from typing import Any

import numpy as np
import torch
from lightning import Callback, LightningDataModule, LightningModule, Trainer
from lightning.pytorch.callbacks import SpikeDetection
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, Sampler
from torchmetrics import Metric

from lightning_byoc.checkpoints.serialization import Unsaveable, from_plain, to_plain
from lightning_byoc.checkpoints.staging import copy_to_cpu
from lightning_byoc.compat.trainer import callbacks_of, datamodule_of
from lightning_byoc.runtime.checksums import checksum
from lightning_byoc.runtime.distributed import DistContext
from lightning_byoc.runtime.protocols import StateDict

# The frameworks keep these for themselves. `training` and the hyperparameters are the user's to change.
_FRAMEWORKS_OWN = {*vars(LightningModule()), *vars(LightningDataModule())} - {"training"} | {
    "_hparams_initial"
}
_FRAMEWORKS = ("torch", "lightning", "lightning_byoc", "logging", "tqdm", "rich")
# The loaders have their own position, and a dataset's attributes are mostly caches.
_DATA = (Dataset, DataLoader, Sampler)
# How far to follow attributes into the user's other objects, and how large a container is still searched.
_DEPTH, _SEARCHED, _COMPARED = 3, 100, 10_000
# How to read and to set the state of each kind of random generator.
_GENERATORS: dict[type, tuple[Any, Any]] = {
    torch.Generator: (torch.Generator.get_state, torch.Generator.set_state),
    random.Random: (random.Random.getstate, random.Random.setstate),
    np.random.RandomState: (np.random.RandomState.get_state, np.random.RandomState.set_state),
    np.random.Generator: (
        lambda it: it.bit_generator.state,
        lambda it, to: setattr(it.bit_generator, "state", to),
    ),
}

# An object's path from the Trainer, and the name of one of its attributes.
Key = tuple[str, str]


class PlainAttributes:
    def __init__(self, trainer: Trainer, ranks: DistContext, with_buffers: bool) -> None:
        """`with_buffers` is for a strategy whose checkpoint holds no buffers but rank 0's."""
        self._trainer, self._with_buffers, self._print_once = trainer, with_buffers, cache(ranks.print)
        self._before_hooks = self._after_hooks = self._signatures()
        self._restored: set[Key] = set()

    def begin_training(self) -> None:
        self._after_hooks = self._signatures()

    def state_dict(self) -> dict[Key, StateDict]:
        saved = {}
        for key, value in self._find().items():
            signature = _signature(value)
            changed = key in self._restored or signature != self._after_hooks.get(key)
            # The start hooks run again on resume, but a tensor from them may depend on the first weights.
            # A learning rate finder, which leaves its result in the hyperparameters, does not run again.
            by_hooks = signature != self._before_hooks.get(key)
            if changed or (by_hooks and (key[1] == "_hparams" or _tensors_in(value))):
                try:
                    state = _GENERATORS[type(value)][0](value) if type(value) in _GENERATORS else value
                    on_gpu = any(tensor.is_cuda for tensor in _tensors_in(value))
                    saved[key] = {"value": to_plain(state, snapshot=copy_to_cpu), "on_gpu": on_gpu}
                except Unsaveable:
                    if changed:
                        self._print_once(
                            f"Warning: {'.'.join(key)} changes during training but cannot be saved, so a "
                            "restart loses it. Keep tensors, arrays, numbers, text, and lists or dicts of "
                            "them."
                        )
        return saved

    def load_state_dict(self, saved: Mapping[Key, StateDict]) -> None:
        self._restored |= saved.keys()
        owners, device = dict(self._owners()), self._trainer.strategy.root_device
        for (path, name), entry in saved.items():
            if path in owners:
                # Each call gets copies, because the hooks between two calls may change them.
                copy = partial(Tensor.to, device=device if entry["on_gpu"] else "cpu", copy=True)
                _assign(owners[path], name, from_plain(to_plain(entry["value"], snapshot=copy)))

    def _signatures(self) -> dict[Key, Any]:
        return {key: _signature(value) for key, value in self._find().items()}

    def _find(self) -> dict[Key, Any]:
        model = self._trainer.lightning_module
        found: dict[Key, Any] = {}
        registered = set(map(id, model.modules()))
        in_state_dict = set(map(id, model.state_dict(keep_vars=True).values()))
        for path, owner in self._owners():
            values = _attributes(owner)
            if isinstance(owner, nn.Module):
                buffers = owner.named_buffers(recurse=False)
                values |= {
                    name: it for name, it in buffers if self._with_buffers or id(it) not in in_state_dict
                }
                if id(owner) not in registered:  # such as a callback's own copy of the model
                    values |= {name: it.data for name, it in owner.named_parameters(recurse=False)}
            found |= {(path, name): it for name, it in values.items() if not isroutine(it)}
        return found

    def _owners(self) -> Iterator[tuple[str, Any]]:
        trainer = self._trainer
        model, callbacks = trainer.lightning_module, callbacks_of(trainer)
        # The job saves the model's torchmetrics objects with its other metrics.
        seen = {id(trainer), *(id(it) for it in model.modules() if isinstance(it, Metric))}
        level: list[tuple[str, Any]] = [
            *model.named_modules(prefix="model"),
            ("datamodule", datamodule_of(trainer)),
        ]
        keys = [callback.state_key for callback in callbacks]
        if odd := [type(it).__name__ for it in callbacks if not isinstance(it.state_key, str)]:
            raise TypeError(f"the state_key of the callback {odd[0]} must be text.")
        level += [(key + "'" * keys[:place].count(key), callbacks[place]) for place, key in enumerate(keys)]
        for _ in range(_DEPTH + 1):
            following: list[tuple[str, Any]] = []
            for path, owner in level:
                if id(owner) not in seen and _is_users_object(owner):
                    seen.add(id(owner))
                    yield path, owner
                    following += _members(path, owner)
            level = following


def _is_users_object(value: Any) -> bool:
    if not hasattr(value, "__dict__") or isinstance(
        value, (type, ModuleType, Mapping, Tensor, *_DATA, *_GENERATORS)
    ):
        return False
    is_frameworks = type(value).__module__.partition(".")[0] in (*_FRAMEWORKS, "builtins")
    return (
        isinstance(value, nn.Module | SpikeDetection)  # Lightning leaves out the detector's window
        or not is_frameworks
        or type(value).__module__.startswith("lightning_byoc.recipes")
    )


def _attributes(owner: Any) -> dict[str, Any]:
    # A subclass of one of Lightning's callbacks leaves the private attributes to that callback.
    bases = [
        it for it in type(owner).__mro__ if it.__module__.startswith("lightning.") and it is not Callback
    ]
    public_only = isinstance(owner, Callback) and bool(bases)
    return {
        name: value
        for name, value in vars(owner).items()
        if (name == "_hparams" or name not in _FRAMEWORKS_OWN)
        and not (public_only and name.startswith("_"))
        and not isinstance(value, _DATA)
    }


def _members(path: str, owner: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(owner, nn.Module):
        yield from owner.named_modules(prefix=path)
    for name, value in _attributes(owner).items():
        yield f"{path}.{name}", value
        if isinstance(value, dict | list | tuple) and len(value) <= _SEARCHED:
            items = value.items() if isinstance(value, dict) else enumerate(value)
            yield from ((f"{path}.{name}[{key!r}]", item) for key, item in items)


def _signature(value: Any) -> Any:
    """Equal for as long as the value has not changed."""
    if type(value) in _GENERATORS:
        return checksum(_GENERATORS[type(value)][0](value))
    # A parameter counts as itself, so that a list of parameters is never replaced by copies.
    if isinstance(value, Tensor | np.ndarray) and not isinstance(
        value, nn.Parameter | nn.UninitializedBuffer
    ):
        return value.shape, checksum(value)
    if isinstance(value, dict | list | tuple | set | deque):
        items = value.items() if isinstance(value, dict) else value
        return [_signature(item) for item in items] if len(value) <= _COMPARED else (id(value), len(value))
    if isinstance(value, int | float | str | bytes | np.generic):
        return repr(value)
    return id(value), value


def _tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, dict | list | tuple | deque):
        items = value.values() if isinstance(value, dict) else value
        return [tensor for item in items for tensor in _tensors_in(item)]
    return [value] if isinstance(value, Tensor) and not isinstance(value, nn.Parameter) else []


def _assign(owner: Any, name: str, value: Any) -> None:
    """In place where that is possible, because other objects may hold the same container."""
    current: Any = getattr(owner, name, None)
    if type(current) in _GENERATORS:
        _GENERATORS[type(current)][1](current, value)
    elif isinstance(current, nn.Parameter):
        current.data.copy_(value)
    elif _signature(current) == _signature(value) and hasattr(owner, name):
        pass  # it may be a view of a weight, which must stay one
    elif isinstance(current, dict) and isinstance(value, dict):
        current.clear()
        current.update(value)
    elif isinstance(current, list) and isinstance(value, list):
        current[:] = value
    else:
        setattr(owner, name, value)
