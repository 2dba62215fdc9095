"""Scripts whose state a restart must bring back or name. The argument is one of the functions."""

import json
import os
import random
import socket
import sqlite3
import sys
import threading
import time
from pathlib import Path

import lightning as L
import numpy as np
import torch
from lightning.pytorch.callbacks import ModelCheckpoint, StochasticWeightAveraging
from shapes import Regressor, points
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset

QUIET = {"accelerator": "cpu", "logger": False, "enable_checkpointing": False, "enable_progress_bar": False}


def fit(make_model, data=None, validation=None, **options):
    torch.manual_seed(0)
    model = make_model()
    trainer = L.Trainer(**QUIET | {"max_epochs": 3} | options)
    trainer.fit(model, DataLoader(points(32, 0), 4) if data is None else data, validation)
    return [it.tolist() for it in model.state_dict().values()]


class Draws(Regressor):
    def __init__(self):
        super().__init__()
        self.factors = (1 / number for number in range(1, 99))

    def training_step(self, batch):
        return super().training_step(batch) * next(self.factors)


def generator():
    return fit(Draws)


class Connects(Regressor):
    server, is_open = None, False

    def training_step(self, batch):
        if self.server is None:
            self.server, self.client = socket.socketpair()
        if not self.is_open:
            self.runs, self.lock, self.is_open = sqlite3.connect("runs.db"), threading.Lock(), True
        with self.lock, self.runs:
            self.runs.execute("create table if not exists steps(number)")
            self.runs.execute("insert into steps values(?)", [self.global_step])
        self.server.send(b"x")
        self.began = time.perf_counter()
        return (
            super().training_step(batch) * self.runs.execute("select count(*) from steps").fetchone()[0] / 24
        )

    def on_fit_start(self):
        self.process = os.getpid()

    def on_train_end(self):
        assert self.process == os.getpid()


def handles():
    return fit(Connects)


class Cached(Dataset):
    """Each sample takes 1 MB. It also counts its samples, which is no part of the cache."""

    def __init__(self, is_array):
        self.points, self.calls = points(32, 0), 0
        self.is_array = is_array
        self.cache, self.is_filled = np.zeros((32, 2**18), np.float32) if is_array else {}, np.zeros(32, bool)
        if not is_array:
            del self.is_filled

    def __len__(self):
        return 32

    def __getitem__(self, index):
        if not (self.is_filled[index] if self.is_array else index in self.cache):
            self.cache[index] = np.resize(self.points[index][0].numpy(), 2**18)
            if self.is_array:
                self.is_filled[index] = True
        self.calls += not self.is_array
        return torch.tensor(self.cache[index][:3]) + self.calls / 99, self.points[index][1]


def cache():
    return fit(Regressor, DataLoader(Cached(is_array=False), 4))


def array_cache():
    return fit(Regressor, DataLoader(Cached(is_array=True), 4))


class Scaler:
    def __init__(self):
        self.mean = torch.zeros(3)

    def __setstate__(self, state):
        if marker := os.environ.get("MARKER"):
            Path(marker).touch()
        vars(self).update(state)


class StoresObjects(Regressor):
    def __init__(self):
        super().__init__()
        self.scaler = Scaler()

    def forward(self, features):
        return self.net(features - self.scaler.mean)

    def on_train_epoch_end(self):
        self.scaler.mean += 0.1

    def on_save_checkpoint(self, checkpoint):
        checkpoint["data"] = {"scaler": self.scaler, "loss": nn.L1Loss()}

    def on_load_checkpoint(self, checkpoint):
        self.scaler = checkpoint["data"]["scaler"]


def stored_objects():
    return fit(StoresObjects)


class Shrinks(Regressor):
    """After ten steps its weight is (1 - rate) ** 10."""

    def __init__(self, rate, fit_name):
        super().__init__(nn.Linear(1, 1, bias=False).requires_grad_(), rate)
        self.fit_name, self.started_at = fit_name, time.time()
        nn.init.ones_(self.net.weight)

    def training_step(self, batch):
        return self.net.weight.square().sum() / 2

    def configure_optimizers(self):
        self.used_rate = self.hparams.rate or float(os.environ["RATES"].split()[int(self.fit_name[0])])
        return torch.optim.SGD(self.parameters(), self.used_rate)


def study(is_lazy=False):
    """The variable RATES stands for what an unseeded sampler draws."""
    scores = []
    for number, rate in enumerate(map(float, os.environ["RATES"].split())):
        model = Shrinks(0 if is_lazy else rate, f"{number}/")
        L.Trainer(**QUIET, max_epochs=2).fit(model, DataLoader(range(20), 4))
        scores.append([model.used_rate, model.net.weight.item()])
    return scores


def lazy_study():
    return study(is_lazy=True)


def averages():
    averaging = StochasticWeightAveraging(0.01, swa_epoch_start=2, annealing_epochs=1)
    layers = lambda: nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 1))  # noqa: E731
    return fit(lambda: Regressor(layers()), callbacks=[averaging], max_epochs=4)


class Anchored(Regressor):
    def on_fit_start(self):
        self.first = self.net[0].weight.detach().clone()
        print("First weight:", self.first[0, 0].item())

    def on_train_end(self):
        print("Anchor:", self.first[0, 0].item())


def seeds_from_the_clock():
    torch.manual_seed(time.time_ns())
    L.Trainer(**QUIET, max_epochs=2).fit(Anchored(), DataLoader(points(32, 0), 4))


class Counts(Regressor):
    def __init__(self):
        super().__init__()
        self.totals = torch.zeros(3)

    def training_step(self, batch):
        self.totals += batch[0].sum(0)
        return super().training_step(batch)


def counts_by_rank():
    return fit(Counts, strategy="ddp")


class Acts(IterableDataset):
    """As in reinforcement learning, the samples come from the weights that the epoch began with."""

    def __init__(self, model):
        self.model = model

    def __iter__(self):
        features = points(32, 0).tensors[0]
        return zip(features, self.model(features).detach() + 1, strict=True)


def plays():
    model = Regressor()
    return fit(lambda: model, DataLoader(Acts(model), 4))


class Hides(Regressor):
    """From its third epoch on, it keeps a count in the environment, which no checkpoint holds."""

    def training_step(self, batch):
        if self.current_epoch >= 2:
            os.environ["COUNT"] = str(int(os.environ.get("COUNT", 0)) + 1)
        return super().training_step(batch) / (1 + int(os.environ.get("COUNT", 0)))


def hides_late_state():
    return fit(Hides, DataLoader(points(400, 0), 4), max_epochs=4)


class Times(Regressor):
    def training_step(self, batch):
        self.speed = 1 / (time.perf_counter() % 1 + random.random())
        self.log("speed", self.speed, on_epoch=True)
        return super().training_step(batch)

    def on_train_epoch_end(self):
        with Path("epochs.txt").open("a") as log:
            print(
                time.strftime("%Y-%m-%d %H:%M:%S"),
                f"epoch {self.current_epoch} at {self.speed:.6f}",
                file=log,
            )


def times_and_rarely_validates():
    best = ModelCheckpoint(monitor="score")
    options = {
        "max_epochs": 3,
        "check_val_every_n_epoch": 3,
        "callbacks": [best],
        "enable_checkpointing": True,
    }
    fit(Times, DataLoader(points(400, 0), 4), DataLoader(points(8, 1), 4), **options)
    assert best.best_model_path


if __name__ == "__main__":
    Path("results.json").write_text(json.dumps(globals()[sys.argv[1]]()))
