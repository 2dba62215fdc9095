"""Weights that pruning or a parametrization computes from other tensors, under other names."""

from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize, prune

from lightning_byoc.runtime.protocols import StateDict


def computed_weights(model: nn.Module) -> dict[str, tuple[Any, str]]:
    """Each one's module and attribute, by the name that it would have in a plain model."""
    found: dict[str, tuple[Any, str]] = {}
    for path, module in model.named_modules():
        buffers = dict(module.named_buffers(recurse=False))
        names = [name.removesuffix("_mask") for name in buffers if _is_mask(module, name)]
        if parametrize.is_parametrized(module):
            names += dict(module.get_submodule("parametrizations").named_children())
        found |= {f"{path}.{name}".removeprefix("."): (module, name) for name in names}
    return found


def folded(state: StateDict, model: nn.Module, keep: Collection[str] = ()) -> StateDict:
    """The model's state with plain weights in place of computed ones, other than those in `keep`."""
    state = state.copy()
    for key, (module, name) in computed_weights(model).items():
        if key in keep:
            continue
        if parametrize.is_parametrized(module, name):
            prefix = f"{key.removesuffix(name)}parametrizations.{name}."
            for part in [part for part in state if part.startswith(prefix)]:
                del state[part]
            state[key] = _evaluated(module, name)
        else:
            state[key] = state.pop(f"{key}_orig") * state.pop(f"{key}_mask")
    return state


def fit_to(model: nn.Module, state: Mapping[str, Any]) -> None:
    """Make a weight plain again wherever the state holds a plain one."""
    for key, (module, name) in computed_weights(model).items():
        if key in state and parametrize.is_parametrized(module, name):
            parametrize.remove_parametrizations(module, name)
        elif key in state:
            prune.remove(module, name)


def restore_pruning(model: nn.Module, saved: Mapping[str, tuple[Tensor, Tensor]]) -> None:
    for key, (original, mask) in saved.items():
        path, _, name = key.rpartition(".")
        module = model.get_submodule(path)
        if not _is_mask(module, f"{name}_mask"):
            prune.identity(module, name)
        getattr(module, f"{name}_orig").data.copy_(original)
        getattr(module, f"{name}_mask").copy_(mask)


def _is_mask(module: nn.Module, name: str) -> bool:
    return name.endswith("_mask") and hasattr(module, name) and hasattr(module, f"{name[:-5]}_orig")


@torch.no_grad()
def _evaluated(module: nn.Module, name: str) -> Tensor:
    """In eval mode, because spectral normalisation would otherwise take another step."""
    functions = module.get_submodule(f"parametrizations.{name}")
    was_training = functions.training
    weight: Tensor = functions.eval()().cpu().clone()
    functions.train(was_training)
    return weight
