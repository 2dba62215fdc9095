"""A fingerprint of all that the user's objects hold. Comparing two shows what has changed in between."""

import io
import random
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from itertools import islice
from pathlib import PurePath
from types import FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from lightning import Callback, LightningDataModule, LightningModule
from lightning.pytorch.callbacks import LambdaCallback, ProgressBar
from lightning.pytorch.loggers import Logger
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.utils.data import DataLoader, Dataset, Sampler
from torchmetrics import Metric

from lightning_byoc.compat.metrics import METRICS_OWN
from lightning_byoc.runtime.checksums import checksum

# Of a longer container, only the plain entries and the last objects are looked at.
_ENTRIES = 1000
# A larger array is sampled, and the objects after so many are left out.
_ARRAY_NUMBERS, _OBJECTS = 2**24, 200_000
_PLAIN = {int, float, bool, str, bytes}
_GENERATORS = (torch.Generator, random.Random, np.random.RandomState, np.random.Generator)
# Each rank has its own by design. An imported `random_split` or `shuffle` leads to them.
_GLOBAL_GENERATORS = (
    torch.default_generator,
    *(it.shuffle.__self__ for it in (random, np.random)),
)
_DATA = (Dataset, DataLoader, Sampler)
# What the job or Lightning keeps in step, or keeps on one rank alone.
_NOT_USERS = (Logger, ProgressBar, torch.optim.Optimizer, PurePath)
_FRAMEWORKS = ("torch", "lightning", "lightning_byoc", "logging", "threading", "tqdm", "rich", "typing")
_LIGHTNINGS_OWN = {*vars(LightningModule()), *vars(LightningDataModule())} - {*vars(nn.Module()), "_hparams"}


class Effect(NamedTuple):
    """The place in a file or in a random stream. Ranks that reach the same one have done the same twice."""

    position: int


Fingerprints = dict[str, Any]


