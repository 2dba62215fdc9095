"""The built-in autoencoder recipe under a stock Trainer, with no logger, progress bar or checkpoints.

Usage: stock_trainer.py MNIST_FOLDER EPOCHS [HOSTS]
"""

import sys
from pathlib import Path

import lightning as L
from lightning.pytorch.callbacks import LambdaCallback

from lightning_byoc.recipes.autoencoder import Autoencoder, MnistData


def print_epoch(trainer: L.Trainer, _model: L.LightningModule) -> None:
    print(f"epoch={trainer.current_epoch + 1} step={trainer.global_step}", flush=True)


def main(folder: str, epochs: int, hosts: int = 1) -> None:
    L.seed_everything(0)
    model, data = Autoencoder(), MnistData(Path(folder))
    trainer = L.Trainer(
        max_epochs=epochs,
        strategy="ddp" if hosts > 1 else "auto",
        num_nodes=hosts,
        devices=1,
        logger=False,
        enable_progress_bar=False,
        enable_checkpointing=False,
        callbacks=[LambdaCallback(on_train_epoch_end=print_epoch)],
    )
    trainer.fit(model, datamodule=data)
    print(f"test_loss={trainer.test(model, datamodule=data, verbose=False)[0]['test_loss']}", flush=True)


if __name__ == "__main__":
    main(sys.argv[1], *map(int, sys.argv[2:]))
