"""The constructors' arguments that an export keeps: the settings, and neither data nor secrets."""

import os
import re
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path, PurePath
from typing import Any

from torch import nn

from lightning_byoc.compat.modules import saved_hyperparameters
from lightning_byoc.inference.construction import CONSTRUCTORS, unknown_arguments, with_objects_for_names
from lightning_byoc.inference.objects.left_out import LeftOut
from lightning_byoc.inference.objects.records import Records, is_bulk
from lightning_byoc.inference.spec import ModelSpec

_LIKE_A_KEY = re.compile(r"(?=.*\d)\S{16,}")


def arguments_of(owner: Any, hyperparameters: Mapping[str, Any] = {}) -> dict[str, Any]:
    """As with `load_from_checkpoint`, a saved number that training has changed goes to the constructor."""
    given = CONSTRUCTORS.given_to(owner)
    numbers = {name: it for name, it in hyperparameters.items() if type(it) in (int, float)}
    return given | {name: it for name, it in numbers.items() if type(given.get(name)) in (int, float)}


def unsaved_keys(owner: Any) -> list[str]:
    """The texts that look like keys, and that it has kept out of its hyperparameters."""
    saved = saved_hyperparameters(owner) if owner is not None else None
    unsaved = [
        it for name, it in CONSTRUCTORS.given_to(owner).items() if saved is not None and name not in saved
    ]
    return [it for it in unsaved if type(it) is str and _LIKE_A_KEY.fullmatch(it) and not os.path.lexists(it)]


def to_store(owner: Any, arguments: Mapping[str, Any], records: Records, in_model: Collection[int]) -> Any:
    """A script's. A module among them is described, because the constructor must get it as it was."""
    described, given, stored = CONSTRUCTORS.arguments_of(owner), CONSTRUCTORS.given_to(owner), {}
    for name, value in arguments.items():
        is_described = (
            name in described and value is given[name] and not unknown_arguments({"": described[name]})
        )
        is_whole = records.holds(value) or (is_bulk(value) and id(value) in in_model)
        if is_described and not is_whole:
            value = with_objects_for_names(described[name])
        stored[name] = without_data(value, name, records, in_model)
    return stored


def without_data(value: Any, name: str, records: Records, in_model: Collection[int] = ()) -> Any:
    is_large = is_bulk(value) or isinstance(value, nn.Module)
    if records.holds(value) or (is_large and id(value) not in in_model):
        return LeftOut(name)
    if id(value) in in_model or type(value) not in (dict, list, tuple):
        return value
    if type(value) is dict:
        return {key: without_data(it, name, records, in_model) for key, it in value.items()}
    return type(value)(without_data(it, name, records, in_model) for it in value)


def data_paths(spec: ModelSpec) -> list[dict[str, Any]]:
    """The files and folders that the model or its data module was given, at any depth of its arguments."""
    found = []
    owners = {"model": spec.model, "data": spec.data}
    given = [
        (prefix, *it) for prefix, owner in owners.items() for it in CONSTRUCTORS.arguments_of(owner).items()
    ]
    for prefix, name, description in given:
        for key, text in dict.fromkeys(_texts_in(description, name)):
            top, _, rest = text.partition("/")
            path = spec.job.channels[top].folder / rest if top in spec.job.channels else Path(text)
            if top not in ("output", "model") and os.path.exists(path):  # noqa: PTH110
                found.append(
                    {
                        "owner": prefix,
                        "argument": name,
                        "key": key,
                        "path": text,
                        "is_file": path.is_file(),
                    }
                )
    return found


def _texts_in(description: Any, key: str) -> Iterator[tuple[str, str]]:
    """Each with the nearest key above it."""
    if isinstance(description, str | PurePath):
        yield from [(key, str(description))] if 0 < len(str(description)) < 1024 else []
    elif isinstance(description, dict | list | tuple) and len(description) <= 200:
        for inner, part in description.items() if isinstance(description, dict) else enumerate(description):
            yield from _texts_in(part, inner if isinstance(inner, str) and inner != "positional" else key)
