"""`strategy=fsdp`: every rank holds a slice of each weight."""

from lightning_byoc.runtime.extension import Extension, MakeStrategy
from lightning_byoc.sagemaker.settings import Settings


class FSDP(Extension):
    strategy = "fsdp"
    title = "PyTorch FSDP2"

    def strategy_class(self, settings: Settings, world: int) -> MakeStrategy | None:
        from lightning_byoc.extensions.fsdp.strategy import FSDP2Strategy

        # One rank has nothing to share, and NCCL's average over one rank corrupts gradients (nccl#1950).
        return FSDP2Strategy if world > 1 else None


EXTENSION = FSDP
