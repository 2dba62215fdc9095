"""Compare what two models give."""

import dataclasses
import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

# Another number of threads may add up in another order.
_RELATIVE, _ABSOLUTE = 1e-4, 1e-6
_OF_HALF_PRECISION = 100


def plain_values(output: Any) -> list[Any]:
    """Its tensors, numbers and texts, in order. They share no memory with it."""
    return list(_leaves(output))


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, np.ndarray | np.generic):
        yield from _leaves(value.tolist())
    elif isinstance(value, Tensor):
        yield from () if value.is_nested else [value.detach().to_dense().cpu().clone()]
    elif isinstance(value, int | float | str | None):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for part in value.values() if isinstance(value, Mapping) else value:
            yield from _leaves(part)
    elif dataclasses.is_dataclass(value):
        yield from _leaves([getattr(value, it.name, None) for it in dataclasses.fields(value)])


def difference(ours: Any, theirs: Any) -> str | None:
    """How the first differs from the second."""
    ours, theirs = plain_values(ours), plain_values(theirs)
    if len(ours) != len(theirs):
        return f"{len(ours)} values in place of {len(theirs)}"
    largest = max((abs(it) for it in theirs if type(it) is float and math.isfinite(it)), default=0)
    for our, their in zip(ours, theirs, strict=True):
        if isinstance(our, Tensor) and isinstance(their, Tensor):
            if our.shape != their.shape:
                return f"the shape {[*our.shape]} in place of {[*their.shape]}"
            slack = _OF_HALF_PRECISION if their.dtype in (torch.float16, torch.bfloat16) else 1
            our, their = (
                it.to(torch.complex128 if it.is_complex() else torch.float64) for it in (our, their)
            )
            size = float(their.abs().nan_to_num(0, 0).max()) if their.numel() else 0
            is_close = torch.isclose(our, their, 0, slack * (_ABSOLUTE + _RELATIVE * size), equal_nan=True)
            if not is_close.all():
                return f"{our[~is_close][0].item():.6g} in place of {their[~is_close][0].item():.6g}"
        elif type(our) is float and type(their) is float:
            is_near = math.isclose(our, their, rel_tol=_RELATIVE, abs_tol=_ABSOLUTE * (1 + largest))
            if not (is_near or (math.isnan(our) and math.isnan(their))):
                return f"{our:.6g} in place of {their:.6g}"
        elif type(our) is not type(their) or our != their:
            return f"{our!r:.60} in place of {their!r:.60}"
    return None
