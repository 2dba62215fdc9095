"""Write `model.safetensors` one tensor at a time, so that no host has to hold a split model."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from lightning_byoc.checkpoints.serialization import raw_bytes
from lightning_byoc.runtime.protocols import StateDict
from lightning_byoc.sagemaker.model_folder import STATE, WEIGHTS


def write_weights(folder: Path | None, weights: StateDict, full_tensor: Callable[[Any], Any]) -> StateDict:
    """Return what safetensors cannot hold. A rank that only contributes its parts has no folder."""
    # With the widest types first, every tensor in the file is aligned.
    names = sorted(filter(lambda it: _fits(weights[it]), weights), key=lambda it: -weights[it].element_size())
    rest = {name: full_tensor(value) for name, value in weights.items() if not _fits(value)}
    if folder is None:
        for name in names:
            full_tensor(weights[name])
        return {}
    header = _header({name: weights[name] for name in names})
    unfinished = folder / f"{WEIGHTS}.partial"
    with unfinished.open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        for name in names:
            file.write(raw_bytes(full_tensor(weights[name])))
    # Only now is there something to put in an earlier model's place.
    for stale in ("config.json", STATE):
        (folder / stale).unlink(missing_ok=True)
    unfinished.replace(folder / WEIGHTS)
    return rest


def _fits(value: Any) -> bool:
    is_dense = isinstance(value, torch.Tensor) and value.layout is torch.strided
    return is_dense and not (value.is_quantized or value.is_complex())


def _header(tensors: dict[str, torch.Tensor]) -> bytes:
    entries, end = {}, 0
    for name, tensor in tensors.items():
        start, end = end, end + tensor.numel() * tensor.element_size()
        # The library keeps its names for types private, so it is asked to save an empty tensor.
        kind = json.loads(safetensors.torch.save({"": torch.empty(0, dtype=tensor.dtype)})[8:])[""]["dtype"]
        entries[name] = {"dtype": kind, "shape": list(tensor.shape), "data_offsets": [start, end]}
    header = json.dumps(entries, separators=(",", ":")).encode()
    return header + b" " * (-len(header) % 8)
