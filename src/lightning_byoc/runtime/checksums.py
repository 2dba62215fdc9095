"""Cheap checksums, to tell whether two ranks or two runs hold the same values."""

import zlib
from collections.abc import Iterable, Mapping
from functools import reduce
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn.parameter import is_lazy

_INTEGERS = {1: torch.uint8, 2: torch.int16}
_CHUNK = 2**20
_DEPTH = 6


def bit_sum(value: Any) -> int:
    """Add up the bits of all the values. The sum does not depend on their order or their batches."""
    if isinstance(value, Tensor):
        flat = _dense(value)
        bits = flat.view(_INTEGERS.get(flat.element_size(), torch.int32))
        return int(sum(chunk.sum() for chunk in bits.split(_CHUNK)))
    if isinstance(value, np.ndarray):
        if value.dtype.hasobject:
            return bit_sum(value.tolist())
        return int(np.frombuffer(value.tobytes(), "u1").sum())
    if isinstance(value, Mapping | list | tuple):
        return sum(map(bit_sum, value.values() if isinstance(value, Mapping) else value))
    return zlib.crc32(repr(value).encode()) if isinstance(value, str | bytes | int | float) else 0


def checksum(value: Any) -> int:
    """Unlike `bit_sum`, this notices a change of order, except within a large tensor."""
    if isinstance(value, Tensor):
        value = torch.zeros(1) if is_lazy(value) else value
        small = value.numel() <= _CHUNK
        value = _dense(value).cpu().view(torch.uint8).numpy() if small else bit_sum(value)
    if isinstance(value, np.ndarray):
        return zlib.crc32(value.tobytes())
    if isinstance(value, Mapping):
        value = list(value.items())
    if isinstance(value, list | tuple | set):
        parts = [checksum(item) for item in value]
        value = sorted(parts) if isinstance(value, set) else parts
    return zlib.crc32(repr(value).encode())


def content_checksum(value: Any, folders: Iterable[Path]) -> int:
    """The same for a sample or a batch on any host. Addresses, and the names of these folders, differ."""
    return checksum(_content(value, sorted(map(str, folders), reverse=True), _DEPTH))


def _content(value: Any, folders: list[str], depth: int) -> Any:
    if isinstance(value, Tensor | np.generic | bytes | int | float):
        return value
    if isinstance(value, np.ndarray | Image.Image):
        return np.asarray(value) if getattr(value, "dtype", None) != np.object_ else None
    if isinstance(value, str) or hasattr(value, "__fspath__"):
        return reduce(lambda text, folder: text.replace(folder, ""), folders, str(value))
    parts = value if isinstance(value, Mapping | list | tuple) else getattr(value, "__dict__", ())
    items = parts.values() if isinstance(parts, Mapping) else parts
    return [_content(item, folders, depth - 1) for item in items] if depth else None


def _dense(tensor: Tensor) -> Tensor:
    tensor = tensor.detach()
    # A tensor that is sharded over the ranks stands for this rank's part.
    tensor = tensor.to_local() if hasattr(tensor, "to_local") else tensor
    if tensor.is_meta or tensor.is_nested or not tensor.numel():
        return torch.zeros(1)
    tensor = tensor.dequantize() if tensor.is_quantized else tensor.to_dense()
    # A single element can keep any stride, and a view of its bits needs a stride of one.
    return tensor.contiguous().as_strided((tensor.numel(),), (1,))
