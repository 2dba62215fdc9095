"""The values of this job's secrets, which every process of a host knows, and what stands in for them."""

import json
import re
import zlib
from collections.abc import Mapping
from functools import cache
from urllib.parse import quote, quote_plus

MASK = "***"
URL_PASSWORD = re.compile(r"(://[^\s:/?#@]*:)([^\s/?#\"']+)(?=@)")
# A shorter value would also match ordinary words.
SHORTEST = 6
# An error may quote only the start of a long value.
_RECOGNISED_START = 24

# Each value, by where it came in.
_known: dict[str, str] = {}


def remember_secrets(secrets: Mapping[str, str]) -> None:
    _known.update(secrets)
    _pattern.cache_clear()
    stand_ins.cache_clear()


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
    return {
        value: f"masked-{zlib.crc32(name.encode(errors='replace')):08x}"
        for name, value in sorted(_known.items(), key=lambda it: -len(it[1]))
        if not _is_ordinary(value)
    }


def with_stand_ins(text: str) -> str:
    for value, stand_in in stand_ins().items():
        text = text.replace(value, stand_in)
    return text


def with_secrets(text: str) -> str:
    for value, stand_in in stand_ins().items():
        text = text.replace(stand_in, value)
    return text


def _is_ordinary(value: str) -> bool:
    return len(value) < 8 or (len(value) < 12 and (value.isalpha() or value.isdecimal()))


@cache
def _pattern() -> re.Pattern[str]:
    forms = set()
    for value in _known.values():
        encoded = value.encode(errors="surrogateescape")
        forms |= {value, repr(value)[1:-1], json.dumps(value)[1:-1], quote(encoded, ""), quote_plus(encoded)}
        forms |= {line for line in value.splitlines() if len(line) >= _RECOGNISED_START}
    longest_first = sorted(forms, key=len, reverse=True)
    whole = [_alone(it) if it.isalnum() and _is_ordinary(it) else re.escape(it) for it in longest_first]
    cut = [rf"{re.escape(it[:_RECOGNISED_START])}\S*" for it in longest_first if len(it) > _RECOGNISED_START]
    return re.compile("|".join(whole + cut))


def _alone(word: str) -> str:
    """Part of a longer word, or of a metric's digits, is not the secret."""
    return rf"(?<!\w)(?<!\d\.){re.escape(word)}(?!\w)"
