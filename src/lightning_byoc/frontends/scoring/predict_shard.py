"""One worker's part of a prediction: every n-th batch, and where each of its records came from."""

import itertools
import math
from collections import deque
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from lightning.fabric.utilities.data import sized_len
from torch.utils.data import DataLoader, IterableDataset

from lightning_byoc.inference.prediction.unbatch import batch_size
from lightning_byoc.sagemaker.failure import JobError


class PredictShard:
    def __init__(self, rank: int, world_size: int, folder: Path | None, label: str) -> None:
        """`label` is the source of a record whose file is unknown."""
        self._seat, self._seats, self._folder = rank, world_size, folder
        files = list(itertools.islice((f for f in folder.rglob("*") if f.is_file()), 2)) if folder else []
        self._source = self._relative(files[0]) if len(files) == 1 else label
        # The dataset positions of each batch that has been loaded and not yet scored.
        self._pending: deque[range] = deque()
        self._files: list[Any] = []

    def batches(self, loader: Any) -> Iterator[Any]:
        if isinstance(loader, list | tuple | dict):
            raise JobError(
                "predict_dataloader must return one loader. Join several datasets with ConcatDataset."
            )
        self._loader = loader
        indexed = isinstance(loader, DataLoader) and not isinstance(loader.dataset, IterableDataset)
        read = self._indexed if indexed and loader.batch_sampler else self._streamed
        for rows, batch in read(loader):
            self._pending.append(rows)
            yield batch

    def count_batches(self) -> float:
        """This worker's, or infinity for a stream that has no length."""
        total = sized_len(self._loader)
        return math.inf if total is None else len(range(self._seat, total, self._seats))

    def pair(self, records: Callable[[int], list[Any]]) -> Iterator[tuple[dict[str, Any], Any]]:
        """The origin and value of each record of the oldest batch. `records` is told how many it held."""
        rows = self._pending.popleft()
        for row, value in zip(rows, records(len(rows)), strict=True):
            if self._files:
                yield {"source": self._relative(Path(self._files[row][0])), "index": 0}, value
            else:
                yield {"source": self._source, "index": row}, value

    def _indexed(self, loader: DataLoader[Any]) -> Iterator[tuple[range, Any]]:
        """In the dataset's own order: shuffling, sampling or dropping would lose records."""
        dataset: Any = loader.dataset
        size, count = loader.batch_size or getattr(loader.batch_sampler, "batch_size", 1), len(dataset)
        # torchvision's folder datasets list each sample's file like this.
        match listed := getattr(dataset, "samples", None):
            case [(str() | Path() as first, _), *_] if len(listed) == count and Path(first).is_file():
                self._files = listed

        def spans() -> Iterator[range]:
            starts = range(self._seat * size, count, self._seats * size)
            return (range(start, min(start + size, count)) for start in starts)

        own = DataLoader(
            dataset,
            batch_sampler=map(list, spans()),
            collate_fn=loader.collate_fn,
            num_workers=loader.num_workers,
            pin_memory=loader.pin_memory,
            worker_init_fn=loader.worker_init_fn,
        )
        return zip(spans(), own, strict=True)

    def _streamed(self, loader: Any) -> Iterator[tuple[range, Any]]:
        """A stream cannot be entered in the middle, so every worker reads it all."""
        position = 0
        for number, batch in enumerate(loader):
            rows = range(position, position := position + batch_size(batch))
            if number % self._seats == self._seat:
                yield rows, batch

    def _relative(self, file: Path) -> str:
        if self._folder and not file.is_relative_to(self._folder):  # through a link in the working folder
            folder, real = self._folder.resolve(), file.parent.resolve() / file.name
            return (real.relative_to(folder) if real.is_relative_to(folder) else file).as_posix()
        if self._folder:
            file = file.relative_to(self._folder)
        return file.as_posix()
