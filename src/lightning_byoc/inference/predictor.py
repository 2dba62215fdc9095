"""From a request's body to one answer for each of its records."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from lightning import LightningModule
from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature
from torch import Tensor

from lightning_byoc.inference.unbatch import answers, batch_size
from lightning_byoc.runtime import device
from lightning_byoc.sagemaker.bodies import CSV, JSON, JSON_LINES, NPY, numeric_instances, read_array


class RequestError(Exception):
    def __init__(self, status: int, cause: str) -> None:
        self.status, self.cause = status, cause[:1000].encode(errors="replace").decode()


class Predictor:
    def __init__(self, model: LightningModule) -> None:
        self._model = model.to(device.serving_device())
        self._decode = getattr(model, "decode_request", lambda *_: None)
        takes_index = is_param_in_hook_signature(model.predict_step, "batch_idx", min_args=2)
        self._step_arguments = (0,) if takes_index else ()
        # Whole numbers are token ids to a model with an embedding, and measurements to any other.
        embeddings = (torch.nn.Embedding, torch.nn.EmbeddingBag)
        self._takes_ids = any(isinstance(part, embeddings) for part in model.modules())

    @torch.inference_mode()
    def answer(self, body: bytes, content_type: str) -> list[Any]:
        step: Callable[[Any], Any]
        with _blaming_the_request(f"the {content_type} body cannot be read"):
            if (batch := self._decode(body, content_type)) is not None:
                count, batch, step = batch_size(batch), self._transfer(batch), self._predict_step
            elif content_type == NPY:
                count, batch, step = len(array := read_array(body)), self._tensor(array), self._forward
            elif records := numeric_instances(body, content_type):
                count, batch, step = len(records), self._stacked(records, content_type), self._forward
            else:
                known = f"{JSON}, {JSON_LINES}, {CSV} or {NPY}"
                raise RequestError(
                    415, f"this model does not take the content type '{content_type}'. Send {known}."
                )
        step = _blaming_the_request("the model cannot take this input")(step)
        return answers(step(batch), count, batch, step)

    def _transfer(self, batch: Any) -> Any:
        model = self._model
        batch = model.transfer_batch_to_device(model.on_before_batch_transfer(batch, 0), model.device, 0)
        return model.on_after_batch_transfer(batch, 0)

    def _predict_step(self, batch: Any) -> Any:
        return self._model.predict_step(batch, *self._step_arguments)

    def _forward(self, batch: Tensor | dict[str, Tensor]) -> Any:
        return self._model(**batch) if isinstance(batch, dict) else self._model(batch)

    def _stacked(self, records: list[Any], content_type: str) -> Tensor | dict[str, Tensor]:
        """An instance is a tensor as nested lists, or an object with one for each argument of `forward`."""
        if content_type == CSV:
            records = [
                [int(cell) if cell.strip().removeprefix("-").isdecimal() else float(cell) for cell in row]
                for row in records
            ]
        if isinstance(records[0], dict):
            if any(record.keys() != records[0].keys() for record in records):
                raise ValueError("every instance must have the same keys.")
            return {name: self._tensor([record[name] for record in records]) for name in records[0]}
        return self._tensor(records)

    def _tensor(self, values: Any) -> Tensor:
        array = np.array(values)
        if array.dtype.kind not in "biuf" or not np.isfinite(array).all():
            raise ValueError("every instance must be finite numbers, in lists of one shape.")
        keeps_type = array.dtype.kind == "b" or (array.dtype.kind in "iu" and self._takes_ids)
        # An npy file may have any width and byte order.
        usual = {"b": np.bool_, "f": np.float64}.get(array.dtype.kind, np.int64)
        tensor = torch.from_numpy(array.astype(usual, order="C", copy=False)).to(self._model.device)
        return tensor if keeps_type else tensor.to(self._model.dtype)


@contextmanager
def _blaming_the_request(what: str) -> Iterator[None]:
    try:
        yield
    except (RequestError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        cause = str(error) if isinstance(error, ValueError) else f"{type(error).__name__}: {error}"
        raise RequestError(400, f"{what}: {cause}") from error
