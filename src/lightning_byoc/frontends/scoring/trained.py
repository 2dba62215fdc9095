"""A trained model and its data module, for a job that scores a channel with them."""

import filecmp
import sys
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

from lightning import Callback, LightningDataModule, LightningModule, Trainer

from lightning_byoc.checkpoints.model_state import restore_data_state, restore_model_state
from lightning_byoc.checkpoints.reparametrization import fit_to
from lightning_byoc.compat.modules import set_progress
from lightning_byoc.compat.old_names import alias_old_names
from lightning_byoc.frontends.recipe import ResolvedRecipe, recipe_from
from lightning_byoc.frontends.scoring.channel_route import ChannelRoute
from lightning_byoc.inference.load import ExportedModel
from lightning_byoc.inference.no_mesh import configure_without_mesh
from lightning_byoc.inference.objects.left_out import LeftOut
from lightning_byoc.inference.prediction.scorer import defines
from lightning_byoc.inference.recipe_module import import_recipe
from lightning_byoc.inference.signatures import parameters_of
from lightning_byoc.inference.stored_content import Place
from lightning_byoc.runtime.seeds import seed_all
from lightning_byoc.sagemaker.failure import JobError
from lightning_byoc.sagemaker.job import Job
from lightning_byoc.sagemaker.known_secrets import MASK
from lightning_byoc.sagemaker.model_files import HANDLERS, defines_handlers
from lightning_byoc.sagemaker.scoring import MODEL_CHANNEL
from lightning_byoc.sagemaker.settings import Settings
from lightning_byoc.sagemaker.values import canonical


@dataclass(frozen=True)
class Trained:
    # Its arguments are only those that this job sets.
    recipe: ResolvedRecipe
    exported: ExportedModel
    # False if the job brings other code, which builds a model of its own for the weights.
    uses_object: bool
    # None if neither class makes a loader for the task.
    route: ChannelRoute | None

    @property
    def model_makes_loader(self) -> bool:
        return not defines(self.recipe.data_class, f"{self.recipe.settings.task}_dataloader")

    def model(self) -> LightningModule:
        seed_all(self.recipe.settings.seed)
        given = self.recipe.model_arguments
        if self.uses_object:
            return self.exported.load(given, sets_up=self.route is None)
        model = self.exported.build(self.recipe.model_class, given, configures=self.route is None)
        if self.route is None:
            self.exported.restore(model, is_new=True)
        return model

    def data(self) -> LightningDataModule:
        cls, given, content = self.recipe.data_class, self.recipe.data_arguments, self.exported.content
        declared = {it.name: it for it in parameters_of(cls).values()}
        recorded = content.data_arguments(given)
        if "script" not in self.exported.config:
            recorded = {name: it for name, it in recorded.items() if name in declared}
        # The export holds no secrets and no records, so the class gets its defaults for those.
        absent = [name for name, it in recorded.items() if isinstance(it, LeftOut) or _is_mask(it)]
        optional = {name for name in absent if name in declared and not declared[name].required}
        data = cls(**{name: it for name, it in recorded.items() if name not in optional} | given)
        for name, fitted in content.data_state().items():
            # A number that the constructor has set may describe the new data.
            is_constructors = isinstance(getattr(data, name, None), int | float)
            if name not in given and not is_constructors:
                setattr(data, name, fitted)
        if self.uses_object and isinstance(trained := content.data_module(), LightningDataModule):
            # Predicting needs more of it, such as the names of classes. Its data stays behind.
            for name, value in vars(trained).items():
                if name[0] != "_" and getattr(data, name, None) is None and _is_setting(value):
                    setattr(data, name, value)
        data.allow_zero_length_dataloader_with_multiple_devices = True
        return data


def resolve_trained(job: Job) -> Trained:
    """The model brings its code and its arguments, and the job's own hyperparameters win."""
    alias_old_names()
    folder, asked = job.channels[MODEL_CHANNEL].folder, dict(job.hyperparameters)
    config, brings_recipe = ExportedModel(folder).config, "recipe" in asked
    if asked.get("recipe", config["recipe"]) == config["recipe"]:
        names = ("recipe", "model_class", "data_class")
        asked = {canonical(name): config[name] for name in names if config[name]} | asked
    # Another seed would give another random_split, whose test part the model has seen.
    asked.setdefault("seed", str(config["seed"]))
    asked.setdefault("precision", "64-true" if config["precision"].startswith("64") else "32-true")
    if "script" in config and not brings_recipe:
        exported = ExportedModel(folder, Place(code=job.source_dir))
        module, is_same_code = ModuleType(config["recipe"]), True
        module.__file__ = str(job.source_dir / config["recipe"])
        setattr(module, config["model_class"], exported.content.model_class())
        setattr(module, config["data_class"], exported.content.data_class())
    else:
        folders = [job.source_dir, folder / "code"] if brings_recipe else [folder / "code", job.source_dir]
        module = import_recipe(Settings.read(asked).recipe, folders)
        imported = _imported_modules(config, module)
        exported = ExportedModel(folder, Place(imported=imported))
        files = config.get("code", {}).get("modules", {})
        is_same_code = all(_is_copy(imported.get(name), folder / "code" / it) for name, it in files.items())
    return _with_arguments(job, exported, recipe_from(job, module, asked, is_trained=True), is_same_code)


