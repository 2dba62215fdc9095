"""Give every hyperparameter to whoever declares it: the container, the recipe's classes or the Trainer."""

import difflib
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from lightning import LightningDataModule, LightningModule, Trainer

from lightning_byoc.checkpoints.fingerprint import Fingerprint
from lightning_byoc.compat.old_names import alias_old_names
from lightning_byoc.inference.prediction.scorer import defines
from lightning_byoc.inference.recipe_module import find_classes, import_recipe, source_files
from lightning_byoc.inference.signatures import Parameter, parameters_of
from lightning_byoc.runtime.extension import extensions_of, strategy_extension
from lightning_byoc.runtime.seeds import seed_all
from lightning_byoc.sagemaker.changes import RESULT_SETTINGS
from lightning_byoc.sagemaker.failure import JobError
from lightning_byoc.sagemaker.job import Job
from lightning_byoc.sagemaker.scoring import SCORING_TASKS, scored_channel
from lightning_byoc.sagemaker.secret_values import masked_hyperparameters
from lightning_byoc.sagemaker.settings import SETTING_FIELDS, Settings
from lightning_byoc.sagemaker.values import as_text, canonical, convert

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
class ResolvedRecipe:
    settings: Settings
    module: ModuleType
    source_dir: Path
    model_class: type[LightningModule]
    data_class: type[LightningDataModule]
    # Arguments by their Python names.
    model_arguments: dict[str, Any]
    data_arguments: dict[str, Any]
    trainer_arguments: dict[str, Any]

    @property
    def given(self) -> Mapping[str, str]:
        """The text of every key that the user or the recipe's DEFAULTS gave."""
        return self.settings.given

    @property
    def shown(self) -> dict[str, str]:
        """The same, with secrets masked."""
        return masked_hyperparameters(self.given)

    @property
    def batch_size(self) -> Any:
        declared = parameters_of(self.data_class).get("batch-size")
        return declared and self.data_arguments.get(declared.name, declared.default)

    @property
    def has_test(self) -> bool:
        has_loader = any(defines(owner, "test_dataloader") for owner in (self.data_class, self.model_class))
        return has_loader and defines(self.model_class, "test_step")

    def build(self) -> tuple[LightningModule, LightningDataModule]:
        """The same in every process of the job, because the seed comes first."""
        seed_all(self.settings.seed)
        model, data = self.model_class(**self.model_arguments), self.data_class(**self.data_arguments)
        data.allow_zero_length_dataloader_with_multiple_devices = True
        return model, data

    def source_files(self) -> dict[str, Path]:
        return source_files(self.settings.recipe, self.module, self.source_dir)

    def names_in_export(self) -> dict[str, Any]:
        name = self.settings.recipe
        chosen = {"model_class": self.settings.model_class, "data_class": self.settings.data_class}
        return {
            "name": Path(self.module.__file__ or name).resolve().name if name.endswith(".py") else name,
            "class_names": {part: it for part, it in chosen.items() if it},
            "files": self.source_files(),
        }

    def fingerprint(self) -> Fingerprint:
        given: dict[str, Any] = {
            # However it is spelt, and wherever its folder is.
            "recipe": re.split(r"[/.]", canonical(self.settings.recipe).removesuffix(".py"))[-1],
            "model-class": self.model_class.__name__,
            "data-class": self.data_class.__name__,
            **{canonical(name): getattr(self.settings, name) for name in RESULT_SETTINGS},
        }
        arguments = {"model": self.model_arguments, "data": self.data_arguments}
        arguments["trainer"] = self.trainer_arguments
        for prefix, values in arguments.items():
            given |= {f"{prefix}.{canonical(name)}": value for name, value in values.items()}
        defaults = {
            f"{prefix}.{name}": parameter.default
            for prefix, owner in (("model", self.model_class), ("data", self.data_class))
            for name, parameter in parameters_of(owner).items()
            if not parameter.required
        }
        return Fingerprint(given, defaults, self.source_files())


