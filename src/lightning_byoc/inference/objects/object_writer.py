"""Pickle a trained model without its weights, its training data, its secrets and the job around it."""

import copyreg
import io
import logging
import os
import pickle
from collections import OrderedDict, deque
from collections.abc import Callable, Collection, ItemsView, Iterable, KeysView, Mapping, ValuesView
from functools import partial
from pathlib import PurePath
from types import BuiltinFunctionType, FunctionType, MappingProxyType, MethodType, ModuleType
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from lightning import LightningDataModule
from torch import Tensor, nn

from lightning_byoc.compat.attributes import TENSOR_HOOKS
from lightning_byoc.compat.modules import (
    base_name,
    before_compiling,
    is_hook_table,
    module_state,
    own_class,
    unwrapped_hook,
)
from lightning_byoc.inference.objects import rebuild
from lightning_byoc.inference.objects.code_writer import CODE, CodeWriter
from lightning_byoc.inference.objects.left_out import LeftOut
from lightning_byoc.inference.objects.model_secrets import Secrets
from lightning_byoc.inference.objects.records import Records
from lightning_byoc.runtime.user_modules import is_users_module
from lightning_byoc.snapshot.arrays import is_dense
from lightning_byoc.snapshot.inner_state import reduced
from lightning_byoc.snapshot.kinds import LOCKS
from lightning_byoc.snapshot.writer import Raw, Writer, is_handle

DATA_MODULE = "the data module"
_ELSEWHERE = "absolute-path"
_PROTOCOL = 3
# A larger dict is a table, such as a vocabulary, whose keys are no names.
_NAMED_ITEMS = 200
_PLAIN = {bool, float, bytes, type(None)}
_VIEWS = (KeysView, ValuesView, ItemsView)
_SPLITTING = ("torch.distributed.fsdp.", "torch.distributed._composable.")
_END_OF_KEPT = object()


class _Weight(NamedTuple):
    name: str
    like: Tensor


class _Lost(NamedTuple):
    # Below zero, where no record's is.
    number: int


