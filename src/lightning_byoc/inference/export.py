"""The end of a training job: export the weights that were scored, and check that they load again."""

from functools import partial
from pathlib import Path
from typing import Protocol

import torch
from lightning import Callback, LightningModule, Trainer

from lightning_byoc.checkpoints.best_weights import BestWeights
from lightning_byoc.checkpoints.consistency import check_finite
from lightning_byoc.checkpoints.model_state import restore_data_state, restore_model_state
from lightning_byoc.checkpoints.reparametrization import computed_weights
from lightning_byoc.compat.trainer import callbacks_of, datamodule_of
from lightning_byoc.inference.description import write_description
from lightning_byoc.inference.load import build_model
from lightning_byoc.inference.reload_check import describe_difference
from lightning_byoc.inference.weights_file import write_weights
from lightning_byoc.runtime.distributed import DistContext
from lightning_byoc.runtime.protocols import JobStrategy, StateDict
from lightning_byoc.sagemaker.model_folder import read_model_config, write_model_config
from lightning_byoc.worker import Worker


class TrainedRun(Protocol):
    trainer: Trainer
    worker: Worker
    ranks: DistContext
    strategy: JobStrategy
    best: BestWeights
    stopped: bool

    def finish(self) -> None: ...


class ModelSource(Protocol):
    def source_files(self) -> dict[str, Path]: ...

    def describe(self, model: LightningModule, model_state: StateDict) -> tuple[StateDict, StateDict]: ...


class ModelExport(Callback):
    """Every rank must call `write` and then `finish`. Only rank 0 writes files."""

    def __init__(self, run: TrainedRun, recipe: ModelSource) -> None:
        self._run, self._recipe, self._job = run, recipe, run.worker.job
        self._model = run.trainer.lightning_module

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
        step, folder = run.trainer.global_step, self._job.model_dir
        check_finite(best.weights, self._model, step)
        progress = {"step": step, "best_step": best.step, "best_score": best.score, "monitor": monitor}
        is_first = run.ranks.rank == 0
        try:
            if callable(extra_files := getattr(self._model, "export", None)):
                with run.strategy.full_model(best.weights):
                    if is_first:
                        extra_files(folder)
        finally:  # an error in the hook must not cost the weights
            rest = write_weights(folder if is_first else None, best.weights, run.strategy.full_tensor)
            if is_first:
                config, exact = self._recipe.describe(self._model, best.model_state)
                code = self._recipe.source_files()
                write_description(folder, rest, best.model_state, code, config | progress, exact)
        # A stop is on a clock, and a split model may not fit in memory a second time.
        if run.stopped or run.strategy.splits_model:
            return
        load = partial(build_model, type(self._model), folder)
        if difference := describe_difference(self._model, load, run.strategy.example_input):
            run.ranks.print(f"Warning: the exported model {difference}")

    def on_test_start(self, trainer: Trainer, model: LightningModule) -> None:
        """A callback's `setup` may have parametrized the exported weights a second time."""
        if computed_weights(model).keys() != self._computed:
            weights = self._run.best.weights
            if not self._run.strategy.splits_model:
                weights = self._run.ranks.broadcast(weights, 0)
            trainer.strategy.load_model_state_dict({"state_dict": weights})

    def finish(self) -> None:
        """Write the metrics and the model's own report. Then mark the model finished, unless stopped."""
        run, folder = self._run, self._job.model_dir
        weights = None if run.stopped else run.best.weights
        if weights is not None and callable(report := getattr(self._model, "report", None)):
            with torch.no_grad(), run.strategy.full_model(weights):
                self._model.eval()
                if run.ranks.rank == 0:
                    report(self._job.output_data_dir)
        run.finish()
        if not run.stopped and run.ranks.rank == 0:
            write_model_config(folder, read_model_config(folder) | {"finished": True})
