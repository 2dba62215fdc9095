"""What user code finds as `trainer.train_dataloader`, and as the Trainer's other loaders."""

from collections.abc import Iterator
from typing import Any

from lightning_byoc.data.loaders import IndexedLoader, Loader


class LoaderView:
    """The user's DataLoader, limited to this rank's part. Reading it does not move the job's position."""

    _loader: IndexedLoader

    def __init__(self, loader: IndexedLoader) -> None:
        vars(self)["_loader"] = loader

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        return self._loader.read_own_part()

    def __getattribute__(self, name: str) -> Any:
        # That includes `__class__`, which `isinstance` reads, and the methods that copy an object.
        if name in ("_loader", "__dict__", "__iter__", "__len__"):
            return super().__getattribute__(name)
        return getattr(self._loader.original, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._loader.original, name, value)


def view_of(loader: Loader) -> Any:
    """Any other loader gives this rank's part by itself."""
    return LoaderView(loader) if isinstance(loader, IndexedLoader) else loader.original


def users_own(loader: Any) -> Any:
    """A script may hand one call's loaders to the next, as in `test(dataloaders=trainer.val_dataloaders)`."""
    loader = loader._loader if isinstance(loader, LoaderView) else loader
    return loader.original if isinstance(loader, Loader) else loader
