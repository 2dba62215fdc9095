"""What real recipes do, and a simple distribution would get wrong."""

import probe
import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, random_split
from torchmetrics.retrieval import RetrievalMRR


class LateLayers(probe.Model):
    def __init__(self):
        super().__init__()
        del self.net

    def setup(self, stage):
        if not hasattr(self, "net"):
            self.net = nn.Sequential(nn.Linear(4, 1))


class Ranking(probe.Model):
    """Its metric keeps a list with an entry for each batch."""

    def __init__(self):
        super().__init__()
        self.rank_of_first = RetrievalMRR()

    def validation_step(self, batch):
        super().validation_step(batch)
        self.rank_of_first.update(self(batch[1]), batch[0] % 3 == 0, batch[0] % 4)
        self.log("val/mrr", self.rank_of_first)


class Gathering(probe.Model):
    def loss(self, batch, split):
        assert len(self.all_gather(torch.ones(1)).flatten()) == self.trainer.world_size
        return super().loss(batch, split)


class InPlace(probe.Model):
    """It changes a view in place, and transposes, wherever a split might fall."""

    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(
            *(nn.Unflatten(1, (2, 2)), nn.Linear(2, 8), Transpose()),
            *(nn.ReLU(inplace=True), nn.Flatten(), nn.Linear(16, 1)),
        )

    def pipeline_stages(self):
        return list(self.net)

    def on_after_backward(self):
        self.net[1].bias.grad = None


class Transpose(nn.Module):
    def forward(self, values):
        return values.transpose(1, 2)


class Data(probe.Data):
    pass


class RandomParts(probe.Data):
    def setup(self, stage):
        self.held_out, _ = random_split(probe.Samples(range(50)), [5, 45])

    def train_dataloader(self):
        return DataLoader(random_split(probe.Samples(range(50)), [30, 20])[0], 4, shuffle=True)

    def test_dataloader(self):
        return DataLoader(self.held_out, 4)


class Shuffled(IterableDataset):
    def __iter__(self):
        mine = torch.randperm(45)[torch.distributed.get_rank() :: torch.distributed.get_world_size()]
        return iter(map(probe.Samples(range(45)).__getitem__, mine.tolist()))


class Stream(probe.Data):
    def train_dataloader(self):
        return DataLoader(Shuffled(), 2)


class Plain(probe.Model):
    pass
