"""Export the model at the end of each fit, without touching the one that the script goes on to use.

It waits in a subfolder, from which the supervisor takes it however the script ends.
"""

import shutil
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from lightning.pytorch.utilities.model_helpers import is_overridden

from lightning_byoc.checkpoints.consistency import check_finite
from lightning_byoc.checkpoints.model_state import capture_model_state
from lightning_byoc.checkpoints.reparametrization import computed_weights, folded
from lightning_byoc.checkpoints.staging import weights_on_cpu
from lightning_byoc.frontends.script.checkpoint_files import CheckpointFiles
from lightning_byoc.inference.exporter import Exporter
from lightning_byoc.inference.spec import portable
from lightning_byoc.sagemaker.failure import JobError
from lightning_byoc.sagemaker.model_folder import BESIDE_OWN, WEIGHTS
from lightning_byoc.training.run import Run


class ScriptExport:
    def __init__(self, run: Run, files: CheckpointFiles) -> None:
        """Choose the weights and write them. Every rank must do this."""
        self._run, self._model = run, run.trainer.lightning_module
        self._folder, self._main = run.worker.job.model_dir / BESIDE_OWN, sys.modules["__main__"]
        trainer, best = run.trainer, run.best
        self._progress: dict[str, Any] = {"step": trainer.global_step}
        self._full_tensor: Callable[[Any], Any] = run.strategy.full_tensor
        chooser = next((it for it in files.callbacks if it.monitor and it.best_model_score is not None), None)
        if chooser and not run.worker.settings.monitor and self._take_best_file(chooser, files):
            run.ranks.print(f"Exporting {Path(chooser.best_model_path).name}, the best by {chooser.monitor}.")
        else:
            best.choose()
            self._weights, self._state = best.weights, best.model_state
            monitor = run.worker.settings.monitor or None
            self._progress |= {"best_step": best.step, "best_score": best.score, "monitor": monitor}
        self._check_finite()
        self._restores = self._progress.get("best_step") is not None
        self._exporter = Exporter(run, self._folder, name=portable(run.worker.job, self._main.__file__ or ""))
        self._exporter.choose(self._state, self._progress, self._restores)
        self._exporter.write_weights(self._weights, self._full_tensor)
        if run.ranks.rank == 0:
            shutil.rmtree(self._folder / "code", ignore_errors=True)
        self._exporter.capture()
        run.reporter.write_table()
        run.checkpoints.flush()
        # An error on another rank would otherwise end the job before rank 0 has written the model.
        run.ranks.barrier()

    def _check_finite(self) -> None:
        """Only some ranks hold the weights, and all of them must raise."""
        problem = None
        try:
            check_finite(self._weights or {}, self._model, self._progress["step"])
        except JobError as error:
            problem = str(error)
        if problem := next(filter(None, self._run.ranks.gather(problem)), None):
            raise JobError(problem)

    def _take_best_file(self, chooser: Any, files: CheckpointFiles) -> bool:
        ranks, path = self._run.ranks, chooser.best_model_path
        if not ranks.broadcast("://" in path or Path(path).is_file(), 0):
            ranks.print(f"Warning: the best checkpoint, {path}, is gone, so the last weights are exported.")
            return False
        checkpoint = files.load_own(path) if ranks.rank == 0 else {}
        if not ranks.broadcast(ranks.rank == 0 and self._fits(checkpoint["state_dict"]), 0):
            ranks.print(
                "The model's layers have changed since its best checkpoint, so the last one is exported."
            )
            return False
        self._weights, self._state, self._full_tensor = None, {}, lambda complete: complete
        if ranks.rank == 0:
            self._weights = weights_on_cpu(checkpoint["state_dict"])
            self._state = capture_model_state(self._run.trainer, checkpoint)
            self._progress |= {
                "best_step": checkpoint["global_step"],
                "best_score": float(chooser.best_model_score),
                "monitor": chooser.monitor,
            }
        return True

    def _fits(self, weights: dict[str, Any]) -> bool:
        """A model's own hooks may leave weights out of a checkpoint, or rebuild its layers from one."""
        hooks = ("on_save_checkpoint", "on_load_checkpoint")
        if self._run.strategy.splits_model or any(is_overridden(it, self._model) for it in hooks):
            return True
        still_computed = computed_weights(self._model).keys() - weights.keys()
        return folded(self._model.state_dict(), self._model, keep=still_computed).keys() == weights.keys()

    def follow(self, run: Run, has_loaded_a_checkpoint: bool) -> None:
        """A later call of a Trainer shows how the script means the model to be, as with a new threshold."""
        if run.trainer.lightning_module is self._model:
            self._exporter.follow(run.examples, captures=self._restores or not has_loaded_a_checkpoint)

    def finish(self, stopped: bool) -> None:
        """Once the script has ended. It may have emptied the model's folder since."""
        run = self._run
        if not run.ranks.broadcast((self._folder / WEIGHTS).exists(), 0):
            self._exporter.write_weights(self._weights, self._full_tensor)
        self._exporter.describe()
        run.stopped = stopped
        run.finish()
        if not stopped:
            launcher, sys.modules["__main__"] = sys.modules["__main__"], self._main
            self._exporter.request_check()
            sys.modules["__main__"] = launcher
