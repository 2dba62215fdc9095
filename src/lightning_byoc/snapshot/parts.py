"""Any object as a dictionary of its parts, each of which can be set in place."""

from collections import OrderedDict, deque
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from itertools import chain
from operator import attrgetter, is_
from queue import Queue
from types import CellType, FunctionType, MemberDescriptorType, ModuleType
from typing import Any

import numpy as np
import torch
from lightning import Trainer
from torch import Tensor

from lightning_byoc.compat.attributes import TENSOR_HOOKS, TRAINER_SETTINGS, frameworks_own
from lightning_byoc.compat.trainer import callbacks_of, set_callbacks
from lightning_byoc.snapshot.arrays import local_part
from lightning_byoc.snapshot.inner_state import split_state, write_state
from lightning_byoc.snapshot.kinds import CONTAINERS, HOLDERS, Kind, kind_of

# A part's key is the name of an attribute, a dictionary's key within a tuple, or one of these.
CONTENT, ORDER, MEMORY = "<content>", "<order>", "<memory>"
Parts = dict[Any, Any]
# The value of a part that the object does not have.
ABSENT: Any = object()
_KEYS = {str, int, bool, float, bytes, type(None)}
_SET_BY_NAME = (type, Trainer, Tensor, FunctionType)
_EQUAL_AS_VALUES = _KEYS | {tuple, torch.dtype}


class Items(tuple[Any, ...]):
    """What a container holds, in order."""


def is_same(first: Any, second: Any) -> bool:
    if first is second:
        return True
    if (cls := type(first)) is not type(second):
        return False
    if cls is Items or cls is tuple:
        return len(first) == len(second) and (
            all(map(is_, first, second)) or all(map(is_same, first, second))
        )
    return cls in _EQUAL_AS_VALUES and bool(first == second)


def attributes_of(value: Any) -> Parts:
    cls: Any = type(value)
    if cls in CONTAINERS or cls is tuple:
        return {}
    if issubclass(cls, type):
        own = {name: it for name, it in vars(value).items() if name[:2] != "__" or type(it) is FunctionType}
        own.pop("_abc_impl", None)
        return own | {"__bases__": value.__bases__}
    if issubclass(cls, ModuleType):
        return {name: it for name, it in vars(value).items() if name[:2] != "__"}
    if hasattr(cls, "__tensor_flatten__"):  # its attributes are its content
        return {"requires_grad": value.requires_grad}
    found: Parts = {"__class__": cls}
    for name in _special_attributes(cls):
        with suppress(AttributeError, ValueError):  # an empty slot or cell
            found[name] = attrgetter(name)(value)
    if issubclass(cls, Trainer):
        del found["__class__"]
        found["callbacks"] = Items(it for it in callbacks_of(value) if kind_of(it) is not Kind.HANDLE)
    elif cls.__dictoffset__ and not issubclass(cls, (Queue, *HOLDERS)) and vars(value) is not value:
        found |= vars(value)
        for name in frameworks_own(cls).intersection(found):
            del found[name]
    if issubclass(cls, Tensor) and value.is_leaf:
        found |= {"requires_grad": value.requires_grad, "grad": value.grad}
    return found


@cache
def _special_attributes(cls: type) -> tuple[str, ...]:
    """Those that are not in an object's `__dict__`."""
    named: dict[type, tuple[str, ...]] = {
        **HOLDERS,
        FunctionType: ("__closure__", "__defaults__", "__kwdefaults__"),
        CellType: ("cell_contents",),
        Queue: ("queue", "unfinished_tasks"),
        Tensor: TENSOR_HOOKS,
        Trainer: TRAINER_SETTINGS,
    }
    slotted = [base for base in cls.__mro__ if "__slots__" in vars(base)]
    slots = [name for base in slotted for name, it in vars(base).items() if type(it) is MemberDescriptorType]
    return (*slots, *(name for base, names in named.items() if issubclass(cls, base) for name in names))


