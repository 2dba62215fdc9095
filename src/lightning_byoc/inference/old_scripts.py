"""The classes of a script's model of format 2 or 3, taken from its code without running its training."""

import ast
import dis
import importlib
import importlib.util
import os
import sys
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property, reduce
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from lightning_byoc.inference.construction import build, unknown_arguments
from lightning_byoc.sagemaker.failure import JobError

_DEFINITIONS = (ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef)
_TRAINER_CALLS = {"fit", "validate", "test", "predict"}


class ScriptCode:
    def __init__(self, folder: Path, script: Mapping[str, Any]) -> None:
        """`script` is that section of the model's config.json."""
        self._folder, self._script = folder, script

    def module(self, name: str) -> ModuleType:
        with self.as_in_training():
            return self._main if name == "__main__" else importlib.import_module(name)

    def find(self, reference: str) -> Any:
        module, _, name = reference.partition(":")
        owner = self.module(module)
        try:
            return reduce(getattr, name.split("."), owner)
        except AttributeError:
            raise JobError(
                f"{name} cannot be imported from the model's code, so only its weights can be used. Define "
                "it at the top level of a file, outside any function and outside `if __name__`."
            ) from None

    def build_arguments(self, described: Mapping[str, Any], given: Collection[str]) -> dict[str, Any]:
        """Leave out those that the caller has been `given`."""
        needed = {name: value for name, value in described.items() if name not in given}
        if unknown := unknown_arguments(needed):
            listed = ", ".join(f"'{name}' (a {kind})" for name, kind in unknown.items())
            raise JobError(
                f"the script gave its class {listed}, which could not be saved. Pass each to load_model by "
                "name, or build it inside the class."
            )
        with self.as_in_training():
            return dict(build(needed, self.find))

    @contextmanager
    def as_in_training(self) -> Iterator[None]:
        """With the script's import path, arguments and working folder."""
        folders = [str(self._folder / relative) for relative in self._script["path"]]
        sys.path[:0] = [folder for folder in folders if folder not in sys.path]
        arguments, folder = sys.argv, Path.cwd()
        sys.argv = [self._script["main"], *self._script["arguments"]]
        os.chdir(self._folder)
        try:
            yield
        finally:
            sys.argv = arguments
            os.chdir(folder)

    @cached_property
    def _main(self) -> ModuleType:
        name = ".".join(filter(None, [self._script["package"], "_byoc_script"]))
        loader = _DefinitionsLoader(name, str(self._folder / self._script["main"]))
        loader.needed = set(self._script["names"])
        spec = importlib.util.spec_from_file_location(name, loader.path, loader=loader)
        assert spec
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        loader.exec_module(module)
        return module


class _DefinitionsLoader(SourceFileLoader):
    """Runs only the statements that the `needed` names depend on, as many scripts train when imported."""

    needed: set[str]

    def get_code(self, fullname: str) -> CodeType:
        tree = ast.parse(self.get_data(self.path), self.path)
        statements = [it for it in tree.body if not _runs_the_script(it)]
        imports = [it for it in statements if isinstance(it, ast.Import | ast.ImportFrom)]
        imported = {name for it in imports for name in _bound(it)}
        provided = {it: _bound(it) | (_changed(it) - imported) for it in statements}
        needed, kept = self.needed | {"*"}, set()
        while more := [it for it in statements if it not in kept and provided[it] & needed]:
            kept.update(more)
            needed |= _globals_read(compile(ast.Module(more, []), self.path, "exec", dont_inherit=True))
        tree.body = [it for it in statements if it in kept]
        code: CodeType = compile(tree, self.path, "exec", dont_inherit=True)
        return code


def _at_top_level(node: ast.AST) -> Iterator[ast.AST]:
    yield node
    if not isinstance(node, (*_DEFINITIONS, ast.Lambda, ast.comprehension)):
        for child in ast.iter_child_nodes(node):
            yield from _at_top_level(child)


def _runs_the_script(statement: ast.stmt) -> bool:
    if isinstance(statement, ast.If) and "__name__" in ast.unparse(statement.test):
        return True
    return any(isinstance(it, ast.Attribute) and it.attr in _TRAINER_CALLS for it in _at_top_level(statement))


def _bound(statement: ast.stmt) -> set[str]:
    """The names that it assigns. `*` stands for an import that may matter to any name."""
    names = set()
    for node in _at_top_level(statement):
        if isinstance(node, _DEFINITIONS):
            names.add(node.name)
        elif isinstance(node, ast.alias):
            names.add((node.asname or node.name).partition(".")[0])
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            names.add(node.id)
        elif isinstance(node, ast.ImportFrom) and node.module == "__future__":
            names.add("*")
    return names


def _changed(statement: ast.stmt) -> set[str]:
    """The names whose objects it may change, as in `parser.add_argument(...)` or `TABLE[key] = value`."""
    targets = [
        node.value.func if isinstance(node, ast.Expr) and isinstance(node.value, ast.Call) else node
        for node in _at_top_level(statement)
        if isinstance(node, ast.Expr) or isinstance(getattr(node, "ctx", None), ast.Store)
    ]
    members = [it for it in targets if isinstance(it, ast.Attribute | ast.Subscript)]
    return {ast.unparse(it).replace("[", ".").partition(".")[0] for it in members}


def _globals_read(code: CodeType) -> set[str]:
    names = {it.argval for it in dis.get_instructions(code) if it.opname in ("LOAD_GLOBAL", "LOAD_NAME")}
    return names.union(*(_globals_read(it) for it in code.co_consts if isinstance(it, CodeType)))
