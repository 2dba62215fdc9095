"""A script with argparse and no main guard, on the old package name, that asks for a GPU."""

import argparse
import atexit
import json
from pathlib import Path

import pytorch_lightning as pl
import torch
from pytorch_lightning.callbacks import ModelCheckpoint
from pytorch_lightning.loggers import CSVLogger
from torch.utils.data import DataLoader, TensorDataset

parser = argparse.ArgumentParser()
parser.add_argument("--rate", type=float, default=0.1)
parser.add_argument("--batch-size", type=int, default=4)
parser.add_argument("--accelerator", default="gpu")
parser.add_argument("--shift", type=float, default=0.0)
arguments = parser.parse_args()
ACTIVATIONS = {}
ACTIVATIONS["soft"] = torch.tanh


class Line(pl.LightningModule):
    def __init__(self, width):
        super().__init__()
        self.layer = torch.nn.Linear(width, 1)

    def forward(self, features):
        return ACTIVATIONS["soft"](self.layer(features)) + arguments.shift

    def training_step(self, batch):
        loss = (self(batch[0]) - 0.5).square().mean()
        self.log("step_loss", loss)
        return loss

    def validation_step(self, batch):
        self.log("score", abs(self.current_epoch - 1.0))

    def test_step(self, batch, batch_idx, dataloader_idx=0):
        self.log("mean", self(batch[0]).mean())

    def predict_step(self, batch):
        return self(batch[0])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), arguments.rate, momentum=0.5)


pl.seed_everything(3)
features = torch.tensor(json.loads(Path("data/points.json").read_text()))
loader = DataLoader(TensorDataset(features), arguments.batch_size)
best = ModelCheckpoint(monitor="score")
trainer = pl.Trainer(
    accelerator=arguments.accelerator,
    devices=1,
    max_epochs=3,
    callbacks=[best],
    logger=CSVLogger("logs"),
    log_every_n_steps=1,
)
model = Line(features.shape[1])
trainer.fit(model, loader, loader)
results = {
    "last": model.layer.weight.tolist(),
    "test": trainer.test(dataloaders=[loader, DataLoader(TensorDataset(-features), 5)], ckpt_path="best"),
    "best": Line.load_from_checkpoint(best.best_model_path, width=2).layer.weight.tolist(),
    "predictions": torch.cat(trainer.predict(dataloaders=loader, ckpt_path="best")).flatten().tolist(),
}
atexit.register(lambda: Path("results.json").write_text(json.dumps(results)))
