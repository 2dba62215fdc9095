"""Compare the ranks at a checkpoint. Their weights must agree, and what else differs is saved by rank."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch
from lightning import Trainer
from lightning_utilities import apply_to_collection
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.nn.parameter import is_lazy

from lightning_byoc.checkpoints.staging import copy_to_cpu
from lightning_byoc.runtime.checksums import checksum
from lightning_byoc.runtime.distributed import DistContext
from lightning_byoc.runtime.lessons import Lesson
from lightning_byoc.runtime.protocols import StateDict
from lightning_byoc.sagemaker.failure import NON_FINITE_ADVICE, JobError
from lightning_byoc.snapshot.arrays import array_checksum

# A section of a checkpoint, and perhaps one key within it.
Place = tuple[Any, ...]


def stops_when_diverged(trainer: Trainer, ranks: DistContext) -> bool:
    """A script may leave that to its EarlyStopping, and go on with its best checkpoint."""
    return ranks.runs_script and any(it.check_finite for it in trainer.early_stopping_callbacks)


def check_finite(weights: Mapping[str, Any], model: nn.Module, step: int) -> None:
    for name, parameter in model.named_parameters():
        value: Any = weights.get(name)
        value = value.to_local() if isinstance(value, DTensor) else value
        is_here = (
            isinstance(value, torch.Tensor) and not is_lazy(value) and value.numel() and not value.is_meta
        )
        if parameter.requires_grad and is_here:
            ends = value.abs().max() if value.is_complex() else torch.stack(value.aminmax())
            if not ends.isfinite().all():
                raise JobError(
                    f"the weights are no longer finite after {step} steps: '{name}' holds NaN or infinity, "
                    f"so they were not saved. {NON_FINITE_ADVICE}"
                )


def check_replicas_agree(model: nn.Module, ranks: DistContext) -> None:
    """Every rank must call this."""
    parameters = dict(model.named_parameters())
    everyones = ranks.gather({name: checksum(parameter) for name, parameter in parameters.items()})
    differing = [
        name for name, first in everyones[0].items() if any(it.get(name) != first for it in everyones)
    ]
    for name in differing:
        # Two kinds of CPU may round differently, which is no fault.
        own = parameters[name].detach().cpu()
        firsts = ranks.broadcast(own, 0)
        agree = ranks.gather(torch.allclose(own, firsts, rtol=1e-4, atol=1e-6, equal_nan=True))
        if not all(agree):
            ranks.peers.lessons.learn(
                Lesson.WHOLE_TRAINING if ranks.acts_as_one_device else None,
                f"the ranks' weights have drifted apart: '{name}' differs between rank 0 and rank "
                f"{agree.index(False)}. Something changes it in a way that depends on the rank or on its "
                "batch, or computes its gradient outside training_step.",
            )


def differences(checkpoint: StateDict, same: Collection[str], ranks: DistContext) -> dict[Place, Any]:
    """Where this rank's checkpoint differs from rank 0's. `same` names what need not be compared."""
    parts = {place: value for place, value in _parts(checkpoint) if not any(key in same for key in place)}
    own = {place: checksum(value) for place, value in parts.items()}
    firsts = ranks.broadcast(own, 0)
    return {place: parts[place] for place in own if own[place] != firsts.get(place)}


def gather_without_copies(state: StateDict, ranks: DistContext) -> list[StateDict]:
    """Every rank's state on rank 0. A tensor that rank 0 has too is not sent, and is stored once."""
    if ranks.world == 1:
        return [state]
    keys: dict[int, _SameAs] = {}
    tensors: dict[_SameAs, Tensor] = {}

    def note(tensor: Tensor) -> None:
        keys[id(tensor)] = key = _SameAs(f"{array_checksum(tensor)} {tensor.dtype} {tensor.shape}")
        tensors[key] = tensor

    apply_to_collection(state, Tensor, note)
    firsts = ranks.broadcast(set(tensors), 0)
    sent = apply_to_collection(
        state, Tensor, lambda it: keys[id(it)] if keys[id(it)] in firsts else copy_to_cpu(it)
    )
    return [apply_to_collection(it, _SameAs, tensors.get) for it in ranks.gather_on_first(sent)]


class _SameAs(str):
    pass


def apply_differences(checkpoint: StateDict, saved: Mapping[Place, Any]) -> None:
    for (section, *key), value in saved.items():
        if key:
            checkpoint.setdefault(section, {})[key[0]] = value
        else:
            checkpoint[section] = value


def _parts(checkpoint: StateDict) -> Iterator[tuple[Place, Any]]:
    for section, content in checkpoint.items():
        # Elsewhere a rank may have other keys than rank 0, so the section is compared as a whole.
        if section in ("callbacks", "state_dict", "current_model_state"):
            yield from (((section, key), value) for key, value in content.items())
        else:
            yield (section,), content
