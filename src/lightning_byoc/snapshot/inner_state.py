"""Read and set the state of an object that does not keep it in attributes."""

import array
import ctypes
import io
import random
import warnings
from collections.abc import Callable
from multiprocessing.sharedctypes import Synchronized
from operator import attrgetter, itemgetter
from typing import Any, NamedTuple

import numpy as np
import torch


class Accessors(NamedTuple):
    read: Callable[[Any], Any]
    write: Callable[[Any, Any], Any]


def _attribute(name: str) -> Accessors:
    return Accessors(attrgetter(name), lambda owner, state: setattr(owner, name, state))


def _position(file: Any) -> int | None:
    """What has been written is restored with the job's files."""
    return None if file.closed or file.writable() or not file.seekable() else int(file.tell())


# A pickle of one of these would make a new object, or would not load under another version.
GENERATORS: dict[type, Accessors] = {
    torch.Generator: Accessors(torch.Generator.get_state, torch.Generator.set_state),
    random.Random: Accessors(random.Random.getstate, random.Random.setstate),
    np.random.RandomState: Accessors(lambda it: it.get_state(legacy=False), np.random.RandomState.set_state),
    np.random.BitGenerator: _attribute("state"),
    np.random.Generator: Accessors(
        attrgetter("bit_generator.state"), lambda it, state: setattr(it.bit_generator, "state", state)
    ),
}
_REFILLED = Accessors(itemgetter(slice(None)), lambda it, state: it.__setitem__(slice(None), state))
_ACCESSORS: dict[type, Accessors] = {
    **GENERATORS,
    **dict.fromkeys((bytearray, array.array), _REFILLED),
    **dict.fromkeys((Synchronized, ctypes.c_int.__mro__[1]), _attribute("value")),
    **dict.fromkeys(
        (io.TextIOWrapper, io.BufferedReader),
        Accessors(_position, lambda file, place: place is None or file.seek(place)),
    ),
}


def accessors_of(cls: type) -> Accessors | None:
    return next((it for base, it in _ACCESSORS.items() if issubclass(cls, base)), None)


def is_generator(value: Any) -> bool:
    return issubclass(type(value), tuple(GENERATORS))


def reduced(value: Any, protocol: int = 4) -> Any:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # itertools warns from Python 3.12 on
        return value.__reduce_ex__(protocol)


def split_state(value: Any) -> tuple[Any, Any]:
    """What only a new object could take, and what `write_state` can put into this one."""
    if accessors := accessors_of(type(value)):
        return None, accessors.read(value)
    if isinstance(recipe := reduced(value, protocol=5), str):
        return None, None
    arguments, state, items, pairs = (*recipe, None, None, None)[1:5]
    if not (hasattr(value, "__setstate__") or type(state) is dict):
        return (arguments, state, [*(items or ())], [*(pairs or ())]), None
    return (arguments, [*(items or ())], [*(pairs or ())]), state


def write_state(value: Any, state: Any) -> None:
    if accessors := accessors_of(type(value)):
        accessors.write(value, state)
    elif state is not None and hasattr(value, "__setstate__"):
        value.__setstate__(state)
    elif state is not None:
        vars(value).update(state)
