"""A batch on the wire: its structure as JSON, then the bytes of each tensor. Nothing is unpickled."""

import dataclasses
import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_byoc.sagemaker.failure import JobError

_DTYPES = {str(dtype): dtype for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)}


class Codec:
    """It makes only classes that it has itself encoded, so no name from the wire is ever imported."""

    def __init__(self, pin_memory: bool = False) -> None:
        self._pin_memory = pin_memory
        self._classes: dict[str, Any] = {kind.__qualname__: kind for kind in (dict, list, tuple)}

    def encode(self, batch: Any) -> list[Any]:
        buffers: list[Any] = []
        return [json.dumps(self._describe(batch, buffers)).encode(), *buffers]

    def decode(self, frames: Sequence[Any]) -> Any:
        return self._build(json.loads(bytes(frames[0])), iter(frames[1:]))

    def _describe(self, value: Any, buffers: list[Any]) -> Any:
        if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufcSU":
            buffers.append(value.tobytes())
            return ["array", value.dtype.str, value.shape, isinstance(value, np.generic)]
        if isinstance(value, bool | int | float | str | None):
            return value
        if type(value) is Tensor and value.layout is torch.strided:
            # The order in memory is kept, because it decides which kernel a convolution gets.
            order = value.dim_order()
            laid_out = value.detach().cpu().permute(order).contiguous()
            # A single element counts as contiguous whatever its stride.
            buffers.append(_bytes_of(laid_out.as_strided([laid_out.numel()], [1])))
            return ["tensor", str(value.dtype), laid_out.shape, order]
        if isinstance(value, bytes):
            buffers.append(value)
            return ["bytes"]
        name = type(value).__qualname__
        self._classes[name] = type(value)
        if isinstance(value, PurePath):
            return ["sequence", name, [str(value)], True]
        if isinstance(value, list | tuple):
            parts = [self._describe(it, buffers) for it in value]
            return ["sequence", name, parts, hasattr(value, "_fields")]
        if isinstance(value, Mapping) or dataclasses.is_dataclass(value):
            fields = () if isinstance(value, Mapping) else dataclasses.fields(value)
            items = (
                value if isinstance(value, Mapping) else {it.name: getattr(value, it.name) for it in fields}
            )
            pairs = [[self._describe(key, buffers), self._describe(it, buffers)] for key, it in items.items()]
            return ["mapping", name, pairs, dataclasses.is_dataclass(value)]
        raise JobError(
            f"a batch holds a {name}, which data hosts cannot send. They send tensors, arrays, numbers and "
            "text, in dicts, lists, tuples and dataclasses."
        )

    def _build(self, description: Any, buffers: Iterator[Any]) -> Any:
        match description:
            case ["tensor", dtype, shape, order]:
                tensor = torch.empty(shape, dtype=_DTYPES[dtype], pin_memory=self._pin_memory)
                _bytes_of(tensor)[:] = np.frombuffer(next(buffers), np.uint8)
                return tensor.permute([order.index(axis) for axis in range(len(order))])
            case ["array", dtype, shape, is_scalar]:
                array = np.frombuffer(next(buffers), dtype).reshape(shape).copy()
                return array[()] if is_scalar else array
            case ["bytes"]:
                return bytes(next(buffers))
            case ["sequence" | "mapping", name, *_] if name not in self._classes:
                raise JobError(f"a data host sent a {name}, and the first batch of the epoch held none.")
            case ["sequence", name, items, spread]:
                parts = [self._build(item, buffers) for item in items]
                return self._classes[name](*parts) if spread else self._classes[name](parts)
            case ["mapping", name, pairs, spread]:
                named = {self._build(key, buffers): self._build(it, buffers) for key, it in pairs}
                mapping = self._classes[name](**named if spread else {})
                if not spread:
                    mapping.update(named)
                return mapping
        return description


def _bytes_of(tensor: Tensor) -> Any:
    """A view of a contiguous tensor. NumPy has no bfloat16, so torch does the viewing."""
    return tensor.reshape(-1).view(torch.uint8).numpy() if tensor.numel() else np.empty(0, np.uint8)
