"""Ordinary Lightning code, one class for each feature. Stock Lightning is its reference."""

import os
import signal
from collections import defaultdict
from pathlib import Path

import lightning as L
import torch
from lightning.pytorch import callbacks as cb
from lightning.pytorch.loggers.logger import DummyLogger
from lightning.pytorch.utilities import CombinedLoader
from torch import nn
from torch.nn.utils import parametrize
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, IterableDataset, TensorDataset, default_collate
from torchmetrics import MeanAbsoluteError

HOOKS = [
    *(
        "on_fit_start",
        "on_sanity_check_start",
        "on_train_start",
        "on_train_epoch_start",
        "on_train_batch_start",
    ),
    *("on_before_zero_grad", "on_before_backward", "on_after_backward", "on_before_optimizer_step"),
    *("on_train_batch_end", "on_validation_start", "on_validation_epoch_end", "on_validation_end"),
    *("on_train_epoch_end", "on_train_end"),
]


class Points(DummyLogger):
    def __init__(self, points):
        super().__init__()
        self.points = points

    def log_metrics(self, metrics, step=None):
        for name, value in metrics.items():
            if name.startswith(("t/", "v/", "lr")):
                self.points.append((step, name, float(value)))
            # What the monitors measure differs from run to run, but not what they log, or when.
            elif name.startswith(("DeviceStatsMonitor", "train/", "validate/")):
                self.points.append((step, name, 0.0))


class Recorder(L.Callback):
    """Writes down what it sees. Its lists are plain attributes, so a restart must keep them."""

    def __init__(self):
        self.hooks, self.points, self.metrics = [], [], []

    def setup(self, trainer, model, stage):
        trainer.loggers = [*trainer.loggers, Points(self.points)]

    def note(self, hook, trainer):
        self.hooks.append(hook)
        if hook in ("on_validation_end", "on_train_end"):
            seen = trainer.callback_metrics.items()
            self.metrics.append(
                {
                    name: float(it)
                    for name, it in seen
                    if name[:2] == "v/" or (hook == "on_train_end" and name[:2] == "t/")
                }
            )
        if hook == "on_train_batch_start" and trainer.global_step >= int(os.environ.get("DIE_AT", 10**9)):
            os.kill(os.getpid(), signal.SIGKILL)

    def on_fit_end(self, trainer, model):
        if trainer.is_global_zero:
            record = vars(self) | {"weights": model.state_dict(), "step": trainer.global_step}
            kept = {name: record[name] for name in ("hooks", "points", "metrics", "weights", "step")}
            torch.save(kept, Path(trainer.default_root_dir, "record.pt"))


for name in HOOKS:
    setattr(Recorder, name, lambda self, trainer, *_, hook=name, **__: self.note(hook, trainer))


class OwnFinetuning(cb.BaseFinetuning):
    def freeze_before_training(self, model):
        self.freeze(model.backbone)

    def finetune_function(self, model, epoch, optimizer):
        if epoch == 1:
            self.unfreeze_and_add_param_group(model.backbone, optimizer)


class Writer(cb.BasePredictionWriter):
    def write_on_batch_end(self, trainer, model, prediction, batch_indices, batch, batch_idx, dataloader_idx):
        torch.save(prediction, Path(trainer.default_root_dir, f"predictions-{batch_idx}.pt"))


class StepTimer(cb.Timer):
    """Each step takes a second on this clock, so it expires at the same step in every run."""

    def setup(self, trainer, model, stage):
        self._trainer = trainer

    def time_elapsed(self, stage="train"):
        return self._trainer.global_step


class QuietBar(cb.ProgressBar):
    def disable(self):
        pass


class Doubled(nn.Module):
    def forward(self, weight):
        return 2 * weight


class Reparametrize(L.Callback):
    def setup(self, trainer, model, stage):
        if not parametrize.is_parametrized(model.head):
            parametrize.register_parametrization(model.head, "weight", Doubled())


class BatchCounter(L.Callback):
    def __init__(self):
        self.counts = defaultdict(int)

    def on_train_batch_end(self, trainer, model, *_):
        self.counts["batches"] += 1
        model.head.bias.data += 1e-3 * self.counts["batches"]

    def state_dict(self):
        return {"counts": self.counts}

    def load_state_dict(self, state):
        self.counts = state["counts"]


