"""What `load_from_checkpoint` restores besides the weights, and the file that carries it in an export."""

import pickle
from pathlib import Path

import torch
from lightning import LightningDataModule, LightningModule, Trainer
from lightning.pytorch.utilities.model_helpers import is_overridden

from lightning_byoc.checkpoints.serialization import from_plain, is_saveable, to_plain
from lightning_byoc.checkpoints.staging import copy_to_cpu
from lightning_byoc.checkpoints.stored_objects import with_objects
from lightning_byoc.compat.checkpoints import dump_checkpoint
from lightning_byoc.compat.trainer import datamodule_of
from lightning_byoc.runtime.protocols import StateDict
from lightning_byoc.sagemaker.failure import JobError
from lightning_byoc.sagemaker.model_folder import STATE
from lightning_byoc.sagemaker.secret_values import masked
from lightning_byoc.snapshot.reader import Surroundings

# The sections of a checkpoint that only training needs.
_TRAINING_ONLY = ("state_dict", "loops", "current_model_state", "averaging_state")
_EMPTIED: StateDict = {"optimizer_states": [], "lr_schedulers": [], "callbacks": {}}


def capture_model_state(trainer: Trainer, checkpoint: StateDict | None = None) -> StateDict:
    """A small checkpoint without weights. Unless the full one is given, every rank must call this."""
    model = trainer.lightning_module
    data = datamodule_of(trainer)
    state: StateDict = {}
    if any(is_overridden(hook, model) for hook in ("on_save_checkpoint", "on_load_checkpoint")):
        dumped = (checkpoint or dump_checkpoint(trainer)).items()
        state = {key: it for key, it in dumped if key not in _TRAINING_ONLY and "hparams_" not in key}
        state |= _EMPTIED
        state.pop("datamodule_hyper_parameters", None)
    elif data and (
        data_state := checkpoint.get(type(data).__qualname__) if checkpoint else data.state_dict()
    ):
        state[type(data).__qualname__] = data_state
    state["hyper_parameters"] = masked({name: it for name, it in model.hparams.items() if is_saveable(it)})
    copy: StateDict = from_plain(to_plain(state, snapshot=copy_to_cpu, pickles=True))
    return copy


def restore_model_state(model: LightningModule, state: StateDict, weights: StateDict) -> None:
    """Call this before the weights are loaded, as Lightning does."""
    if "global_step" in state:
        model.on_load_checkpoint(with_objects(state, Surroundings()) | {"state_dict": dict(weights)})


def restore_data_state(data: LightningDataModule | None, state: StateDict) -> None:
    if data and (key := type(data).__qualname__) in state:
        data.load_state_dict(with_objects(state[key], Surroundings()))


def write_exported_state(folder: Path, content: StateDict) -> None:
    torch.serialization.save(to_plain(content), folder / STATE)


def read_exported_state(folder: Path, config: StateDict) -> StateDict:
    """The parts `checkpoint`, `state_dict`, `arguments` and `data_arguments`. Format 1 has none of them."""
    empty: StateDict = {part: {} for part in ("checkpoint", "state_dict", "arguments", "data_arguments")}
    if config["format_version"] == 1:
        return empty
    try:
        return empty | dict(from_plain(torch.load(folder / STATE, "cpu", weights_only=True)))
    except (OSError, EOFError, RuntimeError, pickle.UnpicklingError) as error:
        raise JobError(f"{folder / STATE} cannot be read: {error}") from error
