"""How a model's pickle names the user's classes and functions, with the globals that they read."""

import ast
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from enum import Enum
from types import CodeType, FunctionType, ModuleType
from typing import Any

from lightning import LightningDataModule, LightningModule
from torch import nn

from lightning_byoc.inference.objects import rebuild
from lightning_byoc.inference.objects.definitions import (
    code_within,
    compiled,
    globals_read,
    split_by_time,
    statements_defining,
)
from lightning_byoc.inference.objects.model_code import Binding, with_decorators
from lightning_byoc.inference.objects.records import is_bulk
from lightning_byoc.runtime.user_modules import is_users_module
from lightning_byoc.snapshot.parts import Parts, attributes_of
from lightning_byoc.snapshot.writer import class_recipe, function_recipe

# It stands for the ModelCode of whoever loads the model.
CODE = object()
# The flag of a class that was made at run time.
_HEAP_TYPE = 1 << 9
# What only these methods of a model read is not needed to predict.
_BEFORE_TRAINING = {
    *("__init__", "prepare_data", "train_dataloader", "val_dataloader"),
    *("configure_optimizers", "configure_callbacks"),
}
_IN_TRAINING = ("training_step", "on_train_", "on_fit_")


class CodeWriter:
    def __init__(self) -> None:
        # The user's modules that have been named, and the lines of the script that can run after a load.
        self.modules: dict[str, ModuleType] = {}
        self.script_lines: set[int] = set()
        # The globals that a model needs only to be built again.
        self.for_building: list[Binding] = []
        self._new_globals: list[tuple[str, Any]] = []
        self._decorated: dict[int, tuple[ModuleType, str]] = {}

    def is_users(self, value: Any) -> bool:
        return _is_users(getattr(value, "__module__", None))

    def name_of(self, module: ModuleType) -> str:
        if _is_users(module.__name__):
            self.modules[module.__name__] = module
        return module.__name__

    def note_text(self, text: str) -> None:
        """A configuration may name a class, as Hydra's `_target_` does."""
        if (name := text.rpartition(".")[0]) in sys.modules:
            self.name_of(sys.modules[name])

    def take_new_globals(self) -> list[tuple[str, Any]]:
        taken, self._new_globals = self._new_globals, []
        return taken

    def recipe(self, value: Any) -> Any:
        """None for what is no definition, and NotImplemented for what a library exports by its name."""
        if id(value) in self._decorated:
            module, name = self._decorated[id(value)]
            return self._defined(value, module, name, -1)
        if not issubclass(type(value), type | FunctionType):
            return None
        is_class, module = isinstance(value, type), sys.modules.get(value.__module__, sys)
        *outer, name = value.__qualname__.split(".")
        holder: Any = module
        for part in outer:
            holder = getattr(holder, part, None)
        is_named = getattr(holder, name, None) is value
        if is_named and not self.is_users(value):
            return NotImplemented
        if is_named and outer and is_class:
            return getattr, (holder, name)
        if is_named and is_class and (number := _statement_of(value, module)) is not None:
            return self._defined(value, module, name, number)
        return self._class_by_value(value) if is_class else self._function(value)

    def _function(self, function: FunctionType) -> Any:
        make, arguments, parts, *_ = function_recipe(function)
        self._new_globals += [
            (name, attributes_of(it).get("cell_contents")) for name, it in arguments[2].items()
        ]
        bindings = self._bindings(arguments[0], [*code_within(function.__code__)])
        return make, arguments, (CODE, bindings, parts), None, None, rebuild.complete

    def _class_by_value(self, cls: type) -> Any:
        """It was defined within a function, or made as the program ran."""
        if cls is type(None):
            return NotImplemented
        if not cls.__flags__ & _HEAP_TYPE:
            raise TypeError("a class that is written in C has no name to be found by")
        make, arguments, parts, *_ = class_recipe(cls)
        return make, arguments, (CODE, (), _with_source(parts)), None, None, rebuild.complete

    def _defined(self, value: Any, module: ModuleType, name: str, number: int) -> Any:
        file = str(module.__file__)
        statement = statements_defining(file, name)[number]
        # The user's own decorators have done their work, which is often to fill a registry.
        decorators = getattr(statement, "decorator_list", [])
        kept = [place for place, it in enumerate(decorators) if _is_from_a_library(it, module)]
        statement = with_decorators(statement, kept)
        at_once, functions = split_by_time(compiled(statement, file))
        needs = tuple(it for it in self._bindings(module, at_once) if it[2] is not value)
        # Annotations that are not evaluated still tell a dataclass, or a hyperparameter, its types.
        annotated = split_by_time(compile(ast.Module([statement], []), file, "exec", dont_inherit=True))[0]
        types = self._bindings(module, annotated)
        needs += tuple(it for it in types if isinstance(it[2], ModuleType) or "typing" in _module_of(it[2]))
        is_model = isinstance(value, type) and issubclass(value, LightningModule | LightningDataModule)
        early = [it for it in functions if is_model and it.co_name in _BEFORE_TRAINING]
        training = [it for it in functions if is_model and it.co_name.startswith(_IN_TRAINING)]
        later = [inner for it in functions if it not in (*early, *training) for inner in code_within(it)]
        bindings = (*self._bindings(module, later), *(it for it in types if self.is_users(it[2])))
        for binding in self._bindings(module, [inner for it in early for inner in code_within(it)]):
            if isinstance(binding[2], ModuleType | type | FunctionType):
                bindings += (binding,)
            else:
                self.for_building.append(binding)
        for binding in self._bindings(module, [inner for it in training for inner in code_within(it)]):
            if isinstance(binding[2], nn.Module) or is_bulk(binding[2]):  # such as a teacher
                self.for_building.append(binding)
            else:
                bindings += (binding,)
        arguments = CODE, self.name_of(module), name, number, kept, needs
        return rebuild.define, arguments, (CODE, bindings, _changeable(value)), None, None, rebuild.complete

    def _bindings(self, module: ModuleType, codes: list[CodeType]) -> tuple[Binding, ...]:
        if not _is_users(module.__name__):
            return ()
        if module.__name__ == "__main__":
            self.script_lines.update(line for code in codes for *_, line in code.co_lines() if line)
        names = {name for code in codes for name in globals_read(code)}
        attributes = {name for code in codes for name in code.co_names}
        found = tuple(self._values(module, names, attributes, {module.__name__}))
        self._new_globals += [(name, value) for _, name, value in found]
        return found

    def _values(
        self, module: ModuleType, names: Iterable[str], attributes: set[str], seen: set[str]
    ) -> Iterator[Binding]:
        for name in sorted(it for it in names if it in vars(module) and not it.startswith("__")):
            value = vars(module)[name]
            self._note_if_decorated(module, name, value)
            yield self.name_of(module), name, value
            if isinstance(value, ModuleType):
                yield from self._members(module, value, attributes, seen)

    def _members(self, reader: ModuleType, module: ModuleType, attributes: set[str], seen: set[str]) -> Any:
        """What `module.name` may mean: a global of the user's, or a submodule that has to be imported."""
        if module.__name__ in seen:
            return
        seen.add(module.__name__)
        if _is_users(module.__name__):
            yield from self._values(module, attributes, attributes, seen)
            return
        for name in sorted(f"{module.__name__}.{it}" for it in attributes):
            if getattr(inner := sys.modules.get(name), "__name__", "") == name and "._" not in name:
                yield reader.__name__, f"<{name}>", inner
                yield from self._members(reader, sys.modules[name], attributes, seen)

    def _note_if_decorated(self, module: ModuleType, name: str, value: Any) -> None:
        """A library's decorator, such as `torch.jit.script`, is best applied again."""
        if callable(value) and not _is_users(getattr(value, "__globals__", {}).get("__name__")):
            statements = statements_defining(str(module.__file__), name)
            is_one_function = len(statements) == 1 and isinstance(statements[0], ast.FunctionDef)
            if is_one_function and statements[0].decorator_list:  # type: ignore[attr-defined]
                self._decorated[id(value)] = module, name


