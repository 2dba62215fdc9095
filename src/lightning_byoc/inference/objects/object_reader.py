"""Load what an ObjectWriter has stored. This runs code, as importing the model's own files would."""

import copy
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from lightning_byoc.inference.objects.left_out import LeftOut
from lightning_byoc.inference.objects.model_code import ModelCode
from lightning_byoc.runtime.protocols import StateDict
from lightning_byoc.snapshot.reader import Reader, Surroundings


class ObjectReader(Reader):
    def __init__(
        self,
        tensors: list[Tensor],
        code: ModelCode,
        weights: StateDict | None,
        device: torch.device | str,
        locate: Callable[[str, str, bool], str],
        records: Mapping[int, Any],
    ) -> None:
        """Without `weights`, the model has only its shape. `records` fill the places of those left out."""
        super().__init__(tensors, Surroundings(device, module=code.module))
        self._code, self._weights, self._locate = code, weights, locate
        self._records = {number: copy.copy(it) if type(it) is list else it for number, it in records.items()}

    def persistent_load(self, reference: Any) -> Any:
        match reference:
            case (b"code",):
                return self._code
            case b"value", value, *_:
                return value
            case b"id", module:
                return id(module)
            case b"text", text:
                return _decoded(text)
            case b"lost", number:
                return self._records.get(number)
            case b"path", name, text, is_jobs:
                return self._locate(_decoded(name), _decoded(text), is_jobs)
            case b"module", name:
                return self._code.module(_decoded(name))
            case b"left out", number, name, empty:
                return self._records.setdefault(number, LeftOut(_decoded(name)) if empty is None else empty)
            case b"weight", name, dtype, shape:
                if self._weights is None:
                    return torch.empty(shape, dtype=dtype, device="meta")
                # The file holds a pruned or parametrized weight under its plain name, which is loaded later.
                found = self._weights.get(_decoded(name))
                return torch.zeros(shape, dtype=dtype) if found is None else found
        return super().persistent_load(reference)


def _decoded(text: bytes) -> str:
    return text.decode(errors="surrogatepass")
