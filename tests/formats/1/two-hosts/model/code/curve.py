"""The recipe that wrote the files beside it."""

import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics import MeanAbsoluteError

DEFAULTS = {"epochs": 4, "early-stopping-patience": 3}


class Curve(L.LightningModule):
    def __init__(self, learning_rate: float = 0.02):
        super().__init__()
        self.save_hyperparameters()
        self.net = nn.Sequential(nn.Linear(2, 6), nn.Tanh(), nn.Dropout(0.1), nn.Linear(6, 1))
        self.error = MeanAbsoluteError()

    def forward(self, features):
        return self.net(features)

    def training_step(self, batch):
        self.error(output := self(batch[0]), batch[1])
        self.log("error", self.error, on_epoch=True)
        self.log("largest", output.max(), on_step=False, on_epoch=True, reduce_fx="max")
        return nn.functional.mse_loss(output, batch[1])

    def validation_step(self, batch):
        self.log("val_loss", nn.functional.mse_loss(self(batch[0]), batch[1]))

    def predict_step(self, batch):
        return self(batch[0])

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), self.hparams.learning_rate)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.8)]


class Points(L.LightningDataModule):
    def points(self, count):
        features = torch.arange(2.0 * count).sin().view(-1, 2)
        return TensorDataset(features, features.prod(1, keepdim=True))

    def train_dataloader(self):
        return DataLoader(self.points(45), 4, shuffle=True)

    def val_dataloader(self):
        return DataLoader(self.points(7), 4)

    predict_dataloader = val_dataloader
