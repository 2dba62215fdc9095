"""Tell a user who gave a script as a recipe what is not used of it."""

import ast
from pathlib import Path
from types import ModuleType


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
