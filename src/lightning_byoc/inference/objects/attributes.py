"""Which attributes of a model hold what its training read or collected, and what a data module has fitted."""

import inspect
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from lightning import LightningModule
from torch import Tensor, nn

from lightning_byoc.inference.objects.definitions import code_within
from lightning_byoc.inference.objects.records import FEW_ROWS, Records, is_frame, rows_of

_FOR_SCORING = ("forward", "predict_", "test_step", "on_predict", "on_test")


def lists_of(model: nn.Module) -> dict[str, tuple[int, ...]]:
    """Enough to tell later which of them training has filled."""
    return {name: _stamp(it) for name, _, it in _values(model) if type(it) in (list, deque)}


def only_for_training(
    model: nn.Module, at_start: Mapping[str, tuple[int, ...]], samples: int
) -> Iterator[Any]:
    """Data frames, arrays as long as the data, and lists that steps have filled with more than numbers."""
    used = _names_used_later(type(model))
    for name, attribute, value in _values(model):
        if attribute in used:
            continue
        if type(value) in (list, deque):
            is_filled = value and at_start.get(name) != _stamp(value)
            yield from [value] if is_filled and not _is_number(value[0]) and rows_of(value) else []
        elif is_frame(value) or (
            isinstance(value, Tensor | np.ndarray) and rows_of(value) >= max(samples, FEW_ROWS)
        ):
            yield value


def fitted_state(data: Any, records: Records) -> dict[str, Any]:
    """Scalers, tokenizers, vocabularies and statistics, which a data module for new data would lack."""

    def is_fitted(value: Any) -> bool:
        if type(value) is dict:
            return bool(value) and all(
                _is_number(it) or hasattr(type(it), "transform") for it in value.values()
            )
        if isinstance(value, Tensor | np.ndarray) or (is_frame(value) and len(value.shape) == 1):
            return (
                len([size for size in value.shape if size > 1]) <= 1
                and rows_of(value) < records.training_size
            )
        is_tool = any(hasattr(type(value), it) for it in ("transform", "encode")) and not is_frame(value)
        return not isinstance(value, str | bool) and (_is_number(value) or is_tool)

    own = {name: it for name, it in vars(data).items() if name[0] != "_" and not records.holds(it)}
    return {name: it for name, it in own.items() if is_fitted(it) and not _has_one_for_each(it, records)}


def _has_one_for_each(value: Any, records: Records) -> bool:
    return type(value) is dict and records.holds(list(value))


def _stamp(items: Any) -> tuple[int, ...]:
    return len(items), id(items[-1]) if items else 0


def _values(model: nn.Module) -> Iterator[tuple[str, str, Any]]:
    """Each one's own name, its attribute's name, and its value. A dict may hold one for each split."""
    for attribute, value in vars(model).items():
        if attribute not in ("_parameters", "_buffers", "_modules"):
            yield attribute, attribute, value
            if isinstance(value, dict) and len(value) < FEW_ROWS:
                yield from ((f"{attribute}.{key}", attribute, it) for key, it in value.items())


def _names_used_later(cls: type) -> set[str]:
    """By the methods that Lightning's training does not call. The check cannot run those, so they stay."""
    own = [it for base in cls.__mro__ if base not in LightningModule.__mro__ for it in vars(base).items()]
    later = {name for name, _ in own if name.startswith(_FOR_SCORING) or not hasattr(LightningModule, name)}
    # A test step often only calls the validation step.
    later |= _names_in(it for name, it in own if name in later) & {"validation_step"}
    return _names_in(it for name, it in own if name in later)


def _names_in(members: Iterable[Any]) -> set[str]:
    functions = [
        inspect.unwrap(getattr(it, "fget", it)) for it in members if callable(it) or type(it) is property
    ]
    codes = [code for it in functions if inspect.isfunction(it) for code in code_within(it.__code__)]
    return {name for code in codes for name in code.co_names}


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float | np.number) or (isinstance(value, Tensor) and not value.ndim)
