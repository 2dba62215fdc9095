"""What a model's pickle calls as it loads. Stored models name these, so the names stay."""

import io
from types import MappingProxyType, MethodType
from typing import Any

import torch
from lightning import LightningDataModule, LightningModule
from torch import Tensor, nn

from lightning_byoc.compat.modules import as_tensor_of
from lightning_byoc.inference.objects.model_code import Binding, ModelCode
from lightning_byoc.snapshot.parts import Parts
from lightning_byoc.snapshot.rebuild import fill

_BASES = {it.__name__: it for it in (LightningModule, LightningDataModule, nn.Module)}


def itself(value: Any) -> Any:
    return value


def instance(cls: Any, base: str) -> Any:
    """It starts with what this version of torch or Lightning puts into one."""
    value = object.__new__(cls)
    vars(value).update(vars(_BASES[base]()))
    return value


def weight(content: Tensor, cls: Any, requires_grad: bool) -> Tensor:
    return as_tensor_of(cls, content, requires_grad)


def method(function: Any, owner: Any) -> MethodType:
    return MethodType(function, owner)


def read_only(items: dict[Any, Any]) -> Any:
    return MappingProxyType(items)


def scripted(content: bytes) -> Any:
    return torch.jit.load(io.BytesIO(content), "cpu")


def define(code: ModelCode, *arguments: Any) -> Any:
    return code.define(*arguments)


def complete(definition: Any, state: tuple[ModelCode, tuple[Binding, ...], Parts]) -> None:
    """Give a class or a function the globals that it reads, and its attributes."""
    code, bindings, parts = state
    code.bind(bindings)
    fill(definition, parts)


class Uncompiled(nn.Module):
    """It stands where `torch.compile` put its wrapper, so that the weights keep their names."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self._orig_mod = module

    def forward(self, *arguments: Any, **keywords: Any) -> Any:
        return self._orig_mod(*arguments, **keywords)

    def __getattr__(self, name: str) -> Any:
        if name == "_orig_mod" or name.startswith("__"):
            return super().__getattr__(name)
        return getattr(self._orig_mod, name)
