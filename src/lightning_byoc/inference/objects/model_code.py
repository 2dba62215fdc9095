"""A model's classes and functions, defined one by one. Nothing else of their files is run."""

import ast
import copy
import importlib
import itertools
import sys
from collections.abc import Iterable, Mapping
from functools import partial
from pathlib import Path, PurePath
from types import ModuleType
from typing import Any

from lightning_byoc.inference.objects.definitions import compiled, statements_defining
from lightning_byoc.inference.objects.left_out import LeftOut

# A module's name, the name of one of its globals, and that global's value.
Binding = tuple[str, str, Any]
_loads = itertools.count(1)


class ModelCode:
    def __init__(self, folder: Path, section: Mapping[str, Any], imported: Mapping[str, ModuleType]) -> None:
        """`section` is `code` in the model's config.json. The `imported` modules are taken as they are."""
        self.folder, self._section = folder, section
        self._modules = dict(imported)
        self._prefix = f"_byoc_model_{next(_loads)}_"
        # For the imports within functions. The caller's own modules come first.
        roots = [str(folder / relative) for relative in section["path"]]
        sys.path += [root for root in roots if root not in sys.path]

    def add_modules(self, files: Mapping[str, str]) -> None:
        self._section = {**self._section, "modules": {**files, **self._section["modules"]}}

    def module(self, name: str) -> ModuleType:
        if name not in self._modules:
            file = self._section["modules"].get(name)
            is_imported = not file or (self._section["is_imported"] and name not in ("__main__", "_recipe"))
            self._modules[name] = importlib.import_module(name) if is_imported else self._empty(name, file)
        return self._modules[name]

    def _empty(self, name: str, file: str) -> ModuleType:
        """Under a name of its own, so that it hides neither the caller's modules nor another model's."""
        module = ModuleType(self._prefix + name.replace(".", "_"))
        module.__file__ = str(self.folder / file)
        module.__package__ = name if file.endswith("__init__.py") else name.rpartition(".")[0]
        if name == "__main__":
            module.__package__ = self._section["package"]
        else:
            vars(module)["__getattr__"] = partial(_from_whole_module, name)
        sys.modules[module.__name__] = module
        return module

    def define(self, owner: str, name: str, number: int, decorators: list[int], needs: Any) -> Any:
        """Run the statement with that `number` among those that define `name`."""
        module = self.module(owner)
        if name not in vars(module):
            self.bind(needs)
            file = str(module.__file__)
            statement = with_decorators(statements_defining(file, name)[number], decorators)
            exec(compiled(statement, file), vars(module))
        return vars(module)[name]

    def bind(self, bindings: Iterable[Binding]) -> None:
        for owner, name, value in bindings:
            module = self.module(owner)
            if name not in vars(module) or self._takes(module, value):
                vars(module)[name] = value

    def _takes(self, module: ModuleType, value: Any) -> bool:
        """An imported module keeps its definitions and this job's paths, and newer code keeps everything."""
        if module.__name__.startswith(self._prefix):
            return True
        is_own = callable(value) or isinstance(value, str | PurePath | ModuleType | LeftOut)
        return not is_own and Path(str(module.__file__)).is_relative_to(self.folder.resolve())


def with_decorators(statement: ast.stmt, kept: list[int]) -> ast.stmt:
    if isinstance(statement, ast.ClassDef):
        statement = copy.copy(statement)
        statement.decorator_list = [statement.decorator_list[number] for number in kept]
    return statement


def _from_whole_module(name: str, attribute: str) -> Any:
    """For a name that the code computes, as in `getattr(layers, kind)`."""
    if attribute.startswith("_"):
        raise AttributeError(attribute)
    return getattr(importlib.import_module(name), attribute)
