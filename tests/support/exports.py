"""Small projects whose export is compared with the model that stock Lightning trains."""

import shutil
import tempfile
import textwrap
import zipfile
from pathlib import Path

from support.oracle import difference, run_stock

IMPORTS = """
import copy, csv, json, os, sys
from pathlib import Path
import lightning as L
import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, TensorDataset


def report(value):
    print("RESULT", json.dumps(value, default=lambda it: it.tolist()), flush=True)


PROBE = torch.linspace(-1, 1, 12).view(3, 4)
"""
BASE = """
class Base(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(4, 6), nn.ReLU(), nn.Linear(6, 1))

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch, _):
        return nn.functional.mse_loss(self(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.02)


def make_trainer(**more):
    options = dict(max_epochs=2, logger=False, enable_checkpointing=False, enable_progress_bar=False)
    return L.Trainer(**options | more, enable_model_summary=False)


torch.manual_seed(0)
features = torch.randn(40, 4)
loader = DataLoader(TensorDataset(features, features.sum(1, keepdim=True)), 8)
"""
FIT = """
make_trainer().fit(model, loader)
report(model.eval()(PROBE))
"""


class Project:
    def __init__(self, folder, code, files=None):
        """`code` follows IMPORTS and BASE in script.py. The other `files` are given by their names."""
        self.folder = folder / "project"
        for name, text in ({"script.py": IMPORTS + BASE + code} | (files or {})).items():
            (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
            (self.folder / name).write_text(textwrap.dedent(text))

    def stock(self, *arguments):
        copy = shutil.copytree(self.folder, Path(tempfile.mkdtemp(dir=self.folder.parent), "copy"))
        start = "import os, sys; os.chdir(sys.path[0]); sys.path += [sys.path[0] + '/src']\n"
        (copy / "script.py").write_text(start + (copy / "script.py").read_text())
        return run_stock(copy, *arguments)

    def asked(self, *arguments, **hyperparameters):
        command = " ".join(["script.py", *arguments])
        return {"lightning-command": command, "sagemaker_submit_directory": self.folder} | hyperparameters


def in_a_new_process(model_dir, code="report(load_model(MODEL)(PROBE))"):
    """What the code reports, with a copy of the model in the folder MODEL."""
    with tempfile.TemporaryDirectory() as scratch:
        model = shutil.copytree(model_dir, Path(scratch, "model"))
        (folder := Path(scratch, "user")).mkdir()
        start = f"{IMPORTS}\nfrom lightning_byoc import load_model\nMODEL = {str(model)!r}\n"
        (folder / "script.py").write_text(start + textwrap.dedent(code))
        return run_stock(folder)


def assert_equal(ours, stock):
    assert difference(ours, stock) is None


def holders(folder, needle):
    """The files that hold these bytes. What torch saves is a zip file."""

    def contents(file):
        yield file.read_bytes()
        if zipfile.is_zipfile(file):
            with zipfile.ZipFile(file) as opened:
                yield from map(opened.read, opened.namelist())

    files = filter(Path.is_file, sorted(folder.rglob("*")))
    return [str(it.relative_to(folder)) for it in files if any(needle in part for part in contents(it))]
