"""Models whose state, schedule or data is easy to get wrong across ranks, restarts and the export."""

import math
import os
import random
import time
from pathlib import Path

import lightning as L
import probe
import torch
from lightning.pytorch.callbacks import BackboneFinetuning, EMAWeightAveraging
from torch.utils.data import DataLoader
from torchvision.datasets import DatasetFolder


class Plain(probe.Model):
    pass


class Data(probe.Data):
    pass


class PerRankMemory(L.Callback):
    def __init__(self):
        self.total = 0.0

    def on_train_batch_start(self, trainer, model, batch, _):
        self.total += batch[2].sum().item()
        model.bias = math.sin(self.total)

    def state_dict(self):
        return {"total": self.total}

    def load_state_dict(self, state):
        self.total = state["total"]


class AveragedAndUnfrozen(probe.Model):
    """It averages its weights, unfreezes a backbone, keeps its step outputs, and differs by rank."""

    def __init__(self, **arguments):
        super().__init__(**arguments)
        self.outputs, self.bias = [], 0.0
        self.register_buffer("level", torch.zeros(()), persistent=False)

    @property
    def backbone(self):
        return self.net[0]

    def training_step(self, batch):
        self.level += batch[2].mean()
        self.outputs.append(loss := super().training_step(batch))
        return loss * (1 + 0.1 * self.bias + 0.1 * self.level.sin())

    def on_train_epoch_end(self):
        self.log("train/outputs", torch.stack(self.outputs).mean())
        self.outputs.clear()

    def configure_optimizers(self):
        trainable = [parameter for parameter in self.parameters() if parameter.requires_grad]
        return torch.optim.Adam(trainable, self.hparams.learning_rate)

    def configure_callbacks(self):
        finetuning = BackboneFinetuning(2, lambda _: 1.5, train_bn=False)
        return [*super().configure_callbacks(), EMAWeightAveraging(decay=0.9), finetuning, PerRankMemory()]


class Unfrozen(AveragedAndUnfrozen):
    def configure_callbacks(self):
        return [it for it in super().configure_callbacks() if not isinstance(it, EMAWeightAveraging)]


class Drifts(probe.Model):
    def on_train_batch_end(self, *_):
        self.net[4].bias.data += self.global_rank


class SavesAGenerator(probe.Model):
    def on_save_checkpoint(self, checkpoint):
        checkpoint["rates"] = (rate for rate in (0.1, 0.2))


class Scheduled(probe.Model):
    def __init__(self, cosine=False, **arguments):
        super().__init__(**arguments)
        self.cosine = cosine

    def configure_optimizers(self):
        optimizer, steps = torch.optim.SGD(self.parameters(), 0.01), self.trainer.estimated_stepping_batches
        schedules = torch.optim.lr_scheduler
        schedule = (
            schedules.LambdaLR(optimizer, lambda step: 1 + math.cos(math.pi * step / steps))
            if self.cosine
            else schedules.OneCycleLR(optimizer, 0.01, total_steps=steps)
        )
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]

    def training_step(self, batch):
        self.log(
            "last_rate",
            self.optimizers().param_groups[0]["lr"],
            on_step=False,
            on_epoch=True,
            reduce_fx="min",
        )
        return super().training_step(batch)


class Slow(probe.Model):
    def on_train_batch_start(self, *_):
        time.sleep(0.1)


class Diverges(probe.Model):
    """At a high rate, one step ruins the weights, though its own loss is still finite."""

    def on_before_optimizer_step(self, optimizer):
        self.log("rate", rate := optimizer.param_groups[0]["lr"])
        if self.global_step == 9 and rate > 0.02:
            self.net[0].weight.grad.fill_(math.nan)


class OverflowsOnce(probe.Model):
    def setup(self, stage):
        # Lightning gives a CPU no scaler by itself.
        scaler = torch.amp.GradScaler("cpu")
        self.trainer.strategy.precision_plugin = L.pytorch.plugins.MixedPrecision("16-mixed", "cpu", scaler)

    def training_step(self, batch):
        return super().training_step(batch) * (math.inf if self.global_step == 3 else 1)


class Calibrated(probe.Model):
    def __init__(self, names: dict | None = None):
        super().__init__()
        self.names, self.offset, self.table = names, 0.0, {}

    def on_validation_epoch_end(self):
        self.offset, self.table = 100.0 + self.current_epoch, {0: ("cat", Path("a"))}

    def forward(self, features):
        return super().forward(features) + (0 if self._trainer else self.offset)

    def predict_step(self, batch):
        return torch.full((len(batch[0]),), self.offset + self.trainer.datamodule.scale)

    def get_extra_state(self):
        return self.table

    def set_extra_state(self, state):
        self.table = state

    def on_save_checkpoint(self, checkpoint):
        checkpoint["offset"] = self.offset

    def on_load_checkpoint(self, checkpoint):
        self.offset = checkpoint["offset"]


class ScaledData(probe.Data):
    scale = 0.0

    def setup(self, stage):
        self.scale = 0.5 if stage == "fit" else self.scale

    def state_dict(self):
        return {"scale": self.scale}

    def load_state_dict(self, state):
        self.scale = state["scale"]


class ForgetsItsOffset(probe.Model):
    offset = 0.0

    def on_fit_start(self):
        self.offset = 1.0

    def forward(self, features):
        return super().forward(features) + self.offset


class OtherName(probe.Model):
    def validation_step(self, batch):
        self.log("loss/val", self.loss(batch, "validation"))


class Gallery(probe.Model):
    kept = ()

    def validation_step(self, batch):
        self.kept = [*self.kept, batch[0]]

    def on_validation_epoch_end(self):
        self.log("gallery", float(len(self.all_gather(torch.cat(self.kept)).unique())))
        self.kept = ()


class LogsImages(probe.Model):
    def training_step(self, batch):
        self.log("at", float(self.global_step))
        self.logger.experiment.add_image("input", batch[1][None], self.global_step)
        return super().training_step(batch)


class TokenBudget:
    """It has a generator of its own, and another number of batches in each epoch."""

    def __init__(self):
        self.dice = random.Random(0)

    def __len__(self):
        return 10

    def __iter__(self):
        left = self.dice.sample(range(50), 50)
        while left:
            size = self.dice.randint(1, 9)
            yield left[:size]
            left = left[size:]


class PackedData(probe.Data):
    def train_dataloader(self):
        return DataLoader(probe.Samples(range(50)), batch_sampler=TokenBudget())


class ClassFolders(probe.Data):
    def train_dataloader(self):
        return DataLoader(DatasetFolder(os.environ["SM_CHANNEL_TRAIN"], str, (".txt",)))


class TurnsSlow(probe.Model):
    def on_train_batch_start(self, *_):
        if self.global_step >= 42:
            print(f"Slow step {self.global_step}.", flush=True)
            time.sleep(2)


class ShowsProgress(probe.Model):
    def setup(self, stage):
        from lightning_byoc.frontends.scoring import progress
        from lightning_byoc.training import reporter

        progress.PROGRESS_SECONDS = reporter.PROGRESS_SECONDS = 0


class OddlyNamedChannels(probe.Data):
    def __init__(self, corpus_dir: Path, eval_dir: Path):
        super().__init__()
        self.corpus_dir, self.eval_dir = corpus_dir, eval_dir

    def train_dataloader(self):
        return self.loader(self.corpus_dir, 0)

    def val_dataloader(self):
        return self.loader(self.eval_dir, 0)


class BatchMean(probe.Model):
    def predict_step(self, batch):
        return batch[0].double().mean()
