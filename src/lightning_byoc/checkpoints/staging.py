"""Copies of tensors in main memory. Most of a large copy's time goes to page faults, so these avoid them."""

from copy import deepcopy
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from lightning_byoc.snapshot.arrays import place_of

_HUGE_PAGE = 2**21


def copy_to_cpu(tensor: Tensor) -> Tensor:
    return StagingBuffer().copy(tensor)


class StagingBuffer:
    """Memory that is touched once, ahead of time, and then holds one checkpoint after another."""

    def __init__(self) -> None:
        self._memory = np.empty(0, np.uint8)
        self._used = 0
        # Each tensor with its copy, so that the file holds it once however many parts of the state have it.
        self._copies: dict[tuple[Any, ...], tuple[Tensor, Tensor]] = {}

    def reserve(self, size: int) -> None:
        self._memory = np.ones(size, np.uint8)

    def reuse(self) -> None:
        """Every earlier copy must be done with."""
        self._used = 0

    def end_copies(self) -> None:
        self._copies = {}

    def copy(self, tensor: Tensor) -> Tensor:
        if not (place := place_of(tensor)) or not tensor.numel():
            return self._new_copy(tensor)
        if (key := (tensor.device, *place)) not in self._copies:
            self._copies[key] = tensor, self._new_copy(tensor)
        return self._copies[key][1]

    def _new_copy(self, tensor: Tensor) -> Tensor:
        is_dense = tensor.layout is torch.strided and not tensor.is_quantized and tensor.is_contiguous()
        if not is_dense or isinstance(tensor, DTensor) or tensor.nbytes < _HUGE_PAGE:
            return tensor.detach().to("cpu", copy=True)
        memory = self._memory[self._used :][: tensor.nbytes]
        # Rounded up, so that the next tensor is aligned whatever its type.
        self._used += -(-tensor.nbytes // 64) * 64
        if len(memory) < tensor.nbytes:
            # NumPy asks for huge pages, and torch does not.
            memory = np.empty(tensor.nbytes, np.uint8)
        return torch.from_numpy(memory).view(tensor.dtype).view(tensor.shape).copy_(tensor.detach())


def weights_on_cpu(weights: dict[str, Any]) -> dict[str, Any]:
    """A meta tensor, which stands for one on another rank, stays as it is."""
    return {
        name: copy_to_cpu(value) if isinstance(value, Tensor) and not value.is_meta else deepcopy(value)
        for name, value in weights.items()
    }