def pruning(**options):
    return cb.ModelPruning("l1_unstructured", parameter_names=["weight"], amount=0.1, **options)


def swa():
    return cb.StochasticWeightAveraging(0.03, swa_epoch_start=2, annealing_epochs=2, device=None)


# By the name of the public class that each covers. What follows a dash tells variants apart.
CALLBACKS = {
    "BackboneFinetuning": lambda: cb.BackboneFinetuning(1, lambda _: 1.5),
    "BaseFinetuning": OwnFinetuning,
    "BasePredictionWriter": Writer,
    "BatchSizeFinder": cb.BatchSizeFinder,
    "Callback": BatchCounter,
    "Callback-parametrize": Reparametrize,
    "Checkpoint": cb.Checkpoint,
    "DeviceStatsMonitor": cb.DeviceStatsMonitor,
    "EarlyStopping": lambda: cb.EarlyStopping("val_loss", min_delta=10, patience=2),
    "EMAWeightAveraging": lambda: cb.EMAWeightAveraging(decay=0.8),
    "GradientAccumulationScheduler": lambda: cb.GradientAccumulationScheduler({1: 2, 3: 1}),
    "LambdaCallback": lambda: cb.LambdaCallback(on_train_epoch_end=lambda _, it: it.head.bias.data.mul_(0.5)),
    "LearningRateFinder": lambda: cb.LearningRateFinder(1e-3, 1e-1, num_training_steps=20),
    "LearningRateMonitor": lambda: cb.LearningRateMonitor("step"),
    "ModelCheckpoint": lambda: cb.ModelCheckpoint(monitor="val_loss", save_last=True),
    "ModelPruning": pruning,
    "ModelPruning-masks-kept": lambda: pruning(
        make_pruning_permanent=False, use_lottery_ticket_hypothesis=False
    ),
    "ModelSummary": cb.ModelSummary,
    "OnExceptionCheckpoint": lambda: cb.OnExceptionCheckpoint("."),
    "ProgressBar": QuietBar,
    "RichModelSummary": cb.RichModelSummary,
    "RichProgressBar": cb.RichProgressBar,
    "SpikeDetection": lambda: cb.SpikeDetection(atol=100, exclude_batches_path="./spikes.json"),
    "StochasticWeightAveraging": swa,
    "ThroughputMonitor": lambda: cb.ThroughputMonitor(lambda batch: len(batch[0])),
    "Timer": lambda: cb.Timer("00:01:00:00"),
    "Timer-expires": lambda: StepTimer("00:00:00:20"),
    "TQDMProgressBar": cb.TQDMProgressBar,
    "WeightAveraging": cb.WeightAveraging,
}

SCHEDULERS = {
    "step": lambda it, _: {
        "scheduler": lr_scheduler.ExponentialLR(it, 0.9),
        "interval": "step",
        "frequency": 2,
    },
    "epoch": lambda it, trainer: lr_scheduler.CosineAnnealingLR(it, trainer.max_epochs),
    "one-cycle": lambda it, trainer: {
        "scheduler": lr_scheduler.OneCycleLR(it, 0.05, total_steps=trainer.estimated_stepping_batches),
        "interval": "step",
    },
    "sequential": lambda it, _: lr_scheduler.SequentialLR(
        it, [lr_scheduler.LambdaLR(it, lambda epoch: 0.5 + epoch), lr_scheduler.StepLR(it, 1, 0.5)], [2]
    ),
    "plateau": lambda it, _: {
        "scheduler": lr_scheduler.ReduceLROnPlateau(it, patience=0, threshold=0.9),
        "monitor": "val_loss",
    },
    "plateau-on-steps": lambda it, _: {
        "scheduler": lr_scheduler.ReduceLROnPlateau(it, patience=1, factor=0.7),
        "monitor": "t/loss_step",
        "interval": "step",
    },
}


