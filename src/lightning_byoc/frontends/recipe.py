"""Give every hyperparameter to whoever declares it: the container, the recipe's classes or the Trainer."""

import difflib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from lightning import LightningDataModule, LightningModule, Trainer

from lightning_byoc.contract.distribution import model_parallel_defaults
from lightning_byoc.contract.failure import JobError
from lightning_byoc.contract.job import Job
from lightning_byoc.contract.model_folder import read_config
from lightning_byoc.contract.scoring import MODEL_CHANNEL, SCORING_TASKS, scored_channel
from lightning_byoc.contract.settings import SETTING_FIELDS, Settings
from lightning_byoc.contract.values import as_text, canonical, convert
from lightning_byoc.data.seeds import seed_all
from lightning_byoc.training.abilities import check_abilities
from lightning_byoc.training.recipe import find_classes, import_recipe
from lightning_byoc.training.signatures import Parameter, parameters_of

# Trainer arguments that the container sets, with what to use in their place.
_OWNED = {
    "accelerator": "the instance type",
    "devices": "processes-per-host",
    "num-nodes": "the instance count",
    "strategy": "strategy",
    "precision": "precision",
    "max-epochs": "epochs",
    "max-steps": "max-steps",
    "callbacks": "the model's configure_callbacks",
    "enable-checkpointing": "checkpoint-every-steps or checkpoint-every-seconds",
    "overfit-batches": "trainer.limit-train-batches",
    "fast-dev-run": "max-steps",
    **dict.fromkeys(
        [
            "logger",
            "plugins",
            "barebones",
            "default-root-dir",
            "enable-progress-bar",
            "use-distributed-sampler",
        ]
    ),
    **dict.fromkeys(["enable-autolog-hparams", "model-registry"]),
}


@dataclass(frozen=True)
class Binding:
    settings: Settings
    module: ModuleType
    model_class: type[LightningModule]
    data_class: type[LightningDataModule]
    # Arguments by their Python names.
    model_arguments: dict[str, Any]
    data_arguments: dict[str, Any]
    trainer_arguments: dict[str, Any]
    # The text of every key that the user or the recipe's DEFAULTS gave.
    given: Mapping[str, str]

    def build(self) -> tuple[LightningModule, LightningDataModule]:
        """The same in every process of the job, because the seed comes first."""
        seed_all(self.settings.seed)
        model, data = self.model_class(**self.model_arguments), self.data_class(**self.data_arguments)
        data.allow_zero_length_dataloader_with_multiple_devices = True
        return model, data


def bind(job: Job) -> Binding:
    asked, folders, trained = dict(job.hyperparameters), [job.source_dir], {}
    if Settings.read(asked).task in SCORING_TASKS:
        # A trained model brings its recipe and its arguments, and the job's own hyperparameters win.
        trained = read_config(job.channels[MODEL_CHANNEL].folder)
        code = job.channels[MODEL_CHANNEL].folder / "code"
        folders.insert("recipe" in asked, code)
        if asked.get("recipe", trained["recipe"]) == trained["recipe"]:
            names = ("recipe", "model_class", "data_class")
            asked = {canonical(name): trained[name] for name in names if name in trained} | asked
        # Another seed would give another random_split, whose test part the model has seen.
        asked.setdefault("seed", str(trained.get("seed", 0)))
        asked.setdefault("precision", "64-true" if trained["precision"].startswith("64") else "32-true")
    module = import_recipe(Settings.read(asked).recipe, folders)
    defaults = {canonical(key): as_text(value) for key, value in getattr(module, "DEFAULTS", {}).items()}
    for key in defaults.keys() & {"recipe", "task", "data-group"}:
        raise JobError(f"DEFAULTS cannot set '{key}', which is needed before the recipe is imported.")
    given = defaults | model_parallel_defaults(job) | asked
    settings = Settings.read(given)
    model_class, data_class = find_classes(module, settings.model_class, settings.data_class)
    model, data, trainer = parameters_of(model_class), parameters_of(data_class), parameters_of(Trainer)
    _refuse_unknown(given, {"model": model, "data": data, "trainer": trainer})
    if (key := "trainer.val-check-interval") in given:
        # Lightning also takes a time here, which each rank would read off its own clock.
        convert(key, given[key], int | float)
    binding = Binding(
        settings,
        module,
        model_class,
        data_class,
        _arguments("model", model, given, settings, job, trained.get("arguments", {})),
        _arguments("data", data, given, settings, job, trained.get("data_arguments", {})),
        {
            parameter.name: convert(key, given[key], parameter.type)
            for name, parameter in trainer.items()
            if (key := f"trainer.{name}") in given
        },
        given,
    )
    check_abilities(settings, model_class, data_class, _batch_size(binding, data))
    return binding


