"""A plain Lightning recipe that notes which samples it gets, and injects a fault on request."""

import ctypes
import json
import multiprocessing
import os
import random
import signal
import threading
import time
from pathlib import Path

import lightning as L
import numpy as np
import psutil
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset
from torchmetrics import MeanMetric

ROOT = Path(os.environ.get("SAGEMAKER_BASE_DIR", "/opt/ml"))


class Model(L.LightningModule):
    def __init__(self, learning_rate=0.05, optimizer="sgd", dropout=0.0, batch_norm=False, scheduler=""):
        super().__init__()
        self.save_hyperparameters()
        norm = nn.BatchNorm1d(16) if batch_norm else nn.Identity()
        self.net = nn.Sequential(nn.Linear(4, 16), norm, nn.Tanh(), nn.Dropout(dropout), nn.Linear(16, 1))
        self.mean_sample = MeanMetric()

    def forward(self, features):
        return self.net(features).squeeze(-1)

    def loss(self, batch, split):
        samples, features, target = batch
        with (ROOT / f"seen-{split}-{self.global_rank}").open("a") as file:
            for sample in samples.tolist():
                print(self.current_epoch, self.global_step, self.global_rank, sample, file=file)
        return nn.functional.mse_loss(self(features), target)

    def training_step(self, batch):
        self.mean_sample(batch[0].float())
        self.log("train/sample", self.mean_sample, on_step=False, on_epoch=True)
        return self.loss(batch, "train")

    def validation_step(self, batch):
        self.log("val_loss", self.loss(batch, "validation"))
        self.log("val/sample", batch[0].double().mean())

    def test_step(self, batch):
        self.log("test_loss", self.loss(batch, "test"))
        self.log("test/sample", batch[0].double().mean())

    def predict_step(self, batch):
        return self(batch[1])

    def pipeline_stages(self):
        return [self.net[:1], self.net[1:4], self.net[4:]]

    def configure_optimizers(self):
        kind = {"sgd": torch.optim.SGD, "adam": torch.optim.Adam}[self.hparams.optimizer]
        optimizer = kind(self.parameters(), lr=self.hparams.learning_rate)
        if not (interval := self.hparams.scheduler):
            return optimizer
        if interval == "plateau":
            plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.3)
            return [optimizer], [{"scheduler": plateau, "monitor": "val_loss"}]
        decay = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        return [optimizer], [{"scheduler": decay, "interval": interval}]

    def configure_callbacks(self):
        hook = json.loads(os.environ.get("FAULT", "{}")).get("hook", "export")
        if hook in ("save", "export"):
            return []
        return [L.pytorch.callbacks.LambdaCallback(**{f"on_{hook}": lambda *_, **__: self.inject(hook)})]

    def on_save_checkpoint(self, checkpoint):
        if self.is_due("save"):
            # A large checkpoint takes long enough to write that the host can die in the middle.
            checkpoint["ballast"] = torch.zeros(5 * 10**7)
            # However late the fault comes, that file never gets its final name.
            os.fsync = lambda file: hang_in_user_code() if os.fstat(file).st_size > 10**8 else None
            threading.Thread(target=self.inject_in_mid_save, daemon=True).start()

    def inject_in_mid_save(self):
        # Not a shard, which is small and may be complete before the fault comes.
        while not any(file.stat().st_size for file in ROOT.glob("checkpoints/*.ckpt.sagemaker-ignore")):
            time.sleep(0.001)
        self.inject("save")

    def export(self, folder):
        self.inject("export")

    def inject(self, hook):
        if self.is_due(hook):
            fault = json.loads(os.environ.pop("FAULT"))
            # Restarted workers get the variable again, so a file counts the faults that have struck.
            with (ROOT / "struck").open("a") as file:
                file.write(".")
            ACTIONS[fault["action"]]()

    def is_due(self, hook):
        fault = json.loads(os.environ.get("FAULT", "{}"))
        here = (fault.get("hook"), fault.get("rank")) == (hook, self.global_rank)
        struck = len((ROOT / "struck").read_text()) if here and (ROOT / "struck").exists() else 0
        steps = fault["step"] if here and isinstance(fault["step"], list) else [fault.get("step")]
        return here and struck < len(steps) and self.global_step >= steps[struck]


class Samples(Dataset):
    def __init__(self, samples, noise=0.0):
        self.samples, self.noise = samples, noise

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        sample = self.samples[index]
        features = torch.sin(torch.arange(1.0, 5.0) * (sample + 1))
        target = features[0] * features[1] + features[2]
        if self.noise:
            features += self.noise * (torch.randn(4) + np.random.rand() + random.random())
        return sample, features, target


class Data(L.LightningDataModule):
    """A channel's files list sample numbers. Without one, the samples are simply counted."""

    def __init__(
        self,
        train_dir: Path | None = None,
        validation_dir: Path | None = None,
        test_dir: Path | None = None,
        samples=50,
        batch_size=8,
        noise=0.0,
        num_workers=0,
    ):
        super().__init__()
        self.save_hyperparameters()

    def loader(self, folder, count, noise=0.0, shuffle=False):
        listed = (
            [int(word) for file in sorted(folder.rglob("*.txt")) for word in file.read_text().split()]
            if folder
            else range(count)
        )
        workers = self.hparams.num_workers if shuffle else 0
        return DataLoader(Samples(listed, noise), self.hparams.batch_size, shuffle, num_workers=workers)

    def train_dataloader(self):
        return self.loader(self.hparams.train_dir, self.hparams.samples, self.hparams.noise, shuffle=True)

    def val_dataloader(self):
        return self.loader(self.hparams.validation_dir, 23)

    def test_dataloader(self):
        return self.loader(self.hparams.test_dir, 3)

    predict_dataloader = test_dataloader


def signal_host(number):
    entry = psutil.Process(multiprocessing.parent_process().pid)
    others = [process for process in entry.children(recursive=True) if process.pid != os.getpid()]
    for process in (entry, *others, psutil.Process()):
        process.send_signal(number)


def stop():
    os.kill(multiprocessing.parent_process().pid, signal.SIGTERM)
    time.sleep(1)  # or this tiny job might finish before every host has heard


def fail():
    raise ValueError("the probe was asked to fail")


def hang_in_user_code():
    time.sleep(3600)


def wait_for_the_test():
    print("The probe is waiting.", flush=True)
    while not (ROOT / "go").exists():
        time.sleep(0.02)


ACTIONS = {
    "raise": fail,
    "sigkill": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "segfault": lambda: ctypes.string_at(0),
    "hang": hang_in_user_code,
    "wait": wait_for_the_test,
    "pause": lambda: time.sleep(1),
    "stop": stop,
    "die": lambda: signal_host(signal.SIGKILL),
    "freeze": lambda: signal_host(signal.SIGSTOP),
}