class Model(L.LightningModule):
    def __init__(self, lr: float = 0.03, callback: str = "", scheduler: str = "", width: int = 6):
        super().__init__()
        self.save_hyperparameters()
        self.backbone, self.head = nn.Sequential(nn.Linear(3, width), nn.Tanh()), nn.Linear(width, 1)
        self.error = MeanAbsoluteError()

    def forward(self, features):
        return self.head(self.backbone(features))

    def loss(self, batch):
        return nn.functional.mse_loss(self(batch[0]), batch[1])

    def training_step(self, batch):
        self.log("t/loss", loss := self.loss(batch), on_epoch=True, prog_bar=True, batch_size=len(batch[1]))
        self.log("t/largest", batch[1].max(), reduce_fx="max", on_step=False, on_epoch=True)
        self.log("t/hidden", loss, logger=False)
        return loss

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        loss = self.loss(batch)
        self.log("v/loss", loss, batch_size=len(batch[1]))
        if not dataloader_idx:
            self.log("val_loss", loss, add_dataloader_idx=False, batch_size=len(batch[1]))
            self.error.update(batch[0][:, :1], batch[1])
            self.log("v/error", self.error, add_dataloader_idx=False)

    def test_step(self, batch):
        self.log("test_loss", self.loss(batch), batch_size=len(batch[1]))

    def predict_step(self, batch):
        return self(batch[0])

    def configure_callbacks(self):
        return [Recorder(), *(CALLBACKS[name]() for name in self.hparams.callback.split())]

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(
            [it for it in self.parameters() if it.requires_grad], self.hparams.lr, 0.5
        )
        if not self.hparams.scheduler:
            return optimizer
        return {
            "optimizer": optimizer,
            "lr_scheduler": SCHEDULERS[self.hparams.scheduler](optimizer, self.trainer),
        }


class Normalised(Model):
    def __init__(self, **arguments):
        super().__init__(**arguments)
        self.backbone.append(nn.BatchNorm1d(6))


class Raises(Model):
    def training_step(self, batch):
        if self.global_step == 9:
            raise ValueError("a bad batch")
        return super().training_step(batch)


class Spikes(Model):
    def training_step(self, batch):
        return super().training_step(batch) + 1000 * (self.global_step == 15)


class TwoOptimizers(Model):
    def __init__(self, **arguments):
        super().__init__(**arguments)
        self.automatic_optimization = False

    def training_step(self, batch):
        for optimizer in self.optimizers():
            with self.toggled_optimizer(optimizer):
                optimizer.zero_grad()
                self.manual_backward(Model.training_step(self, batch))
                self.clip_gradients(optimizer, 0.5, "norm")
                optimizer.step()
        self.lr_schedulers().step()

    def configure_optimizers(self):
        first, second = (
            torch.optim.SGD(self.backbone.parameters(), 0.05),
            torch.optim.Adam(self.head.parameters()),
        )
        return [first, second], [lr_scheduler.ExponentialLR(first, 0.95)]


class LineSearch(Model):
    def training_step(self, batch):
        return self.loss(batch) + 0.1 * sum(it.square().sum() for it in self.parameters())

    def configure_optimizers(self):
        return torch.optim.LBFGS(self.parameters(), max_iter=2, history_size=3, line_search_fn="strong_wolfe")


class ManualClosure(LineSearch):
    def __init__(self, **arguments):
        super().__init__(**arguments)
        self.automatic_optimization = False

    def training_step(self, batch):
        def closure():
            self.optimizers().zero_grad()
            self.manual_backward(loss := LineSearch.training_step(self, batch))
            return loss

        self.optimizers().step(closure=closure)


class UnfreezesItself(Model):
    def setup(self, stage):
        self.backbone.requires_grad_(False)

    def on_train_epoch_start(self):
        if self.current_epoch == 1:
            self.backbone.requires_grad_(True)
            self.trainer.optimizers[0].add_param_group({"params": list(self.backbone.parameters())})
        if self.current_epoch > 1:
            self.trainer.optimizers[0].param_groups[1]["lr"] *= 0.5


class Meter:
    total = 0.0