class ObjectWriter(Writer):
    def __init__(
        self,
        weights: Mapping[int, str],
        records: Records | None,
        kept: Collection[str],
        secrets: Secrets,
        portable: Callable[[str], str],
    ) -> None:
        """`weights` names, by `id`, the tensors of the weights file. Records with a `kept` name stay in."""
        super().__init__()
        self._weights, self._kept, self._secrets, self._portable = weights, kept, secrets, portable
        self.records = records
        self.code = CodeWriter()
        # By `id`: what has been stored, and the nearest name of each value.
        self.stored: dict[int, Any] = {}
        self._names: dict[int, tuple[str, Any]] = {}
        self._depth_in_kept = 0
        # By `id`, each record's number, name and value.
        self.left_out: dict[int, tuple[int, str, Any]] = {}
        # What no pickle can hold, such as a connection, with its name. Each is None in the export.
        self.lost: list[tuple[str, Any]] = []
        # Each path of this host, by its name in a model.
        self.paths: dict[str, str] = {}

    def persistent_id(self, value: Any) -> Any:
        """Text within such a reference is bytes, so that it does not come here again."""
        cls = type(value)
        if cls in _PLAIN:
            return None
        if cls is int:
            # Code often keeps a value for each layer under its `id`.
            return (b"id", self.stored[value]) if isinstance(self.stored.get(value), nn.Module) else None
        if value is _END_OF_KEPT:
            self._depth_in_kept -= 1
            return b"value", None
        if value is CODE:
            return (b"code",)
        if cls is _Weight:
            return b"weight", _encoded(value.name), value.like.dtype, tuple(value.like.shape)
        if cls is _Lost:
            return b"lost", value.number
        if cls is Raw:
            return self._raw(value.tensor)
        if cls is torch.device and value.type not in ("cpu", "meta"):
            return (b"device",)
        if issubclass(cls, ModuleType):
            return b"module", _encoded(self.code.name_of(value))
        if reference := self._record(value):
            return reference
        self.stored[id(value)] = value
        if issubclass(cls, dict) and dict.__len__(value) <= _NAMED_ITEMS:
            self.note_names(dict.items(value))
        return self._text(value) if cls is str else None

    def note_names(self, items: Iterable[tuple[Any, Any]]) -> None:
        for key, value in items:
            if type(key) is str and key != "cell_contents":
                self._names[id(value)] = key, value
                self._secrets.look_at(key, value)

    def _name_of(self, value: Any) -> str:
        if isinstance(value, LightningDataModule):
            return DATA_MODULE
        return self._names.get(id(value), [f"a {type(value).__name__}"])[0]

    def _record(self, value: Any) -> Any:
        if not self.records or self._depth_in_kept or id(value) in self.stored or id(value) in self._weights:
            return None
        if not (id(value) in self.left_out or self.records.holds(value)):
            return None
        if self._name_of(value) in self._kept:
            # A table is kept whole, but a data module does not bring its datasets.
            if isinstance(value, LightningDataModule):
                return None
            self._depth_in_kept += 1
            return b"value", value, _END_OF_KEPT
        number, name, _ = self.left_out.setdefault(
            id(value), (len(self.left_out), self._name_of(value), value)
        )
        is_emptied = self.records.is_collected(value)
        empty: Any = ([] if type(value) is list else deque(maxlen=value.maxlen)) if is_emptied else None
        return b"left out", number, _encoded(name), empty

    def _text(self, text: str) -> Any:
        if (harmless := self._secrets.without(text)) is not text:
            return (b"text", _encoded(harmless)) if isinstance(harmless, str) else (b"value", harmless)
        if not (1 < len(text) < 1024 and ("." in text or "/" in text) and "\0" not in text):
            return None
        self.code.note_text(text)
        name = self._portable(text)
        is_jobs = name != text
        # A word of a vocabulary may also be the name of a file.
        may_be_file = text[0] == "/" or (id(text) in self._names and not text.endswith(".py"))
        if not (is_jobs or (may_be_file and os.path.isfile(text))):  # noqa: PTH113
            return None
        name = _ELSEWHERE + name if name[0] == "/" else name
        self.paths[name] = text
        return b"path", _encoded(name), _encoded(text), is_jobs

    def reducer_override(self, value: Any) -> Any:
        try:
            recipe = self._export_recipe(value)
        except RecursionError:
            raise
        except Exception:
            recipe = None
        if recipe is None:
            self.lost.append((self._name_of(value), value))
            return rebuild.itself, (_Lost(-len(self.lost)),)
        self.note_names(self.code.take_new_globals())
        return recipe

    def _export_recipe(self, value: Any) -> Any:
        """None for what no pickle can hold."""
        cls: Any = type(value)
        if id(value) in self._weights:
            own = cls if issubclass(cls, nn.Parameter) else Tensor
            own = nn.Parameter if own is Tensor and isinstance(value, nn.Parameter) else own
            arguments = _Weight(self._weights[id(value)], value), own, value.requires_grad and value.is_leaf
            return rebuild.weight, arguments
        if cls is FunctionType and (plain := before_compiling(value)):
            return rebuild.itself, (plain,)
        if (recipe := self.code.recipe(value)) is not None:
            return recipe
        if issubclass(cls, nn.Module | LightningDataModule):
            return self._module_recipe(value)
        if cls is MethodType:
            is_usual = getattr(type(value.__self__), value.__name__, None) is value.__func__
            is_usual |= isinstance(value.__self__, type)
            return NotImplemented if is_usual else (rebuild.method, (value.__func__, value.__self__))
        if cls in (Tensor, nn.Parameter) and is_dense(value):
            function, arguments, parts, *rest = self._tensor_recipe(value)
            parts = {name: it for name, it in (parts or {}).items() if name not in ("grad", *TENSOR_HOOKS)}
            return function, arguments, parts, *rest
        if cls in LOCKS or issubclass(cls, logging.Logger):
            return super().reducer_override(value)
        return _plain_recipe(value) or (None if is_handle(value) else self._library_recipe(value))

    def _library_recipe(self, value: Any) -> Any:
        """Its own pickle is what a library keeps readable from one version to the next."""
        cls = type(value)
        if cls in copyreg.dispatch_table:
            return NotImplemented
        is_special = cls in (np.ndarray, torch.UntypedStorage) or issubclass(cls, PurePath)
        if is_special and (recipe := self._recipe(value)):
            return recipe
        try:
            recipe = reduced(value, _PROTOCOL)
        except Exception:
            return self._recipe(value)
        if isinstance(recipe, str) and cls is not BuiltinFunctionType and self.code.is_users(value):
            return self._recipe(value)
        if isinstance(recipe, str):
            pickle.dumps(value)  # it raises if that name leads nowhere
        return recipe

    def _module_recipe(self, module: Any) -> Any:
        if isinstance(module, torch.jit.ScriptModule):
            torch.jit.save(module, content := io.BytesIO())
            return rebuild.scripted, (content.getvalue(),)
        if (plain := before_compiling(module)) is not None:
            return rebuild.Uncompiled, (plain,)
        cls: Any = own_class(module)
        if cls.__reduce__ is not object.__reduce__ or cls.__reduce_ex__ is not object.__reduce_ex__:
            return reduced(module, _PROTOCOL)
        if isinstance(state := module_state(module), dict):
            state = {name: _without_the_job(name, it) for name, it in state.items() if not _is_jobs(it)}
            # A buffer is the way to keep a table that looks like data.
            self.stored |= {id(it): it for it in state.get("_buffers", {}).values()}
            state |= {"training": False} if "training" in state else {}
        return rebuild.instance, (cls, base_name(module)), state


def _plain_recipe(value: Any) -> Any:
    cls = type(value)
    if cls is LeftOut:
        return LeftOut, (value.left_out,)
    if cls is TypeVar:
        return TypeVar, (value.__name__,)
    if cls is MappingProxyType:
        return rebuild.read_only, (dict(value),)
    if cls is np.memmap:
        return rebuild.itself, (np.array(value),)
    return (list, (list(value),)) if issubclass(cls, _VIEWS) else None


def _without_the_job(name: str, value: Any) -> Any:
    if is_hook_table(name) and any(map(_is_jobs, value.values())):
        return OrderedDict((key, hook) for key, hook in value.items() if not _is_jobs(hook))
    return value


def _is_jobs(value: Any) -> bool:
    """A hook or a wrapper that the container, or the splitting of the model, has added."""
    value = unwrapped_hook(value.func if type(value) is partial else value)
    function = value.__func__ if type(value) is MethodType else value
    if type(function) is not FunctionType:
        return False
    home, module = function.__globals__.get("__name__"), function.__module__
    return f"{module}.".startswith(_SPLITTING) or (
        str(home).startswith("lightning_byoc.") and not is_users_module(home)
    )


def _encoded(text: str) -> bytes:
    return text.encode(errors="surrogatepass")
