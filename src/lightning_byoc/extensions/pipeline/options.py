"""The pipeline's own hyperparameters."""

from dataclasses import dataclass, replace
from typing import Literal

from pydantic import PositiveInt

from lightning_byoc.sagemaker.failure import JobError
from lightning_byoc.sagemaker.settings import Settings, read_fields


@dataclass(frozen=True)
class PipelineOptions:
    partitions: PositiveInt = 2
    microbatches: PositiveInt | None = None
    pipeline: Literal["simple", "interleaved"] = "simple"

    @classmethod
    def in_effect(cls, settings: Settings) -> "PipelineOptions":
        """A job that runs no pipeline has one partition."""
        options = read_fields(cls, settings.given)
        runs = settings.strategy == "pipeline" and settings.task != "predict"
        return options if runs else replace(options, partitions=1)

    def check_batch_size(self, batch_size: int) -> None:
        if (count := self.microbatches) and (remainder := batch_size % count):
            sizes = " or ".join(str(n) for n in (batch_size - remainder, batch_size - remainder + count) if n)
            divisors = [n for n in range(1, min(batch_size, 1024) + 1) if not batch_size % n]
            raise JobError(
                f"microbatches is {count}, which does not divide the batch size of {batch_size}. "
                f"Use a batch size of {sizes}, or microbatches of {divisors}."
            )
