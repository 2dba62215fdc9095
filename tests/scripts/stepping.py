"""Ways to drive an optimizer. The arguments are a class and its batch size."""

import os
import signal
import sys
import time

import lightning as L
import torch
from shapes import Points, Regressor

from lightning_byoc.checkpoints import manager


class Accumulates(Regressor):
    def on_train_batch_end(self, _outputs, _batch, batch_idx):
        if os.environ.get("STOP_AT") == f"{self.current_epoch}:{batch_idx}":
            manager._STEP_WAIT_SECONDS = 0  # as if the step had many minutes to go
            os.kill(os.getpid(), signal.SIGTERM)
            time.sleep(0.5)

    def training_step(self, batch, batch_idx):
        print("BATCH", flush=True)
        return super().training_step(batch)


class PlainOptimizer(Accumulates):
    automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.manual_backward(super().training_step(batch, batch_idx))
        if batch_idx % 3 == 2:
            self.update()
            self.zero_grad()

    def update(self):
        self.optimizers(use_pl_optimizer=False).step()


class NoOptimizer(PlainOptimizer):
    def configure_optimizers(self):
        return None

    @torch.no_grad()
    def update(self):
        for parameter in self.parameters():
            parameter -= 0.1 * parameter.grad


def fit(name, batch_size):
    torch.manual_seed(0)
    model = globals()[name]()
    accumulated = 4 if model.automatic_optimization else 1
    quiet = {"logger": False, "enable_checkpointing": False, "limit_val_batches": 0}
    trainer = L.Trainer(accelerator="cpu", max_epochs=3, accumulate_grad_batches=accumulated, **quiet)
    trainer.fit(model, Points(batch_size))
    return model


if __name__ == "__main__":
    fit(sys.argv[1], int(sys.argv[2]))
