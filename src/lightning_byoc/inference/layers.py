"""A model's layers as its fit left them. A script may go on to drop some, such as a teacher."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn
from torch.nn.parameter import is_lazy


class Layers:
    def __init__(self, model: nn.Module) -> None:
        self._model, self._shape = model, _shape_of(model)
        self._children = [(it, dict(_table_of(it))) for it in model.modules()]

    def are_in_place(self) -> bool:
        return bool(_shape_of(self._model) == self._shape)

    @contextmanager
    def put_back(self) -> Iterator[None]:
        """For a while, the model has those that were deleted or set to None."""
        changed = []
        for module, children in self._children:
            table = _table_of(module)
            if any(it is not None and table.get(name) is None for name, it in children.items()):
                changed.append((module, table))
                present = {name: it for name, it in table.items() if it is not None}
                vars(module)["_modules"] = children | present
        try:
            yield
        finally:
            for module, table in changed:
                vars(module)["_modules"] = table


def _table_of(module: nn.Module) -> Any:
    table = vars(module).get("_modules")
    return table if isinstance(table, dict) else {}


def _shape_of(model: nn.Module) -> Any:
    weights = [(name, it.dtype, None if is_lazy(it) else it.shape) for name, it in model.named_parameters()]
    return [(name, type(it).__name__) for name, it in model.named_modules()], weights
