"""Models that a split strategy must refuse or take care over, and data that a data host must."""

import os
import time

import probe
import torch
from torch import nn
from torch.utils.data import DataLoader


class LooseWeight(probe.Model):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(1))


class Scalar(probe.Model):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.tensor(1.0))


class BetweenLayers(probe.Model):
    def forward(self, features):
        return self.net[1:](2 * self.net[0](features)).squeeze(-1)


class WrappedStages(probe.Model):
    """Its stages hold a layer that the model does not, and its step scores noise that it draws itself."""

    def forward(self, features):
        return self.net[4](torch.relu(self.net[0](features)))

    def training_step(self, batch):
        noise = torch.randn(len(batch[0]), 4)
        return nn.functional.mse_loss(self(noise)[:, 0], noise[:, 0])

    def validation_step(self, batch):
        self.log("val_loss", nn.functional.mse_loss(self(batch[1])[:, 0], batch[1][:, 0]))

    def test_step(self, batch):
        self.log("test_loss", nn.functional.mse_loss(self(batch[1])[:, 0], batch[1][:, 0]))

    def pipeline_stages(self):
        return [nn.Sequential(self.net[0], nn.ReLU()), self.net[4]]


class OtherStages(WrappedStages):
    def pipeline_stages(self):
        return [nn.Sequential(self.net[0], nn.Tanh()), self.net[4]]


class KeepsItsLosses(probe.Model):
    def on_train_start(self):
        self.losses = []

    def training_step(self, batch):
        self.losses.append((loss := super().training_step(batch)).item())
        return loss


class ChangesItsData(probe.Model):
    """It changes its dataset after the step that CHANGE_AT names."""

    def on_train_batch_end(self, *_):
        if self.global_step == int(os.environ["CHANGE_AT"]):
            self.trainer.train_dataloader.dataset.noise = 0.5


class Penalised(probe.Model):
    def training_step(self, batch):
        return super().training_step(batch) + sum(weights.abs().sum() for weights in self.parameters())


class Plain(probe.Model):
    pass


class Data(probe.Data):
    """Injects the fault that DATA_FAULT names, on the host that has it set."""

    def train_dataloader(self):
        usual = super().train_dataloader()
        return DataLoader(usual.dataset, usual.batch_size, shuffle=True, collate_fn=collate)


def collate(samples):
    if (action := os.environ.get("DATA_FAULT")) == "differ":
        samples = samples[::-1]
    elif action == "slow":
        time.sleep(0.3)
    elif action:
        probe.ACTIONS[action]()
    return torch.utils.data.default_collate(samples)
