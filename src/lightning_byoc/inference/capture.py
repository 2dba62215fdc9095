"""All of a model but its weights, as it is at one moment."""

import sys
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from lightning import LightningModule
from pydantic_core import to_jsonable_python
from torch import Tensor
from torch.nn.parameter import is_lazy

from lightning_byoc.checkpoints.reparametrization import computed_weights
from lightning_byoc.checkpoints.staging import copy_to_cpu
from lightning_byoc.checkpoints.stored_objects import pickles_in
from lightning_byoc.inference.arguments import arguments_of, data_paths, to_store, unsaved_keys, without_data
from lightning_byoc.inference.code_files import CodeFiles
from lightning_byoc.inference.no_mesh import mesh_config
from lightning_byoc.inference.objects.attributes import fitted_state
from lightning_byoc.inference.objects.model_secrets import Secrets
from lightning_byoc.inference.objects.object_writer import DATA_MODULE, ObjectWriter
from lightning_byoc.inference.objects.records import Records, is_bulk
from lightning_byoc.inference.prediction.scorer import TRANSFER_HOOKS, defines
from lightning_byoc.inference.setting_files import SETTING_FILES
from lightning_byoc.inference.signatures import parameters_of
from lightning_byoc.inference.spec import ModelSpec, portable
from lightning_byoc.runtime.protocols import StateDict
from lightning_byoc.sagemaker.failure import JobError
from lightning_byoc.sagemaker.scoring import SCORING_TASKS
from lightning_byoc.sagemaker.secret_values import masked


@dataclass(frozen=True)
class Capture:
    # The contents of `state.pt`, `config.json` and `code/`.
    state: StateDict
    config: dict[str, Any]
    files: dict[str, Path]
    # The name and the value of each record that is left out, by its number.
    left_out: dict[int, tuple[str, Any]]
    # What no pickle can hold, by its number.
    handles: dict[int, Any]
    # What the model may open in its job, by the name that it would have in `code/`.
    paths: dict[str, str]
    # The names of the secrets that are masked, as far as they have any.
    secrets: set[str]

    def has_the_objects_of(self, other: "Capture") -> bool:
        ours, theirs = self.state["objects"], other.state["objects"]
        return len(ours) == len(theirs) and all(map(_is_equal, ours, theirs))


def capture(
    spec: ModelSpec,
    weights: Collection[str] | None,
    checkpoint: StateDict,
    records: Records,
    kept: Collection[str],
) -> Capture:
    """`weights` are the names in the weights file, if there is one. Records with a `kept` name stay in."""
    given = {
        "model_class": arguments_of(spec.model, checkpoint.get("hyper_parameters", {})),
        "data_class": arguments_of(spec.data),
    }
    if not spec.is_script:  # a later job has channels of its own
        given["data_class"] = {name: it for name, it in given["data_class"].items() if name[-4:] != "_dir"}
    secrets = _secrets_among(spec, given, records)
    has_hooks = spec.data is not None and any(defines(spec.data, it) for it in TRANSFER_HOOKS)
    named = _named_weights(spec.model, weights)
    kept = {*kept, *[DATA_MODULE] * has_hooks}

    def write(has_object: bool) -> tuple[ObjectWriter, dict[str, int], bool]:
        known = len(secrets)
        writer = ObjectWriter(named, records, kept, secrets, partial(portable, spec.job))
        starts = _write_parts(writer, spec, has_object, checkpoint, given, records)
        if len(secrets) > known:  # it may have stood under a harmless name earlier
            writer = ObjectWriter(named, records, kept, secrets, partial(portable, spec.job))
            starts = _write_parts(writer, spec, has_object, checkpoint, given, records)
        return writer, starts, has_object

    try:
        try:
            writer, starts, has_object = write(not spec.builds_itself)
        except Exception:  # the check shows whether its constructor gives the same model
            writer, starts, has_object = write(False)
    except Exception as error:
        raise JobError(f"the model cannot be exported: {type(error).__name__}: {error}") from error
    code, settings = CodeFiles(spec, writer.code), SETTING_FILES.that_hold_no_records(records.training_size)
    how = {"has_object": has_object, "is_imported": False, "is_built": False, "reads_files": bool(settings)}
    config = _describe(spec, given, records, secrets) | {
        "code": code.section() | how,
        "lost": sorted({name for name, _ in writer.lost}),
        "versions": _versions(writer),
    }
    hyperparameters = _shown(checkpoint.get("hyper_parameters", {}), records, secrets)
    state = {
        "objects": [*map(copy_to_cpu, writer.finish())],
        "starts": starts,
        "checkpoint": checkpoint | {"hyper_parameters": hyperparameters},
    }
    left_out = {number: (name, value) for number, name, value in writer.left_out.values()}
    handles = {-number: value for number, (_, value) in enumerate(writer.lost, 1)}
    paths = writer.paths | {f"{Path(name).parent}/.": str(file.parent) for name, file in spec.files.items()}
    return Capture(state, config, settings | code.files, left_out, handles, paths, secrets.masked)


