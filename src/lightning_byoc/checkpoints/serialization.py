"""Checkpoints hold only what `torch.load(weights_only=True)` accepts, so opening one runs no code."""

import copy
import io
from collections import Counter, OrderedDict, deque
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch

from lightning_byoc.contract.failure import JobError

_KIND = "__byoc_kind__"
_SCALARS = (type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device, torch.Size)
_MAPPINGS, _SEQUENCES = (dict, OrderedDict, Counter), (list, tuple, set)


def to_plain(
    value: Any, where: str = "checkpoint", snapshot: Callable[[torch.Tensor], torch.Tensor] | None = None
) -> Any:
    """With `snapshot`, which copies a tensor, the result shares no memory with the original."""
    if isinstance(value, torch.Tensor):
        return snapshot(value) if snapshot else value
    if type(value) in _SCALARS:
        return value
    if type(value) in _MAPPINGS:
        return _refilled(
            value, {to_plain(k, where): to_plain(v, f"{where}[{k!r}]", snapshot) for k, v in value.items()}
        )
    if type(value) in _SEQUENCES:
        return type(value)(to_plain(item, where, snapshot) for item in value)
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        np.save(buffer := io.BytesIO(), value)
        return {_KIND: "array", "npy": torch.frombuffer(bytearray(buffer.getvalue()), dtype=torch.uint8)}
    if isinstance(value, np.generic):
        return to_plain(value.item(), where)
    if isinstance(value, Path):
        return {_KIND: "path", "text": str(value)}
    if isinstance(value, deque):
        return {_KIND: "deque", "items": to_plain(list(value), where, snapshot), "maxlen": value.maxlen}
    raise JobError(
        f"{where} holds a {type(value).__name__}, which could not be loaded safely. "
        "Save tensors, arrays, numbers, text, and lists or dicts of them."
    )


def tensor_bytes(value: Any) -> int:
    if type(value) in _MAPPINGS or type(value) in _SEQUENCES:
        return sum(map(tensor_bytes, value.values() if type(value) in _MAPPINGS else value))
    return value.numel() * value.element_size() if isinstance(value, torch.Tensor) else 0


def from_plain(value: Any) -> Any:
    if type(value) in _SEQUENCES:
        return type(value)(map(from_plain, value))
    if type(value) not in _MAPPINGS:
        return value
    match value.get(_KIND):
        case "array":
            return np.load(io.BytesIO(value["npy"].numpy()), allow_pickle=False)
        case "path":
            return Path(value["text"])
        case "deque":
            return deque(from_plain(value["items"]), value["maxlen"])
    return _refilled(value, {key: from_plain(item) for key, item in value.items()})


def _refilled(mapping: Any, items: dict[Any, Any]) -> Any:
    # A copy keeps the layers' versions, which a state dict carries as an attribute.
    mapping = copy.copy(mapping)
    mapping.clear()
    mapping.update(items)
    return mapping
