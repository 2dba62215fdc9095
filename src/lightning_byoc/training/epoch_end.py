"""No callback hook runs between the model's epoch-end hook and early stopping or the loggers."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from lightning import Callback, LightningModule, Trainer

from lightning_byoc.compat.patching import patch_method


class JobCallback(Callback):
    """Lightning passes over a hook that is None. Calling an empty one at every step would cost time."""

    on_before_zero_grad: Any = None
    on_before_backward: Any = None
    on_after_backward: Any = None
    on_before_optimizer_step: Any = None


class EpochEndCallback(JobCallback):
    """It is the last callback, and so runs just before the model. It wraps the model's hook for one call."""

    after_models_hook: Callable[[], None]
    on_train_batch_start: Any = None
    on_train_batch_end: Any = None

    def on_train_epoch_end(self, trainer: Trainer, model: LightningModule) -> None:
        self._wrap(model, "on_train_epoch_end")

    def on_validation_epoch_end(self, trainer: Trainer, model: LightningModule) -> None:
        self._wrap(model, "on_validation_epoch_end")

    def on_test_epoch_end(self, trainer: Trainer, model: LightningModule) -> None:
        self._wrap(model, "on_test_epoch_end")

    def _wrap(self, model: LightningModule, hook: str) -> None:
        models_own = getattr(model, hook)
        patch = ExitStack()

        def once() -> None:
            patch.close()
            models_own()
            self.after_models_hook()

        patch.enter_context(patch_method(model, hook, once))
