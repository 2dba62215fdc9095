"""The memory behind a tensor or an array. A file that is mapped into memory is never read."""

import zlib
from bisect import bisect
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from lightning_byoc.compat.attributes import edit_count

_CHUNK = 2**22


@cache
def mapped_ranges() -> list[int]:
    """The first and last addresses of each mapped file, in turn. Only Linux tells."""
    maps = Path("/proc/self/maps")
    lines = [line.split(None, 5) for line in maps.read_bytes().splitlines()] if maps.exists() else []
    # Memory that processes share is mapped too, and has no file that would outlast them.
    files = [it for it in lines if it[-1].startswith(b"/") and not it[-1].endswith(b"(deleted)")]
    return [int(end, 16) for it in files if not it[-1].startswith(b"/dev/") for end in it[0].split(b"-")]


def is_mapped(array: Any) -> bool:
    if isinstance(array, Tensor):
        address = array.data_ptr() if is_dense(array) and array.is_cpu else 0
    else:
        address = array.ctypes.data
    return getattr(array, "filename", None) is not None or bisect(mapped_ranges(), address) % 2 == 1


def is_dense(tensor: Tensor) -> bool:
    is_special = is_lazy(tensor) or tensor.is_meta or tensor.is_nested or tensor.is_quantized
    return not is_special and tensor.layout is torch.strided and not hasattr(tensor, "__tensor_flatten__")


def local_part(tensor: Tensor) -> Tensor:
    """A tensor that is sharded over the ranks stands for this rank's part."""
    part: Tensor = tensor.detach().to_local() if hasattr(tensor, "to_local") else tensor  # type: ignore[attr-defined]
    return part


def size_of(array: Any) -> int:
    if isinstance(array, Tensor):
        return part.nbytes if is_dense(part := local_part(array)) else 0
    return int(array.nbytes)


def copy_of(content: Any) -> Any:
    """Anything but a tensor or an array is returned as it is."""
    if isinstance(content, Tensor):
        return content.to("cpu", copy=True)
    return content.copy() if isinstance(content, np.ndarray) else content


def place_of(tensor: Tensor) -> tuple[Any, ...]:
    """It changes when the tensor is given other memory."""
    if not is_dense(tensor):
        return ()
    return tensor.data_ptr(), tensor.dtype, tuple(tensor.shape), tensor.stride()


def array_checksum(array: Any) -> int:
    """Unlike a sum, it notices a change of order."""
    if isinstance(array, np.ndarray):
        if is_mapped(array):
            return 0
        flags: Any = ["external_loop", "buffered", "zerosize_ok"]
        chunks: Any = [array] if array.flags.c_contiguous else np.nditer(array, flags, buffersize=2**16)
        chunks = (np.ascontiguousarray(it).reshape(-1).view(np.uint8) for it in chunks if it.nbytes)
    elif is_lazy(array) or (array := local_part(array)).is_meta:
        return 0
    elif is_mapped(array):
        return edit_count(array)
    elif not is_dense(array):
        return _checksum_of_parts(array)
    else:
        flat = array.detach().resolve_conj().resolve_neg().contiguous().as_strided((array.numel(),), (1,))
        chunks = (it.cpu().view(torch.uint8).numpy() for it in flat.split(_CHUNK) if len(it))
    crc = 0
    for chunk in chunks:
        crc = zlib.crc32(chunk, crc)
    return crc


def _checksum_of_parts(tensor: Any) -> int:
    if tensor.is_quantized:
        parts = [tensor.int_repr()]
    elif tensor.is_nested:
        parts = tensor.unbind()
    elif tensor.layout is not torch.strided:
        entries = tensor.detach().to_sparse_coo().coalesce()
        parts = [entries.indices(), entries.values()]
    else:
        parts = [getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]]
    return hash(tuple(map(array_checksum, parts)))
