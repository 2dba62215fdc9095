"""From a request's body to one answer for each of its records."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from lightning import LightningModule
from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature
from torch import Tensor

from lightning_byoc.contract.bodies import CSV, JSON, JSON_LINES, instances
from lightning_byoc.data.portion import batch_size
from lightning_byoc.training.records import Splitter


class Refusal(Exception):
    def __init__(self, status: int, cause: str) -> None:
        self.status, self.cause = status, cause[:1000].encode(errors="replace").decode()


class Answerer:
    def __init__(self, model: LightningModule) -> None:
        self._model = model.to("cuda" if torch.cuda.is_available() else "cpu")
        self._split = Splitter()
        self._decode = getattr(model, "decode_request", lambda *_: None)
        takes_index = is_param_in_hook_signature(model.predict_step, "batch_idx", min_args=2)
        self._step_arguments = (0,) if takes_index else ()
        # Whole numbers are token ids to a model with an embedding, and measurements to any other.
        self._takes_ids = any(
            isinstance(part, torch.nn.Embedding | torch.nn.EmbeddingBag) for part in model.modules()
        )

    @torch.inference_mode()
    def answer(self, body: bytes, content_type: str) -> list[Any]:
        run: Callable[[], Any]
        with _blaming_the_request(f"the {content_type} body cannot be read"):
            if (batch := self._decode(body, content_type)) is not None:
                count, batch = batch_size(batch), self._transfer(batch)
                run = partial(self._model.predict_step, batch, *self._step_arguments)
            elif records := instances(body, content_type):
                run, count = self._forward(records, content_type), len(records)
            else:
                known = f"{JSON}, {JSON_LINES} or {CSV}"
                raise Refusal(
                    415, f"this model does not take the content type '{content_type}'. Send {known}."
                )
        with _blaming_the_request("the model cannot take this input"):
            output = run()
        return self._split(output, count)

    def is_healthy(self) -> bool:
        """An error in a CUDA kernel, such as an unknown token id, lasts until the process ends."""
        try:
            if self._model.device.type == "cuda":
                torch.cuda.current_stream().query()
        except RuntimeError:
            return False
        return True

    def _transfer(self, batch: Any) -> Any:
        model = self._model
        batch = model.transfer_batch_to_device(model.on_before_batch_transfer(batch, 0), model.device, 0)
        return model.on_after_batch_transfer(batch, 0)

    def _forward(self, records: list[Any], content_type: str) -> Callable[[], Any]:
        """An instance is a tensor as nested lists, or an object with one for each argument of `forward`."""
        if content_type == CSV:
            records = [
                [int(cell) if cell.strip().isdecimal() else float(cell) for cell in row] for row in records
            ]
        if isinstance(records[0], dict):
            columns = {name: self._tensor([record[name] for record in records]) for name in records[0]}
            return partial(self._model, **columns)
        return partial(self._model, self._tensor(records))

    def _tensor(self, values: list[Any]) -> Tensor:
        array = np.array(values)
        if array.dtype.kind not in "bif" or not np.isfinite(array).all():
            raise ValueError("every instance must be finite numbers, in lists of one shape.")
        keeps_type = array.dtype.kind == "b" or (array.dtype.kind == "i" and self._takes_ids)
        tensor = torch.from_numpy(array).to(self._model.device)
        return tensor if keeps_type else tensor.to(self._model.dtype)


@contextmanager
def _blaming_the_request(what: str) -> Iterator[None]:
    try:
        yield
    except (Refusal, torch.OutOfMemoryError):
        raise
    except Exception as error:
        cause = str(error) if isinstance(error, ValueError) else f"{type(error).__name__}: {error}"
        raise Refusal(400, f"{what}: {cause}") from error
