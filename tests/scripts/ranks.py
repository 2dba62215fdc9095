"""Scripts about ranks, each of which is a function. The first argument names the one to run."""

import copy
import json
import os
import pickle
import shutil
import sys
import warnings
from contextlib import suppress
from pathlib import Path
from random import choice

import lightning as L
import numpy as np
import torch
import torch.distributed as dist
import torchmetrics
from lightning.pytorch.callbacks import EarlyStopping, LambdaCallback, ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset, random_split

QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "accelerator": "cpu"}


def report(value):
    os.write(1, f"RESULT {json.dumps(value)}\n".encode())


def trainer_for(**arguments):
    return L.Trainer(**QUIET | {"max_epochs": 1} | arguments)


def loader(count=16, batch_size=4, **options):
    x = torch.arange(2.0 * count).sin().view(-1, 2)
    return DataLoader(TensorDataset(x, x.sum(1, keepdim=True)), batch_size, **options)


class Line(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Linear(2, 1)

    def training_step(self, batch):
        return nn.functional.mse_loss(self.net(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


class Tally(L.LightningModule):
    """Every sample pulls on a weight of its own, so the weights show how often each was trained on."""

    def __init__(self, count):
        super().__init__()
        self.pulls = nn.Parameter(torch.zeros(count))

    def training_step(self, batch):
        return -self.pulls[batch].mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 1.0)


class NoValue(torchmetrics.SumMetric):
    def compute(self):
        return None


def as_built():
    facts = {}

    class Model(Line):
        def __init__(self):
            super().__init__()
            self.nothing = NoValue()

        def on_train_batch_end(self, *_):
            facts["logger"] = repr(self.logger)
            facts["own loader"] = self.trainer.train_dataloader is data
            facts["copy's step"] = copy.deepcopy(self.trainer).global_step

        def test_step(self, batch, _, dataloader_idx=0):
            facts["inference mode"] = torch.is_inference_mode_enabled()
            self.log_dict({"error": float(dataloader_idx), "nothing": self.nothing})

    trainer, data = trainer_for(), loader()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trainer.fit(model := Model(), data)
        facts["metrics"] = sorted(trainer.callback_metrics)
        facts["tests"] = trainer.test(model, [data, loader(shuffle=True)], verbose=False)
    facts["warned"] = any("shuffling enabled" in str(it.message) for it in caught)
    facts["parts"] = [type(it).__name__ for it in (trainer.strategy, *trainer.callbacks)]
    facts["distributed"], facts["denormal"] = dist.is_initialized(), (torch.zeros(1) + 1e-40).item()

    (first := trainer_for()).fit(Line(), data)
    again = pickle.loads(pickle.dumps(first))
    again.fit_loop.max_epochs = 2
    again.fit(again.lightning_module, data)
    report(facts | {"steps": [first.global_step, again.global_step]})


def ensemble():
    def member():
        trainer_for().fit(model := copy.deepcopy(pretrained), loader(shuffle=True))
        return model.net.bias.item()

    pretrained, biases = Line(), []
    for reseeds in (True, False, False, True):
        if reseeds:
            L.seed_everything(1)
        biases.append(member())
    report([biases.index(it) for it in biases])


def diverges():
    class Model(Line):
        def training_step(self, batch):
            return super().training_step(batch) * (float("nan") if self.current_epoch == 2 else 1)

        def validation_step(self, batch):
            self.log("val_loss", Line.training_step(self, batch))

    torch.manual_seed(0)
    callbacks = [best := ModelCheckpoint(monitor="val_loss"), EarlyStopping("val_loss")]
    trainer = trainer_for(max_epochs=5, enable_checkpointing=True, callbacks=callbacks)
    trainer.fit(Model(), loader(batch_size=int(sys.argv[2])), loader())
    report([trainer.current_epoch, Model.load_from_checkpoint(best.best_model_path).net.bias.item()])


def prunes_a_trial():
    def prune(*_):
        raise ValueError("pruned")

    for is_pruned in (True, False, True):
        trainer = trainer_for(callbacks=[LambdaCallback(on_train_epoch_end=prune)] * is_pruned)
        with suppress(ValueError):
            trainer.fit(model := Line(), loader())
            report(model.net.bias.item())


def has_no_samples():
    trainer_for().fit(Line(), loader(0))


def tally(samples):
    trainer = trainer_for()
    trainer.fit(model := Tally(24), DataLoader(samples, 4, shuffle=True))
    if trainer.is_global_zero:
        report((model.pulls * 4 * trainer.world_size).round().tolist())


def lists_a_folder():
    tally([int(name) for name in os.listdir("data")])  # noqa: PTH208
    report([[it.name for it in Path("data").iterdir()], next(os.walk("data"))[2]])


def shuffles_unseeded():
    tally(np.random.default_rng().permutation(24))


def draws_through_imported_names():
    class Noisy(Line):
        def training_step(self, batch):
            report(len(batch[0]))
            return super().training_step(batch) * torch.rand(()) * choice([1, 2])

    L.seed_everything(0)
    trainer_for().fit(Noisy(), DataLoader(random_split(loader().dataset, [8, 8])[0], 4))


def fills_a_bank():
    class Bank(Line):
        def __init__(self):
            super().__init__()
            self.rows = []
            self.register_buffer("fitted", torch.zeros(2))

        def training_step(self, batch):
            self.rows.append(batch)
            return torch.tensor(0.0, requires_grad=True)

        def on_train_epoch_end(self):
            self.fitted = torch.tensor([len(rows := torch.cat(self.rows)), rows.mean()])

        def configure_optimizers(self):
            return None

    trainer_for().fit(Bank(), DataLoader(torch.arange(64.0), 8))


def draws_a_stream():
    class Endless(IterableDataset):
        def __iter__(self):
            while True:
                yield torch.rand(2), torch.zeros(1)

    drawn = []
    note = LambdaCallback(on_train_batch_start=lambda _, __, batch, ___: drawn.extend(batch[0].tolist()))
    trainer = trainer_for(max_steps=3, strategy="ddp", callbacks=note)
    if sys.argv[2] == "by-rank":
        L.seed_everything(7 + trainer.global_rank)
    trainer.fit(Line(), DataLoader(Endless(), 4))
    report(drawn)


def mismatches():
    class Model(Line):
        def training_step(self, batch):
            if sys.argv[2] == "shapes":
                dist.all_reduce(torch.ones(1 + self.global_rank))
            elif sys.argv[2] == "order" and self.global_rank == 1:
                [dist.all_reduce(torch.ones(1)) for _ in range(1)]
            self.trainer.should_stop = sys.argv[2] == "stop" and self.global_rank == 1
            return super().training_step(batch)

    trainer_for(strategy="ddp").fit(Model(), loader())


def appends_to_one_file():
    trainer = trainer_for(strategy="ddp")
    trainer.fit(Line(), loader())
    if trainer.is_global_zero:
        Path("parts/scratch/inner").mkdir(parents=True)
        Path("parts/rows.txt").write_text("header\n")
    dist.barrier()
    with Path("parts/rows.txt").open("a") as rows:
        print(trainer.global_rank, file=rows)
    trainer.strategy.barrier()
    report(sorted(Path("parts/rows.txt").read_text().split()))
    if trainer.is_global_zero:
        shutil.rmtree("parts/scratch")
    dist.barrier()
    assert not Path("parts/scratch").exists()


def fails_on_other_ranks():
    trainer = trainer_for()
    trainer.fit(Line(), loader())
    assert trainer.is_global_zero, "only the first rank has a history"
    if sys.argv[2] == "fits-again":
        trainer_for().fit(Line(), loader())


def counts_and_logs():
    """It is stopped in the middle of an epoch, if the variable STOP_AT says so."""
    from shapes import Regressor, points

    class Model(Regressor):
        samples = 0

        def training_step(self, batch):
            self.samples += len(batch[0])
            self.log("fit", loss := super().training_step(batch), on_step=False, on_epoch=True)
            return loss

    torch.manual_seed(0)
    trainer = trainer_for(max_epochs=2)
    trainer.fit(model := Model(), DataLoader(points(37, 0), int(sys.argv[2])))
    report([model.samples, trainer.callback_metrics["fit"].item(), model.net[0].bias.tolist()])


if __name__ == "__main__":
    globals()[sys.argv[1]]()
