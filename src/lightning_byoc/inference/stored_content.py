"""The objects in a model's `state.pt`: the trained model, and what it and its data module were built from."""

import os
import sys
from collections.abc import Collection, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from pathlib import Path, PurePath
from types import ModuleType
from typing import Any, Protocol

import torch

from lightning_byoc.checkpoints.stored_objects import with_objects
from lightning_byoc.inference.construction import build
from lightning_byoc.inference.objects.model_code import ModelCode
from lightning_byoc.inference.objects.object_reader import ObjectReader
from lightning_byoc.runtime.protocols import StateDict
from lightning_byoc.sagemaker.failure import JobError
from lightning_byoc.snapshot.parts import ABSENT
from lightning_byoc.snapshot.reader import Surroundings


@dataclass(frozen=True)
class Place:
    """Where a model is loaded."""

    device: torch.device | str = "cpu"
    # A working copy of the model's `code/`, in which a job's channels appear.
    code: Path | None = None
    # The modules that a job has imported already, by their names in training.
    imported: Mapping[str, ModuleType] = field(default_factory=dict)
    # Within the job that trained it, its paths still hold, and what is left out can be given by its number.
    is_in_its_job: bool = False
    records: Mapping[int, Any] = field(default_factory=dict)


class Content(Protocol):
    def trained_model(self) -> Any:
        """None if the model has to be built from its arguments."""

    def data_module(self) -> Any:
        """The trained one, if predicting needs it."""

    def model_class(self) -> Any: ...

    def data_class(self) -> Any: ...

    def arguments(self, given: Collection[str] = ()) -> StateDict:
        """Other than those that the caller has been `given`."""

    def data_arguments(self, given: Collection[str] = ()) -> StateDict: ...

    def data_state(self) -> StateDict:
        """What a script's data module had fitted."""

    def with_path(self, part: str, argument: str, old: str, new: Path) -> Any:
        """A recorded argument of that class, with another path at any depth, or else ABSENT."""

    def checkpoint(self) -> StateDict: ...

    def building(self) -> AbstractContextManager[Any]:
        """Surrounds a constructor."""


class StoredContent:
    def __init__(
        self, folder: Path, config: StateDict, state: StateDict, weights: StateDict | None, place: Place
    ) -> None:
        self._folder, self._config, self._place = folder, config, place
        self.code = ModelCode(place.code or folder / "code", config["code"], place.imported)
        self._reader = ObjectReader(
            state["objects"], self.code, weights, place.device, self._locate, place.records
        )
        self._starts: dict[str, int] = state["starts"]
        self._checkpoint = state["checkpoint"]
        self._loaded: dict[str, Any] = {}

    def trained_model(self) -> Any:
        return self._part("model")[0] if self._config["code"]["has_object"] else None

    def data_module(self) -> Any:
        return self._part("model")[1]

    def model_class(self) -> Any:
        return self._class_of("model_class")

    def data_class(self) -> Any:
        return self._class_of("data_class")

    def arguments(self, given: Collection[str] = ()) -> StateDict:
        return self._arguments_of("model_class", given)

    def data_arguments(self, given: Collection[str] = ()) -> StateDict:
        return self._arguments_of("data_class", given)

    def data_state(self) -> StateDict:
        state: StateDict = self._part("data state")
        return state

    def with_path(self, part: str, argument: str, old: str, new: Path) -> Any:
        forms = {old, str(self.code.folder / old)}

        def replaced(value: Any) -> Any:
            if isinstance(value, str | PurePath):
                return type(value)(new) if str(value) in forms else value
            if type(value) is dict:
                return {key: replaced(it) for key, it in value.items()}
            return type(value)(map(replaced, value)) if type(value) in (list, tuple) else value

        self._class_of(part)
        stored = self._part(f"{part} arguments")[argument]
        return ABSENT if repr(changed := replaced(stored)) == repr(stored) else build(changed, str)

    def checkpoint(self) -> StateDict:
        self.code.bind(self._part("checkpoint"))
        restored: StateDict = with_objects(self._checkpoint, Surroundings(module=self.code.module))
        return restored

    @contextmanager
    def building(self) -> Iterator[None]:
        """A constructor finds the files that it read in training. A caller's own come from where it is."""
        folder = Path.cwd()
        os.chdir(self.code.folder if self._config["code"]["reads_files"] else folder)
        try:
            yield
        finally:
            os.chdir(folder)

    def _locate(self, name: str, original: str, is_jobs: bool) -> str:
        """A path to a file that the model may have brought, or else one in a folder of its job."""
        if self._place.is_in_its_job:
            return original
        top, _, rest = name.partition("/")
        if is_jobs and top == "model" and not (self.code.folder / name).exists():
            return str(self._folder / rest) + "/" * name.endswith("/")
        # A later job's channels appear beside a script's code.
        if (self.code.folder / name).exists() or (is_jobs and "script" in self._config):
            return str(self.code.folder / name) + "/" * name.endswith("/")
        return original

    def _class_of(self, part: str) -> Any:
        self.code.bind(self._part(f"{part} globals"))
        return self._part(part)

    def _arguments_of(self, part: str, given: Collection[str]) -> StateDict:
        self._class_of(part)
        with self.building():
            stored = self._part(f"{part} arguments")
            return {name: build(it, str) for name, it in stored.items() if name not in given}

    def _part(self, wanted: str) -> Any:
        """The parts share their objects, so each needs those before it."""
        for name, start in self._starts.items():
            if wanted not in self._loaded and name not in self._loaded:
                self._loaded[name] = self._load(start)
        return self._loaded[wanted]

    def _load(self, start: int) -> Any:
        try:
            return self._reader.load_at(start)
        except JobError:
            raise
        except Exception as error:
            versions = self._config["versions"]
            now = {name: getattr(sys.modules.get(name), "__version__", None) for name in versions}
            other = ", ".join(f"{name} {it}" for name, it in versions.items() if now[name] != it)
            advice = f" It was exported with {other}." if other else ""
            raise JobError(f"the model cannot be loaded: {type(error).__name__}: {error}.{advice}") from error
