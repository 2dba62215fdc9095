"""A model's files besides its weights: `config.json`, the user's `code/`, and perhaps `state.pt`."""

import json
import shutil
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from lightning import LightningModule
from pydantic_core import to_jsonable_python

from lightning_byoc.checkpoints.model_state import is_saveable, write_exported_state
from lightning_byoc.frontends.recipe import ResolvedRecipe
from lightning_byoc.inference.no_mesh import mesh_config
from lightning_byoc.inference.signatures import parameters_of
from lightning_byoc.runtime.protocols import StateDict
from lightning_byoc.sagemaker.failure import JobError
from lightning_byoc.sagemaker.model_folder import FORMAT_VERSION, write_model_config
from lightning_byoc.sagemaker.secret_values import masked
from lightning_byoc.sagemaker.values import canonical


def write_description(
    folder: Path,
    rest: StateDict,
    model_state: StateDict,
    code: Mapping[str, Path],
    config: Mapping[str, Any],
    exact: Mapping[str, Any],
) -> None:
    """`rest` is what `write_weights` left, and `exact` holds the arguments that JSON cannot.

    The model is marked as not finished.
    """
    if masked(config) is not config:
        print(
            "The export holds no secrets. Give them to load_model by name if the model needs them.",
            flush=True,
        )
    model_state, config, exact = _without_secrets(model_state), masked(config), masked(exact)
    for relative, source in code.items():
        (folder / "code" / relative).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source, folder / "code" / relative)
    state = {
        "checkpoint": model_state if model_state.keys() - {"hyper_parameters"} else {},
        "state_dict": {name: value for name, value in rest.items() if not _survives_json(value)},
        **exact,
    }
    needs_state = any(state.values()) or "script" in config
    if needs_state:
        write_exported_state(folder, state)
    extra_state = {name: value for name, value in rest.items() if name not in state["state_dict"]}
    version = FORMAT_VERSION if needs_state else 1
    write_model_config(
        folder, _as_json({"format_version": version, "finished": False, **config, "extra_state": extra_state})
    )


def describe_recipe(
    recipe: ResolvedRecipe, model: LightningModule, model_state: StateDict
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The `config` and the `exact` arguments of a recipe's model."""
    arguments = _model_arguments(recipe, model_state.get("hyper_parameters", {}))
    # A later job has channels of its own.
    data_arguments = {name: it for name, it in recipe.data_arguments.items() if not name.endswith("_dir")}
    name = recipe.settings.recipe
    config = {
        "recipe": Path(recipe.module.__file__ or name).resolve().name if name.endswith(".py") else name,
        "model_class": recipe.settings.model_class or recipe.model_class.__name__,
        "arguments": arguments,
        "data_class": recipe.settings.data_class or recipe.data_class.__name__,
        "data_arguments": data_arguments,
        "seed": recipe.settings.seed,
        # A plugin may have chosen double precision, which loading must know.
        "precision": "64-true" if model.trainer.precision == "64-true" else recipe.settings.precision,
        **mesh_config(model),
    }
    return config, {
        "arguments": _changed_by_json(arguments, recipe.model_class),
        "data_arguments": _changed_by_json(data_arguments, recipe.data_class),
    }


def _without_secrets(model_state: StateDict) -> StateDict:
    return model_state | {key: masked(it) for key, it in model_state.items() if key == "hyper_parameters"}


def _model_arguments(recipe: ResolvedRecipe, hyperparameters: Mapping[str, Any]) -> dict[str, Any]:
    parameters = {it.name: it for it in parameters_of(recipe.model_class).values()}
    # Defaults are recorded too, so that a later change to them cannot alter this model.
    plain = {
        name: it.default
        for name, it in parameters.items()
        if isinstance(it.default, int | float | str | None)
    }
    # As with load_from_checkpoint, a saved hyperparameter that training changed goes to the constructor.
    saved = {name: value for name, value in hyperparameters.items() if name in parameters}
    return plain | recipe.model_arguments | saved


def _changed_by_json(arguments: Mapping[str, Any], owner: type) -> dict[str, Any]:
    """The arguments that their declared types would not bring back from JSON, such as a dict's keys."""
    parameters, changed = parameters_of(owner), dict(arguments)
    for name, value in arguments.items():
        with suppress(JobError, ValueError, RuntimeError):
            if not is_saveable(value) or repr(parameters[canonical(name)].restored(_as_json(value))) == repr(
                value
            ):
                del changed[name]
    return changed


def _survives_json(value: Any) -> bool:
    with suppress(TypeError, ValueError):
        return repr(json.loads(json.dumps(value))) == repr(value)
    return False


def _as_json(value: Any) -> Any:
    return to_jsonable_python(value, fallback=repr, bytes_mode="hex")