def items_of(container: Any) -> Parts:
    if isinstance(container, dict) and all(type(key) in _KEYS for key in container):
        items = {(key,): it for key, it in _base_of(container).items(container)}
        return items | {ORDER: Items(container)} if items else {}
    return {CONTENT: Items(elements_of(container))}


def elements_of(container: Any) -> Iterable[Any]:
    """A dictionary's keys and values come in turns."""
    if isinstance(container, dict):
        return chain.from_iterable(_base_of(container).items(container))
    elements: Iterable[Any] = container.flat if isinstance(container, np.ndarray) else container
    return elements


def content_of(value: Any) -> Any:
    """All that is not in an attribute. It may share memory with the value."""
    if isinstance(value, Tensor):
        return local_part(value).detach()
    if isinstance(value, np.ndarray):
        return value.view(np.ndarray)
    return Items(elements_of(value)) if isinstance(value, CONTAINERS) else split_state(value)[1]


def read_part(owner: Any, key: Any) -> Any:
    if type(key) is tuple:
        return dict.get(owner, key[0], ABSENT)
    return content_of(owner) if key in (CONTENT, MEMORY) else attributes_of(owner).get(key, ABSENT)


def write_part(owner: Any, key: Any, value: Any) -> None:
    """Around the owner's own methods, which may refuse, count or register what they are given."""
    cls: Any = type(owner)
    if type(key) is tuple:
        if value is not ABSENT:
            _base_of(owner).__setitem__(owner, key[0], value)
        elif key[0] in owner:
            _base_of(owner).__delitem__(owner, key[0])
    elif key == ORDER:
        base, places = _base_of(owner), {} if value is ABSENT else {it: n for n, it in enumerate(value)}
        for name in sorted(base.keys(owner), key=lambda it: places.get(it, len(places))):
            base.__setitem__(owner, name, base.pop(owner, name))
    elif key == CONTENT:
        _write_content(owner, value)
    elif key == MEMORY:
        owner.data = value
    elif isinstance(owner, Trainer) and key == "callbacks":
        first, *last = (it for it in callbacks_of(owner) if kind_of(it) is Kind.HANDLE)  # the job's own
        set_callbacks(owner, [first, *value, *last])
    elif issubclass(cls, _SET_BY_NAME) or key in ("__class__", *_special_attributes(cls)):
        *path, name = key.split(".")
        holder = attrgetter(".".join(path))(owner) if path else owner
        plain: Any = type if isinstance(holder, type) else object
        plain.__delattr__(holder, name) if value is ABSENT else plain.__setattr__(holder, name, value)
    elif value is ABSENT:
        vars(owner).pop(key, None)
    else:
        vars(owner)[key] = value


def _write_content(owner: Any, content: Any) -> None:
    if isinstance(owner, Tensor) and owner.layout is not torch.strided:
        owner.data = content.to(owner.device, copy=True)
    elif isinstance(owner, Tensor):
        with torch.inference_mode(owner.is_inference()):
            target = local_part(owner).detach()
            if target.shape != content.shape:
                raise ValueError(f"it had the shape {[*content.shape]}, and now has {[*target.shape]}")
            target.copy_(content)
    elif isinstance(owner, np.ndarray):
        if owner.shape != content.shape:
            raise ValueError(f"it had the shape {[*content.shape]}, and now has {[*owner.shape]}")
        np.copyto(owner, content)
    elif isinstance(owner, CONTAINERS):
        base, content = _base_of(owner), () if content is ABSENT else content
        base.clear(owner)
        if isinstance(owner, dict):
            for key, item in zip(content[::2], content[1::2], strict=True):
                base.__setitem__(owner, key, item)
        else:
            getattr(base, "update" if isinstance(owner, set) else "extend")(owner, content)
    else:
        write_state(owner, content)


def _base_of(container: Any) -> Any:
    return next(it for it in (OrderedDict, dict, list, set, deque) if isinstance(container, it))
