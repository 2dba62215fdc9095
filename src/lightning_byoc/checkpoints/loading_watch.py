"""Observe which attributes a dataset, a sampler or a transform assigns while it loads."""

import sys
from contextlib import suppress
from functools import cached_property
from typing import Any

_LOADING = {"__getitem__", "__getitems__", "__iter__", "__next__", "__len__", "__call__", "forward"}
_assigned: dict[type, set[str]] = {}


def assigned_by_loading(kind: Any) -> set[str]:
    """What has been seen since the first call for this class."""
    if kind in _assigned:
        return _assigned[kind]
    members = (member for base in kind.__mro__ for member in vars(base).items())
    names = _assigned[kind] = {name for name, it in members if isinstance(it, cached_property)}
    stock = kind.__setattr__

    def assign(owner: Any, name: str, value: Any) -> None:
        if name not in names and _is_loading():
            names.add(name)
        stock(owner, name, value)

    if kind.__module__.partition(".")[0] != "torch":
        with suppress(TypeError):  # a class that is written in C
            kind.__setattr__ = assign
    return names


def _is_loading() -> bool:
    frame: Any = sys._getframe(1)
    while frame := frame.f_back:
        method = frame.f_code.co_name
        if method in _LOADING or method == "set_epoch":
            owner = frame.f_locals.get("self")
            # The container calls a sampler's `set_epoch` again for every earlier epoch, but not a dataset's.
            if type(owner) in _assigned and (method in _LOADING or not hasattr(owner, "__getitem__")):
                return True
    return False
