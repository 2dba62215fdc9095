"""Which of the user's Python files a model needs, and where they go in its `code/`."""

import ast
import sys
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from lightning_byoc.inference.objects.code_writer import CodeWriter
from lightning_byoc.inference.objects.definitions import modules_imported, parsed
from lightning_byoc.inference.spec import ModelSpec
from lightning_byoc.runtime.user_modules import is_installed, is_users_module
from lightning_byoc.sagemaker.model_files import HANDLERS, defines_handlers
from lightning_byoc.sagemaker.requirements import requirement_files


class CodeFiles:
    def __init__(self, spec: ModelSpec, code: CodeWriter) -> None:
        self._spec, self._source = spec, spec.job.source_dir.resolve()
        folders = dict.fromkeys(Path(it).resolve() for it in spec.import_path)
        self._roots = [it for it in folders if it.is_relative_to(self._source) and not is_installed(str(it))]
        # By its name in `code/`, each file, and by module, that name.
        self.files: dict[str, Path] = dict(spec.files)
        self._places = {file.resolve(): name for name, file in spec.files.items()}
        self._modules: dict[str, str] = {}
        self._package, self._starts_handlers = "", False
        for name, module in code.modules.items():
            if name == "__main__":
                self._add_script(Path(str(module.__file__)), module.__package__ or "", code.script_lines)
            else:
                self._add_modules([name])
        self.files |= requirement_files(self._source) if spec.job.has_source else {}
        if spec.job.has_source and defines_handlers(handlers := self._source / HANDLERS):
            self.files[HANDLERS] = handlers
            self._roots += [self._source] * (self._source not in self._roots)
            self._add_modules(modules_imported(parsed(str(handlers)), ""))
            # Importing the script would run it.
            self._starts_handlers = [*self._modules.values()].count(self._modules.get("__main__", "")) < 2

    def section(self) -> dict[str, Any]:
        """For config.json."""
        roots = [str(it.relative_to(self._source)) for it in self._roots if self._spec.is_script]
        return {
            "modules": self._modules,
            "package": self._package,
            "starts_handlers": self._starts_handlers,
            "path": [*dict.fromkeys([*roots, "."])],
        }

    def _add_script(self, file: Path, package: str, lines: set[int]) -> None:
        """It is never imported, so only the imports within the model's own functions count."""
        self._package = package
        self._add("__main__", file, [*filter(None, package.split(".")), file.stem])
        for node in ast.walk(parsed(str(file))):
            if isinstance(node, ast.Import | ast.ImportFrom) and node.lineno in lines:
                self._add_modules(modules_imported(node, package))

    def _add_modules(self, names: Iterable[str]) -> None:
        for name in sorted(names):
            if name in self._modules or not (file := self._file_of(name)):
                continue
            is_package = file.name == "__init__.py"
            self._add(name, file, [*name.split("."), *["__init__"] * is_package])
            self._add_modules([name.rpartition(".")[0]])
            with suppress(SyntaxError, OSError):
                package = name if is_package else name.rpartition(".")[0]
                self._add_modules(modules_imported(parsed(str(file)), package))

    def _add(self, module: str, file: Path, parts: list[str]) -> None:
        name, file = "/".join(parts) + ".py", file.resolve()
        if self._spec.is_script and file.is_relative_to(self._source) and not is_installed(str(file)):
            name = str(file.relative_to(self._source))
        self._modules[module] = name = self._places.get(file, name)
        self.files[name] = file

    def _file_of(self, name: str) -> Path | None:
        """A module that only a function imports may not have been imported yet."""
        if name in sys.modules:
            is_users = is_users_module(name) and not name.startswith("lightning_byoc") and name != "__main__"
            return Path(str(sys.modules[name].__file__)) if is_users else None
        place = name.replace(".", "/")
        files = (root / it for root in self._roots for it in (f"{place}/__init__.py", f"{place}.py"))
        return next(filter(Path.is_file, files), None) if name else None
