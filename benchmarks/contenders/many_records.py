"""A script whose dataset holds many small records and a mapped file. It prints what its fit has cost."""

import resource
import sys
import tempfile
import time
from dataclasses import dataclass

import lightning as L
import numpy as np
import psutil
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset


@dataclass
class Record:
    name: str
    position: int
    weight: float


class Records(Dataset):
    def __init__(self, count, kind, values):
        make = {"dicts": dict, "objects": Record}[kind]
        self.records = [make(name=f"record {it}", position=it, weight=it / count) for it in range(count)]
        self.values = values

    def __len__(self):
        return len(self.records)

    def __getitem__(self, index):
        record = self.records[index]
        weight = record["weight"] if isinstance(record, dict) else record.weight
        return torch.tensor(self.values[index % 1000 :][:16]) + weight, torch.tensor([weight])


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(
            nn.Linear(16, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 1)
        )

    def training_step(self, batch):
        return nn.functional.mse_loss(self.net(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


def megabytes():
    return psutil.Process().memory_info().rss / 1e6


def time_the_watching(spent):
    """All that a job spends on watching and saving objects goes through these methods."""
    from lightning_byoc.checkpoints.object_state import ObjectState
    from lightning_byoc.snapshot.baseline import Baseline

    def timed(method):
        def call(*arguments, **keywords):
            began, spent["depth"] = time.perf_counter(), spent["depth"] + 1
            try:
                return method(*arguments, **keywords)
            finally:
                spent["depth"] -= 1
                spent["seconds"] += 0 if spent["depth"] else time.perf_counter() - began

        return call

    for name in (
        "__init__",
        "before_start_hooks",
        "save_start",
        "after_start_hooks",
        "begin_epoch",
        "state_dict",
    ):
        setattr(ObjectState, name, timed(getattr(ObjectState, name)))
    Baseline.look = timed(Baseline.look)


spent = {"seconds": 0.0, "depth": 0}
if "lightning_byoc" in sys.modules:
    time_the_watching(spent)
quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "accelerator": "cpu"}
with tempfile.NamedTemporaryFile(dir="/var/tmp") as file:
    file.truncate(10 * 10**9)
    values = np.memmap(file.name, np.float32, "r")
    # The first fit of a process loads code, which is no cost of the records.
    L.Trainer(max_epochs=1, **quiet).fit(Model(), DataLoader(Records(64, "dicts", values), 64))
    empty = megabytes()
    data = Records(int(sys.argv[1]), sys.argv[2], values)
    full, began, spent["seconds"] = megabytes(), time.perf_counter(), 0.0
    L.Trainer(max_epochs=int(sys.argv[3]), **quiet).fit(Model(), DataLoader(data, 64))
    seconds, peak = (
        time.perf_counter() - began,
        resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6,
    )
print(
    f"records_mb={full - empty} added_mb={max(0, peak - full)}",
    f"fit_seconds={seconds} watching={spent['seconds']}",
)
