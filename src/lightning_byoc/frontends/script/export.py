"""Export the model at the end of each fit, without touching the one that the script goes on to use.

It waits in a subfolder, from which the supervisor takes it however the script ends.
"""

import shutil
import sys
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from lightning import LightningDataModule

from lightning_byoc.checkpoints.consistency import check_finite
from lightning_byoc.checkpoints.model_state import capture_model_state, restore_model_state
from lightning_byoc.checkpoints.reparametrization import fit_to
from lightning_byoc.checkpoints.staging import weights_on_cpu
from lightning_byoc.checkpoints.stored_objects import pickles_in
from lightning_byoc.compat.trainer import datamodule_of
from lightning_byoc.frontends.script.checkpoint_files import CheckpointFiles
from lightning_byoc.inference.construction import ConstructorLog, references_in
from lightning_byoc.inference.description import write_description
from lightning_byoc.inference.load import build_scripts_model
from lightning_byoc.inference.no_mesh import mesh_config
from lightning_byoc.inference.reload_check import describe_difference
from lightning_byoc.inference.weights_file import write_weights
from lightning_byoc.sagemaker.archives import own_files
from lightning_byoc.sagemaker.failure import JobError
from lightning_byoc.sagemaker.model_folder import (
    BESIDE_OWN,
    WEIGHTS,
    read_model_config,
    write_model_config,
)
from lightning_byoc.sagemaker.private_files import is_secret
from lightning_byoc.sagemaker.secret_values import masked_words
from lightning_byoc.training.run import Run

# The code may read its settings from files of up to this size. Larger ones are data.
_SMALL_FILE_BYTES = 2**18


class ScriptExport:
    def __init__(
        self, run: Run, files: CheckpointFiles, constructors: ConstructorLog, source: Mapping[str, Path]
    ) -> None:
        """Choose the weights and write them. Every rank must do this. `source` is what came with the job."""
        self._source, self._folder = source, run.worker.job.model_dir / BESIDE_OWN
        self._run, self._job, self._model = run, run.worker.job, run.trainer.lightning_module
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
        data = datamodule_of(trainer)
        self._classes = {
            "model_class": type(self._model),
            "data_class": type(data) if data else LightningDataModule,
        }
        arguments = constructors.arguments_of(self._model)
        # As with load_from_checkpoint, a saved hyperparameter that training changed goes to the constructor.
        saved = self._state.get("hyper_parameters", {})
        changed = {
            name: it
            for name, it in saved.items()
            if type(it) in (int, float) and type(arguments.get(name)) in (int, float)
        }
        self._arguments = {
            "arguments": arguments | changed,
            "data_arguments": constructors.arguments_of(data),
        }
        self._main = sys.modules["__main__"]
        self._path, self._words = list(sys.path), constructors.describe(masked_words(sys.argv[1:]))
        self._check_finite()
        self._write_weights()
        self._describe()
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
        self._weights, self._state, self._full_tensor = None, {}, lambda complete: complete
        if ranks.rank == 0:
            checkpoint = files.load(path)
            self._weights = weights_on_cpu(checkpoint["state_dict"])
            self._state = capture_model_state(self._run.trainer, checkpoint)
            score = float(chooser.best_model_score)
            self._progress |= {
                "best_step": checkpoint["global_step"],
                "best_score": score,
                "monitor": chooser.monitor,
            }
        return True

    def finish(self, stopped: bool) -> None:
        """Once the script has ended. It may have changed its files since, or emptied the model's folder."""
        run, folder = self._run, self._folder
        if not run.ranks.broadcast((folder / WEIGHTS).exists(), 0):
            self._write_weights()
        self._describe()
        if run.ranks.rank == 0 and not stopped:
            self._check(folder)
        run.stopped = stopped
        run.finish()
        if run.ranks.rank == 0 and not stopped:
            write_model_config(folder, read_model_config(folder) | {"finished": True})

    def _write_weights(self) -> None:
        if is_first := self._run.ranks.rank == 0:
            self._folder.mkdir(parents=True, exist_ok=True)
        if self._weights is not None:
            self._rest = write_weights(self._folder if is_first else None, self._weights, self._full_tensor)

    def _describe(self) -> None:
        if self._run.ranks.rank == 0:
            shutil.rmtree(self._folder / "code", ignore_errors=True)
            config = self._config()
            write_description(self._folder, self._rest, self._state, self._code(), config, self._arguments)

    def _config(self) -> dict[str, Any]:
        references = {key: f"{it.__module__}:{it.__qualname__}" for key, it in self._classes.items()}
        stored = [name for it in pickles_in(self._state) for name in it["references"]]
        used = [it.partition(":") for it in (*references.values(), *references_in(self._arguments), *stored)]
        source, main = self._job.source_dir, Path(self._main.__file__ or "")
        folders = [Path(it).absolute() for it in self._path]
        script = {
            "main": str(main.relative_to(source) if main.is_relative_to(source) else main),
            "package": self._main.__package__ or "",
            "path": list(
                dict.fromkeys(str(it.relative_to(source)) for it in folders if it.is_relative_to(source))
            ),
            "arguments": self._words,
            "names": sorted({name.partition(".")[0] for module, _, name in used if module == "__main__"}),
            **references,
        }
        # For people to read. Loading takes every argument from state.pt.
        plain = {
            key: {name: it for name, it in values.items() if isinstance(it, int | float | str | None)}
            for key, values in self._arguments.items()
        }
        return {
            "recipe": script["main"],
            **{key: it.__name__ for key, it in self._classes.items()},
            **plain,
            "script": script,
            "seed": self._run.loaders.seed % 2**32,
            "precision": self._run.trainer.precision,
            **mesh_config(self._model),
            **self._progress,
        }

    def _code(self) -> dict[str, Path]:
        imported = {
            Path(getattr(it, "__dict__", {}).get("__file__") or "")
            for it in (self._main, *sys.modules.values())
        }
        present = own_files(self._job.source_dir, self._job.root)
        return {
            name: file
            for name, file in self._source.items()
            if file in present and not any(map(is_secret, [Path(name), *Path(name).parents]))
            # Where the script runs in the user's own folder, nobody has chosen what may leave it.
            if file in imported
            or (self._job.has_source and (file.suffix == ".py" or present[file].size <= _SMALL_FILE_BYTES))
        }

    def _check(self, folder: Path) -> None:
        """A split model may not fit in memory a second time."""
        model, strategy = self._model, self._run.strategy
        if strategy.splits_model or self._weights is None:
            return
        load = partial(build_scripts_model, folder)
        try:
            restore_model_state(model, self._state, self._weights)
            fit_to(model, self._weights)
            model.load_state_dict(self._weights)
        except Exception:
            return  # the script has rebuilt its model since the fit, so there is nothing to compare with
        sys.dont_write_bytecode = True
        if difference := describe_difference(model.cpu(), load, strategy.example_input):
            self._run.ranks.print(f"Warning: the weights are exported, but the model {difference}")
