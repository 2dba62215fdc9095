"""Write a trained model, for a recipe and for a script alike, and prepare its check."""

import tempfile
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol

from lightning import Trainer
from torch import nn

from lightning_byoc.checkpoints.best_weights import BestWeights
from lightning_byoc.checkpoints.model_state import restore_model_state
from lightning_byoc.data.job_loaders import JobLoaders
from lightning_byoc.inference.capture import Capture, capture
from lightning_byoc.inference.check.examination import Examination, examine, tree_of
from lightning_byoc.inference.check.expected import write_expected
from lightning_byoc.inference.check.needed_records import Twins
from lightning_byoc.inference.check.side_effects import without_side_effects
from lightning_byoc.inference.description import write_description
from lightning_byoc.inference.layers import Layers
from lightning_byoc.inference.load import load_weights, with_usual_precision
from lightning_byoc.inference.objects.attributes import only_for_training
from lightning_byoc.inference.objects.records import Records
from lightning_byoc.inference.prediction.examples import Examples, copied
from lightning_byoc.inference.prediction.inputs import parts_of
from lightning_byoc.inference.prediction.scorer import defines
from lightning_byoc.inference.spec import ModelSpec
from lightning_byoc.inference.weights_file import write_weights
from lightning_byoc.runtime.check_request import CheckRequest, ways_to_load
from lightning_byoc.runtime.checksums import checksum
from lightning_byoc.runtime.distributed import DistContext, outside_a_job
from lightning_byoc.runtime.protocols import JobStrategy, StateDict
from lightning_byoc.sagemaker.log_lines import say
from lightning_byoc.worker import Worker


class TrainedRun(Protocol):
    trainer: Trainer
    worker: Worker
    ranks: DistContext
    strategy: JobStrategy
    best: BestWeights
    loaders: JobLoaders
    examples: Examples
    stopped: bool

    def finish(self) -> None: ...


