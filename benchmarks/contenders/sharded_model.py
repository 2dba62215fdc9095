"""A recipe with 101M parameters in 24 layers, which it builds in `configure_model`."""

from typing import Any

import lightning as L
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

DEFAULTS = {"find-unused-parameters": False}


class Deep(L.LightningModule):
    def __init__(self, width: int = 2048) -> None:
        super().__init__()
        self.width = width

    def configure_model(self) -> None:
        self.layers = nn.Sequential(*(nn.Linear(self.width, self.width) for _ in range(24)))

    def on_train_batch_start(self, *_: Any) -> None:
        if self.global_rank == 0:
            print(f"began={self.global_step}", flush=True)

    def training_step(self, batch: Tensor) -> Tensor:
        return self.layers(batch).square().mean()

    def validation_step(self, batch: Tensor) -> None:
        self.log("val_loss", self.training_step(batch))

    def pipeline_stages(self) -> list[nn.Module]:
        return list(self.layers)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), 1e-5)


class Noise(L.LightningDataModule):
    def __init__(self, width: int = 2048, samples: int = 48) -> None:
        super().__init__()
        self.samples = list(torch.randn(samples, width))

    def train_dataloader(self) -> DataLoader[Any]:
        return DataLoader(self.samples, batch_size=4)

    def val_dataloader(self) -> DataLoader[Any]:
        return DataLoader(self.samples[:16], batch_size=4)