class KeepsAttributes(Model):
    def __init__(self, **arguments):
        super().__init__(**arguments)
        self.outputs, self.count, self.meter, self.noise = [], 0, Meter(), torch.Generator().manual_seed(1)
        self.register_buffer("drift", torch.zeros(()), persistent=False)

    def on_train_start(self):
        self.first_bias = self.head.bias.detach().clone()

    def training_step(self, batch):
        self.count += 1
        self.drift += torch.rand((), generator=self.noise)
        self.meter.total += 0.01
        self.outputs.append(self.head.bias.sum() * self.count)
        pull = (self.head.bias - self.first_bias).square().sum()
        return super().training_step(batch) * (1 + self.meter.total + 0.01 * self.drift) + pull

    def on_train_epoch_end(self):
        self.log("t/outputs", torch.stack(self.outputs).mean())
        self.outputs.clear()


class TakesIterator(Model):
    def training_step(self, dataloader_iter):
        batch, _, _ = next(dataloader_iter)
        self.log("t/loss", loss := self.loss(batch), on_epoch=True, batch_size=len(batch[1]))
        return loss


class TakesPairs(Model):
    def training_step(self, batch):
        return self.loss(batch["long"]) + 0.5 * self.loss(batch["short"])


class TimeMajor(Model):
    def training_step(self, batch):
        return self.loss((batch[0].T, batch[1].T))


class ReadsText(Model):
    def training_step(self, batch):
        rows = torch.tensor([[float(word) for word in line.split()] for line in batch])
        return self.loss((rows[:, :3], rows[:, 3:]))


def points(count, offset=0):
    features = torch.arange(3.0 * count).add(offset).square().sin().view(-1, 3)
    return TensorDataset(features, features[:, :1] * features[:, 1:2] + features[:, 2:])


class Data(L.LightningDataModule):
    """The last batch of 41 samples holds one, so that a second rank gets none."""

    def __init__(self, batch_size: int = 8, samples: int = 41):
        super().__init__()
        self.batch_size, self.samples = batch_size, samples

    def train_dataloader(self):
        return DataLoader(points(self.samples), self.batch_size)

    def val_dataloader(self):
        return DataLoader(points(13, 500), batch_size=self.batch_size)

    def test_dataloader(self):
        return Data.val_dataloader(self)

    predict_dataloader = test_dataloader


class TwoValidationLoaders(Data):
    def val_dataloader(self):
        return [super().val_dataloader(), DataLoader(points(9, 900), self.batch_size)]


class TwoTrainingLoaders(Data):
    def train_dataloader(self):
        return {
            "long": DataLoader(points(48), self.batch_size),
            "short": DataLoader(points(16, 7), self.batch_size),
        }


class ShortestLoaderDecides(TwoTrainingLoaders):
    def train_dataloader(self):
        return CombinedLoader(super().train_dataloader(), "min_size")


class ListedBatches(Data):
    def train_dataloader(self):
        batches = torch.arange(self.samples).flip(0).split(self.batch_size)
        return DataLoader(points(self.samples), batch_sampler=[batch.tolist() for batch in batches])


def skip_sample_nine(samples):
    return None if any(torch.equal(it[0], points(10)[9][0]) for it in samples) else default_collate(samples)


class SkipsABatch(Data):
    def train_dataloader(self):
        return DataLoader(points(self.samples), self.batch_size, collate_fn=skip_sample_nine)


class PersistentWorkers(Data):
    def train_dataloader(self):
        return DataLoader(points(self.samples), self.batch_size, num_workers=1, persistent_workers=True)


class Stream(IterableDataset):
    def __init__(self, samples, trainer):
        self.samples = samples[trainer.global_rank :: trainer.world_size]

    def __iter__(self):
        return iter(self.samples)


def transposed(samples):
    return [column.T for column in default_collate(samples)]


class TimeMajorStream(Data):
    def train_dataloader(self):
        return DataLoader(Stream(list(points(43)), self.trainer), self.batch_size, collate_fn=transposed)


class TextStream(Data):
    def train_dataloader(self):
        lines = [" ".join(map(str, torch.cat(sample).tolist())) for sample in points(43)]
        return DataLoader(Stream(lines, self.trainer), self.batch_size)
