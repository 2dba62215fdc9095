"""Where a record's values go in the batch that a model takes, and which types they have there."""

from collections import namedtuple
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, is_dataclass
from functools import cache
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from lightning_byoc.inference.prediction.scorer import Scorer

TEXT = "text"
# It starts the key of a named tuple's or a dataclass's field.
FIELD = "."
Keys = tuple[str | int, ...]


@dataclass(frozen=True)
class Part:
    # What a request calls it, and the keys that lead to it in a batch.
    name: str
    keys: Keys
    dtype: str
    # Of one record, in the batch that was seen.
    shape: tuple[int, ...]
    # A filler has to be in the batch, as a label often does, but changes no answer.
    use: Literal["needed", "optional", "filler"] = "needed"

    def filled(self, count: int, value: float = 0) -> Any:
        if self.dtype == TEXT:
            return ["x" * bool(value)] * count
        return torch.full((count, *self.shape), value).to(getattr(torch, self.dtype))


@dataclass(frozen=True)
class Inputs:
    parts: tuple[Part, ...]
    # Without a `predict_step` of its own, a model's `forward` takes some parts of the batch by name.
    calls_forward: bool = False

    @classmethod
    def read(cls, stored: Mapping[str, Any]) -> "Inputs":
        parts = (
            Part(**it | {"keys": tuple(it["keys"]), "shape": tuple(it["shape"])}) for it in stored["parts"]
        )
        return cls(tuple(parts), stored["calls_forward"])

    def as_json(self) -> dict[str, Any]:
        return asdict(self)

    def answers(self, scorer: Scorer, given: Mapping[Part, Any], count: int) -> list[Any]:
        present = [it for it in self.parts if it in given or it.use == "filler"]
        values = {it: given[it] if it in given else it.filled(count) for it in present}
        arguments = {it.name: it.keys[0] for it in given} if self.calls_forward else None
        if arguments and len(arguments) == 1 and next(iter(given)) == self.parts[0]:
            arguments = {"": self.parts[0].keys[0]}  # by position, whatever `forward` calls it
        return scorer.answers(batch_of(values), count, arguments)


def parts_of(batch: Any, keys: Keys = ()) -> Iterator[tuple[Part, Any]]:
    """Its tensors and its lists of text, each with its value."""
    name = next((it.removeprefix(FIELD) for it in reversed(keys) if isinstance(it, str)), "")
    if isinstance(batch, tuple) and hasattr(batch, "_asdict"):
        batch = {FIELD + field: it for field, it in batch._asdict().items()}
    elif is_dataclass(batch) and not isinstance(batch, Mapping):
        # Not through its fields, whose descriptors may run any code.
        batch = {FIELD + key: it for key, it in getattr(batch, "__dict__", {}).items() if key[0] != "_"}
    if isinstance(batch, np.ndarray) and batch.dtype.kind in "biuf":
        batch = torch.as_tensor(batch)
    if isinstance(batch, Tensor) and batch.ndim and batch.layout is torch.strided:
        yield Part(name, keys, str(batch.dtype).removeprefix("torch."), tuple(batch.shape[1:])), batch
    elif isinstance(batch, list | tuple) and batch and all(isinstance(it, str) for it in batch):
        yield Part(name, keys, TEXT, ()), list(batch)
    elif isinstance(batch, Mapping | list | tuple):
        for key, value in batch.items() if isinstance(batch, Mapping) else enumerate(batch):
            yield from parts_of(value, (*keys, key)) if type(key) in (str, int) else ()


def batch_of(values: Mapping[Part, Any]) -> Any:
    return _nested([(part.keys, value) for part, value in values.items()])


@cache
def _named_tuple(fields: tuple[str, ...]) -> Any:
    return namedtuple("Batch", fields)


def _nested(values: list[tuple[Keys, Any]]) -> Any:
    if not values[0][0]:
        value = values[0][1]
        return value.clone() if isinstance(value, Tensor) else list(value)  # a hook may edit it in place
    firsts = dict.fromkeys(keys[0] for keys, _ in values)
    inner = {key: _nested([(keys[1:], it) for keys, it in values if keys[0] == key]) for key in firsts}
    if all(str(key).startswith(FIELD) for key in inner):
        return _named_tuple(tuple(str(key).removeprefix(FIELD) for key in inner))(*inner.values())
    places = [key for key in inner if isinstance(key, int)]
    return [inner.get(place) for place in range(max(places) + 1)] if len(places) == len(inner) else inner
