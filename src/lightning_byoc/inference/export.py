"""The end of a recipe's job: export the weights that were scored."""

from typing import Any, Protocol

import torch
from lightning import Callback, LightningModule, Trainer

from lightning_byoc.checkpoints.consistency import check_finite
from lightning_byoc.checkpoints.model_state import restore_data_state, restore_model_state
from lightning_byoc.checkpoints.reparametrization import computed_weights
from lightning_byoc.compat.trainer import callbacks_of, datamodule_of
from lightning_byoc.inference.exporter import Exporter, TrainedRun


class ModelSource(Protocol):
    def names_in_export(self) -> dict[str, Any]: ...


class ModelExport(Callback):
    """Every rank must call `write` and then `finish`. Only rank 0 writes files."""

    def __init__(self, run: TrainedRun, recipe: ModelSource) -> None:
        self._run, self._job, self._model = run, run.worker.job, run.trainer.lightning_module
        self._exporter = Exporter(run, self._job.model_dir, **recipe.names_in_export())

    def write(self) -> None:
        """Load the best weights into the model and write it, marked as not finished."""
        run, best, monitor = self._run, self._run.best, self._run.worker.settings.monitor
        best.choose()
        if best.step is not None:
            run.ranks.print(f"Exporting the weights of step {best.step}, the best by {monitor}.")
            state = run.ranks.broadcast(best.model_state, 0)
            restore_model_state(self._model, state, best.weights or self._model.state_dict())
            restore_data_state(datamodule_of(run.trainer), state)
        run.strategy.load_weights(best.weights)
        self._computed = computed_weights(self._model).keys()
        callbacks_of(run.trainer).append(self)
        if best.weights is None:
            return
        step = run.trainer.global_step
        check_finite(best.weights, self._model, step)
        progress = {"step": step, "best_step": best.step, "best_score": best.score, "monitor": monitor}
        self._exporter.choose(best.model_state, progress, restores=False)
        try:
            if callable(extra_files := getattr(self._model, "export", None)):
                with run.strategy.full_model(best.weights):
                    if run.ranks.rank == 0:
                        extra_files(self._job.model_dir)
        finally:  # an error in the hook must not cost the weights
            self._exporter.write_weights(best.weights, run.strategy.full_tensor)
            self._exporter.capture()

    def on_test_start(self, trainer: Trainer, model: LightningModule) -> None:
        """A callback's `setup` may have parametrized the exported weights a second time."""
        if computed_weights(model).keys() != self._computed:
            weights = self._run.best.weights
            if not self._run.strategy.splits_model:
                weights = self._run.ranks.broadcast(weights, 0)
            trainer.strategy.load_model_state_dict({"state_dict": weights})

    def finish(self) -> None:
        """Write the metrics and the model's own report. The model is finished once it passes its check."""
        run = self._run
        weights = None if run.stopped else run.best.weights
        if weights is not None and callable(report := getattr(self._model, "report", None)):
            with torch.no_grad(), run.strategy.full_model(weights):
                self._model.eval()
                if run.ranks.rank == 0:
                    report(self._job.output_data_dir)
        run.finish()
        if not run.stopped:
            self._exporter.follow(run.examples)
            self._exporter.request_check()
