"""The secrets that an export must not hold: the job's own, and the texts that it finds under secret names."""

import os
from functools import lru_cache
from typing import Any

from lightning_byoc.sagemaker.known_secrets import MASK, is_ordinary
from lightning_byoc.sagemaker.secret_values import is_secret_name, masked

_is_secret_name = lru_cache(4096)(is_secret_name)


class Secrets:
    def __init__(self) -> None:
        # By `id`, because a short one may also be a word of a vocabulary.
        self._named: dict[int, str] = {}
        self._values: set[str] = set()
        # For an argument that was a secret, its parameter's default.
        self.defaults: dict[str, Any] = {}
        self.masked: set[str] = set()
        self._names: dict[str, str] = {}

    def __len__(self) -> int:
        return len(self._named)

    def look_at(self, name: str, value: Any) -> None:
        """The text may be within a dict of credentials, or within a configuration's own node."""
        if type(value) is str:
            self._look_at_text(name, value)
        elif not callable(value) and _is_secret_name(name):
            parts = value if isinstance(value, dict) else vars(value) if type(value).__dictoffset__ else {}
            for part in parts.values():
                self._look_at_text(name, part)

    def _look_at_text(self, name: str, value: Any) -> None:
        is_new = type(value) is str and value and id(value) not in self._named
        if is_new and is_secret_name(name, value) and not os.path.lexists(value):
            self._named[id(value)], self._names[value] = value, name
            self._values |= set() if is_ordinary(value) else {value}

    def without(self, text: str) -> Any:
        """The same object if it holds no secret."""
        result = MASK if id(text) in self._named else self.in_text(text)
        if result == text:
            return text
        self.masked.add(self._names.get(text, ""))
        return self.defaults.get(text, MASK) if result == MASK else result

    def in_text(self, text: str) -> str:
        for value in self._values:
            text = text.replace(value, MASK)
        return str(masked(text)) if len(text) >= 8 else text
