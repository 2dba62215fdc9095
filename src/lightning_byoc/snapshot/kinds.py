"""How each class of object is watched. Whatever has no rule here is asked through the pickle protocol."""

import io
import pickle
import threading
import weakref
from collections import deque
from collections.abc import Iterator
from enum import Enum, auto
from functools import partial
from pathlib import PurePath
from queue import Queue
from types import (
    BuiltinMethodType,
    CellType,
    FunctionType,
    GeneratorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any

import numpy as np
import torch
from lightning import Callback, LightningDataModule, Trainer
from lightning.pytorch.core.optimizer import LightningOptimizer
from lightning.pytorch.loggers import Logger
from lightning.pytorch.utilities.types import LRSchedulerConfig
from PIL.Image import Image
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, Dataset, Sampler

from lightning_byoc.runtime.user_modules import is_users_module
from lightning_byoc.snapshot.inner_state import accessors_of


class Kind(Enum):
    # It never changes, and an equal one is as good.
    PLAIN = auto()
    # Its attributes and items are watched one by one.
    OPEN = auto()
    # Like a tuple, it cannot change, but what it holds can.
    FROZEN = auto()
    # It shows its state only as a whole, as a random generator does.
    CLOSED = auto()
    # It belongs to one process, as a lock, a connection or the job's own machinery does.
    HANDLE = auto()


CONTAINERS = (dict, list, set, deque)
LOCKS = (type(threading.Lock()), type(threading.RLock()))
# The attributes under which each frozen class shows what it holds.
HOLDERS: dict[type, tuple[str, ...]] = {
    MethodType: ("__self__", "__func__"),
    BuiltinMethodType: ("__self__",),
    type([].__len__): ("__self__",),
    partial: ("func", "args", "keywords"),
    property: ("fget", "fset"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
}
_PLAIN = (
    *(type(None), int, float, complex, str, bytes, range, Enum, PurePath, Image, weakref.ref),
    *(np.generic, np.dtype, np.ufunc, torch.dtype, torch.device, torch.Size),
)
# These are opened whichever library defines them, and however they pickle.
_OPEN = (
    *(*CONTAINERS, Tensor, np.ndarray, CellType, SimpleNamespace, Queue, nn.Module, Optimizer, Dataset),
    *(Sampler, DataLoader, Trainer, Callback, LightningDataModule, Logger, LRSchedulerConfig),
)
_JOB = ("lightning_byoc.", "torch.distributed.", "torch._dynamo.")
_MACHINERY = (
    *_JOB,
    "lightning.",
    "logging.",
    "threading.",
    "multiprocessing.",
    "concurrent.",
    "tqdm.",
    "rich.",
)
_ENDINGS = ("close", "shutdown", "__exit__")
# A GPU's events and streams have the last of these.
_SIGNS_OF_A_HANDLE = (*_ENDINGS, "write", "writerow", "synchronize")
# A library's object that pickles this much without trouble is data.
_PROBED_BYTES = 2**20

_kinds: dict[type, Kind] = {}


def kind_of(value: Any) -> Kind:
    cls = type(value)
    if kind := _kinds.get(cls):
        return kind
    if issubclass(cls, type):
        return Kind.OPEN if is_users_module(value.__module__) and not issubclass(value, Enum) else Kind.PLAIN
    if cls is FunctionType:
        return Kind.HANDLE if _is_in(value.__globals__.get("__name__"), _JOB) else Kind.OPEN
    if issubclass(cls, ModuleType):
        return Kind.PLAIN
    kind = _kinds[cls] = _first_kind(value)
    return kind


def _first_kind(value: Any) -> Kind:
    cls = type(value)
    if issubclass(cls, _PLAIN):
        return Kind.PLAIN
    if issubclass(cls, (tuple, frozenset, *HOLDERS)):
        return Kind.FROZEN
    if accessors_of(cls):
        return Kind.CLOSED
    if issubclass(cls, (threading.Thread, LightningOptimizer, *LOCKS)) or _is_in(cls.__module__, _JOB[:1]):
        return Kind.HANDLE
    if issubclass(cls, _OPEN) or (is_users_module(cls.__module__) and keeps_all_in_attributes(cls)):
        return Kind.OPEN
    if _is_in(cls.__module__, _MACHINERY):
        return Kind.HANDLE
    if issubclass(cls, Iterator):
        is_file = hasattr(cls, "close") and not issubclass(cls, GeneratorType | io.StringIO | io.BytesIO)
        return Kind.HANDLE if is_file else Kind.CLOSED
    if _holds_a_handle(value):
        return Kind.HANDLE
    return Kind.OPEN if keeps_all_in_attributes(cls) and not has_own_pickling(cls) else Kind.CLOSED


def _is_in(module: Any, packages: tuple[str, ...]) -> bool:
    return f"{module}.".startswith(packages) and not is_users_module(module)


def keeps_all_in_attributes(cls: type) -> bool:
    """As opposed to a class that is written in C, or that derives from one."""
    bases = cls.__mro__[:-1]
    has_attributes = cls.__dictoffset__ or any("__slots__" in vars(it) for it in bases)
    return bool(has_attributes) and all(
        isinstance(vars(it).get("__new__"), staticmethod | None) for it in bases
    )


def has_own_pickling(cls: type) -> bool:
    methods = {"__reduce__", "__reduce_ex__", "__getstate__"}
    return any(methods & vars(it).keys() for it in cls.__mro__[:-1])


def _holds_a_handle(value: Any) -> bool:
    """A library's client is left whole. Its counters would be of no use without its connection."""
    probe = _Probe(value)
    try:
        probe.dump(value)
    except BufferError:
        return False
    except Exception:
        return probe.has_met_an_ending
    return False


class _Probe(pickle.Pickler):
    """Pickles a library's object, without what it has been given by the user."""

    def __init__(self, value: Any) -> None:
        self._sink = io.BytesIO()
        super().__init__(SimpleNamespace(write=self._write), protocol=5, buffer_callback=lambda _: None)
        self._value = value
        self._skips_locks = not any(hasattr(type(value), it) for it in _ENDINGS)
        self.has_met_an_ending = False

    def _write(self, chunk: Any) -> None:
        if self._sink.write(chunk) and self._sink.tell() > _PROBED_BYTES:
            raise BufferError

    def reducer_override(self, part: Any) -> Any:
        cls = type(part)
        is_given = issubclass(cls, (*_OPEN, FunctionType, Iterator)) or is_users_module(cls.__module__)
        is_given &= not issubclass(cls, io.IOBase)
        if part is not self._value and (is_given or (self._skips_locks and cls in LOCKS)):
            return int, ()
        self.has_met_an_ending |= any(hasattr(cls, it) for it in _SIGNS_OF_A_HANDLE)
        return NotImplemented