def resolve_recipe(job: Job) -> ResolvedRecipe:
    alias_old_names()
    asked = dict(job.hyperparameters)
    return recipe_from(job, import_recipe(Settings.read(asked).recipe, [job.source_dir]), asked)


def recipe_from(
    job: Job, module: ModuleType, asked: dict[str, str], is_trained: bool = False
) -> ResolvedRecipe:
    """A trained model has recorded its arguments, so it gets only those that this job sets."""
    defaults = {canonical(key): as_text(value) for key, value in getattr(module, "DEFAULTS", {}).items()}
    if early := defaults.keys() & {"recipe", "task", "data-group"}:
        raise JobError(f"DEFAULTS cannot set '{min(early)}', which is needed before the recipe is imported.")
    for extension in extensions_of(job):
        defaults |= extension.defaults(job)
    given = defaults | asked
    settings = Settings.read(given)
    strategy_extension(job, settings)
    model_class, data_class = find_classes(module, settings.model_class, settings.data_class)
    model, data, trainer = parameters_of(model_class), parameters_of(data_class), parameters_of(Trainer)
    _refuse_unknown(job, settings, {"model": model, "data": data, "trainer": trainer})
    if (key := "trainer.val-check-interval") in given:
        # Lightning also takes a time here, which each rank would read off its own clock.
        convert(key, given[key], int | float)

    recipe = ResolvedRecipe(
        settings,
        module,
        job.source_dir,
        model_class,
        data_class,
        _arguments("model", model, settings, job, is_trained),
        _arguments("data", data, settings, job, is_trained),
        {
            parameter.name: convert(key, given[key], parameter.type)
            for name, parameter in trainer.items()
            if (key := f"trainer.{name}") in given
        },
    )
    for extension in extensions_of(job):
        extension.check_model(settings, model_class, recipe.batch_size)
    return recipe


def container_values(job: Job, settings: Settings) -> dict[str, Any]:
    values = {key: getattr(settings, name) for key, name in SETTING_FIELDS.items()}
    for extension in extensions_of(job):
        values |= extension.hyperparameters(settings)
    return values


def _refuse_unknown(job: Job, settings: Settings, owners: Mapping[str, Mapping[str, Parameter]]) -> None:
    known = {*container_values(job, settings), *owners["model"], *owners["data"]}
    known |= {f"{prefix}.{name}" for prefix, parameters in owners.items() for name in parameters}
    for key in settings.given:
        name = key.removeprefix("trainer.")
        if name in _OWNED and (key != name or key not in known):
            advice = f" Use {_OWNED[name]} instead." if _OWNED[name] else ""
            raise JobError(f"hyperparameter '{key}' is refused: the container sets it.{advice}")
        if key not in known:
            offered = sorted(known - {f"trainer.{owned}" for owned in _OWNED})
            nearest = difflib.get_close_matches(key.lower(), offered, 1)
            if key in owners["trainer"]:
                nearest = [f"trainer.{key}"]
            recipes_own = ", ".join(sorted({*owners["model"], *owners["data"]})) or "none"
            advice = f"Did you mean '{nearest[0]}'?" if nearest else f"The recipe's own are: {recipes_own}."
            raise JobError(f"unknown hyperparameter '{key}'. {advice}")


def _arguments(
    prefix: str,
    parameters: Mapping[str, Parameter],
    settings: Settings,
    job: Job,
    is_trained: bool,
) -> dict[str, Any]:
    given = settings.given
    folders = _folders(job, settings, parameters if prefix == "data" else {})
    containers, arguments = container_values(job, settings), {}
    for name, parameter in parameters.items():
        if key := next((key for key in (f"{prefix}.{name}", name) if key in given), None):
            arguments[parameter.name] = convert(key, given[key], parameter.type)
        elif name.lower() in folders:
            arguments[parameter.name] = convert(name, str(folders[name.lower()]), parameter.type)
        elif is_trained:
            continue
        # A class must see the epochs and seed really in use. Its own `task="binary"` must not become "fit".
        elif name in ("epochs", "seed") or (name in containers and parameter.required):
            arguments[parameter.name] = containers[name]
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
