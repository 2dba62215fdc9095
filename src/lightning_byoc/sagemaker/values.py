"""Hyperparameters arrive as text, encoded differently by each SDK. This gives them their types."""

import ast
import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from pydantic import ConfigDict, PydanticUserError, TypeAdapter, ValidationError

from lightning_byoc.sagemaker.failure import JobError


def canonical(name: str) -> str:
    return name.replace("_", "-")


def by_canonical_name(written: Mapping[str, str]) -> dict[str, str]:
    values: dict[str, str] = {}
    for name, text in written.items():
        earlier = values.setdefault(canonical(name), text)
        if unquote(earlier) != unquote(text):
            raise JobError(f"hyperparameter '{canonical(name)}' is given twice, with different values.")
    return values


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value)


def unquote(text: str) -> str:
    """Strip the JSON quotes that framework estimators add once, and `set_hyperparameters` twice."""
    with suppress(ValueError):
        while text.startswith('"'):
            text = json.loads(text)
    return text


def convert(name: str, encoded: str, declared: Any) -> Any:
    text = unquote(encoded)
    if declared is str:
        return text
    spelt = literal(text)
    # Exact matches come first, so that `int | float` keeps 1 and 1.0 apart. True is never a number.
    attempts = [(spelt, True), (text, False)]
    if not isinstance(spelt, bool):
        attempts.append((spelt, False))
    adapter = _adapter(declared)
    problem = "Input should be a number"
    for candidate, strict in attempts:
        try:
            value = adapter.validate_python(candidate, strict=strict)
        except ValidationError as error:
            first = error.errors()[0]
            problem = first["msg"]
        else:
            if value == value:  # NaN is the one value that differs from itself
                return value
    raise JobError(f"hyperparameter '{name}' cannot be {text[:200]!r}. {problem}.")


def literal(text: str) -> Any:
    """The value that the text spells in JSON or in Python; failing that, the text."""
    for parse in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError):
            return parse(text)
    return text


def spreadsheet_cell(value: Any) -> Any:
    """Text that a spreadsheet would run as a formula stays text."""
    is_formula = isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r"))
    return f"'{value}" if is_formula and not isinstance(literal(value), int | float) else value


def _adapter(declared: Any) -> TypeAdapter[Any]:
    try:
        return TypeAdapter(declared, config=ConfigDict(arbitrary_types_allowed=True))
    except PydanticUserError:  # dataclasses and models bring their own config
        return TypeAdapter(declared)
