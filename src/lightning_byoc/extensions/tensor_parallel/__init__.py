"""`strategy=tensor-parallel`: the model splits itself, as it does under Lightning's ModelParallelStrategy."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from pydantic import PositiveInt

from lightning_byoc.runtime.extension import Extension
from lightning_byoc.sagemaker.settings import Settings, read_fields

if TYPE_CHECKING:
    from lightning_byoc.training.strategy import SampleWeightedDDP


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

    def strategy_class(self, settings: Settings, world: int) -> "type[SampleWeightedDDP] | None":
        from lightning_byoc.extensions.tensor_parallel.strategy import TensorParallelStrategy

        return TensorParallelStrategy
