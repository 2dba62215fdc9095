"""Models of formats 1 to 3 hold no trained object, and are built again from their arguments."""

from collections.abc import Collection
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from pathlib import Path
from typing import Any

from lightning_byoc.checkpoints.stored_objects import with_objects
from lightning_byoc.inference.old_scripts import ScriptCode
from lightning_byoc.inference.recipe_module import import_recipe
from lightning_byoc.inference.signatures import parameters_of
from lightning_byoc.inference.stored_content import Place
from lightning_byoc.runtime.protocols import StateDict
from lightning_byoc.sagemaker.values import canonical
from lightning_byoc.snapshot.parts import ABSENT
from lightning_byoc.snapshot.reader import Surroundings


class OldContent:
    def __init__(self, folder: Path, config: StateDict, state: StateDict, place: Place) -> None:
        self._config, self._state, self._place = config, state, place
        self._code = place.code or folder / "code"
        self._script = ScriptCode(self._code, config["script"]) if "script" in config else None

    def trained_model(self) -> None: ...

    def data_module(self) -> None: ...

    def model_class(self) -> Any:
        return self._find("model_class")

    def data_class(self) -> Any:
        return self._find("data_class")

    def arguments(self, given: Collection[str] = ()) -> StateDict:
        return self._arguments("arguments", "model_class", given)

    def data_arguments(self, given: Collection[str] = ()) -> StateDict:
        return self._arguments("data_arguments", "data_class", given)

    def data_state(self) -> StateDict:
        return {}

    def with_path(self, part: str, argument: str, old: str, new: Path) -> Any:
        return ABSENT

    def checkpoint(self) -> StateDict:
        here = Surroundings(module=self._script.module) if self._script else Surroundings()
        restored: StateDict = with_objects(self._state["checkpoint"], here)
        return restored

    def building(self) -> AbstractContextManager[Any]:
        return self._script.as_in_training() if self._script else nullcontext()

    @cached_property
    def _recipe(self) -> Any:
        imported = next(iter(self._place.imported.values()), None)
        return imported or import_recipe(self._config["recipe"], [self._code])

    def _find(self, key: str) -> Any:
        if self._script:
            return self._script.find(self._config["script"][key])
        return getattr(self._recipe, self._config[key])

    def _arguments(self, key: str, owner: str, given: Collection[str]) -> StateDict:
        if self._script:
            return self._script.build_arguments(self._state[key], given)
        # `state.pt` holds those that their declared types would not bring back from JSON.
        exact: StateDict = self._state[key]
        recorded = {name: it for name, it in self._config[key].items() if name not in (*exact, *given)}
        declared = parameters_of(self._find(owner)) if recorded else {}
        return exact | {
            name: declared[canonical(name)].restored(it) if canonical(name) in declared else it
            for name, it in recorded.items()
        }