def _imported_modules(config: dict[str, Any], recipe: ModuleType) -> dict[str, ModuleType]:
    if "code" not in config:
        return {config["recipe"]: recipe}
    files = {name: it for name, it in config["code"]["modules"].items() if "script" not in config}
    found = {name: sys.modules[name] for name in files if name in sys.modules}
    is_recipes = Path(recipe.__file__ or "").name == config["recipe"]
    return found | {name: recipe for name, it in files.items() if it == config["recipe"] and is_recipes}


def _is_copy(module: ModuleType | None, file: Path) -> bool:
    return not module or filecmp.cmp(str(module.__file__), file, shallow=False)


def _with_arguments(job: Job, exported: ExportedModel, recipe: ResolvedRecipe, is_same_code: bool) -> Trained:
    task, config = recipe.settings.task, exported.config
    has_object = config.get("code", {}).get("has_object", False)
    uses_object = has_object and is_same_code and recipe.model_class is exported.content.model_class()
    if task == "test" and not defines(recipe.model_class, "test_step"):
        raise JobError(f"task=test needs a test_step method on {recipe.model_class.__name__}.")
    owners = {"data": recipe.data_class, "model": recipe.model_class}
    prefix = next((name for name, it in owners.items() if defines(it, f"{task}_dataloader")), None)
    if uses_object:
        # A folder is of no use to a model that is built already, unless it makes the loader from it.
        given = {it.rpartition(".")[2] for it in job.hyperparameters}
        for name in [it for it in recipe.model_arguments if canonical(it) not in given]:
            if prefix != "model" or name == "model_dir" or not name.endswith("_dir"):
                del recipe.model_arguments[name]
    if prefix is None:
        if task == "test":
            raise JobError(
                f"task=test needs a test_dataloader method on {recipe.model_class.__name__} or on its data "
                "module, because only that can tell how to read the channel."
            )
        if defines_handlers(exported.folder / "code" / HANDLERS):
            raise JobError(
                f"this model reads its inputs through code/{HANDLERS}, which only an endpoint and a batch "
                "transform call. For task=predict, give it a predict_dataloader."
            )
        return Trained(recipe, exported, uses_object, None)
    declared = {it.name: it for it in parameters_of(owners[prefix]).values()}
    texts = [
        name for name, it in declared.items() if it.required or isinstance(it.default, str | Path | None)
    ]
    route = ChannelRoute(job, task, owners[prefix], prefix, texts)
    arguments = recipe.data_arguments if prefix == "data" else recipe.model_arguments
    paths = [it for it in config.get("script", {}).get("data_paths", []) if it["owner"] == prefix]
    with_path = partial(exported.content.with_path, f"{prefix}_class")
    arguments |= route.arguments_for(arguments, paths, with_path)
    return Trained(recipe, exported, uses_object, route)


def _is_setting(value: Any) -> bool:
    items = value.values() if type(value) is dict else value if type(value) in (list, tuple) else [value]
    return all(isinstance(it, int | float | str) and not isinstance(it, bool) for it in items)


def _is_mask(value: Any) -> bool:
    return isinstance(value, str) and value == MASK


class TrainedWeights(Callback):
    """Restores an exported model in a Trainer, once the model's own `setup` has added its layers."""

    def __init__(self, trained: Trained, data: LightningDataModule) -> None:
        self._exported, self._is_new, self._data = trained.exported, not trained.uses_object, data
        self._checkpoint = self._exported.content.checkpoint()
        # The data module gets its state before its `setup`, which may need it, and again afterwards.
        restore_data_state(data, self._checkpoint)

    def setup(self, trainer: Trainer, model: LightningModule, stage: str) -> None:
        config = self._exported.config
        restore_data_state(self._data, self._checkpoint)
        self._weights_before_setup = list(model.parameters())
        if config.get("device_mesh") and model.device_mesh is None:
            configure_without_mesh(model)
        if config["reads_progress"]:
            set_progress(trainer, config["epoch"], config["global_step"])

    def on_test_start(self, trainer: Trainer, model: LightningModule) -> None:
        weights = self._exported.weights()
        if self._is_new or self._exported.config["restores"] or defines(model, "setup"):
            restore_model_state(model, self._checkpoint, weights)
        fit_to(model, weights)
        # `setup` may only have wrapped a trained layer again, which gives its weights other names.
        is_untouched = {*map(id, model.parameters())} == {*map(id, self._weights_before_setup)}
        fits = weights.keys() <= model.state_dict().keys()
        if self._is_new or fits or not is_untouched:
            trainer.strategy.load_model_state_dict({"state_dict": weights}, strict=self._is_new or not fits)

    on_predict_start: Any = on_test_start
