"""Give a trained model other arguments: it takes over what those change in a newly built one."""

from collections.abc import Collection
from contextlib import suppress
from pathlib import PurePath
from types import FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from lightning_byoc.inference.objects.left_out import LeftOut
from lightning_byoc.snapshot.parts import ABSENT
from lightning_byoc.snapshot.writer import Writer


class Takeover:
    def __init__(self, arguments: Collection[str], lost: Collection[str]) -> None:
        """`arguments` are the names of those that change. What the export has `lost` is taken over too."""
        self._arguments, self._lost = arguments, lost
        self._seen: set[int] = set()

    def apply(self, trained: Any, old: Any, new: Any) -> None:
        """`old` was built with the recorded arguments, and is ABSENT if those no longer work."""
        self._seen.add(id(trained))
        mine, before, after = (_parts_of(it) for it in (trained, old, new))
        for name, value in after.items():
            own, earlier = mine.get(name, ABSENT), before.get(name, ABSENT)
            if _can_enter(own, value) and (old is ABSENT or _can_enter(earlier, value)):
                if id(own) not in self._seen and own is not value:
                    self.apply(own, earlier, value)
            elif type(own) is LeftOut or (own is None and name in self._lost):
                mine[name] = value
            elif old is ABSENT:
                if name in self._arguments or isinstance(value, str | PurePath):
                    mine[name] = value
            elif _differs(earlier, value):
                mine[name] = value
        for name in before.keys() - after.keys():
            mine.pop(name, None)
        # A closure that was taken over still refers to the new module.
        if isinstance(new, nn.Module):
            new.__dict__ = mine


def _parts_of(value: Any) -> dict[Any, Any]:
    return {} if value is ABSENT else value if isinstance(value, dict) else vars(value)


def _can_enter(first: Any, second: Any) -> bool:
    if type(first) is not type(second) or isinstance(first, Tensor | type | FunctionType | ModuleType):
        return False
    cls: Any = type(first)
    is_plain = bool(cls.__dictoffset__) and cls.__reduce_ex__ is object.__reduce_ex__
    return isinstance(first, dict | nn.Module) or (is_plain and not isinstance(first, list | MethodType))


def _differs(first: Any, second: Any) -> bool:
    if type(first) is not type(second):
        return True
    if isinstance(first, nn.Parameter):
        return bool(first.shape != second.shape)
    with suppress(Exception):
        ours, theirs = _pickled(first), _pickled(second)
        return len(ours) != len(theirs) or not all(map(torch.equal, ours, theirs))
    return False


def _pickled(value: Any) -> list[Tensor]:
    (writer := _WithoutModules()).add(value)
    return writer.finish()


class _WithoutModules(Writer):
    def persistent_id(self, value: Any) -> Any:
        return type(value).__name__.encode() if isinstance(value, nn.Module) else super().persistent_id(value)
