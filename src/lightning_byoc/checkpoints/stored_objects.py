"""An object that a hook puts into a checkpoint is stored as bytes, which open without running code."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from lightning_byoc.runtime.protocols import StateDict
from lightning_byoc.snapshot.reader import Reader, Surroundings
from lightning_byoc.snapshot.writer import Writer

_MARK = "__byoc_pickle__"


def pickled(value: Any, copy: Callable[[Tensor], Tensor]) -> StateDict:
    (writer := Writer()).add(value)
    return {_MARK: [*map(copy, writer.finish())], "references": sorted(writer.references)}


def with_objects(value: Any, here: Surroundings) -> Any:
    """This runs code. It is for a job's own checkpoints, and for a model whose code is run anyway."""
    if type(value) is dict and _MARK in value:
        return Reader(value[_MARK], here).load_at(0)
    if not pickles_in(value):
        return value
    if isinstance(value, dict):
        (copy := value.copy()).update({key: with_objects(it, here) for key, it in value.items()})
        return copy
    return type(value)(with_objects(it, here) for it in value)


def pickles_in(value: Any) -> list[StateDict]:
    if type(value) is dict and _MARK in value:
        return [value]
    parts = value.values() if isinstance(value, dict) else value if type(value) in (list, tuple) else ()
    return [found for part in parts for found in pickles_in(part)]
