"""A model's files besides its weights: `config.json`, the user's `code/`, and perhaps `state.pt`."""

import json
import shutil
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic_core import to_jsonable_python

from lightning_byoc.checkpoints.model_state import write_exported_state
from lightning_byoc.checkpoints.serialization import is_saveable
from lightning_byoc.checkpoints.stored_objects import pickles_in
from lightning_byoc.inference.signatures import parameters_of
from lightning_byoc.runtime.protocols import StateDict
from lightning_byoc.sagemaker.archives import unless_deleted
from lightning_byoc.sagemaker.failure import JobError
from lightning_byoc.sagemaker.log_lines import say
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
        say("The export holds no secrets. Give them to load_model by name if the model needs them.")
    config, exact = masked(config), masked(exact)
    for relative, source in code.items():
        (folder / "code" / relative).parent.mkdir(parents=True, exist_ok=True)
        with unless_deleted(source):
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
    # The lowest format that holds it, so that earlier releases can load it too.
    version = FORMAT_VERSION if pickles_in(state) else 2 if needs_state else 1
    config = {"format_version": version, "finished": False, **config, "extra_state": extra_state}
    write_model_config(folder, _as_json(config))


def changed_by_json(arguments: Mapping[str, Any], owner: type) -> dict[str, Any]:
    """The arguments that their declared types would not bring back from JSON, such as a dict's keys."""
    parameters, changed = parameters_of(owner), dict(arguments)
    for name, value in arguments.items():
        with suppress(JobError, ValueError, RuntimeError):
            restored = is_saveable(value) and parameters[canonical(name)].restored(_as_json(value))
            if not is_saveable(value) or repr(restored) == repr(value):
                del changed[name]
    return changed


def _survives_json(value: Any) -> bool:
    with suppress(TypeError, ValueError):
        return repr(json.loads(json.dumps(value))) == repr(value)
    return False


def _as_json(value: Any) -> Any:
    return to_jsonable_python(value, fallback=repr, bytes_mode="hex")
