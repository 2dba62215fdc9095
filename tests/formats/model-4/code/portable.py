"""A model with many kinds of layers and values, which another Python and another torch must load."""

import dataclasses
import enum
import json
from pathlib import Path

import lightning as L
import numpy as np
import torch
import torchmetrics
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torchvision.models.resnet import BasicBlock
from torchvision.transforms import v2


class Pooling(enum.Enum):
    MEAN, LAST = 1, 2


@dataclasses.dataclass
class Settings:
    pooling: Pooling
    folder: Path
    scales: np.ndarray


class Model(L.LightningModule):
    def __init__(self, settings, finish):
        super().__init__()
        self.settings, self.finish = settings, finish
        self.words, self.memory = nn.Embedding(5, 4), nn.LSTM(4, 4, batch_first=True)
        layer = nn.TransformerEncoderLayer(4, 2, 4, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 1)
        self.image = nn.Sequential(
            v2.Normalize([0.1], [0.9]), BasicBlock(1, 1), nn.GroupNorm(1, 1), nn.GELU()
        )
        self.head = nn.utils.parametrizations.weight_norm(nn.Linear(4, 1))
        self.error = torchmetrics.MeanAbsoluteError()

    def forward(self, tokens):
        hidden = self.memory(self.encoder(self.words(tokens)))[0]
        hidden = self.image(hidden[:, None])[:, 0] * torch.from_numpy(self.settings.scales)
        pooled = hidden.mean(1) if self.settings.pooling is Pooling.MEAN else hidden[:, -1]
        return self.finish(self.head(pooled))[:, 0] + SHIFT

    def training_step(self, batch, _):
        self.log("error", self.error(outputs := self(batch[0]), batch[1]))
        return nn.functional.mse_loss(outputs, batch[1])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.05)


torch.manual_seed(0)
tokens = torch.randint(5, (24, 3))
SHIFT = float(tokens.float().std())
settings = Settings(Pooling.MEAN, Path("unused"), np.linspace(1, 2, 4, dtype="float32"))
model = Model(settings, lambda outputs: torch.stack([row.tanh() for row in outputs]))
model.image[3] = nn.SiLU()
trainer = L.Trainer(max_epochs=1, logger=False, enable_checkpointing=False, enable_progress_bar=False)
trainer.fit(model, DataLoader(TensorDataset(tokens, tokens.float().mean(1)), 8))
print("RESULT", json.dumps(model.eval()(torch.tensor([[0, 1, 2], [4, 4, 3]])).tolist()), flush=True)
