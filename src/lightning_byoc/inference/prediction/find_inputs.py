"""Find out which batch a model predicts from, by trying it on the batches that it has really been given."""

import inspect
import math
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from lightning_byoc.compat.patching import patch_method
from lightning_byoc.inference.prediction.examples import copied
from lightning_byoc.inference.prediction.inputs import FIELD, Inputs, Part, parts_of
from lightning_byoc.inference.prediction.outputs import difference
from lightning_byoc.inference.prediction.scorer import Scorer, call_step, defines
from lightning_byoc.runtime.seeds import seeded

# A step that mistakes a tensor for a list of parts is unlikely to give this many answers.
_RECORDS, _FEW_RECORDS = 7, 3
Values = dict[Part, Any]


def find_inputs(scorer: Scorer, examples: Mapping[str, Any]) -> tuple[Inputs, list[Any]] | None:
    """With some records' answers. `examples` are real batches by their stage, and `call_of_forward`."""
    for inputs, values in _candidates(scorer, examples):
        if (answers := _try(scorer, inputs, _needed(inputs, values), values)) is not None:
            return _with_uses(scorer, inputs, values, answers), answers
    return None


def answers_for(scorer: Scorer, inputs: Inputs, examples: Mapping[str, Any]) -> list[Any]:
    """Raise what kept `find_inputs` from finding these."""
    keys = [it.keys for it in inputs.parts]
    for candidate, values in _candidates(scorer, examples):
        if candidate.calls_forward == inputs.calls_forward and [it.keys for it in values] == keys:
            return candidate.answers(scorer, _needed(candidate, values), len(next(iter(values.values()))))
    return []


def _candidates(scorer: Scorer, examples: Mapping[str, Any]) -> Iterator[tuple[Inputs, Values]]:
    has_step = defines(scorer.model, "predict_step")
    named = _parameters_of_forward(scorer)
    names = [it.name for it in named]
    required = [it.name for it in named if it.default is it.empty] or names[:1]

    def for_step(batch: Any) -> Iterator[tuple[Inputs, Values]]:
        if values := _some_records(batch, names):
            yield Inputs(tuple(values)), values

    def for_forward(batch: Any) -> Iterator[tuple[Inputs, Values]]:
        if (values := _some_records(batch, required)) and all(len(it.keys) == 1 for it in values):
            is_named = {it.name for it in values} >= {*required}
            needed = required if is_named and required else [next(iter(values)).name]
            values = {
                replace(it, use="needed" if it.name in needed else "filler"): values[it] for it in values
            }
            yield Inputs(tuple(values), calls_forward=True), values

    yield from for_step(examples.get("predict"))
    if not (has_step or scorer.has_hooks):
        yield from for_forward(examples.get("forward"))
    for batch in (examples[it] for it in ("validate", "train", "test") if it in examples):
        yield from for_step(batch)
        yield from () if has_step else for_forward(batch)
        if isinstance(batch, list | tuple) and batch:
            yield from for_step(batch[:1])
            yield from for_step(batch[0])
        elif isinstance(batch, Mapping):
            yield from for_step(next(iter(batch.values()), None))
    yield from for_step(next(iter(examples.get("forward", {}).values()), None))


class _Called(BaseException):
    pass


def call_of_forward(scorer: Scorer, batch: Any) -> dict[str, Any]:
    """What a training step gives `forward`, by name. The step ends there."""
    model, names = scorer.model, [it.name for it in _parameters_of_forward(scorer)]
    call: dict[str, Any] = {}

    def note(*positional: Any, **keywords: Any) -> None:
        call.update(zip(names, positional, strict=False), **keywords)
        raise _Called

    with suppress(_Called, Exception), patch_method(model, "forward", note), torch.no_grad(), seeded(0):
        call_step(model.training_step, scorer.transfer(copied(batch)))
    return {name: copied(it, Tensor.cpu) for name, it in call.items() if any(parts_of(it))}


def _parameters_of_forward(scorer: Scorer) -> list[inspect.Parameter]:
    parameters = inspect.signature(scorer.model.forward).parameters.values()
    return [it for it in parameters if it.kind in (it.POSITIONAL_OR_KEYWORD, it.KEYWORD_ONLY)]


def _some_records(batch: Any, names: list[str]) -> Values:
    """The parts that have one row for each record. Those of a list are named as `forward` names them."""
    found = list(parts_of(batch))
    if not found or not (size := len(found[0][1])):
        return {}
    rows = [number % size for number in range(_RECORDS if size >= _RECORDS else _FEW_RECORDS)]
    uses = Counter(part.name for part, _ in found)
    values = {}
    for place, (part, value) in enumerate(it for it in found if len(it[1]) == size):
        if not any(isinstance(key, str) for key in part.keys):
            part = replace(part, name=names[place] if place < len(names) else f"part_{place}")
        elif uses[part.name] > 1:
            part = replace(part, name=".".join(str(it).removeprefix(FIELD) for it in part.keys))
        values[part] = value[rows] if isinstance(value, Tensor) else [value[row] for row in rows]
    return values


def _needed(inputs: Inputs, values: Values) -> Values:
    return {part: values[part] for part in inputs.parts if part.use == "needed"}


def _try(scorer: Scorer, inputs: Inputs, given: Values, values: Values) -> list[Any] | None:
    with suppress(Exception), seeded(0):
        return inputs.answers(scorer, given, len(next(iter(values.values()))))
    return None


def _with_uses(scorer: Scorer, inputs: Inputs, values: Values, answers: list[Any]) -> Inputs:
    """Take each part away, or else put other values in its place, and see whether the answers change."""
    uses = {part: part.use for part in inputs.parts}
    for part in reversed(inputs.parts):
        rest = {it: values[it] for it in inputs.parts if it != part and uses[it] != "optional"}
        if not any(uses[it] == "needed" for it in rest) or (inputs.calls_forward and part.use == "needed"):
            continue
        without = replace(inputs, parts=tuple(rest))
        others = _try(scorer, without, _needed(without, values), values)
        # In a list, a missing part would give its place to another.
        is_in_dict = isinstance(key := part.keys[-1], str) and not key.startswith(FIELD)
        if others is not None and (is_in_dict or not difference(others, answers)):
            uses[part], answers = "optional", others
        elif not inputs.calls_forward:
            count, whole = len(values[part]), replace(inputs, parts=(*rest, part))
            numbers = (0, 1, math.nan) if "float" in part.dtype else (0, 1)
            tried = (_try(scorer, whole, rest | {part: part.filled(count, it)}, values) for it in numbers)
            uses[part] = "needed" if any(it is None or difference(it, answers) for it in tried) else "filler"
    return replace(inputs, parts=tuple(replace(part, use=use) for part, use in uses.items()))
