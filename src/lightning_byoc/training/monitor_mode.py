"""Whether a lower or a higher value of `monitor` is better, where `monitor-mode` does not say."""

import math
from typing import Any

import torch
from lightning.pytorch.callbacks import EarlyStopping

from lightning_byoc.checkpoints.best_weights import BestWeights
from lightning_byoc.compat.trainer import callbacks_of
from lightning_byoc.sagemaker.failure import JobError
from lightning_byoc.sagemaker.metric_names import mode_by_name
from lightning_byoc.sagemaker.settings import Settings
from lightning_byoc.training.metrics import MetricAggregator


class Patience(EarlyStopping):
    """A class of its own, or Lightning would drop it when the model has an EarlyStopping too."""


class MonitorMode:
    def __init__(self, settings: Settings, metrics: MetricAggregator, best: BestWeights) -> None:
        self._settings = settings
        self._metrics = metrics
        self._trainer = metrics.trainer
        self._best = best

    def begin_fit(self, saved: str | None) -> None:
        """`saved` is the mode in the checkpoint that the job resumes from."""
        self._saved = saved
        self.choose()
        # Only a validation step shows which torchmetrics object is logged under the name.
        if not self._best.mode:
            self._trainer.num_sanity_val_steps = self._trainer.num_sanity_val_steps or 1

    def require(self) -> None:
        self.choose()
        if not self._best.mode:
            raise JobError(
                f"monitor is '{self._settings.monitor}', and nothing tells whether its lowest or its highest "
                "value is the best. Set monitor-mode to min or max."
            )

    def choose(self) -> None:
        """A metric that is first seen in the first validation still counts, because no score precedes it."""
        mode, source = self._find()
        if not mode or mode == self._best.mode or self._best.score is not None:
            return
        self._best.mode = mode
        if source and "monitor" in self._settings.given:
            self._metrics.ranks.print(f"monitor-mode is {mode} for '{self._settings.monitor}', by {source}.")
        for callback in callbacks_of(self._trainer):
            if isinstance(callback, Patience) and callback.mode != mode:
                callback.mode = mode
                callback.best_score = torch.tensor(math.inf if mode == "min" else -math.inf)

    def _find(self) -> tuple[str | None, str]:
        monitor = self._settings.monitor
        if self._settings.monitor_mode or not monitor:
            return self._settings.monitor_mode or "min", ""
        name = monitor.partition("/dataloader_idx_")[0].removesuffix("_epoch")
        metric: Any = self._metrics.logged_metrics.get(name, self._metrics.torchmetrics().get(name))
        if (is_higher := getattr(metric, "higher_is_better", None)) is not None:
            return "max" if is_higher else "min", f"the metric {type(metric).__name__}"
        if self._saved:
            return self._saved, "the checkpoint"
        for callback in callbacks_of(self._trainer):
            mode = getattr(callback, "mode", None) if getattr(callback, "monitor", None) == monitor else None
            if mode in ("min", "max") and not isinstance(callback, Patience):
                return mode, f"the callback {type(callback).__name__}"
        return mode_by_name(name), "its name"
