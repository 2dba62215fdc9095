"""The recipe of the format 2 sample: a model with state that is not a weight."""

import lightning as L
import torch
from torch.utils.data import DataLoader


class Gauge(L.LightningModule):
    def __init__(self, labels: dict | None = None):
        super().__init__()
        self.labels, self.threshold = labels, 0.0
        self.layer = torch.nn.Linear(2, 1, bias=False)

    def forward(self, features):
        return self.layer(features) - self.threshold

    def training_step(self, batch):
        self.threshold = 0.25
        return self(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)

    def on_save_checkpoint(self, checkpoint):
        checkpoint["threshold"] = self.threshold

    def on_load_checkpoint(self, checkpoint):
        self.threshold = checkpoint["threshold"]


class Readings(L.LightningDataModule):
    def train_dataloader(self):
        return DataLoader(torch.arange(8.0).view(4, 2), batch_size=2)
