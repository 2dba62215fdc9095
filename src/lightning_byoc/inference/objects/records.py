"""Tell training records from a model's other values, by the data that its Trainer has really read."""

import itertools
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from lightning import LightningDataModule, Trainer
from lightning.pytorch.loggers import Logger
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, Sampler

# A shorter table may have a dataset's length by chance, and is taken for a setting.
FEW_ROWS = 16
_LONG_TEXT, _MANY_NUMBERS = 4096, 4096
_SEARCH_DEPTH, _SEARCHED_ITEMS = 8, 64
_TRAINING_ONLY = (Dataset, DataLoader, Sampler, LightningDataModule, Trainer, Logger, torch.optim.Optimizer)


class Records:
    def __init__(
        self, loaders: list[Any], data: LightningDataModule | None, batches: Iterable[Any], is_tried: bool
    ) -> None:
        """The training loader comes first. `batches` are some of those that the loaders have given.

        Unless the model `is_tried` without them, a tensor takes more than its size to count as records.
        """
        self._is_tried, self.has_doubts = is_tried, False
        datasets = [getattr(it, "dataset", it) for it in loaders]
        sizes = [_length(it) for it in datasets]
        self.training_size = next(iter(sizes), 0)
        held = _held_by([*datasets, data])
        self._sizes = {*sizes, *itertools.accumulate(sizes)}
        self._sizes |= {_length(it) for it in held if isinstance(it, Dataset)}
        shortest = max(min(filter(None, self._sizes), default=0), FEW_ROWS)
        # A series or a text is longer than the list of windows that a dataset cuts from it.
        self._memory = {
            _memory_of(it)
            for it in _held_by(datasets)
            if rows_of(it) in self._sizes - {0} or (not _is_list(it) and rows_of(it) >= shortest)
        }
        self._added: dict[int, Any] = {}
        self._samples = {mark for batch in batches for part in _ends_of(batch) for mark in _marks_of(part)}

    def add(self, value: Any) -> None:
        self._added[id(value)] = value

    def holds(self, value: Any) -> bool:
        if id(value) in self._added:
            return True
        if isinstance(value, _TRAINING_ONLY):
            return not isinstance(value, nn.Module)
        if not (rows := rows_of(value)):
            return False
        if _memory_of(value) in self._memory:
            return True
        if isinstance(value, str | tuple):
            return False
        # The parts of a table that was split add up to more than the training set.
        is_whole = _is_table(value) and self.training_size <= rows <= 2 * self.training_size
        if rows >= FEW_ROWS and (rows in self._sizes or is_whole):
            if self._is_tried or not isinstance(value, Tensor):
                return True
            self.has_doubts = True
        return self._holds_a_batch(value)

    def is_collected(self, value: Any) -> bool:
        """Whether it is a list that the next steps would go on filling."""
        return type(value) in (list, deque) and (id(value) in self._added or self._holds_a_batch(value))

    def _holds_a_batch(self, value: Any) -> bool:
        return any(mark in self._samples for part in _ends_of(value) for mark in _marks_of(part))


def is_bulk(value: Any) -> bool:
    """Too much to be a setting."""
    if isinstance(value, str):
        return len(value) > _LONG_TEXT
    is_large = isinstance(value, Tensor | np.ndarray) and np.prod(value.shape) > _MANY_NUMBERS
    return bool(is_large or is_frame(value) or (rows_of(value) >= FEW_ROWS // 2 and _is_table(value)))


def is_frame(value: Any) -> bool:
    """Of pandas or any other library."""
    return (
        _has_shape(value) and not isinstance(value, Tensor | np.ndarray | np.generic) and rows_of(value) > 0
    )


def _length(dataset: Any) -> int:
    with suppress(Exception):
        return len(dataset)
    return 0


def _has_shape(value: Any) -> bool:
    return hasattr(type(value), "shape") and not isinstance(value, nn.Parameter | nn.Module)


def _is_list(value: Any) -> bool:
    return type(value) in (list, tuple, deque)


def rows_of(value: Any) -> int:
    """Arrays, data frames, lists and long texts have rows."""
    if _is_list(value):
        return 0 if value and isinstance(value[0], nn.Module | nn.Parameter) else len(value)
    if type(value) is str:
        return len(value) if len(value) > _LONG_TEXT // 16 else 0
    with suppress(Exception):
        return int(value.shape[0]) if _has_shape(value) else 0
    return 0


def _is_table(value: Any) -> bool:
    """Whether a row has several values."""
    if _is_list(value):
        return isinstance(value[0], list | tuple | dict | Tensor | np.ndarray)
    return len(value.shape) > 1


def _memory_of(value: Any) -> int:
    """The same for a view of an array."""
    if isinstance(value, Tensor) and value.layout is torch.strided and not value.is_meta:
        with suppress(RuntimeError):
            return value.untyped_storage().data_ptr()
    while isinstance(value, np.ndarray) and isinstance(value.base, np.ndarray | Tensor):
        value = value.base
    if isinstance(value, np.ndarray):
        return int(value.ctypes.data)
    return id(value)


def _held_by(owners: list[Any]) -> list[Any]:
    found: dict[int, Any] = {}
    for _ in range(_SEARCH_DEPTH):
        new = {id(it): it for it in owners if id(it) not in found and not isinstance(it, nn.Module | Trainer)}
        found |= new
        owners = [part for it in new.values() for part in _parts_of(it)]
    return list(found.values())


def _parts_of(value: Any) -> Iterable[Any]:
    if isinstance(value, dict | list | tuple):
        return () if len(value) > _SEARCHED_ITEMS else value.values() if isinstance(value, dict) else value
    is_plain = type(value).__dictoffset__ and not callable(value) and type(value).__name__ != "module"
    return vars(value).values() if is_plain else ()


def _ends_of(value: Any, depth: int = 4) -> Iterator[Any]:
    """The arrays and texts in it. Of a long list, only the first and the last items are looked at."""
    if isinstance(value, Tensor | np.ndarray | str):
        yield value
    elif depth and isinstance(value, Mapping | list | tuple | deque):
        items = list(value.values() if isinstance(value, Mapping) else value)
        for item in items if len(items) <= 8 else (items[0], items[-1]):
            yield from _ends_of(item, depth - 1)


def _marks_of(value: Any) -> Iterator[int]:
    """For the first and the last row, unless a constant such as a mask could be equal to one."""
    if isinstance(value, str):
        yield from [hash(value)] if len(value) > 32 else []
        return
    with suppress(Exception):  # it is empty, or holds no plain numbers
        array = torch.as_tensor(value).detach()
        rows = [array[0], array[-1]] if array.ndim > 1 else []
        for row in [*rows, array] if array.numel() <= 2**20 else rows:
            numbers = row.flatten()[:: row.numel() // 256 + 1].float()
            if len(numbers.unique()) > 2 and numbers.diff().std() > 0:
                yield hash(tuple(numbers.tolist()))