class UserState:
    """What can be reached from some roots. A number stands as itself, and anything larger as a checksum."""

    def __init__(self, roots: Mapping[str, Any], skipped: Collection[Any] = ()) -> None:
        self.values: Fingerprints = {}
        self.metrics: dict[str, Metric] = {}
        # The places of containers, each of which stands as its length.
        self.sized: set[str] = set()
        self.lists: dict[str, list[Any]] = {}
        self.owners: dict[str, Any] = {}
        # The places that loading a batch may change.
        self.in_data: set[str] = set()
        self._modules = {it.__name__ for it in roots.values() if isinstance(it, ModuleType)}
        self._seen = {id(it): it for it in (*skipped, *_GLOBAL_GENERATORS)}
        # A dictionary may be keyed by these ids, which the ranks have in common only by chance.
        self._names_by_id = {
            id(it): f"id({name})"
            for root in roots.values()
            if isinstance(root, nn.Module)
            for name, it in (*root.named_modules(), *root.named_parameters())
        }
        pending = deque((path, value, False) for path, value in roots.items())
        while pending and len(self._seen) < _OBJECTS:
            path, value, is_data = pending.popleft()
            is_data = is_data or issubclass(type(value), _DATA)
            is_root = path in roots
            if type(value) in _PLAIN:
                self.values[path] = value if value == value else "nan"
            elif id(value) not in self._seen and (is_root or type(value) is not ModuleType):
                self._seen[id(value)] = value
                with suppress(Exception):  # a proxy, a closed file or an empty cell
                    pending.extend((path + step, it, is_data) for step, it in self._look(path, value))
            if is_data:
                self.in_data.add(path)

    def changes_since(self, earlier: "UserState") -> Fingerprints:
        now, then = self.values, earlier.values
        return {path: now.get(path) for path in {**now, **then} if now.get(path) != then.get(path)}

    def _look(self, path: str, value: Any) -> Iterable[tuple[str, Any]]:
        """Note its fingerprint, if it has one, and return its members."""
        kind = type(value)
        if issubclass(kind, Tensor | np.ndarray | np.generic):
            self.values[path] = _array_fingerprint(value)
        elif issubclass(kind, _GENERATORS):
            self.values[path] = Effect(checksum(_generator_state(value)))
        elif issubclass(kind, io.IOBase):
            self.values[path] = Effect(value.tell() if value.writable() and value.fileno() > 2 else 0)
        elif issubclass(kind, dict | list | tuple | set | deque):
            return self._entries(path, value)
        elif kind is FunctionType:
            self.values[path] = f"{value.__qualname__}:{value.__code__.co_firstlineno}"
            cells = zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)
            return [
                (".defaults", value.__defaults__),
                *((f".{name}", it.cell_contents) for name, it in cells),
            ]
        elif kind is MethodType:
            return [(".self", value.__self__)]
        elif kind is partial:
            return [(".func", value.func), (".args", value.args), (".keywords", value.keywords)]
        elif not issubclass(kind, type) or value.__module__ in self._modules:
            return ((f".{name}", it) for name, it in self._attributes(path, value))
        return ()

    def _entries(self, path: str, container: Any) -> Iterable[tuple[str, Any]]:
        if not (size := len(container)):
            return ()
        self.values[path] = size
        self.sized.add(path)
        if type(container) is list:
            self.lists[path] = container
        is_dict = isinstance(container, dict)
        if size > _ENTRIES:
            values = container.values() if is_dict else container
            self.values[path] = size, hash(tuple(it for it in values if type(it) in _PLAIN and it == it))
        entries = islice(
            container.items() if is_dict else enumerate(container), max(0, size - _ENTRIES), None
        )
        # The text of any other key may hold its address.
        return [
            (f"[{self._names_by_id.get(key) or repr(key)}]" if type(key) in _PLAIN else f"[#{n}]", it)
            for n, (key, it) in enumerate(entries)
        ]

    def _attributes(self, path: str, owner: Any) -> Iterator[tuple[str, Any]]:
        kind = type(owner)
        is_frameworks = kind.__module__.partition(".")[0] in _FRAMEWORKS
        if issubclass(kind, _NOT_USERS) or (
            is_frameworks and not issubclass(kind, (nn.Module, LambdaCallback, LightningDataModule, *_DATA))
        ):
            return
        self.owners[path], self.values[path] = owner, kind.__qualname__
        attributes = dict(getattr(owner, "__dict__", {}))
        for base in kind.__mro__:
            slots = vars(base).items() if "__slots__" in vars(base) else ()
            attributes |= {
                name: getattr(owner, name, None) for name, it in slots if type(it) is MemberDescriptorType
            }
        skipped: Collection[str] = ()
        if isinstance(owner, nn.Module):
            attributes |= attributes.pop("_modules") | attributes.pop("_parameters")
            # Each rank normalises its own batch, as the manual says.
            buffers = attributes.pop("_buffers")
            attributes |= {} if hasattr(owner, "track_running_stats") else buffers
        if isinstance(owner, Metric):
            self.metrics[path] = owner
            skipped = {*METRICS_OWN, *owner.metric_state}
        elif isinstance(owner, LightningModule | LightningDataModule):
            # Lightning and the job shadow its methods for a while.
            methods = (name for name in attributes if callable(getattr(LightningModule, name, None)))
            skipped = {*_LIGHTNINGS_OWN, *methods}
        elif isinstance(owner, Callback) and kind.__mro__[-3].__module__.startswith("lightning."):
            skipped = [name for name in attributes if name.startswith("_")]
        yield from ((name, it) for name, it in attributes.items() if name not in skipped and name[:2] != "__")
        yield "class", kind


def _array_fingerprint(array: Any) -> Any:
    if isinstance(array, Tensor) and is_lazy(array):
        return None
    count = array.numel() if isinstance(array, Tensor) else array.size
    if count == 1:
        return number if (number := array.item()) == number else "nan"
    if count > _ARRAY_NUMBERS:
        array = array[:: -(-count // _ARRAY_NUMBERS)]
    # As text, so that it is not taken for a number that the user keeps.
    return f"{tuple(array.shape)} {checksum(array)}"


def _generator_state(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()
