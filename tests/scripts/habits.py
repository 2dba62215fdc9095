"""Things that ordinary models do with their loaders. The arguments are a class and its batch size."""

import itertools
import json
import sys
from pathlib import Path

import lightning as L
import torch
from shapes import Regressor, points
from torch.utils.data import BatchSampler, DataLoader, Dataset, DistributedSampler, Sampler, default_collate


class Plain(Regressor):
    def __init__(self, batch_size):
        torch.manual_seed(0)
        super().__init__()
        self.batch_size, self.noted = batch_size, {}

    def train_dataloader(self):
        return DataLoader(points(32, 0), self.batch_size)

    def val_dataloader(self):
        return DataLoader(points(13, 1), self.batch_size)

    def validation_step(self, batch):
        self.log("error", torch.nn.functional.l1_loss(self(batch[0]), batch[1]))


class ReadsItsLoaders(Plain):
    def note_targets(self, moment):
        for name, loader in (("train", self.trainer.train_dataloader), ("val", self.trainer.val_dataloaders)):
            assert isinstance(loader, DataLoader)
            total = sum(targets.sum() for _, targets in loader)
            self.noted[f"{moment} {name}"] = self.trainer.strategy.reduce(total, reduce_op="sum").item()
            self.noted[f"{moment} {name} batches"] = len(loader)

    def on_train_start(self):
        self.note_targets("start")

    def on_train_epoch_start(self):
        self.note_targets(f"epoch {self.current_epoch}")

    def on_before_optimizer_step(self, optimizer):
        if self.trainer.is_global_zero:
            next(iter(self.trainer.train_dataloader))

    def on_validation_batch_start(self, batch, batch_idx):
        if self.trainer.is_global_zero:
            next(iter(self.trainer.val_dataloaders))


class Curriculum(Dataset):
    def __init__(self, count, seed):
        self.points, self.count = points(count, seed), count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return self.points[index]


class ChangesItsLoaders(Plain):
    def train_dataloader(self):
        return DataLoader(Curriculum(32, 0), self.batch_size)

    def val_dataloader(self):
        return DataLoader(Curriculum(13, 1), self.batch_size)

    def on_train_epoch_start(self):
        self.trainer.train_dataloader.dataset.count = 32 - 7 * self.current_epoch
        self.trainer.val_dataloaders.dataset.count = 13 - 3 * self.current_epoch
        if self.current_epoch:
            self.trainer.train_dataloader.collate_fn = lambda it: [2 * part for part in default_collate(it)]


class Scale:
    factor = 1

    def __call__(self, features):
        return self.factor * features


class Chunked(Curriculum):
    """Like a reader of large files, it keeps one chunk open."""

    def __init__(self, count, seed):
        super().__init__(count, seed)
        self.transforms, self.open_chunk, self.rows = [Scale()], None, {}

    def open(self, chunk):
        self.open_chunk = chunk
        self.rows.update(enumerate(zip(*self.points[16 * chunk : 16 * chunk + 16], strict=True)))

    def __getitem__(self, index):
        if self.open_chunk != index // 16:
            self.open(index // 16)
        features, target = self.rows[index % 16]
        return self.transforms[0](features), target


class Listed(Sampler):
    def __init__(self, dataset):
        self.dataset, self.order = dataset, list(range(32))

    def __len__(self):
        return len(self.dataset)

    def __iter__(self):
        return iter([index for index in self.order if index < len(self)])


class ScalesItsDataOnce(Plain):
    def val_dataloader(self):
        return DataLoader(Chunked(13, 1), self.batch_size)

    def on_train_epoch_end(self):
        if self.current_epoch == 0:
            self.trainer.train_dataloader.dataset.transforms[0].factor = 2
            self.trainer.val_dataloaders.dataset.transforms[0].factor = 3


class ChangesItsDataOnce(ScalesItsDataOnce):
    def train_dataloader(self):
        return DataLoader(data := Chunked(32, 0), self.batch_size, sampler=Listed(data))

    def on_train_epoch_start(self):
        self.trainer.train_dataloader.dataset.count -= 2

    def on_before_optimizer_step(self, optimizer):
        sampler = self.trainer.train_dataloader.sampler
        sampler.order = sampler.order[3:] + sampler.order[:3]


class ChangesItsDataOnAnyCluster(ChangesItsDataOnce):
    def setup(self, stage):
        self.batch_size = 8 // self.trainer.world_size

    def on_train_epoch_start(self):
        data = self.trainer.train_dataloader.dataset
        data.count, data.world_size = 30 - 2 * self.current_epoch, self.trainer.world_size

    def on_train_batch_start(self, *_):
        assert self.trainer.train_dataloader.dataset.world_size == self.trainer.world_size


class ChangesDataThatWorkersHaveCopied(ScalesItsDataOnce):
    """Persistent workers never see the new factor, so those of a restarted job must not see it either."""

    def train_dataloader(self):
        return DataLoader(Chunked(32, 0), self.batch_size, num_workers=1, persistent_workers=True)


class ReplacesItsTransformOnce(ChangesItsDataOnce):
    def on_train_epoch_end(self):
        if self.current_epoch == 0:
            self.trainer.train_dataloader.dataset.transforms = [torch.nn.Tanh()]


class ReplacesItsSchedulerOnce(Plain):
    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1)]

    def on_train_epoch_end(self):
        if self.current_epoch == 0:
            scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(self.trainer.optimizers[0], 2)
            self.trainer.lr_scheduler_configs[0].scheduler = scheduler


