"""Fail a job whose loss is no longer finite, unless its script deals with that itself."""

import math
from time import monotonic
from typing import Any

from lightning import Trainer
from torch import Tensor

from lightning_byoc.checkpoints.consistency import check_finite, stops_when_diverged
from lightning_byoc.runtime.distributed import DistContext
from lightning_byoc.sagemaker.failure import NON_FINITE_ADVICE, JobError

# Looking at the loss makes the host wait for a GPU, so there it is done only this often.
_GPU_CHECK_SECONDS = 30
# The gradient scaler halves its scale at each overflow, and gets here only if they never end.
_SMALLEST_SCALE = 2**-20


class DivergenceCheck:
    def __init__(self, trainer: Trainer, ranks: DistContext) -> None:
        self._trainer, self._ranks = trainer, ranks
        self._checked_at = monotonic()

    @property
    def scaler(self) -> Any:
        return getattr(self._trainer.precision_plugin, "scaler", None)

    def is_due(self, loss: Tensor) -> bool:
        return loss.is_cpu or monotonic() - self._checked_at > _GPU_CHECK_SECONDS

    def check_training(self, mean_loss: float | None) -> None:
        self._checked_at = monotonic()
        if self.scaler is not None and self.scaler.get_scale() < _SMALLEST_SCALE:
            self.check("the training loss", math.nan)
        if mean_loss is not None:
            self.check("the training loss", mean_loss)

    def check(self, name: str, value: float) -> None:
        if math.isfinite(value) or stops_when_diverged(self._trainer, self._ranks):
            return
        step, model = self._trainer.global_step, self._trainer.lightning_module
        if not self._ranks.runs_script:
            raise JobError(f"{name} is {value}, no longer finite, after {step} steps. {NON_FINITE_ADVICE}")
        # A script may skip such a step, so only its weights tell.
        check_finite(dict(model.named_parameters()), model, step)
