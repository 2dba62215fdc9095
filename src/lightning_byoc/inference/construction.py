"""How a model was built, written down as plain data, so that it can be built with other arguments.

A description is the value itself if that is plain, and otherwise a dict under one of the marks below.
"""

import dataclasses
import inspect
import sys
import weakref
from argparse import Namespace
from collections.abc import Callable, Iterator, Mapping
from enum import Enum
from functools import partial, reduce, wraps
from operator import attrgetter
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from lightning import LightningDataModule, LightningModule
from torch import nn

from lightning_byoc.checkpoints.serialization import is_saveable
from lightning_byoc.snapshot.digests import digest
from lightning_byoc.snapshot.parts import elements_of

# A class or function, a call of one, and a value that cannot be described.
_NAME, _CALL, _UNKNOWN = "__byoc_name__", "__byoc_call__", "__byoc_unknown__"
# Anything larger is data, and not a setting.
_MOST_ITEMS, _MOST_NUMBERS = 100_000, 1_000_000
_SHARED_ITEMS = 100


class ConstructorLog:
    """Notes the arguments of each module that is built from now on, whether or not it saves them."""

    def __init__(self) -> None:
        self._calls: dict[int, dict[str, Any]] = {}
        self._tables: dict[int, tuple[Any, Any]] = {}
        # The arguments themselves, for a LightningModule or a data module.
        self._given: dict[int, dict[str, Any]] = {}

    def start(self, portable: Callable[[str], str]) -> None:
        """`portable` rewrites a path that only this host has."""
        self._portable = portable
        for base in (nn.Module, LightningDataModule):
            type.__setattr__(base, "__init__", self._noting(base.__init__))

    def arguments_of(self, instance: Any) -> dict[str, Any]:
        """The description of each argument by name. `*args` cannot be given by name, and is unknown."""
        if call := self._calls.get(id(instance)):
            return dict(call["keywords"]) if not call["positional"] else {"*args": {_UNKNOWN: "tuple"}}
        # It is a copy, or it never called its parent's constructor.
        return {name: self.describe(value) for name, value in getattr(instance, "_hparams", {}).items()}

    def given_to(self, instance: Any) -> dict[str, Any]:
        return dict(self._given.get(id(instance), getattr(instance, "_hparams", {})))

    def describe(self, value: Any) -> Any:
        """Every layer of a model may be given the same long table, which is then described only once."""
        if type(value) not in (list, tuple, dict) or not _SHARED_ITEMS < len(value) <= _MOST_ITEMS:
            return self._describe(value)
        content = digest(elements_of(value), lambda it: id(it) if id(it) in self._calls else None).crc
        if self._tables.get(id(value), (None, None))[0] != (type(value), content):
            self._tables[id(value)] = (type(value), content), self._describe(value)
        return self._tables[id(value)][1]

    def _describe(self, value: Any) -> Any:
        kind = type(value)
        if kind in (list, tuple, dict) and len(value) <= _MOST_ITEMS:
            if kind is dict and is_saveable(list(value)):
                return {key: self.describe(item) for key, item in value.items()}
            if kind is not dict:
                return kind(map(self.describe, value))
        elif kind is str:
            return self._portable(value)
        elif isinstance(value, Path):
            return Path(self._portable(str(value)))
        elif isinstance(value, torch.Tensor | np.ndarray):
            if np.prod(value.shape) <= _MOST_NUMBERS and is_saveable(value):
                return value.detach().cpu().clone() if isinstance(value, torch.Tensor) else value.copy()
        elif id(value) in self._calls:
            return self._calls[id(value)]
        elif call := _as_call(value):
            return self._describe_call(*call)
        elif name := reference_to(value):
            return {_NAME: name}
        elif kind not in (list, tuple, dict) and is_saveable(value):
            return value
        return {_UNKNOWN: kind.__name__}

    def _describe_call(self, function: Any, positional: Any, keywords: Mapping[str, Any]) -> dict[str, Any]:
        name = reference_to(function)
        return {
            _CALL: {_NAME: name} if name else {_UNKNOWN: function.__name__},
            "positional": self.describe(list(positional)),
            "keywords": self.describe(dict(keywords)),
        }

    def _noting(self, constructor: Callable[..., None]) -> Callable[..., None]:
        @wraps(constructor)
        def noting(instance: Any, *arguments: Any, **keywords: Any) -> None:
            constructor(instance, *arguments, **keywords)
            positional, named = _outermost_arguments(instance)
            self._calls[id(instance)] = self._describe_call(type(instance), positional, named)
            weakref.finalize(instance, self._calls.pop, id(instance), None)
            if isinstance(instance, LightningModule | LightningDataModule):
                self._given[id(instance)] = named
                weakref.finalize(instance, self._given.pop, id(instance), None)

        return noting


