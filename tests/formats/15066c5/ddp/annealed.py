"""The recipe that wrote the files beside it. Its result depends on each kind of state in a checkpoint."""

import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset
from torchmetrics import MeanAbsoluteError

DEFAULTS = {"epochs": 8, "early-stopping-patience": 3, "monitor": "score"}
# The second epoch is the best, so a job that remembers its patience ends after the fifth.
SCORES = [2.0, 1.0, 3.0, 3.0, 3.0, 3.0, 3.0, 3.0]


class Annealed(L.LightningModule):
    def __init__(self, learning_rate: float = 0.02):
        super().__init__()
        self.save_hyperparameters()
        self.body = nn.Sequential(nn.Linear(2, 6), nn.Tanh(), nn.Dropout(0.1)).requires_grad_(False)
        self.head = nn.Linear(6, 1)
        self.error = MeanAbsoluteError()
        self.batches = 0

    def forward(self, features):
        return self.head(self.body(features))

    def on_train_epoch_start(self):
        if self.current_epoch == 1:
            self.body.requires_grad_(True)
            self.trainer.optimizers[0].add_param_group({"params": list(self.body.parameters())})
            self.trainer.datamodule.train.noise = 0.05

    def training_step(self, batch):
        self.batches += 1
        self.error(output := self(batch[0]), batch[1])
        self.log("error", self.error, on_epoch=True)
        return nn.functional.mse_loss(output, batch[1]) * (1 + self.batches / 100)

    def validation_step(self, batch):
        self.log("val_loss", nn.functional.mse_loss(self(batch[0]), batch[1]))
        self.log("score", SCORES[self.current_epoch])

    def configure_optimizers(self):
        return torch.optim.Adam(self.head.parameters(), self.hparams.learning_rate)


class Points(Dataset):
    def __init__(self, count, noise):
        self.features, self.noise = torch.arange(2.0 * count).sin().view(-1, 2), noise

    def __len__(self):
        return len(self.features)

    def __getitem__(self, index):
        features = self.features[index]
        return features + self.noise * torch.randn(2), features.prod(0, keepdim=True)


class Data(L.LightningDataModule):
    def setup(self, stage):
        self.train = Points(45, noise=0.5)

    def train_dataloader(self):
        return DataLoader(self.train, 4, shuffle=True)

    def val_dataloader(self):
        return DataLoader(Points(7, noise=0), 4)