def _batch_size(binding: Binding, parameters: Mapping[str, Parameter]) -> Any:
    declared = parameters.get("batch-size")
    return declared and binding.data_arguments.get(declared.name, declared.default)


def _refuse_unknown(given: Mapping[str, str], owners: Mapping[str, Mapping[str, Parameter]]) -> None:
    known = {*SETTING_FIELDS, *owners["model"], *owners["data"]}
    known |= {f"{prefix}.{name}" for prefix, parameters in owners.items() for name in parameters}
    for key in given:
        name = key.removeprefix("trainer.")
        if name in _OWNED and (key != name or key not in known):
            advice = f" Use {_OWNED[name]} instead." if _OWNED[name] else ""
            raise JobError(f"hyperparameter '{key}' is refused: the container sets it.{advice}")
        if key not in known:
            offered = sorted(known - {f"trainer.{owned}" for owned in _OWNED})
            nearest = (
                [f"trainer.{key}"]
                if key in owners["trainer"]
                else difflib.get_close_matches(key.lower(), offered, 1)
            )
            recipes_own = ", ".join(sorted({*owners["model"], *owners["data"]})) or "none"
            advice = f"Did you mean '{nearest[0]}'?" if nearest else f"The recipe's own are: {recipes_own}."
            raise JobError(f"unknown hyperparameter '{key}'. {advice}")


def _arguments(
    prefix: str,
    parameters: Mapping[str, Parameter],
    given: Mapping[str, str],
    settings: Settings,
    job: Job,
    recorded: Mapping[str, Any],
) -> dict[str, Any]:
    folders = _folders(job, settings, parameters if prefix == "data" else {})
    arguments = {}
    for name, parameter in parameters.items():
        if key := next((key for key in (f"{prefix}.{name}", name) if key in given), None):
            arguments[parameter.name] = convert(key, given[key], parameter.type)
        elif name.lower() in folders:
            arguments[parameter.name] = convert(name, str(folders[name.lower()]), parameter.type)
        elif parameter.name in recorded:
            arguments[parameter.name] = parameter.restored(recorded[parameter.name])
        # A class must see the epochs and seed really in use. Its own `task="binary"` must not become "fit".
        elif name in ("epochs", "seed") or (name in SETTING_FIELDS and parameter.required):
            arguments[parameter.name] = getattr(settings, SETTING_FIELDS[name])
        elif parameter.required and name.endswith("-dir"):
            channel = "train" if name == "data-dir" else parameter.name.removesuffix("_dir")
            raise JobError(
                f"the recipe needs a channel named '{channel}'; this job has {sorted(job.channels)}."
            )
        elif parameter.required:
            raise JobError(f"the recipe needs the hyperparameter '{name}', which has no default.")
    return arguments


def _folders(job: Job, settings: Settings, data: Mapping[str, Parameter]) -> dict[str, Path]:
    folders = {f"{canonical(name).lower()}-dir": channel.folder for name, channel in job.channels.items()}
    fallbacks, source = ["data-dir"], "train"
    if settings.task in SCORING_TASKS:
        # A data module that insists on a training folder gets the scored one, so that it can be made at all.
        fallbacks += [f"{settings.task}-dir", *(name for name, it in data.items() if it.required)]
        source = scored_channel(job, settings.task) or ""
    if source not in job.channels:
        return folders
    return {name: job.channels[source].folder for name in fallbacks if name.endswith("-dir")} | folders