# A worker has one, because it changes the constructors of all modules.
CONSTRUCTORS = ConstructorLog()


def _outermost_arguments(instance: Any) -> tuple[list[Any], dict[str, Any]]:
    """Read them off the stack, as `save_hyperparameters` does."""
    frame, found = inspect.currentframe(), None
    while frame := frame and frame.f_back:
        if frame.f_code.co_name == "__init__" and frame.f_code.co_argcount:
            if frame.f_locals.get(frame.f_code.co_varnames[0]) is not instance:
                break
            found = frame
    if not found:
        return [], {}
    names, starred, double_starred, values = inspect.getargvalues(found)
    named = {name: values.get(name) for name in names[1:]} | values.get(double_starred or "", {})
    if not (more := values.get(starred or "")):
        return [], named
    return [*(named.pop(name) for name in names[1 : found.f_code.co_argcount]), *more], named


def _as_call(value: Any) -> tuple[Any, Any, Mapping[str, Any]] | None:
    kind = type(value)
    if isinstance(value, partial):
        return partial, [value.func, *value.args], value.keywords
    if isinstance(value, Enum):
        return kind, [value.value], {}
    if isinstance(value, Namespace | SimpleNamespace):
        return kind, [], vars(value)
    if dataclasses.is_dataclass(kind):
        return kind, [], {it.name: getattr(value, it.name) for it in dataclasses.fields(kind) if it.init}
    if kind.__module__.startswith("omegaconf."):
        try:
            return kind, [sys.modules["omegaconf"].OmegaConf.to_container(value, resolve=True)], {}
        except Exception:  # a value that nobody reads may be impossible to resolve
            return kind, [sys.modules["omegaconf"].OmegaConf.to_container(value)], {}
    return None


def reference_to(value: Any) -> str | None:
    """`module:name`, if a class or a function can be found again by that."""
    if not (inspect.isclass(value) or inspect.isroutine(value)):
        return None
    module = getattr(value, "__module__", None) or ""
    for name in (getattr(value, "__qualname__", ""), getattr(value, "__name__", "")):
        owner = sys.modules.get(module)
        if reduce(lambda outer, part: getattr(outer, part, None), name.split("."), owner) is value:
            return f"{module}:{name}"
    return None


def _marked(description: Any, mark: str) -> Iterator[str]:
    if isinstance(description, dict) and mark in description:
        yield description[mark]
    elif isinstance(description, dict | list | tuple):
        for part in description.values() if isinstance(description, dict) else description:
            yield from _marked(part, mark)


def with_objects_for_names(description: Any) -> Any:
    """With each class or function in the place of its reference."""
    if type(description) in (list, tuple):
        return type(description)(map(with_objects_for_names, description))
    if type(description) is not dict:
        return description
    if _NAME in description:
        module, _, name = description[_NAME].partition(":")
        return attrgetter(name)(sys.modules[module])
    return {key: with_objects_for_names(item) for key, item in description.items()}


def unknown_arguments(arguments: Mapping[str, Any]) -> dict[str, str]:
    """The arguments that cannot be built again, each with the type that is in the way."""
    return {name: kind for name, value in arguments.items() for kind in _marked(value, _UNKNOWN)}


def build(description: Any, find: Callable[[str], Any]) -> Any:
    """`find` turns a reference into its class or function."""
    if type(description) in (list, tuple):
        return type(description)(build(item, find) for item in description)
    if type(description) is not dict:
        return description
    if _NAME in description:
        return find(description[_NAME])
    parts = {key: build(item, find) for key, item in description.items()}
    return parts[_CALL](*parts["positional"], **parts["keywords"]) if _CALL in parts else parts
