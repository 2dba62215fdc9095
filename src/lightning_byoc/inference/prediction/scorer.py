"""From a batch to one answer for each of its records, by the steps that `trainer.predict` takes."""

from collections.abc import Mapping
from typing import Any

import torch
from lightning import LightningDataModule, LightningModule
from lightning.pytorch.plugins import DoublePrecision, Precision
from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature

from lightning_byoc.inference.prediction.scoring_trainer import ScoringTrainer
from lightning_byoc.inference.prediction.unbatch import answers

TRANSFER_HOOKS = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")


def defines(owner: Any, method: str) -> bool:
    """Whether a model or a data module, or its class, has a method of its own under that name."""
    cls = owner if isinstance(owner, type) else type(owner)
    base = LightningModule if issubclass(cls, LightningModule) else LightningDataModule
    is_patched = owner is not cls and method in vars(owner)
    return is_patched or getattr(cls, method, None) not in (getattr(base, method, None), None)


def call_step(step: Any, batch: Any, index: int = 0) -> Any:
    return step(batch, *[index] * is_param_in_hook_signature(step, "batch_idx", min_args=2))


class Scorer:
    def __init__(self, model: LightningModule, data: Any, config: Mapping[str, Any]) -> None:
        self.model = model.eval()
        self.trainer = ScoringTrainer(config, data)
        self.trainer.attach(model)
        self.precision = DoublePrecision() if config.get("precision", "").startswith("64") else Precision()
        # As in Lightning, a data module's hook takes the place of the model's.
        data = data if isinstance(data, LightningDataModule) else model
        self._hooks = [getattr(data if defines(data, it) else model, it) for it in TRANSFER_HOOKS]
        self.has_hooks = any(defines(owner, it) for owner in (model, data) for it in TRANSFER_HOOKS)

    def start(self) -> Exception | None:
        """Return the error of a hook that needs more of a Trainer, such as its loaders."""
        try:
            self.model.on_predict_model_eval()
            self.model.on_predict_start()
            self.model.on_predict_epoch_start()
        except Exception as error:
            return error
        return None

    def transfer(self, batch: Any) -> Any:
        before, transfer, after = self._hooks
        return after(transfer(before(batch, 0), self.model.device, 0), 0)

    @torch.no_grad()
    def answers(self, batch: Any, count: int, arguments: Mapping[str, Any] | None = None) -> list[Any]:
        """`arguments` has, for each parameter of `forward`, its key in a batch that holds more than those."""

        def step(batch: Any) -> Any:
            if arguments is None:
                return call_step(self.model.predict_step, batch)
            values = {name: _part(batch, key) for name, key in arguments.items()}
            return self.model(values.pop(""), **values) if "" in values else self.model(**values)

        with self.precision.forward_context():
            batch = self.transfer(batch)
            return answers(step(batch), count, batch, step)


def _part(batch: Any, key: Any) -> Any:
    return getattr(batch, key[1:]) if isinstance(batch, tuple) and isinstance(key, str) else batch[key]
