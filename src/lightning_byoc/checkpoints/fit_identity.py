"""What a fit is: the settings of its model, its data, its callbacks and its Trainer, as it begins."""

import inspect
import re
import time
import zlib
from argparse import Namespace
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import is_dataclass
from enum import Enum
from types import CellType, FunctionType, SimpleNamespace
from typing import Any

import numpy as np
from lightning import Callback, LightningDataModule, Trainer
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, Sampler

from lightning_byoc.compat.attributes import TRAINER_SETTINGS
from lightning_byoc.compat.loop_state import given_loaders
from lightning_byoc.compat.trainer import callbacks_of
from lightning_byoc.runtime.clock_readings import ClockReadings
from lightning_byoc.runtime.user_modules import is_users_module
from lightning_byoc.sagemaker.known_secrets import without_secrets
from lightning_byoc.snapshot.baseline import Baseline, readable
from lightning_byoc.snapshot.kinds import CONTAINERS, HOLDERS
from lightning_byoc.snapshot.parts import ORDER, Items, attributes_of, is_same

_HOLD_SETTINGS = (
    *(*CONTAINERS, *HOLDERS, tuple, type, FunctionType, CellType, Namespace, SimpleNamespace),
    *(nn.Module, Dataset, DataLoader, Sampler, Callback, LightningDataModule),
)
# These differ between two starts of the same fit: the names of times and runs, paths, and random names.
_PASSING_NAME = re.compile(
    r"(.*_)?(time|timestamp|seconds|secs|elapsed|duration|date|uuid|port|pid|workers|device|host(name)?)"
    r"|(run|job|exp|experiment)_?(name|id)|t0"
)
_PASSING_TEXT = re.compile(r".*/.*|(?![A-Za-z_-]+\d+$)(?=.*\d).{6,}", re.DOTALL)
_TIMES = ClockReadings()
# Values that lie deeper share one checksum, and a longer list is data.
_DEPTH, _ITEMS = 4, 16


def describe_fit(
    trainer: Trainer, arguments: Mapping[str, Any], was_fitted: bool, seed: int | None
) -> dict[str, int]:
    """A checksum for each setting, by its name. A setting that holds `seed` is left out."""
    model = trainer.lightning_module
    settings = {
        name: it
        for name, it in attributes_of(trainer).items()
        if name in TRAINER_SETTINGS and "strategy" not in name
    }
    roots: dict[str, Any] = {
        "trainer": settings | {"max_epochs": trainer.max_epochs},
        "hparams": model.hparams,
    }
    if not was_fitted:  # its other attributes then hold what that fit has left
        roots |= {"model": model, "arguments": arguments, "globals": _globals_of(type(model))}
        roots |= given_loaders(trainer) | {
            "callbacks": [it for it in callbacks_of(trainer) if _holds_settings(it)]
        }
    baseline = Baseline(lambda it: () if _holds_settings(it) else None)
    found: dict[str, list[str]] = defaultdict(list)
    # A long container is data, which may hold paths, or be drawn anew by each start.
    nodes = [it for it in baseline.add(roots, "fit", reads=False) if not it.is_summed]
    for node in (it for it in nodes if not isinstance(it.value, set | frozenset)):
        is_near = len(node.address) < _DEPTH and "_modules" not in node.address
        for key, part in node.parts.items():
            word = str(key[0] if type(key) is tuple else key).lower()
            if not (
                key == ORDER or _PASSING_NAME.fullmatch(word) or ("seed" in word and is_same(part, seed))
            ):
                found[readable(node.address, key) if is_near else readable(node.address[: _DEPTH - 1])] += (
                    _texts(part)
                )
    return {name: zlib.crc32(repr(texts).encode()) for name, texts in found.items() if texts}


def _texts(value: Any) -> Iterator[str]:
    cls = type(value)
    if cls is Items:
        yield from (text for it in value if len(value) <= _ITEMS for text in _texts(it))
    elif issubclass(cls, bool | Enum):
        yield str(value)
    elif issubclass(cls, int | float | np.number):
        is_whole_second = 1e9 < value <= time.time()
        yield from [] if is_whole_second or value in _TIMES else [str(value)]
    elif issubclass(cls, str) and not _PASSING_TEXT.fullmatch(value):
        yield without_secrets(value)
    elif cls is Tensor and value.numel() == 1 and not (value.is_meta or value.requires_grad):
        yield str(value.item())
    elif issubclass(cls, type) or inspect.isroutine(value):
        yield f"{getattr(value, '__qualname__', '')}"


def _holds_settings(value: Any) -> bool:
    cls = type(value)
    is_ours = cls.__module__.startswith("lightning_byoc.")
    return not is_ours and (
        issubclass(cls, _HOLD_SETTINGS) or is_dataclass(cls) or is_users_module(cls.__module__)
    )


def _globals_of(cls: type) -> dict[str, Any]:
    """The numbers, texts and settings that its methods take from their modules."""
    found: dict[str, Any] = {}
    for base in (it for it in cls.__mro__ if is_users_module(it.__module__)):
        for method in filter(inspect.isfunction, vars(base).values()):
            with suppress(ValueError):  # an empty cell
                found |= inspect.getclosurevars(method).globals
    return {name: it for name, it in found.items() if not (callable(it) or isinstance(it, list))}


def differences(then: Mapping[str, int], now: Mapping[str, int]) -> list[str]:
    return [name for name in {**now, **then} if then.get(name) != now.get(name)]
