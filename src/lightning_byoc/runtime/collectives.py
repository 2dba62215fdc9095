"""Observe the collectives of the user's code as they run, and compare each with the other ranks'."""

import inspect
import sys
import zlib
from collections.abc import Callable, Mapping
from functools import wraps
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_byoc.runtime.distributed import DistContext

_BARRIERS = ("barrier", "monitored_barrier")
_COPYING = ("broadcast", "broadcast_object_list", "scatter", "scatter_object_list")
# The result of each of these holds every rank's data.
_COMBINING = (
    *("all_reduce", "reduce", "reduce_scatter", "reduce_scatter_tensor", "all_to_all", "all_to_all_single"),
    *("all_gather", "all_gather_into_tensor", "all_gather_object", "gather", "gather_object"),
)
# The argument that must have the same shape on every rank. Other collectives allow uneven ones.
_SHAPED = {"all_gather": "tensor_list", "all_gather_into_tensor": "output_tensor"} | dict.fromkeys(
    ("all_reduce", "reduce", "broadcast", "gather"), "tensor"
)
_FRAMEWORKS = ("torch", "lightning", "lightning_utilities", "torchmetrics", "lightning_byoc", "contextlib")


def observe_collectives(ranks: DistContext) -> None:
    """Call this before the user's code is imported, which may take these functions by name."""
    is_initialized = dist.is_initialized
    vars(dist)["is_initialized"] = lambda: not ranks.peers.are_hidden and is_initialized()
    for name in (*_BARRIERS, *_COPYING, *_COMBINING) if ranks.world > 1 else ():
        vars(dist)[name] = _observed(ranks, name, getattr(dist, name))


def meet(ranks: DistContext, what: str) -> None:
    """Wait until every rank is about to make this call. Another call could abort the process, or hang it."""
    peers = ranks.peers
    peers.before_meeting()
    place = f"{what} at {users_line()}"
    signature = zlib.crc32(what.encode())
    highest, negated_lowest = ranks.all_reduce_max(signature, -signature, place=place)
    if highest != -negated_lowest:
        calls, places = zip(*ranks.gather((what, place)), strict=True)
        other = next(rank for rank, call in enumerate(calls) if call != calls[0])
        is_same_call = calls[0].split()[0] == calls[other].split()[0]
        peers.mismatch({0: places[0], other: places[other]}, is_same_call)


def users_line() -> str:
    frame: Any = sys._getframe()
    while frame.f_back and package_of(frame) in _FRAMEWORKS:
        frame = frame.f_back
    return f"{frame.f_code.co_filename.rpartition('/')[2]}:{frame.f_lineno}"


def package_of(frame: Any) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def _observed(ranks: DistContext, name: str, stock: Callable[..., Any]) -> Callable[..., Any]:
    signature, peers = inspect.signature(stock), ranks.peers

    @wraps(stock)
    def collective(*arguments: Any, **keywords: Any) -> Any:
        if torch.compiler.is_compiling():
            return stock(*arguments, **keywords)
        given, caller = signature.bind(*arguments, **keywords).arguments, sys._getframe(1)
        group = given.get("group")
        # FSDP's own collectives and those of DDP's hooks are too many to check, and always match.
        is_strategys = caller.f_globals.get("__name__", "").startswith(
            ("torch.distributed.fsdp", "torch.distributed.algorithms", "lightning_byoc")
        )
        if group is ranks.group or is_strategys:
            return stock(*arguments, **keywords)
        peers.on_collective(name, name in _COMBINING and package_of(caller) != "torchmetrics")
        if dist.get_world_size(group) == ranks.world:
            meet(ranks, _describe(name, given))
            if name in _BARRIERS:
                peers.on_barrier(None)
            if name == "barrier" and not given.get("async_op"):
                return None  # the meeting was one, and pairs with the strategy's
        return stock(*arguments, **keywords)

    return collective


def _describe(name: str, given: Mapping[str, Any]) -> str:
    shaped = given.get(_SHAPED.get(name, ""), [])
    tensors = [it for it in (shaped if isinstance(shaped, list) else [shaped]) if isinstance(it, Tensor)]
    shapes = [f"of {it.dtype}{list(it.shape)}" for it in tensors]
    ends = [f"with {key}={given[key]}" for key in ("src", "dst") if given.get(key)]
    return " ".join([name, *dict.fromkeys(shapes), *ends])
