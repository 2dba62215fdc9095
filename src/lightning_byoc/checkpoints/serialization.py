"""Checkpoints hold only what `torch.load(weights_only=True)` accepts, so opening one runs no code.

Nor do they hold the job's secrets. Each has a stand-in, for which a restart puts the value back.
"""

import copy
import inspect
import io
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning.fabric.utilities.data import AttributeDict

from lightning_byoc.checkpoints.stored_objects import pickled
from lightning_byoc.sagemaker.failure import JobError
from lightning_byoc.sagemaker.known_secrets import with_secrets, with_stand_ins
from lightning_byoc.sagemaker.secret_values import masked

# A checkpoint is Lightning's, with the container's own state under this key.
OWN_KEY = "lightning_byoc"
# The gradients that have yet to be applied are a section of their own, because they are as large as weights.
GRADIENTS = "lightning_byoc_gradients"
_KIND = "__byoc_kind__"
_SCALARS = (type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device, torch.Size)
_MAPPINGS = (dict, OrderedDict, Counter)
_SEQUENCES = (list, tuple, set)
_FACTORIES = {kind.__name__: kind for kind in (*_MAPPINGS, *_SEQUENCES, deque, int, float, str, bool)}

Snapshot = Callable[[torch.Tensor], torch.Tensor]


class Unsaveable(JobError):
    pass


def to_plain(
    value: Any, where: str = "checkpoint", snapshot: Snapshot | None = None, pickles: bool = False
) -> Any:
    """With `snapshot`, which copies a tensor, the result shares no memory with the original.

    With `pickles`, it takes any other object too, which only `with_objects` brings back.
    """
    inner = partial(to_plain, where=where, snapshot=snapshot, pickles=pickles)
    if isinstance(value, torch.Tensor):
        return snapshot(value) if snapshot else value
    if type(value) in _SCALARS:
        return with_stand_ins(value) if type(value) is str else value
    # The form of an object could be neither a key nor an element of a set.
    if pickles and type(value) in (*_MAPPINGS, set) and not all(map(_is_key, value)):
        return _pickled(value, where, snapshot)
    if type(value) in _MAPPINGS:
        items = {inner(key): inner(it, where=f"{where}[{key!r}]") for key, it in value.items()}
        return _refilled(value, items)
    if type(value) in _SEQUENCES:
        return type(value)(map(inner, value))
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        np.save(buffer := io.BytesIO(), value)
        return {_KIND: "array", "npy": torch.frombuffer(bytearray(buffer.getvalue()), dtype=torch.uint8)}
    match value:
        case np.generic():
            return inner(value.item())
        case Path():
            return {_KIND: "path", "text": inner(str(value))}
        case deque() if not pickles or is_saveable(value):
            return {_KIND: "deque", "items": inner(list(value)), "maxlen": value.maxlen}
        case defaultdict() if not pickles or value.default_factory in _FACTORIES.values():
            factory = next((name for name, it in _FACTORIES.items() if it is value.default_factory), None)
            return {_KIND: "defaultdict", "items": inner(dict(value)), "factory": factory}
        case AttributeDict():
            return {_KIND: "attributes", "items": inner(dict(value))}
    if pickles:
        return _pickled(value, where, snapshot)
    raise Unsaveable(
        f"{where} holds a {type(value).__name__}, which could not be loaded safely. "
        "Save tensors, arrays, numbers, text, and lists or dicts of them."
    )


def is_saveable(value: Any) -> bool:
    try:
        to_plain(value)
    except Unsaveable:
        return False
    return True


def _is_key(value: Any) -> bool:
    is_tuple = type(value) is tuple
    return all(map(_is_key, value)) if is_tuple else type(value) in _SCALARS or isinstance(value, np.generic)


def _pickled(value: Any, where: str, snapshot: Snapshot | None) -> Any:
    try:
        return pickled(value, snapshot or (lambda tensor: tensor))
    except Exception as error:
        raise Unsaveable(
            f"{where} holds a {type(value).__name__}, which cannot be pickled: {error}"
        ) from error


def without_functions(state: Any) -> Any:
    """Some schedulers put a function in their state. A new scheduler has the same one already."""
    if type(state) is dict:
        return {key: without_functions(it) for key, it in state.items() if not inspect.isroutine(it)}
    return [without_functions(item) for item in state] if type(state) is list else state


def plain_hyperparameters(hyperparameters: Mapping[str, Any]) -> dict[str, Any]:
    """Those that `load_from_checkpoint` can be given with no help from us. A path becomes text."""
    plain = {}
    for name, value in hyperparameters.items():
        with suppress(Unsaveable):
            plain[name] = _builtin(value)
    return dict(masked(plain))


def _builtin(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {_builtin(key): _builtin(item) for key, item in value.items()}
    if isinstance(value, Sequence | set) and not isinstance(value, str | bytes):
        kind: Any = type(value) if type(value) in _SEQUENCES else list
        return kind(map(_builtin, value))
    if isinstance(value, np.ndarray):
        raise Unsaveable("an array would reach the constructor in its saved form.")
    return str(value) if isinstance(value, Path) or type(value) is str else to_plain(value)


def tensor_bytes(value: Any) -> int:
    if type(value) in _MAPPINGS or type(value) in _SEQUENCES:
        return sum(map(tensor_bytes, value.values() if type(value) in _MAPPINGS else value))
    return value.numel() * value.element_size() if isinstance(value, torch.Tensor) else 0


def raw_bytes(tensor: torch.Tensor) -> memoryview:
    flat = tensor.detach().cpu().contiguous().as_strided((tensor.numel(),), (1,))
    return flat.view(torch.uint8).numpy().data


def from_plain(value: Any) -> Any:
    if type(value) in _SEQUENCES:
        return type(value)(map(from_plain, value))
    if type(value) not in _MAPPINGS:
        return with_secrets(value) if type(value) is str else value
    match value.get(_KIND):
        case "array":
            return np.load(io.BytesIO(value["npy"].numpy()), allow_pickle=False)
        case "path":
            return Path(from_plain(value["text"]))
        case "deque":
            return deque(from_plain(value["items"]), value["maxlen"])
        case "defaultdict":
            return defaultdict(_FACTORIES.get(value["factory"]), from_plain(value["items"]))
        case "attributes":
            return AttributeDict(from_plain(value["items"]))
    return _refilled(value, {from_plain(key): from_plain(item) for key, item in value.items()})


def _refilled(mapping: Any, items: dict[Any, Any]) -> Any:
    # A copy keeps the layers' versions, which a state dict carries as an attribute.
    mapping = copy.copy(mapping)
    mapping.clear()
    for key, item in items.items():  # a Counter's `update` would add
        mapping[key] = item
    return mapping
