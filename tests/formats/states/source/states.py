"""The script that wrote the files beside its folder. The argument `objects` needs format 6."""

import json
import os
import signal
import sys
import time
from pathlib import Path

import lightning as L
import torch
from torch import nn
from torch.nn.utils import prune
from torch.utils.data import DataLoader, Dataset

steps = 0


class Scaler:
    def __init__(self, factor=1.0):
        self.factor = factor


class Points(Dataset):
    def __init__(self):
        self.features, self.scalers = torch.arange(64.0).sin().view(-1, 2), [Scaler()]

    def __len__(self):
        return len(self.features)

    def __getitem__(self, index):
        return self.features[index] * self.scalers[0].factor, self.features[index].prod(0, keepdim=True)


class Model(L.LightningModule):
    def __init__(self, keeps_objects):
        super().__init__()
        self.body, self.head = nn.Linear(2, 4).requires_grad_(False), nn.Linear(4, 1)
        self.keeps_objects, self.counts, self.noise = (
            keeps_objects,
            {"steps": 0},
            torch.Generator().manual_seed(1),
        )
        self.scaler, self.criterion = Scaler(), nn.functional.mse_loss

    def forward(self, features):
        return self.head(self.body(features).tanh()) * self.scaler.factor

    def training_step(self, batch):
        global steps
        steps += self.keeps_objects
        self.counts["steps"] += 1
        factor = (self.counts["steps"] + steps) / 24 + torch.rand((), generator=self.noise) / 10
        return self.criterion(self(batch[0]), batch[1]) * factor

    def on_train_batch_end(self, *_):
        if os.environ.get("STOP_AT") == str(self.global_step):
            os.kill(os.getpid(), signal.SIGTERM)
            time.sleep(0.5)

    def on_train_epoch_end(self):
        if self.current_epoch == 0:
            self.trainer.train_dataloader.dataset.scalers[0].factor = 2.0
            self.trainer.optimizers[0].add_param_group({"params": self.body.requires_grad_().parameters()})
            if self.keeps_objects:
                self.scaler, self.criterion = Scaler(0.5), lambda ours, right: (ours - right).abs().mean()
            else:
                prune.l1_unstructured(self.head, "weight", 1)

    def on_save_checkpoint(self, checkpoint):
        checkpoint["scaler"] = self.scaler if self.keeps_objects else None

    def on_load_checkpoint(self, checkpoint):
        self.scaler = checkpoint["scaler"] or self.scaler

    def configure_optimizers(self):
        return torch.optim.SGD(self.head.parameters(), 0.1, momentum=0.5)


if __name__ == "__main__":
    torch.manual_seed(0)
    model = Model(sys.argv[1] == "objects")
    trainer = L.Trainer(max_epochs=3, accelerator="cpu", logger=False, enable_checkpointing=False)
    trainer.fit(model, DataLoader(Points(), 4))
    Path("outputs.json").write_text(json.dumps(model(torch.eye(2)).flatten().tolist()))
