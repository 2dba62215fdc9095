"""A class's constructor parameters, which are its hyperparameters."""

import inspect
import json
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, get_type_hints

from lightning_byoc.sagemaker.values import canonical, convert


@dataclass(frozen=True)
class Parameter:
    name: str
    type: Any
    default: Any

    @property
    def required(self) -> bool:
        return self.default is inspect.Parameter.empty

    def restored(self, value: Any) -> Any:
        """JSON flattened a recorded path, tuple or enum; the declared type brings it back."""
        if value == self.default or isinstance(value, bool | int | float | None):
            return value
        if isinstance(value, str) and self.type in (Any, str, str | None):
            return value
        return convert(self.name, json.dumps(value), self.type)


def parameters_of(cls: type) -> dict[str, Parameter]:
    """By canonical name. `**kwargs` is taken to lead to the parent class's constructor."""
    found: dict[str, Parameter] = {}
    for ancestor in cls.__mro__:
        constructor = inspect.unwrap(vars(ancestor).get("__init__", object.__init__))
        if not inspect.isfunction(constructor):
            continue
        declared = list(inspect.signature(constructor).parameters.values())[1:]
        for parameter in declared:
            if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
                typed = Parameter(parameter.name, _type_of(parameter, constructor), parameter.default)
                # A subclass usually supplies its parent's required arguments itself.
                if not (typed.required and constructor is not inspect.unwrap(cls.__init__)):  # type: ignore[misc]
                    found.setdefault(canonical(parameter.name), typed)
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in declared):
            break
    return found


def _type_of(parameter: inspect.Parameter, constructor: Any) -> Any:
    if parameter.annotation is not parameter.empty:
        # One at a time, so that a name imported only for type checking spoils no other parameter.
        alone = SimpleNamespace(__annotations__={"it": parameter.annotation})
        try:
            declared = get_type_hints(alone, constructor.__globals__, include_extras=True)["it"]
        except (NameError, TypeError):
            pass
        else:
            return declared | None if parameter.default is None else declared
    has_default = parameter.default is not None and parameter.default is not parameter.empty
    return type(parameter.default) if has_default else Any
