"""The autoencoder's datasets."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset, IterableDataset
from torchvision.transforms import v2

from lightning_byoc.recipes.digit_files import SIDE, DigitFiles

# Each digit is warped by itself, which keeps a CPU far busier than the model keeps a GPU.
_DISTORT = v2.Compose(
    [
        v2.ElasticTransform(alpha=30.0, sigma=4.0),
        v2.RandomAffine(10, (0.07, 0.07), (0.9, 1.1), interpolation=v2.InterpolationMode.BILINEAR),
    ]
)


class Digits(Dataset[Tensor]):
    """Some rows of a tensor of digits, one byte a pixel. It stays on the CPU, for loader workers."""

    def __init__(self, pixels: Tensor, rows: Any = None, augment: bool = False) -> None:
        self.pixels, self.augment = pixels, augment
        self.rows = np.arange(len(pixels)) if rows is None else rows

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> Tensor:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: list[int]) -> Tensor:
        rows = torch.from_numpy(self.rows[indices])
        digits = self.pixels.index_select(0, rows).float().mul_(1 / 255)
        if self.augment:
            return torch.stack([_DISTORT(digit.view(1, SIDE, SIDE)).flatten() for digit in digits])
        return digits


class DigitStream(IterableDataset[dict[str, Any]]):
    def __init__(self, files: DigitFiles) -> None:
        self.files = files

    def __len__(self) -> int:
        """This reads every file. Only a long prediction asks, to tell the time left."""
        return sum(1 for _ in self.files.each())

    def __iter__(self) -> Iterator[dict[str, Any]]:
        for source, index, digit in self.files.each():
            yield {"source": source, "index": index, "digits": digit.flatten() / np.float32(255)}