def _is_users(name: Any) -> bool:
    """A built-in recipe is installed wherever its model is loaded."""
    return is_users_module(name) and not str(name).startswith("lightning_byoc.")


def _module_of(value: Any) -> str:
    return str(getattr(value, "__module__", ""))


def _statement_of(cls: type, module: ModuleType) -> int | None:
    """Two branches may define one name, and the lines of its methods tell which has run."""
    statements = statements_defining(str(module.__file__), cls.__name__)
    lines = [it.__code__.co_firstlineno for it in vars(cls).values() if type(it) is FunctionType]
    # `namedtuple` and `Enum` also make a class in an assignment.
    kinds = (ast.ClassDef, ast.Assign) if issubclass(cls, tuple | Enum) else ast.ClassDef
    found = [(number, it) for number, it in enumerate(statements) if isinstance(it, kinds)]
    around = [
        number for number, it in found if any(it.lineno <= line <= (it.end_lineno or 0) for line in lines)
    ]
    return next(iter(around), found[-1][0] if found else None)


def _is_from_a_library(decorator: ast.expr, module: ModuleType) -> bool:
    names = [it.id for it in ast.walk(decorator) if isinstance(it, ast.Name)]
    root = vars(module).get(ast.unparse(decorator).replace("(", ".").partition(".")[0]) if names else None
    if isinstance(root, ModuleType):
        return not _is_users(root.__name__)
    return isinstance(root, type | FunctionType) and not _is_users(root.__module__)


def _changeable(value: Any) -> Parts:
    """The values of a class, and the methods that it was given after its statement."""
    if not isinstance(value, type) or issubclass(value, Enum | tuple):
        return {}
    parts = {name: it for name, it in attributes_of(value).items() if name != "__bases__"}
    own = f"{value.__qualname__}."
    given = {name: it for name, it in parts.items() if type(it) is FunctionType and not _is_own(it, own)}
    plain = {name: it for name, it in parts.items() if not (hasattr(type(it), "__get__") or callable(it))}
    return plain | _with_source({name: it for name, it in given.items() if _is_users(it.__module__)})


def _is_own(function: FunctionType, prefix: str) -> bool:
    return function.__qualname__.startswith(prefix)


def _with_source(parts: Parts) -> Parts:
    """Without generated methods, such as a dataclass's."""
    kept = {name: it for name, it in parts.items() if type(it) is not FunctionType}
    for name in parts.keys() - kept.keys():
        with suppress(ValueError, KeyError, OSError):
            function_recipe(parts[name])
            kept[name] = parts[name]
    return {name: kept[name] for name in parts if name in kept}
