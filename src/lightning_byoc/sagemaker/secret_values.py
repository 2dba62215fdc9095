"""Hyperparameters whose names suggest a secret. Their values are kept out of logs, reports and exports."""

import copy
import json
import operator
import re
import shlex
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from lightning_byoc.sagemaker.command import COMMAND_KEY
from lightning_byoc.sagemaker.values import literal, unquote

MASK = "***"
# A shorter value would also match ordinary words.
_SHORTEST = 6
_SECRET = re.compile(
    r"(.*-)?(secrets?|password|passwd|passphrase|credentials?|authorization|apikey"
    r"|(api|access|secret|private|license|encryption|wandb|comet|openai)-key(-id)?"
    r"|(hf|huggingface|hub|api|access|auth|bearer|session|refresh|secret|github|wandb|mlflow|neptune)-token)"
    r"|(.*\.-)?token"
)


def is_secret_name(name: object, value: object = "") -> bool:
    """A tokenizer's `pad_token` is no secret, so any other token counts only if it looks like one."""
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|[\s_/]|(?<=\.)", "-", str(name)).lower()
    looks_random = isinstance(value, str) and re.fullmatch(r"[\w.+/=-]{20,}", unquote(value))
    is_special_token = words.endswith("token") and str(value).startswith(("<", "["))
    is_secret = _SECRET.fullmatch(words) or (words.endswith("-token") and looks_random)
    return bool(is_secret) and not is_special_token


def masked(value: Any, name: object = "") -> Any:
    """A copy in which the text under each secret name is replaced, at any depth."""
    if isinstance(value, str):
        return MASK if value and is_secret_name(name, value) else value
    if type(value) in (list, tuple):
        items = [masked(item, name) for item in value]
        return value if all(map(operator.is_, items, value)) else type(value)(items)
    if not isinstance(value, dict):
        return value
    # All text within a secret is secret too, except the export's own notes on how to build an object.
    inner = {key: name if is_secret_name(name) else key for key in value if not str(key).startswith("__byoc")}
    changed = {key: masked(value[key], inner[key]) for key in inner}
    if all(changed[key] is value[key] for key in changed):
        return value
    (result := copy.copy(value)).update(changed)
    return result


def masked_words(words: Sequence[str]) -> list[str]:
    """For `--name value`, `--name=value` and `name=value`."""
    result = []
    for before, word in zip(["", *words], words, strict=False):
        name, equals, value = word.partition("=")
        is_value = before.startswith("-") and "=" not in before and not word.startswith("-")
        if is_value and is_secret_name(before.lstrip("-"), word):
            word = MASK
        elif equals:
            word = f"{name}={masked(value, name.lstrip('-+'))}"
        result.append(word)
    return result


def masked_hyperparameters(texts: Mapping[str, str]) -> dict[str, str]:
    """These are still text, which may spell a dict or a command."""
    result = dict(masked(dict(texts)))
    for name, text in result.items():
        if name == COMMAND_KEY:
            result[name] = MASK
            with suppress(ValueError):
                result[name] = shlex.join(masked_words(shlex.split(unquote(text))))
        elif isinstance(spelt := literal(unquote(text)), dict) and masked(spelt) != spelt:
            result[name] = json.dumps(masked(spelt), default=str, skipkeys=True)
    return result


def without_secrets(text: str, hyperparameters: Mapping[str, str]) -> str:
    """An error message may quote one."""
    for name, value in hyperparameters.items():
        if len(secret := unquote(value)) >= _SHORTEST and is_secret_name(name, value):
            text = text.replace(secret, MASK)
    return text
