"""A recipe with 101M parameters that reports on its own steps. Run as a script, it uses plain Lightning."""

import time
from typing import Any

import lightning as L
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import Tensor, nn
from torch.utils.data import DataLoader

DEFAULTS = {"find-unused-parameters": False}
WIDTH, SAVE_EVERY = 4096, 6


class Large(L.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(6)))
        self.ended_at = time.perf_counter()

    def on_train_batch_start(self, *_: Any) -> None:
        print(f"step={self.global_step} gap={time.perf_counter() - self.ended_at}", flush=True)

    def training_step(self, batch: Tensor) -> Tensor:
        return self.layers(batch).square().mean()

    def optimizer_step(self, epoch: int, index: int, optimizer: Any, closure: Any = None) -> None:
        super().optimizer_step(epoch, index, optimizer, closure)
        self.ended_at = time.perf_counter()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), 1e-5, fused=True)


class Noise(L.LightningDataModule):
    def train_dataloader(self) -> DataLoader[Any]:
        return DataLoader(list(torch.randn(400, WIDTH)), batch_size=8)


if __name__ == "__main__":
    saver = ModelCheckpoint(every_n_train_steps=SAVE_EVERY)
    L.Trainer(max_epochs=1, devices=1, callbacks=[saver], enable_progress_bar=False).fit(Large(), Noise())
