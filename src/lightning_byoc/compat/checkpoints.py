"""Lightning's checkpoint without its file, and the callbacks that it does not restore rightly."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from lightning import Trainer
from lightning.pytorch.callbacks import ModelPruning, SpikeDetection

from lightning_byoc.compat.patching import patch_method
from lightning_byoc.compat.trainer import callbacks_of


def dump_checkpoint(trainer: Trainer) -> dict[str, Any]:
    """What `save_checkpoint` would write, without the file. The job keeps the loaders' places itself."""
    with patch_method(trainer.fit_loop, "saves_streams", False):
        return trainer._checkpoint_connector.dump_checkpoint(weights_only=False)


def restore_again(trainer: Trainer, checkpoint: dict[str, Any]) -> None:
    """Everything but the loops. The Trainer offers this only before its start hooks."""
    connector = trainer._checkpoint_connector
    connector._loaded_checkpoint = dict(checkpoint)
    connector.restore_model()
    connector.restore_datamodule()
    connector.restore_callbacks()
    connector.restore_optimizers_and_schedulers()
    connector._loaded_checkpoint = {}


def calling_before_load(trainer: Trainer, call: Callable[[], None]) -> AbstractContextManager[None]:
    """No hook runs after `configure_model` and before a checkpoint is loaded, if there is one."""
    connector = trainer._checkpoint_connector
    load = connector._restore_modules_and_callbacks

    def calling(*arguments: Any, **keywords: Any) -> None:
        call()
        load(*arguments, **keywords)

    return patch_method(connector, "_restore_modules_and_callbacks", calling)


def repair_spike_detection(trainer: Trainer) -> None:
    """Its `load_state_dict` looks for the running mean under a name that it does not have."""
    for callback in (it for it in callbacks_of(trainer) if isinstance(it, SpikeDetection)):
        vars(callback).setdefault("running", callback.running_mean)


def lottery_tickets(trainer: Trainer) -> list[tuple[torch.Tensor, torch.Tensor]]:
    """Each weight that ModelPruning resets, with the copy that it resets it to.

    The first reset makes the two share their memory, which a resumed job must do again.
    """
    pairs = []
    for callback in (it for it in callbacks_of(trainer) if isinstance(it, ModelPruning)):
        for layer in (callback._original_layers or {}).values():
            for place, name in layer["names"]:
                module = callback._parameters_to_prune[place][0]
                weight = getattr(module, f"{name}_orig", getattr(module, name))
                pairs.append((weight, getattr(layer["data"], name)))
    return pairs
