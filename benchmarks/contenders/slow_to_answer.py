"""A recipe whose endpoint computes for a long time on a small request."""

from typing import Any

import lightning as L
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

DEFAULTS = {"epochs": 1}


class Recurrent(L.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.first, self.repeated = nn.Linear(64, 1024), nn.Linear(1024, 1024)

    def forward(self, batch: Tensor) -> Tensor:
        state = self.first(batch)
        for _ in range(1000):
            state = self.repeated(state).tanh()
        return state

    def training_step(self, batch: Tensor) -> Tensor:
        return self(batch).square().mean()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), 0.01)


class Noise(L.LightningDataModule):
    def train_dataloader(self) -> DataLoader[Any]:
        return DataLoader(list(torch.randn(1, 64)))
