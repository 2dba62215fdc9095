"""Import a recipe and find its LightningModule and LightningDataModule."""

import importlib
import importlib.util
import inspect
import sys
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar

from lightning import LightningDataModule, LightningModule

from lightning_byoc.sagemaker.failure import JobError

BUILT_IN = {
    "autoencoder": "lightning_byoc.recipes.autoencoder",
    "text-classifier": "lightning_byoc.recipes.text_classifier",
}

T = TypeVar("T")


class MissingExtra(ModuleNotFoundError, JobError):
    """A failure in a job, and only a warning where `byoc submit` checks one."""


def import_recipe(name: str, folders: Sequence[Path]) -> ModuleType:
    """`name` is a built-in recipe, or a .py file or dotted module under one of the folders."""
    if name == "text-classifier" and not importlib.util.find_spec("transformers"):
        raise MissingExtra(
            "the text-classifier recipe needs transformers. Build the image with --build-arg "
            "EXTRAS=serve,text, or run pip install 'lightning-byoc[text]'.",
            name="transformers",
        )
    if name in BUILT_IN:
        return importlib.import_module(BUILT_IN[name])
    if name.endswith(".py"):
        for folder in folders:
            if (folder / name).is_file():
                return _import_file((folder / name).resolve(), folder)
        raise JobError(f"recipe '{name}' is not a file in {' or '.join(map(str, folders))}.")
    sys.path[:0] = map(str, folders)
    try:
        if all(part.isidentifier() for part in name.split(".")):
            return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise
    raise JobError(
        f"recipe '{name}' is not {', '.join(BUILT_IN)}, a .py file or a module that can be imported."
    )


def _import_file(file: Path, folder: Path) -> ModuleType:
    # As for `python file.py`, its neighbours can be imported.
    sys.path[:0] = [str(file.parent), str(folder)]
    # A recipe called train.py or random.py must not replace a module that is already in use.
    name = file.stem if file.stem not in sys.modules and file.stem.isidentifier() else "_recipe"
    spec = importlib.util.spec_from_file_location(name, file)
    assert spec and spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def find_classes(
    module: ModuleType, model_class: str | None, data_class: str | None
) -> tuple[type[LightningModule], type[LightningDataModule]]:
    classes = {name: it for name, it in vars(module).items() if inspect.isclass(it)}
    own = {name: it for name, it in classes.items() if it.__module__ == module.__name__}
    return (
        _choose(module, own, LightningModule, "model-class", model_class),
        _choose(module, own, LightningDataModule, "data-class", data_class),
    )


def _choose(module: ModuleType, own: dict[str, Any], base: type[T], key: str, chosen: str | None) -> type[T]:
    candidates = list(dict.fromkeys(found for found in own.values() if issubclass(found, base)))
    names = ", ".join(found.__name__ for found in candidates)
    file = Path(module.__file__ or module.__name__).name
    if chosen:
        candidates = [found for found in [getattr(module, chosen, None)] if inspect.isclass(found)]
        if not candidates or not issubclass(candidates[0], base):
            raise JobError(f"{key} is '{chosen}', but the {base.__name__}s in {file} are: {names or 'none'}.")
    if not candidates:
        raise JobError(
            f"{file} defines no {base.__name__}. Imported classes count only when {key} names one."
        )
    if len(candidates) > 1:
        raise JobError(f"{file} defines more than one {base.__name__} ({names}). Choose one with {key}.")
    only: type[T] = candidates[0]
    return only


def source_files(name: str, module: ModuleType, source_dir: Path) -> dict[str, Path]:
    """The recipe and the user's own modules that are imported by now, by their relative paths."""
    file = Path(module.__file__ or "").resolve()
    if name in BUILT_IN or name in BUILT_IN.values() or (_is_installed(file) and not name.endswith(".py")):
        return {}
    depth = 0 if name.endswith(".py") else name.count(".") + (file.name == "__init__.py")
    roots = (file.parents[depth], source_dir.resolve())
    files = {file.name: file} if name.endswith(".py") else {}
    for module_name, imported in list(sys.modules.items()):
        # There are thousands of modules, so most are ruled out before a Path is made.
        source = str(getattr(imported, "__dict__", {}).get("__file__"))
        is_ours = module_name.partition(".")[0] == "lightning_byoc"
        if is_ours or not source.endswith(".py") or _is_installed(source):
            continue
        place = module_name.replace(".", "/") + ("/__init__.py" if source.endswith("/__init__.py") else ".py")
        if any((root / place).is_file() and root / place == Path(source).resolve() for root in roots):
            files[place] = Path(source)
    return files


def _is_installed(file: Path | str) -> bool:
    return "/site-packages/" in str(file) or "/dist-packages/" in str(file)
