"""Average the gradients after a backward pass, for the models that DDP's wrapper cannot follow."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import reduce
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from lightning_byoc.compat.pytorch import gradient_hooks
from lightning_byoc.runtime.distributed import DistContext, Written

_NONE, _DENSE, _SPARSE = range(3)


def needs_late_averaging(model: nn.Module) -> bool:
    """DDP refuses a lazy layer, and would move the rows of a sparse one that only a filler batch has used."""
    is_sparse = any(getattr(part, "sparse", False) is True for part in model.modules())
    return is_sparse or any(map(is_lazy, model.parameters()))


def copy_first_ranks_weights(model: nn.Module) -> ExitStack:
    """A lazy layer's follow when it makes them, for as long as the result stays open."""

    def copy(module: nn.Module, recurse: bool) -> None:
        for tensor in (*module.parameters(recurse), *module.buffers(recurse)):
            if not is_lazy(tensor):
                dist.broadcast(packed := tensor.detach().contiguous(), 0)
                tensor.data = packed if not tensor.is_contiguous() else tensor.data

    def copy_once(module: nn.Module, _inputs: Any) -> None:
        handles.pop(module).remove()
        copy(module, recurse=False)

    copy(model, recurse=True)
    lazy = [it for it in model.modules() if any(map(is_lazy, it.parameters(recurse=False)))]
    handles = {module: module.register_forward_pre_hook(copy_once) for module in lazy}
    hooks = ExitStack()
    for handle in handles.values():
        hooks.callback(handle.remove)
    return hooks


@contextmanager
def averaging_gradients(model: nn.Module, ranks: DistContext, counts: bool) -> Iterator[None]:
    """Surrounds a backward pass. `counts` is False for one over a filler batch.

    A parameter's hooks get the average, as they would get the whole gradient on one device.
    """
    parameters = [it for it in model.parameters() if not is_lazy(it)]
    earlier = [parameter.grad for parameter in parameters]
    for parameter in parameters:
        parameter.grad = None
    hooked = [] if ranks.written is Written.FOR_DDP else filter(gradient_hooks, parameters)
    hooks = {parameter: gradient_hooks(parameter).copy() for parameter in hooked}
    for parameter in hooks:
        gradient_hooks(parameter).clear()
    try:
        yield
    finally:
        for parameter, held_back in hooks.items():
            gradient_hooks(parameter).update(held_back)
    own = [parameter.grad if counts else None for parameter in parameters]
    kinds = torch.tensor([_NONE if it is None else _SPARSE if it.is_sparse else _DENSE for it in own])
    ranks.waiting(dist.all_reduce, kinds, dist.ReduceOp.MAX, ranks.group)
    for parameter, kind, new, old in zip(parameters, kinds.tolist(), own, earlier, strict=True):
        if kind != _NONE:
            new = (
                _sparse_sum(parameter, new, ranks) if kind == _SPARSE else _sum(parameter, new)
            ) / ranks.world
            for hook in hooks.get(parameter, {}).values():
                new = new if (changed := hook(new)) is None else changed
        # A parameter that no rank has used keeps no gradient, or momentum would move it.
        parameter.grad = old if new is None else new if old is None else old + new


def _sum(parameter: Tensor, gradient: Tensor | None) -> Tensor:
    total = (torch.zeros_like(parameter) if gradient is None else gradient).contiguous()
    dist.all_reduce(total)
    return total


def _sparse_sum(parameter: Tensor, gradient: Tensor | None, ranks: DistContext) -> Tensor:
    """NCCL has no sparse collectives."""
    parts = ranks.gather(None if gradient is None else gradient.cpu())
    # A tied weight's gradient is dense on a rank that has also used it in a dense layer.
    present = sorted((it for it in parts if it is not None), key=lambda it: it.is_sparse)
    return reduce(torch.add, present).to(parameter.device)
