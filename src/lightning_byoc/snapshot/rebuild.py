"""The functions that a snapshot's pickle calls as it loads. Stored files name them, so the names stay."""

import csv
import os
import threading
from contextlib import suppress
from functools import lru_cache
from types import CellType, FunctionType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_byoc.snapshot.parts import Parts, write_part
from lightning_byoc.snapshot.places import Place, code_at


def instance(cls: Any) -> Any:
    return object.__new__(cls)


def cell() -> CellType:
    return CellType()


def fill(value: Any, parts: Parts) -> None:
    for key, part in parts.items():
        write_part(value, key, part)
    if isinstance(value, Optimizer):
        Optimizer.__setstate__(value, {})  # it prepares the class for step hooks


def function(module: ModuleType, place: Place, cells: dict[str, CellType]) -> FunctionType:
    code = code_at(place, module.__file__ or "")
    return FunctionType(code, vars(module), closure=tuple(cells[name] for name in code.co_freevars))


def cached(wrapped: Any, options: dict[str, Any]) -> Any:
    return lru_cache(**options)(wrapped)


def storage(content: Tensor, device: torch.device) -> torch.UntypedStorage:
    return content.to(device, copy=True).untyped_storage()


def storage_of(tensor: Tensor) -> torch.UntypedStorage:
    return tensor.untyped_storage()


def tensor(memory: torch.UntypedStorage, dtype: torch.dtype, layout: tuple[Any, ...], cls: Any) -> Tensor:
    plain = torch.empty(0, dtype=dtype, device=memory.device).set_(memory, *layout)
    return plain if cls is Tensor else cls(plain, requires_grad=False)


def array(content: Tensor, dtype: Any, shape: tuple[int, ...]) -> Any:
    return content.numpy().view(dtype).reshape(shape).copy()


def view(base: Any, offset: int, dtype: Any, shape: tuple[int, ...], strides: tuple[int, ...]) -> Any:
    return np.ndarray(shape, dtype, base, offset, strides)


def lock(is_reentrant: bool) -> Any:
    return threading.RLock() if is_reentrant else threading.Lock()


def file(name: str, mode: str, position: int | None, encoding: str | None) -> Any:
    """Without a position, it is written at its end. Nothing that it holds is cut off."""
    kind = "b" * ("b" in mode)
    with suppress(OSError):
        if position is None:
            return open(name, "a" + "+" * ("+" in mode) + kind, encoding=encoding)  # noqa: PTH123
        opened = open(name, ("r" if mode in ("r", "rb", "rt") else "r+") + kind, encoding=encoding)  # noqa: PTH123, SIM115
        opened.seek(position, os.SEEK_SET)
        return opened
    return None


def csv_writer(target: Any, options: dict[str, Any]) -> Any:
    return target and csv.writer(target, **options)


def database(name: str, isolation_level: Any, row_factory: Any) -> Any:
    import sqlite3  # Python may have been built without it

    connection = sqlite3.connect(name, isolation_level=isolation_level, check_same_thread=False)
    connection.row_factory = row_factory
    return connection
