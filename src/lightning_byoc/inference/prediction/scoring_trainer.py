"""A Trainer that only stands by while a model predicts, for the hooks that ask it for its state."""

import inspect
import logging
from collections.abc import Mapping
from typing import Any

from lightning import LightningModule, Trainer
from lightning.pytorch.trainer.states import RunningStage, TrainerFn, TrainerStatus


class ScoringTrainer(Trainer):
    datamodule: Any = None

    def __init__(self, config: Mapping[str, Any], data: Any = None) -> None:
        """`config` says how far the training had come."""
        level = logging.root.manager.disable
        logging.disable(logging.WARNING)
        try:
            # Within a job, the constructor would otherwise join the cluster.
            inspect.unwrap(Trainer.__init__)(self, accelerator="cpu", devices=1, barebones=True)
        finally:
            logging.disable(level)
        self.state.fn, self.state.stage = TrainerFn.PREDICTING, RunningStage.PREDICTING
        self.state.status = TrainerStatus.RUNNING
        self.datamodule = data
        self._epoch, self._step = config["epoch"], config["global_step"]
        self.was_asked_for_progress = False

    def attach(self, model: LightningModule) -> None:
        self.strategy.connect(model)
        model.trainer = self
        if hasattr(self.datamodule, "trainer"):
            self.datamodule.trainer = self

    @property
    def current_epoch(self) -> int:
        self.was_asked_for_progress = True
        return int(self._epoch)

    @property
    def global_step(self) -> int:
        self.was_asked_for_progress = True
        return int(self._step)
