"""`strategy=tensor-parallel`: the model splits itself, as it does under Lightning's ModelParallelStrategy."""

from dataclasses import dataclass
from functools import partial
from typing import Any

from pydantic import PositiveInt

from lightning_byoc.runtime.extension import Extension, MakeStrategy
from lightning_byoc.sagemaker.settings import Settings, read_fields


@dataclass(frozen=True)
class MeshOptions:
    # As in Lightning, the default is the number of processes on a host.
    tensor_parallel_size: PositiveInt | None = None


class TensorParallel(Extension):
    strategy = "tensor-parallel"
    title = "PyTorch tensor parallelism"

    def hyperparameters(self, settings: Settings) -> dict[str, Any]:
        # Under another strategy, the name is free for a recipe's own use.
        if settings.strategy != self.strategy and settings.lightning_command is None:
            return {}
        return {"tensor-parallel-size": read_fields(MeshOptions, settings.given).tensor_parallel_size}

    def strategy_class(self, settings: Settings, world: int) -> MakeStrategy | None:
        from lightning_byoc.extensions.tensor_parallel.strategy import TensorParallelStrategy

        return partial(TensorParallelStrategy, read_fields(MeshOptions, settings.given).tensor_parallel_size)


EXTENSION = TensorParallel
