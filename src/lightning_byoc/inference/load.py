"""Open a model that a job exported."""

import atexit
import shutil
import tempfile
from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any

from lightning import Callback, LightningDataModule, LightningModule, Trainer
from safetensors import SafetensorError
from safetensors.torch import load_file

from lightning_byoc.checkpoints.model_state import (
    read_exported_state,
    restore_data_state,
    restore_model_state,
)
from lightning_byoc.checkpoints.reparametrization import fit_to
from lightning_byoc.checkpoints.stored_objects import with_objects
from lightning_byoc.inference.no_mesh import configure_without_mesh
from lightning_byoc.inference.old_scripts import ScriptCode
from lightning_byoc.inference.recipe_module import import_recipe
from lightning_byoc.inference.signatures import parameters_of
from lightning_byoc.runtime.protocols import StateDict
from lightning_byoc.sagemaker.failure import JobError
from lightning_byoc.sagemaker.known_secrets import MASK
from lightning_byoc.sagemaker.model_folder import WEIGHTS, open_model, read_model_config
from lightning_byoc.sagemaker.values import canonical, convert
from lightning_byoc.snapshot.reader import Surroundings


def load(
    path: str | PathLike[str], overrides: Mapping[str, Any], flags: Mapping[str, str] | None = None
) -> LightningModule:
    """`overrides` replace recorded constructor arguments, and so do `flags`, which are still text."""
    # The model may read its files lazily, so they stay until the process ends.
    scratch = Path(tempfile.mkdtemp(prefix="byoc-model-"))
    atexit.register(shutil.rmtree, scratch, ignore_errors=True)
    folder = open_model(Path(path).absolute(), scratch)
    config = read_model_config(folder)
    if "script" in config:
        return build_scripts_model(folder, overrides, flags or {})
    model_class = getattr(import_recipe(config["recipe"], [folder / "code"]), config["model_class"])
    return build_model(model_class, folder, overrides, flags or {})


def build_scripts_model(
    folder: Path, overrides: Mapping[str, Any] = {}, flags: Mapping[str, str] = {}
) -> LightningModule:
    config = read_model_config(folder)
    exported, code = read_exported_state(folder, config), ScriptCode(folder / "code", config["script"])
    model_class = code.find(config["script"]["model_class"])
    given = _from_flags(model_class, flags) | dict(overrides)
    with code.as_in_training():
        arguments = _unmasked(model_class, code.build_arguments(exported["arguments"], given))
        exported["checkpoint"] = with_objects(exported["checkpoint"], Surroundings(module=code.module))
        return _restore(model_class(**arguments | given), folder, config, exported)


def build_model(
    model_class: type[LightningModule],
    folder: Path,
    overrides: Mapping[str, Any] = {},
    flags: Mapping[str, str] = {},
) -> LightningModule:
    config = read_model_config(folder)
    exported = read_exported_state(folder, config)
    parameters = parameters_of(model_class)
    recorded = config["arguments"] | ({"model_dir": str(folder)} if "model-dir" in parameters else {})
    arguments = {
        name: parameters[canonical(name)].restored(value) if canonical(name) in parameters else value
        for name, value in recorded.items()
        if name not in exported["arguments"]
    } | exported["arguments"]
    arguments = _unmasked(model_class, arguments) | _from_flags(model_class, flags) | dict(overrides)
    return _restore(model_class(**arguments), folder, config, exported)


def _unmasked(model_class: type, arguments: StateDict) -> StateDict:
    """The export holds no secrets, so such an argument gets its default if it has one."""
    optional = {it.name for it in parameters_of(model_class).values() if not it.required}
    secrets = {name for name, it in arguments.items() if isinstance(it, str) and it == MASK}
    return {name: it for name, it in arguments.items() if name not in secrets & optional}


def _from_flags(model_class: type, flags: Mapping[str, str]) -> dict[str, Any]:
    parameters = parameters_of(model_class)
    if unknown := flags.keys() - parameters.keys():
        raise JobError(f"unknown hyperparameter '{min(unknown)}'. The model's are: {', '.join(parameters)}.")
    return {parameters[name].name: convert(name, text, parameters[name].type) for name, text in flags.items()}


def _restore(model: LightningModule, folder: Path, config: StateDict, exported: StateDict) -> LightningModule:
    if config.get("device_mesh"):
        configure_without_mesh(model)
    model.configure_model()
    state = _weights(folder, config, exported)
    restore_model_state(model, exported["checkpoint"], state)
    if state.keys() - model.state_dict().keys():
        try:
            model.setup("predict")
        except Exception as error:
            raise JobError(
                f"{type(model).__name__} builds layers in `setup`, which fails outside a job ({error}). "
                "Build them in `__init__` or `configure_model`."
            ) from error
    if config["precision"].startswith("64"):
        model.double()
    fit_to(model, state)
    model.load_state_dict(state)
    return model.eval()


class TrainedWeights(Callback):
    """Restores an exported model in a Trainer, once the model's own `setup` has added its layers."""

    def __init__(self, folder: Path, data: LightningDataModule) -> None:
        self._folder, self._data, self._config = folder, data, read_model_config(folder)
        self._exported = read_exported_state(folder, self._config)
        if "script" in self._config:
            here = Surroundings(module=ScriptCode(folder / "code", self._config["script"]).module)
            self._exported["checkpoint"] = with_objects(self._exported["checkpoint"], here)
        # The data module gets its state before its `setup`, which may need it, and again afterwards.
        restore_data_state(data, self._exported["checkpoint"])

    def setup(self, trainer: Trainer, model: LightningModule, stage: str) -> None:
        restore_data_state(self._data, self._exported["checkpoint"])
        if self._config.get("device_mesh") and model.device_mesh is None:
            configure_without_mesh(model)

    def on_test_start(self, trainer: Trainer, model: LightningModule) -> None:
        weights = _weights(self._folder, self._config, self._exported)
        restore_model_state(model, self._exported["checkpoint"], weights)
        fit_to(model, weights)
        trainer.strategy.load_model_state_dict({"state_dict": weights})

    on_predict_start: Any = on_test_start


def _weights(folder: Path, config: StateDict, exported: StateDict) -> StateDict:
    try:
        return {**load_file(folder / WEIGHTS), **config["extra_state"], **exported["state_dict"]}
    except (OSError, SafetensorError) as error:
        raise JobError(f"{folder / WEIGHTS} cannot be read: {error}") from error