class ReplacesItsOptimizerOnce(Plain):
    def on_train_epoch_end(self):
        if self.current_epoch == 0:
            self.trainer.optimizers = [torch.optim.Adam(self.parameters())]


class Reversed(DistributedSampler):
    def __iter__(self):
        return iter(range(len(self.dataset))[:: -1 if self.epoch % 2 else 1][self.rank :: self.num_replicas])


class Grouped(BatchSampler):
    pass


class SplitsItsOwnData(Plain):
    def train_dataloader(self):
        data, trainer = points(32, 0), self.trainer
        sampler = Reversed(data, trainer.world_size, trainer.global_rank)
        return DataLoader(data, self.batch_size, sampler=sampler)

    def val_dataloader(self):
        data, trainer = points(16, 1), self.trainer
        sampler = DistributedSampler(data, trainer.world_size, trainer.global_rank, shuffle=False)
        return DataLoader(data, batch_sampler=Grouped(sampler, self.batch_size, drop_last=False))


class SplitsForOtherRanks(Plain):
    def train_dataloader(self):
        return DataLoader(data := points(32, 0), self.batch_size, sampler=Reversed(data, 8, 0))


class Endless(Sampler):
    def __iter__(self):
        return itertools.cycle(range(32))


class SamplesForEver(Plain):
    def train_dataloader(self):
        return DataLoader(points(32, 0), self.batch_size, sampler=Endless())

    def on_train_batch_start(self, batch, batch_idx):
        return -1 if batch_idx == 5 else None


class Scaling(DataLoader):
    def __init__(self, *arguments, factor, **options):
        super().__init__(*arguments, **options)
        self.factor = factor

    def __iter__(self):
        return ((self.factor * features, targets) for features, targets in super().__iter__())


class Rotating(Sampler):
    """It counts the epochs itself."""

    start = 0

    def __len__(self):
        return 32

    def __iter__(self):
        self.start += 5
        yield from ((self.start + index) % 32 for index in range(32))


class HasItsOwnLoader(Plain):
    def train_dataloader(self):
        return Scaling(points(32, 0), self.batch_size, sampler=Rotating(), factor=2)

    def val_dataloader(self):
        return Scaling(points(13, 1), self.batch_size, factor=2)


def run(name, batch_size):
    model = globals()[name](batch_size)
    trainer = L.Trainer(accelerator="cpu", logger=False, enable_checkpointing=False, max_epochs=3)
    trainer.fit(model)
    (scores,) = trainer.validate(model, trainer.val_dataloaders, verbose=False)
    weights = torch.nn.utils.parameters_to_vector(model.parameters()).tolist()
    return {"steps": trainer.global_step, "weights": weights, **scores, **model.noted}


if __name__ == "__main__":
    Path("results.json").write_text(json.dumps(run(sys.argv[1], int(sys.argv[2]))))