def _write_parts(
    writer: ObjectWriter,
    spec: ModelSpec,
    has_object: bool,
    checkpoint: StateDict,
    given: Mapping[str, StateDict],
    records: Records,
) -> dict[str, int]:
    """In the order in which they are needed, so that a load imports no more than it has to."""
    starts = {"model": writer.add((spec.model if has_object else None, spec.data))}
    names = [it.partition(":") for stored in pickles_in(checkpoint) for it in stored["references"]]
    heads = sorted({(module, name.partition(".")[0]) for module, _, name in names})
    definitions = [(module, name, getattr(sys.modules[module], name)) for module, name in heads]
    starts["checkpoint"] = writer.add(tuple(it for it in definitions if writer.code.is_users(it[2])))
    in_model = set(writer.stored)
    for part, owner in (("model_class", spec.model), ("data_class", spec.data)):
        writer.records = records
        starts[part] = writer.add(spec.classes[part])
        bindings, writer.code.for_building = writer.code.for_building, []
        bindings = [
            (module, name, without_data(it, name, records, in_model)) for module, name, it in bindings
        ]
        starts[f"{part} globals"] = writer.add(tuple(bindings))
        # A recipe's arguments are its hyperparameters.
        writer.records = records if spec.is_script else None
        arguments = to_store(owner, given[part], records, in_model) if spec.is_script else given[part]
        starts[f"{part} arguments"] = writer.add(arguments)
    can_score = spec.data is not None and any(defines(spec.data, f"{it}_dataloader") for it in SCORING_TASKS)
    starts["data state"] = writer.add(
        fitted_state(spec.data, records) if can_score and spec.is_script else {}
    )
    return starts


def _named_weights(model: LightningModule, names: Collection[str] | None) -> dict[int, str]:
    """By `id`. What the weights file lacks, such as a backbone that checkpoints leave out, is pickled."""
    tensors = [*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)]
    if names is None:
        return {id(it): name for name, it in tensors if not is_lazy(it)}
    with suppress(Exception):  # a hook may give them other names
        tensors += model.state_dict(keep_vars=True).items()
    # The file has the plain weight that pruning or a parametrization computes from these.
    folded = [key.rpartition(".") for key in computed_weights(model) if key in names]
    starts = tuple(
        f"{path}{dot}{it}" for path, dot, name in folded for it in (f"{name}_", f"parametrizations.{name}.")
    )
    found = [(name, it) for name, it in tensors if isinstance(it, Tensor) and not is_lazy(it)]
    return {id(it): name for name, it in reversed(found) if name in names or name.startswith(starts)}


def _secrets_among(spec: ModelSpec, given: Mapping[str, StateDict], records: Records) -> Secrets:
    secrets = Secrets()
    for part, arguments in given.items():
        optional = {
            it.name: it.default for it in parameters_of(spec.classes[part]).values() if not it.required
        }
        for name, value in arguments.items():
            secrets.look_at(name, value)
            if type(value) is str and name in optional and optional[name] in (None, ""):
                secrets.defaults[value] = optional[name]
    for key in (*unsaved_keys(spec.model), *unsaved_keys(spec.data)) if spec.is_script else ():
        records.add(key)
    return secrets


def _describe(
    spec: ModelSpec, given: Mapping[str, StateDict], records: Records, secrets: Secrets
) -> StateDict:
    """The arguments are here for people to read. Loading takes them from `state.pt`."""

    def readable(arguments: StateDict) -> Any:
        if spec.is_script:
            arguments = {name: it for name, it in arguments.items() if _is_json(it)}
            arguments = {
                name: portable(spec.job, it) if type(it) is str else it for name, it in arguments.items()
            }
            arguments = _shown(arguments, records, secrets)
        return masked(to_jsonable_python(arguments, fallback=repr, bytes_mode="hex"))

    return {
        "recipe": spec.name,
        **{part: spec.class_names.get(part, cls.__name__) for part, cls in spec.classes.items()},
        "model_module": type(spec.model).__module__,
        "arguments": readable(given["model_class"]),
        "data_arguments": readable(given["data_class"]),
        **({"script": {"data_paths": data_paths(spec)}} if spec.is_script else {}),
        "seed": spec.seed,
        "precision": spec.precision,
        "epoch": spec.epoch,
        "global_step": spec.global_step,
        **mesh_config(spec.model),
    }


def _is_json(value: Any) -> bool:
    if type(value) in (list, tuple, dict):
        return len(value) < 16 and all(map(_is_json, value.values() if type(value) is dict else value))
    return isinstance(value, int | float | str | None)


def _shown(values: Mapping[str, Any], records: Records, secrets: Secrets) -> StateDict:
    def is_setting(value: Any) -> bool:
        parts = value.values() if isinstance(value, dict) else value if type(value) in (list, tuple) else ()
        is_secret = type(value) is str and secrets.in_text(value) != value
        return not (is_secret or records.holds(value) or is_bulk(value)) and all(map(is_setting, parts))

    return {name: it for name, it in masked(dict(values)).items() if is_setting(it)}


def _versions(writer: ObjectWriter) -> dict[str, str]:
    """Of the packages whose classes the model holds."""
    classes = [it for it in writer.stored.values() if isinstance(it, type)]
    names = {
        "torch",
        "lightning",
        *(base.__module__.partition(".")[0] for it in classes for base in it.__mro__),
    }
    found = {name: vars(sys.modules.get(name, sys)).get("__version__") for name in sorted(names)}
    return {name: str(it) for name, it in found.items() if isinstance(it, str)}


def _is_equal(first: Tensor, second: Tensor) -> bool:
    with suppress(RuntimeError):
        return first.shape == second.shape and bool(torch.isclose(first, second, 0, 0, equal_nan=True).all())
    return False
