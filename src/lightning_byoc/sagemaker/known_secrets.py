"""The values of this job's secrets, which every process of a host knows, and what stands in for them."""

import html
import itertools
import json
import os
import re
import zlib
from collections.abc import Callable, Mapping
from functools import cache
from urllib.parse import quote, quote_plus

MASK = "***"
URL_PASSWORD = re.compile(r"(://[^\s:/?#@]*:)([^\s/?#\"']+)(?=@)")
# A shorter value would also match ordinary words.
SHORTEST = 6
# An error may quote only the start of a long value.
_RECOGNISED_START = 24
_ESCAPES: dict[str, Callable[[str], str]] = {
    "json": lambda text: json.dumps(text)[1:-1],
    "python": lambda text: repr(f'{text}"')[1:-2],
    "shell": lambda text: text.replace("'", "'\"'\"'"),
    "yaml": lambda text: text.replace("'", "''"),
    "quoted yaml": lambda text: _in_yamls_style(json.dumps(text)[1:-1]),
}

# Each value, by where it came in.
_known: dict[str, str] = {}


def remember_secrets(secrets: Mapping[str, str]) -> None:
    _known.update(secrets)
    _pattern.cache_clear()
    stand_ins.cache_clear()


def forget_secrets() -> None:
    _known.clear()
    remember_secrets({})


def known_secrets() -> dict[str, str]:
    return dict(_known)


def without_secrets(text: str) -> str:
    """For text that people read."""
    if _known:
        text = _pattern().sub(MASK, text)
    return URL_PASSWORD.sub(rf"\1{MASK}", text)


@cache
def stand_ins() -> dict[str, str]:
    """For data, where a restart puts the value back. A plain word or a number may be data, and has none."""
    names = {
        spelling: f"{name} {how}"
        for name, value in _known.items()
        if not is_ordinary(value)
        for spelling, how in _spellings(value).items()
    }
    longest_first = sorted(names, key=len, reverse=True)
    return {it: f"masked-{zlib.crc32(os.fsencode(names[it])):08x}" for it in longest_first}


def with_stand_ins(text: str) -> str:
    for value, stand_in in stand_ins().items():
        text = text.replace(value, stand_in)
    return text


def with_secrets(text: str) -> str:
    for value, stand_in in stand_ins().items():
        text = text.replace(stand_in, value)
    return text


def _in_yamls_style(escaped: str) -> str:
    return re.sub(r"(?<=\\u)\w{4}", lambda digits: digits[0].upper(), escaped).replace("\\u00", "\\x")


def is_ordinary(value: str) -> bool:
    return len(value) < 8 or (len(value) < 12 and (value.isalpha() or value.isdecimal()))


def _spellings(value: str) -> dict[str, str]:
    """Each with the escapes that give it. A command within JSON within a JSON file takes three."""
    found = {value: ""}
    for _ in range(3):
        for (text, how), (name, escape) in itertools.product(list(found.items()), _ESCAPES.items()):
            found.setdefault(escape(text), f"{how} {name}")
    encoded = os.fsencode(value)
    return {quote(encoded, ""): "url", quote_plus(encoded): "form", html.escape(value): "html"} | found


@cache
def _pattern() -> re.Pattern[str]:
    forms = {spelling for value in _known.values() for spelling in _spellings(value)}
    forms |= {
        line for value in _known.values() for line in value.splitlines() if len(line) >= _RECOGNISED_START
    }
    longest_first = sorted(forms, key=len, reverse=True)
    whole = [_alone(it) if it.isalnum() and is_ordinary(it) else re.escape(it) for it in longest_first]
    cut = [rf"{re.escape(it[:_RECOGNISED_START])}\S*" for it in longest_first if len(it) > _RECOGNISED_START]
    return re.compile("|".join(whole + cut))


def _alone(word: str) -> str:
    """Part of a longer word, or of a metric's digits, is not the secret."""
    return rf"(?<!\w)(?<!\d\.){re.escape(word)}(?!\w)"
