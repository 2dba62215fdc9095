"""What user code finds as `trainer.train_dataloader`, and as the Trainer's other loaders."""

from collections.abc import Iterator
from typing import Any

from lightning_byoc.data.indexed_loader import IndexedLoader
from lightning_byoc.data.loaders import Loader


class LoaderView:
    """The user's DataLoader, with one batch for each step. Reading it does not move the job's position."""

    _loader: IndexedLoader

    def __init__(self, loader: IndexedLoader) -> None:
        vars(self)["_loader"] = loader

    def __len__(self) -> int:
        return self._loader.plan.steps_from(0)

    def __iter__(self) -> Iterator[Any]:
        return self._loader.read_aside()

    def __getattribute__(self, name: str) -> Any:
        # That includes `__class__`, which `isinstance` reads, and the methods that copy an object.
        if name in ("_loader", "__dict__", "__iter__", "__len__"):
            return super().__getattribute__(name)
        return getattr(self._loader.original, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._loader.original, name, value)


def view_of(loader: Any) -> Any:
    """A stream, and any loader on one rank, is shown as it is."""
    is_shared = isinstance(loader, IndexedLoader) and loader.ranks.world > 1
    return LoaderView(loader) if is_shared else users_own(loader)


def users_own(loader: Any) -> Any:
    """A script may hand one call's loaders to the next, as in `test(dataloaders=trainer.val_dataloaders)`."""
    loader = loader._loader if isinstance(loader, LoaderView) else loader
    return loader.given if isinstance(loader, Loader) else loader
