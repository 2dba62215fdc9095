"""Find secrets by their names, in hyperparameters, a script's arguments and the environment."""

import copy
import json
import operator
import os
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any
from urllib import parse

from lightning_byoc.sagemaker.aws_secrets import AWS_SECRET_PREFIX
from lightning_byoc.sagemaker.command import COMMAND_KEY, Command
from lightning_byoc.sagemaker.failure import JobError
from lightning_byoc.sagemaker.known_secrets import MASK, SHORTEST, URL_PASSWORD, stand_ins, without_secrets
from lightning_byoc.sagemaker.values import literal, unquote

_SECRET = re.compile(
    r"(.*-)?(secrets?|password|passwd|passphrase|credentials?|authorization|apikey"
    r"|(api|access|secret|private|license|encryption|wandb|comet|openai)-key(-id)?"
    r"|(hf|huggingface|hub|api|access|auth|bearer|session|refresh|secret|github|wandb|mlflow|neptune)-token)"
    r"|(.*\.-)?token|(.*-)?(db|database|sql|smtp|user|admin|proxy)-(pass|pwd)"
)
# A variable is never a model's setting, so more of their names count.
_SECRET_VARIABLE = re.compile(r"(?i).*(password|passwd|secret|token|[_-](pass|pwd|webhook(_url)?))")
_KEY_VARIABLE = re.compile(r"(?i)\w*_(key|pat|auth)=(?=.*\d)[\w+=-]{20,}")
# What people set where a tool insists on a value.
_DUMMIES = ("testing", "example", "changeme", "password", "secret", "disabled")


def is_secret_name(name: object, value: object = "") -> bool:
    """A tokenizer's `pad_token` is no secret, so any other token counts only if it looks like one."""
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|[\s_/]|(?<=\.)", "-", str(name)).lower()
    looks_random = isinstance(value, str) and re.fullmatch(r"[\w.+/=-]{20,}", unquote(value))
    is_special_token = words.endswith("token") and str(value).startswith(("<", "["))
    is_secret = _SECRET.fullmatch(words) or (words.endswith("-token") and looks_random)
    return bool(is_secret) and not is_special_token


def masked(value: Any, name: object = "") -> Any:
    """A copy without the known secrets, and without the text under each secret name, at any depth."""
    if isinstance(value, str):
        if value and is_secret_name(name, value):
            return MASK
        text = URL_PASSWORD.sub(rf"\1{MASK}", value)
        for secret in stand_ins():
            text = text.replace(secret, MASK)
        return value if text == value else text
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
        result.append(without_secrets(word))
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
    return {name: without_secrets(text) for name, text in result.items()}


def find_secrets(hyperparameters: Mapping[str, str], variables: Mapping[str, str]) -> dict[str, str]:
    """Each value, by where it came in."""
    found = [it for name, text in hyperparameters.items() for it in _secrets_in(unquote(text), name)]
    words: list[str] = []
    with suppress(JobError):  # the job reports a broken command later
        if text := hyperparameters.get(COMMAND_KEY):
            words = Command.read(text).expanded({name: unquote(it) for name, it in hyperparameters.items()})
    for before, word in zip(["", *words], words, strict=False):
        if named := re.fullmatch(r"[-+]*([\w./@-]+)=(.*)", word, re.DOTALL):
            found += _secrets_in(named[2], named[1])
        is_value = before.startswith("-") and "=" not in before and not word.startswith("--")
        found += _secrets_in(word, before.lstrip("-") if is_value else "")
    for name, text in variables.items():
        is_secret = _SECRET_VARIABLE.fullmatch(name) or _KEY_VARIABLE.fullmatch(f"{name}={text}")
        if not name.startswith(AWS_SECRET_PREFIX):
            found += _secrets_in(text, name, bool(is_secret) and not text.startswith(("<", "[")))
    secrets: dict[str, str] = {}
    for name, value in found:
        # The name of a file that holds credentials is no secret.
        is_file = value.startswith("/") and os.path.lexists(value)
        if len(value) >= SHORTEST and value not in (*_DUMMIES, *secrets.values()) and not is_file:
            secrets[f"{name} {sum(it.startswith(f'{name} ') for it in secrets)}"] = value
    return secrets


def _secrets_in(value: Any, name: str, is_secret: bool = False) -> Iterator[tuple[str, str]]:
    is_secret = is_secret or is_secret_name(name, value)
    spelt = literal(value) if isinstance(value, str) and value.startswith(("{", "[")) else None
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _secrets_in(item, f"{name}.{key}", is_secret)
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _secrets_in(item, name, is_secret)
    elif isinstance(spelt, dict | list):
        yield from _secrets_in(spelt, name, is_secret)
    elif is_secret:
        # An error may quote the token of "Bearer TOKEN" alone.
        yield name, re.sub(r"(?i)^(bearer|basic|token) ", "", str(value).strip())
    if isinstance(value, str):
        passwords = [match[2] for match in URL_PASSWORD.finditer(value)]
        # A token may stand in a user's place, or in a query, a connection string or Hydra's {name: value}.
        passwords += re.findall(r"https?://([\w-]{20,})@", value)
        pairs = re.findall(r"(?:^|[\s?&;,{])([\w-]+) ?[=:] ?([^\s?&;,{}\"']+)", value)
        passwords += [text for key, text in pairs if is_secret_name(key, text)]
        yield from ((name, form) for it in passwords for form in (it, parse.unquote(it)))
