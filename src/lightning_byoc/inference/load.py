"""Open a model that a job exported."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any

from lightning import LightningModule
from safetensors import SafetensorError
from safetensors.torch import load_file

from lightning_byoc.checkpoints.model_state import read_exported_state, restore_model_state
from lightning_byoc.checkpoints.reparametrization import fit_to
from lightning_byoc.checkpoints.upgrade import upgrade_model_config
from lightning_byoc.inference.no_mesh import configure_without_mesh
from lightning_byoc.inference.old_models import OldContent
from lightning_byoc.inference.overrides import Takeover
from lightning_byoc.inference.prediction.scoring_trainer import ScoringTrainer
from lightning_byoc.inference.signatures import parameters_of
from lightning_byoc.inference.stored_content import Content, Place, StoredContent
from lightning_byoc.runtime.protocols import StateDict
from lightning_byoc.runtime.seeds import seeded
from lightning_byoc.sagemaker.failure import JobError
from lightning_byoc.sagemaker.known_secrets import MASK
from lightning_byoc.sagemaker.model_folder import WEIGHTS, open_model, read_model_config, scratch_folder
from lightning_byoc.sagemaker.values import canonical, convert
from lightning_byoc.snapshot.parts import ABSENT


def load(path: str | PathLike[str], overrides: Mapping[str, Any]) -> LightningModule:
    return ExportedModel(open_model(Path(path).absolute(), scratch_folder())).load(overrides)


class ExportedModel:
    def __init__(self, folder: Path, place: Place | None = None, has_weights: bool = True) -> None:
        self.folder, self._has_weights = folder, has_weights
        self.config = upgrade_model_config(read_model_config(folder))
        self._state = read_exported_state(folder, self.config)
        self._place = place or Place()

    @cached_property
    def content(self) -> Content:
        if self.config["format_version"] < 4:
            return OldContent(self.folder, self.config, self._state, self._place)
        weights = self._own_weights if self._has_weights else None
        return StoredContent(self.folder, self.config, self._state, weights, self._place)

    @cached_property
    def _own_weights(self) -> StateDict:
        """The trained model holds these very tensors, so that loading them into it copies nothing."""
        return self.weights()

    def weights(self) -> StateDict:
        try:
            stored = load_file(self.folder / WEIGHTS)
        except (OSError, SafetensorError) as error:
            raise JobError(f"{self.folder / WEIGHTS} cannot be read: {error}") from error
        return {**stored, **self.config["extra_state"], **self._state["state_dict"]}

    def from_flags(self, flags: Mapping[str, str]) -> dict[str, Any]:
        """The arguments that these texts stand for."""
        known = parameters_of(self.content.model_class()) if flags else {}
        if unknown := flags.keys() - known.keys():
            raise JobError(f"unknown hyperparameter '{min(unknown)}'. The model's are: {', '.join(known)}.")
        return {known[name].name: convert(name, text, known[name].type) for name, text in flags.items()}

    def load(self, overrides: Mapping[str, Any] = {}, sets_up: bool = True) -> LightningModule:
        """`overrides` replace recorded arguments. A Trainer runs `setup` itself, and then `restore`."""
        model = self.content.trained_model()
        if model is None:
            model = self.build(self.content.model_class(), overrides, configures=sets_up)
            if sets_up and self._has_weights:
                self.restore(model, is_new=True)
        else:
            if self._has_weights and sets_up and self.config["restores"]:
                self.restore(model)
            elif self._has_weights:
                load_weights(model, self._own_weights)
            if overrides or (self.config["code"]["is_built"] and self.config["lost"]):
                self._take_over(model, overrides)
        if self.config["reads_progress"]:
            ScoringTrainer(self.config).attach(model)
        return with_usual_precision(model, self.config["precision"]).eval()

    def restore(self, model: LightningModule, is_new: bool = False) -> None:
        """As Lightning loads a checkpoint. A model that `is_new` must find all of its weights."""
        weights = self._own_weights
        restore_model_state(model, self.content.checkpoint(), self.weights())
        if is_new and weights.keys() - model.state_dict().keys():
            try:
                model.setup("predict")
            except Exception as error:
                raise JobError(
                    f"{type(model).__name__} builds layers in `setup`, which fails outside a job ({error}). "
                    "Build them in `__init__` or `configure_model`."
                ) from error
        if is_new:
            with_usual_precision(model, self.config["precision"])
        load_weights(model, weights, is_new)

    def build(self, cls: Any, overrides: Mapping[str, Any], configures: bool = True) -> LightningModule:
        """An untrained model, from the recorded arguments."""
        parameters = parameters_of(cls)
        arguments = self.content.arguments(overrides)
        # The export holds no secrets, so such an argument gets its default if it has one.
        optional = {it.name for it in parameters.values() if not it.required}
        arguments = {name: it for name, it in arguments.items() if not (name in optional and _is_mask(it))}
        if "script" not in self.config:  # the class may be one of a newer recipe
            arguments = {name: it for name, it in arguments.items() if canonical(name) in parameters}
        if "script" not in self.config and "model-dir" in parameters:
            arguments["model_dir"] = parameters["model-dir"].restored(str(self.folder))
        with self.content.building(), seeded(self.config["seed"]):
            model: LightningModule = cls(**arguments | dict(overrides))
            if configures and self.config.get("device_mesh"):
                configure_without_mesh(model)
            if configures:
                model.configure_model()
        return model

    def _take_over(self, model: LightningModule, overrides: Mapping[str, Any]) -> None:
        with _naming_the_constructor(model, overrides):
            new = self.build(type(model), overrides)
        old: Any = ABSENT if overrides else new
        with suppress(Exception):
            old = self.build(type(model), {}) if overrides else new
        before = model.state_dict()
        Takeover(overrides.keys(), self.config["lost"]).apply(model, old, new)
        if added := model.state_dict().keys() - before.keys():
            raise JobError(f"with these arguments, the model has '{min(added)}', which was never trained.")
        load_weights(model, before, is_new=True)


def load_weights(model: LightningModule, weights: StateDict, is_new: bool = False) -> None:
    """A trained model also holds what its checkpoints leave out, such as a frozen backbone."""
    fit_to(model, weights)
    result = model.load_state_dict(weights, strict=is_new)
    if unexpected := getattr(result, "unexpected_keys", None):
        raise JobError(f"the model has no place for the exported weight '{unexpected[0]}'.")


def with_usual_precision(model: LightningModule, precision: str) -> LightningModule:
    if precision.startswith("64"):
        return model.double()
    return model.float() if precision in ("16-true", "bf16-true") else model


def _is_mask(value: Any) -> bool:
    return isinstance(value, str) and value == MASK


@contextmanager
def _naming_the_constructor(model: LightningModule, overrides: Mapping[str, Any]) -> Iterator[None]:
    try:
        yield
    except JobError:
        raise
    except Exception as error:
        purpose = f"To replace '{min(overrides)}'" if overrides else "For what no pickle can hold"
        raise JobError(
            f"{purpose}, the constructor of {type(model).__name__} has to run, and it fails: "
            f"{type(error).__name__}: {error}"
        ) from error
