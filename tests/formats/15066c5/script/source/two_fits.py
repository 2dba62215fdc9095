"""The script that wrote the files beside its folder: it trains a head, and then the whole model."""

from pathlib import Path

import lightning as L
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Regressor(L.LightningModule):
    def __init__(self, activation, width=6, learning_rate=0.05):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(2, width), activation, nn.Dropout(0.1))
        self.head = nn.Linear(width, 1)
        self.learning_rate = learning_rate

    def forward(self, features):
        return self.head(self.body(features))

    def training_step(self, batch):
        return nn.functional.mse_loss(self(batch[0]), batch[1])

    def validation_step(self, batch):
        self.log("val_loss", nn.functional.mse_loss(self(batch[0]), batch[1]))

    def on_train_epoch_end(self):
        if self.trainer.is_global_zero:
            with Path(self.trainer.default_root_dir, "epochs.txt").open("a") as notes:
                print(self.current_epoch, self.global_step, file=notes)

    def configure_optimizers(self):
        return torch.optim.Adam([it for it in self.parameters() if it.requires_grad], self.learning_rate)


def points(count, shuffle=False):
    features = torch.arange(2.0 * count).sin().view(-1, 2)
    return DataLoader(TensorDataset(features, features.prod(1, keepdim=True)), 4, shuffle=shuffle)


def fit(model, stage, epochs):
    Path(stage).mkdir(exist_ok=True)
    best = ModelCheckpoint(Path(stage, "best"), monitor="val_loss")
    logger = CSVLogger(stage, name="logs", version=0)
    trainer = L.Trainer(max_epochs=epochs, callbacks=[best], logger=logger, default_root_dir=stage)
    trainer.fit(model, points(45, shuffle=True), points(7))


if __name__ == "__main__":
    L.seed_everything(3)
    model = Regressor(nn.LeakyReLU(0.2))
    model.body.requires_grad_(False)
    fit(model, "head", epochs=2)
    model.body.requires_grad_(True)
    fit(model, "whole", epochs=4)
