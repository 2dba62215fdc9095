"""Its scores are at their highest in the second of four epochs, and at their lowest in the third."""

import lightning as L
import torch
from torch.utils.data import DataLoader
from torchmetrics import MeanAbsoluteError
from torchmetrics.classification import BinaryAccuracy


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(1, 1)
        self.right, self.wrong = BinaryAccuracy(), MeanAbsoluteError()

    def training_step(self, batch):
        return self.layer(batch).square().mean()

    def validation_step(self, batch):
        hits = (torch.arange(4) < [2, 4, 1, 3][self.current_epoch]).float()
        self.right(hits, torch.ones(4))
        self.wrong(hits, torch.zeros(4))
        self.log_dict({"quality": self.right, "recall_deficit": self.wrong})
        self.log_dict(dict.fromkeys(["val_acc", "watched", "score"], hits.mean()))

    def configure_callbacks(self):
        return L.pytorch.callbacks.EarlyStopping("watched", mode="max", patience=9)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


class Data(L.LightningDataModule):
    def train_dataloader(self):
        return DataLoader(torch.ones(1, 1))

    val_dataloader = train_dataloader
