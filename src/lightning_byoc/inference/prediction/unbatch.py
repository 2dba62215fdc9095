"""Split what a model returns for a batch into one plain value for each record."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from lightning.pytorch.utilities.data import extract_batch_size
from pydantic_core import to_json
from torch import Tensor

from lightning_byoc.sagemaker.failure import JobError


class _OneNumber(JobError):
    pass


def batch_size(batch: Any) -> int:
    """Lightning's count knows only tensors."""
    first = next(iter(batch.values())) if isinstance(batch, dict) else batch
    is_texts = isinstance(first, list | tuple) and all(isinstance(item, str) for item in first)
    return len(first) if is_texts else extract_batch_size(batch)


def answers(output: Any, count: int, batch: Any, step: Callable[[Any], Any]) -> list[Any]:
    """`output` is `step(batch)`. One number for a batch may mix its records, so each then runs alone."""
    try:
        return unbatch(output, count)
    except _OneNumber as refusal:
        try:
            singles = [_record(batch, row, count) for row in range(count)]
        except TypeError:
            raise refusal from None
    return [unbatch(step(single), 1)[0] for single in singles]


def _record(batch: Any, row: int, count: int) -> Any:
    """A batch of one."""
    is_texts = isinstance(batch, list | tuple) and all(isinstance(item, str) for item in batch)
    if (is_texts or isinstance(batch, Tensor | np.ndarray)) and len(batch) == count:
        return batch[row : row + 1]
    if type(batch) in (list, tuple):
        return type(batch)(_record(part, row, count) for part in batch)
    if type(batch) is dict:
        return {name: _record(part, row, count) for name, part in batch.items()}
    raise TypeError("it does not have one row for each record")


def unbatch(output: Any, count: int) -> list[Any]:
    """A tensor, an array or a list has one row for each record. A dict or a tuple holds columns of those.

    A tuple of only numbers or text counts as a list, because that is how a DataLoader collates text.
    """
    if output is None:
        raise JobError("the model returned None, where each record needs a value.")
    return _rows(output, count)


def _rows(output: Any, count: int) -> list[Any]:
    if isinstance(output, Tensor | np.ndarray | np.generic):
        if not output.ndim and count > 1:
            raise _OneNumber(
                f"the model returned one number for a batch of {count} records, so each answer would depend "
                "on the others. Return one value for each record."
            )
        output = output.tolist()
        # `squeeze()` takes the batch dimension from a batch of one.
        if count == 1 and isinstance(output, list) and len(output) != 1:
            return [output]
    if not isinstance(output, Mapping | tuple | list) or not output:
        return [output] * count
    if isinstance(output, Mapping):
        rows = zip(*(_rows(column, count) for column in output.values()), strict=True)
        return [dict(zip(output, row, strict=True)) for row in rows]
    if isinstance(output, tuple) and not all(isinstance(item, str | int | float) for item in output):
        return [list(row) for row in zip(*(_rows(column, count) for column in output), strict=True)]
    if len(output) != count:
        raise JobError(
            f"the model returned {len(output)} values for a batch of {count} records. A tensor or a list "
            "needs one entry for each record. Return several of them as a tuple or a dict."
        )
    return list(output)


def as_json(value: Any) -> bytes:
    """JSON has no NaN or infinity, so they become null."""
    return to_json(value, inf_nan_mode="null", fallback=lambda array: array.tolist())