class Exporter:
    """Every rank must call `write_weights`. The other methods do nothing except on rank 0."""

    def __init__(self, run: TrainedRun, folder: Path, **names: Any) -> None:
        """`names` are the fields of the ModelSpec that only a front end knows."""
        self._run, self._folder, self._is_first = run, folder, run.ranks.rank == 0
        self.spec = replace(ModelSpec.of(run.trainer, run.worker.job, run.loaders.seed), **names)
        self._device = run.trainer.strategy.root_device
        self._loaders: list[Any] = []
        self._batches: list[Any] = []
        self._examples: dict[str, Any] = {}
        self._weights: StateDict | None = None
        self._rest: StateDict = {}
        self._state: StateDict = {}
        self._config: dict[str, Any] = {"restores": False, "reads_progress": False}
        self._kept: set[str] = set()
        self._fits_loaders = run.examples.first_loaders()
        self._lists_at_start = run.examples.lists_at_start
        self._is_outdated = self._is_tried = False
        self._see(run.examples)

    def _see(self, examples: Examples) -> None:
        """Take note of the data of a call of a Trainer."""
        if self._is_first:
            self._loaders += [
                it for it in examples.loaders() if not any(it is seen for seen in self._loaders)
            ]
            self._examples |= examples.first
            self._batches += [*examples.first.values(), *examples.last.values()]

    def write_weights(self, weights: StateDict | None, full_tensor: Callable[[Any], Any]) -> None:
        self._weights = weights
        if self._is_first:
            self._folder.mkdir(parents=True, exist_ok=True)
        if weights is not None:
            self._rest = write_weights(self._folder if self._is_first else None, weights, full_tensor)

    def choose(self, model_state: StateDict, progress: Mapping[str, Any], restores: bool) -> None:
        """`restores` says that the weights are earlier ones, whose state the model itself does not have."""
        self._state = model_state
        self._config |= {**progress, "restores": restores}

    def capture(self) -> None:
        """Take the model as it is now, and write it."""
        if self._is_first:
            self._captured, self._tree = self._capture(), tree_of(self.spec.model)
            self._layers = Layers(self.spec.model)
            self.describe()

    def follow(self, examples: Examples, captures: bool = True) -> None:
        """After a later call of a Trainer. A model with other layers no longer fits the weights."""
        if not self._is_first:
            return
        with self._layers.put_back():
            if not self._layers.are_in_place():
                say("The script scores with other layers than it trained. The trained ones are exported.")
                return
            self._see(examples)
            if captures:
                self.capture()

    def describe(self) -> None:
        if self._is_first:
            batch = next((self._examples[it] for it in ("predict", "train") if it in self._examples), None)
            parts = [
                vars(part) for part, _ in parts_of(self._as_loaded(batch)) if "inputs" not in self._config
            ]
            write_description(self._folder, self._captured, self._rest, self._config | {"batch": parts})

    def _capture(self) -> Capture:
        records = Records(self._loaders, self.spec.data, self._batches, self._is_tried)
        self._records = records
        for value in only_for_training(self.spec.model, self._lists_at_start, records.training_size):
            records.add(value)
        with outside_a_job():
            return capture(self.spec, self._weights, self._state, records, self._kept)

    def _as_loaded(self, batch: Any) -> Any:
        """A model that was trained in half precision is loaded in single precision."""
        is_half = self.spec.precision in ("16-true", "bf16-true")
        return copied(batch, lambda it: it.float() if is_half and it.is_floating_point() else it)

    def request_early_check(self) -> None:
        """At the start of training, of all but the weights and the outputs."""
        self.capture()
        self._request(Examination(self._tree), {}, is_final=False)

    def request_check(self) -> None:
        """Once nothing else uses the model, because this runs it. The supervisor does the rest."""
        if not self._is_first:
            return
        trained, examples = Examination(self._tree), {}
        with outside_a_job(), without_side_effects(self._captured.handles.values()):
            if "train" not in self._examples:
                self._examples = self._run.examples.drawn_from(self._fits_loaders) | self._examples
            # No one device may have room for a split model.
            if not self._run.strategy.splits_model:
                examples = {stage: self._as_loaded(it) for stage, it in self._examples.items()}
                trained = self._examine(examples) or trained
                self._config |= {"inputs": trained.inputs, "reads_progress": trained.reads_progress}
        self.describe()
        self._say_what_is_left_out()
        self._request(trained, examples, is_final=True)

    def _examine(self, examples: dict[str, Any]) -> Examination | None:
        spec, twins = self.spec, Twins(self._folder, self._device, examples)
        if defines(spec.model, "forward") and "train" in examples:
            examples["forward"] = twins.call_of_forward(self._captured)
        # The script may have gone on to change its model, which then says nothing about the export.
        with self._layers.put_back():
            has_changed = not self._capture().has_the_objects_of(self._captured)
        if has_changed or not self._layers.are_in_place():
            self._is_outdated = has_changed and spec.is_script
            return twins.examine(self._captured, self._captured.left_out.keys())
        self._is_tried = True
        if self._records.has_doubts:
            self.capture()
        while needed := twins.needed_records(self._captured) - self._kept:
            self._kept |= needed
            self.capture()
        assert self._weights is not None
        self._is_outdated = spec.is_script and not (
            self._config["restores"] or _has_weights(spec.model, self._weights)
        )
        try:
            if self._config["restores"]:
                restore_model_state(spec.model, self._state, self._weights)
            load_weights(spec.model, self._weights)
        except Exception:  # the clean process meets the same error, and names it
            return None
        model = with_usual_precision(spec.model, spec.precision).to(self._device)
        result = examine(model, spec.data, examples, self._captured.config)
        model.cpu()
        return result

    def _say_what_is_left_out(self) -> None:
        captured = self._captured
        names = sorted({name for name, it in captured.left_out.values() if it is not self.spec.data})
        if names:
            say(f"The export leaves out what only training needs: {', '.join(names)}.")
        if self._kept:
            say(f"The export holds data that the model needs to predict: {', '.join(sorted(self._kept))}.")
        if captured.secrets:
            names = sorted(filter(None, captured.secrets))
            which = f" ({', '.join(names)})" if names else ""
            say(f"The export holds no secrets{which}. If the model needs one, give it to load_model.")
        if self._is_outdated:
            say("The script changed its model after the fit, and the export lacks some of that.")

    def _request(self, trained: Examination, examples: dict[str, Any], is_final: bool) -> None:
        worker, captured = self._run.worker, self._captured
        has_object = captured.config["code"]["has_object"]
        is_split = self._run.strategy.splits_model
        has_weights = is_final and not is_split
        # A constructor would need the files of the export, or room for all of a split model.
        is_checked = worker.settings.check_export and (has_object or has_weights)
        request = CheckRequest(
            self._folder,
            is_final,
            has_weights,
            ways_to_load(has_object, is_split) if is_checked else [],
            self._device.type if examples else "cpu",
            captured.paths,
            self._records.training_size,
        )
        write_expected(request, worker.workspace.check_folder, self.spec, trained, examples)


def _has_weights(model: nn.Module, weights: StateDict) -> bool:
    pairs = [(it, weights[name]) for name, it in model.named_parameters() if name in weights]
    return all(checksum(own) == checksum(exported) for own, exported in pairs)


def request_early_check(run: TrainedRun) -> None:
    """So that a model that could not be loaded fails its job in seconds."""
    if run.ranks.rank == 0 and run.worker.settings.check_export:
        run.worker.workspace.check_folder.mkdir(parents=True, exist_ok=True)
        folder = tempfile.mkdtemp(prefix="early-export-", dir=run.worker.workspace.check_folder)
        Exporter(run, Path(folder)).request_early_check()
