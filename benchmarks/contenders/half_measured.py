"""The autoencoder, with the report's stopwatch turned off for every other 20 steps."""

import time

import psutil
from lightning import Callback

from lightning_byoc.recipes import autoencoder
from lightning_byoc.runtime.stopwatch import Part, Stopwatch

DEFAULTS = autoencoder.DEFAULTS
_MEASURING = {name: getattr(Stopwatch, name) for name in ("switch", "waited", "count_samples")}


class Alternate(Callback):
    """Short turns in one process see the same machine, whose speed drifts by far more than 2%."""

    def on_train_start(self, *_) -> None:
        self.supervisor = psutil.Process().parents()[1]
        self.began, self.busy_before = time.perf_counter(), sum(self.supervisor.cpu_times()[:2])
        self._turns = []

    def on_train_batch_start(self, trainer, *_) -> None:
        if trainer.global_step % 20 == 0:
            is_on = len(self._turns) % 2 == 0
            for name, method in _MEASURING.items():
                setattr(Stopwatch, name, method if is_on else lambda *_: Part.COMPUTING)
            self._turns.append(time.perf_counter())

    def on_train_end(self, *_) -> None:
        lengths = [after - before for before, after in zip(self._turns, self._turns[1:], strict=False)]
        ratios = sorted(on / off for on, off in zip(lengths[::2], lengths[1::2], strict=False))
        busy = (sum(self.supervisor.cpu_times()[:2]) - self.busy_before) / (time.perf_counter() - self.began)
        print(f"slowdown={ratios[len(ratios) // 2] - 1:.5f} supervisor={busy:.5f}", flush=True)


class Model(autoencoder.Autoencoder):
    def configure_callbacks(self) -> list[Callback]:
        return [Alternate()]


class Data(autoencoder.MnistData):
    pass
