"""Load what a Writer has stored. This runs code, so it is only for what the job's own code wrote."""

import importlib
import io
import pickle
from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from lightning_byoc.sagemaker.known_secrets import with_secrets
from lightning_byoc.snapshot.baseline import Address, Baseline, readable


@dataclass(frozen=True)
class Surroundings:
    """What this process has in place of what the writer had."""

    device: torch.device | str = "cpu"
    # Turns a path of the writer's into this job's.
    moved: Callable[[str], str] = str
    module: Callable[[str], ModuleType] = importlib.import_module


class Reader(pickle.Unpickler):
    def __init__(self, tensors: list[Tensor], here: Surroundings, baseline: Baseline | None = None) -> None:
        self._file = io.BytesIO(tensors[0].numpy().data)
        super().__init__(self._file)
        self._tensors, self._here, self._baseline = tensors, here, baseline

    def load_at(self, start: int) -> Any:
        self._file.seek(start)
        return self.load()

    def find_class(self, module: str, name: str) -> Any:
        return reduce(getattr, name.split("."), self._here.module(module))

    def persistent_load(self, reference: Any) -> Any:
        match reference:
            case bytes():
                text = with_secrets(reference.decode(errors="surrogatepass"))
                return self._here.moved(text) if text[:1] == "/" else text
            case "object", address:
                return self._known(address)
            case "id", address:
                return id(getattr(self._baseline and self._baseline.find(address), "value", None))
            case "module", name:
                return self._here.module(name)
            case "tensor", number:
                return self._tensors[number]
            case "bytes", content, dtype, shape:
                flat = (
                    torch.frombuffer(bytearray(content), dtype=dtype)
                    if content
                    else torch.empty(0, dtype=dtype)
                )
                return flat.view(shape)
        return torch.device(self._here.device)

    def _known(self, address: Address) -> Any:
        if not (node := self._baseline and self._baseline.find(address)):
            raise LookupError(f"the restarted job has no {readable(address)}")
        return node.value
