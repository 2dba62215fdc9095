"""The model and the data that the test scripts share."""

import os
import signal
import time

import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


def points(count, seed):
    features = torch.randn(count, 3, generator=torch.Generator().manual_seed(seed))
    return TensorDataset(features, features.sum(1, keepdim=True).sin())


class Regressor(L.LightningModule):
    def __init__(self, net: nn.Module | None = None, rate: float = 0.1, optimizer=None):
        super().__init__()
        self.save_hyperparameters(logger=False)
        self.make_optimizer = optimizer
        self.net = net or nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 1))

    def forward(self, features):
        return self.net(features)

    def training_step(self, batch):
        loss = nn.functional.mse_loss(self(batch[0]), batch[1])
        self.log("step_loss", loss)
        return loss

    def on_train_batch_end(self, *_):
        if os.environ.get("STOP_AT") == f"{getattr(self, 'fit_name', '')}{self.global_step}":
            os.kill(os.getpid(), signal.SIGTERM)
            time.sleep(0.5)  # after a quick step, the hosts may agree to stop only some steps later

    def validation_step(self, batch):
        # The second epoch is the best by this, whatever the loss does.
        self.log("score", abs(self.current_epoch - 1.0))

    def test_step(self, batch, batch_idx, dataloader_idx=0):
        self.log("error", nn.functional.l1_loss(self(batch[0]), batch[1]))

    def predict_step(self, batch):
        return self(batch[0])

    def configure_optimizers(self):
        if self.make_optimizer:
            return self.make_optimizer(self.parameters())
        return torch.optim.SGD(self.parameters(), self.hparams.rate, momentum=0.5)


class Points(L.LightningDataModule):
    def __init__(self, batch_size: int = 4, shuffle: bool = False):
        super().__init__()
        self.batch_size, self.shuffle = batch_size, shuffle

    def train_dataloader(self):
        return DataLoader(points(32, 0), self.batch_size, self.shuffle)

    def val_dataloader(self):
        return DataLoader(points(6, 1), self.batch_size)

    test_dataloader = predict_dataloader = val_dataloader
