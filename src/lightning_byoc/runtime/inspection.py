"""What a user's class does, read from its bytecode, so that every rank knows it before the first step."""

import dis
import inspect
from functools import cache, cached_property
from types import CodeType
from typing import Any

_LIBRARIES = ("torch", "lightning", "torchmetrics")


def calls_all_gather(cls: type) -> bool:
    """Then all ranks must run the same number of steps."""
    return any("all_gather" in code.co_names for _, code in _users_methods(cls))


@cache
def step_sets_attributes(cls: type) -> bool:
    """Then a rank that skipped `training_step` would fall behind, for example on a counter."""
    return bool(_assigned(_users_methods(cls), {"training_step", "forward"}))


@cache
def attributes_set_by(entry_points: frozenset[str], classes: frozenset[type]) -> set[str]:
    """The attributes that these methods assign, by themselves or through other members of these classes."""
    members = [member for cls in classes for member in _users_members(cls)]
    getters = [(name, it.fget) for name, it in members if isinstance(it, property)]
    cached = [(name, it.func) for name, it in members if isinstance(it, cached_property)]
    return _assigned(_code_of(members + getters + cached), set(entry_points)) | dict(cached).keys()


def _assigned(methods: list[tuple[str, CodeType]], reached: set[str]) -> set[str]:
    while more := {name for method, code in methods if method in reached for name in code.co_names} - reached:
        reached |= more
    instructions = (it for method, code in methods if method in reached for it in dis.get_instructions(code))
    return {it.argval for it in instructions if it.opname == "STORE_ATTR"}


def _users_methods(cls: type) -> list[tuple[str, CodeType]]:
    return _code_of(_users_members(cls))


def _users_members(cls: type) -> list[tuple[str, Any]]:
    owners = [owner for owner in cls.__mro__ if owner.__module__.partition(".")[0] not in _LIBRARIES]
    return [member for owner in owners for member in vars(owner).items()]


def _code_of(members: list[tuple[str, Any]]) -> list[tuple[str, CodeType]]:
    unwrapped = [(name, inspect.unwrap(it)) for name, it in members if inspect.isfunction(it)]
    return [(name, method.__code__) for name, method in unwrapped if inspect.isfunction(method)]
