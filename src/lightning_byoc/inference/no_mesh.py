"""Use a model on one device, although its `configure_model` asks for a device mesh to split it over."""

from contextlib import suppress
from typing import Any

from lightning import LightningModule

from lightning_byoc.compat.trainer import set_device_mesh


class _NotSplit(BaseException):
    pass


class _OneDevice:
    """Code that skips the split on one device sees that size. Other code ends where it would split."""

    def __getitem__(self, _dimension: Any) -> "_OneDevice":
        return self

    def size(self, *_: Any) -> int:
        return 1

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(name) if name.startswith("__") else _NotSplit


def mesh_config(model: LightningModule) -> dict[str, bool]:
    return {} if model.device_mesh is None else {"device_mesh": True}


def configure_without_mesh(model: LightningModule) -> None:
    """Layers that were never built show when the weights are loaded."""
    set_device_mesh(model, _OneDevice())
    with suppress(_NotSplit):
        type(model).configure_model(model)
    set_device_mesh(model, None)
    vars(model)["configure_model"] = _do_nothing


def _do_nothing() -> None: ...
