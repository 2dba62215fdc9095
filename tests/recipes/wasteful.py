"""A job whose steps take 20 ms, in which a test can plant a waste."""

import os
import time

import probe
import torch


class Model(probe.Model):
    def __init__(self, slow_rank=-1, ballast=0, hf_token: str | None = None):
        super().__init__()
        self.slow_rank, self.hf_token = slow_rank, hf_token
        self.ballast = ballast

    def training_step(self, batch):
        time.sleep(0.08 if self.global_rank == self.slow_rank else 0.02)
        self.log("<img src=x onerror=alert(1)>", 1.0)
        return super().training_step(batch)

    def on_save_checkpoint(self, checkpoint):
        checkpoint["ballast"] = torch.zeros(self.ballast)


class Data(probe.Data):
    def __init__(self, starved_rank=-1, note=""):
        super().__init__(samples=200, batch_size=4)
        self.starved_rank = starved_rank

    def train_dataloader(self):
        loader = super().train_dataloader()
        if int(os.environ["RANK"]) == self.starved_rank:
            loader.collate_fn = slowly
        return loader


def slowly(samples):
    time.sleep(0.06)
    return torch.utils.data.default_collate(samples)
