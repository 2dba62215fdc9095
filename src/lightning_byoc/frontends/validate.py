"""Refuse a task that the recipe's classes cannot do, before any data is read."""

import ast
from pathlib import Path
from types import ModuleType

from lightning import LightningDataModule, LightningModule

from lightning_byoc.sagemaker.failure import JobError
from lightning_byoc.sagemaker.scoring import SCORING_TASKS
from lightning_byoc.sagemaker.settings import Settings


def defines(owner: type, method: str) -> bool:
    base = LightningModule if issubclass(owner, LightningModule) else LightningDataModule
    return getattr(owner, method, None) is not getattr(base, method, None)


def check_recipe(settings: Settings, model: type, data: type) -> None:
    loader = f"{settings.task}_dataloader"
    if settings.task in SCORING_TASKS and not (defines(data, loader) or defines(model, loader)):
        raise JobError(f"task={settings.task} needs a {loader} method on {data.__name__}.")
    if settings.task == "test" and not defines(model, "test_step"):
        raise JobError(f"task=test needs a test_step method on {model.__name__}.")


def unused_trainer_warning(module: ModuleType, recipe: str) -> str:
    """A line to print if the recipe's file builds a Trainer of its own, and otherwise nothing."""
    file = Path(module.__file__ or "")
    nodes = ast.walk(ast.parse(file.read_bytes())) if file.suffix == ".py" else iter(())
    called = (ast.unparse(node.func).rpartition(".")[2] for node in nodes if isinstance(node, ast.Call))
    if not any(name.endswith(("Trainer", "LightningCLI")) for name in called):
        return ""
    command = recipe if recipe.endswith(".py") else f"-m {recipe}"
    return (
        f"Warning: {file.name} builds a Trainer, but a recipe uses only its classes, so that Trainer's "
        f"callbacks and arguments are not used. To use them, replace --recipe with: -- {command}\n"
    )
