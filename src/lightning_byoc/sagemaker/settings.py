"""The hyperparameters that belong to the container rather than to a recipe."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Literal, get_type_hints

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from lightning_byoc.contract.values import canonical, convert

Precision = Literal[
    "auto", "32-true", "64-true", "16-mixed", "bf16-mixed", "16-true", "bf16-true", "32", "64", "16", "bf16"
]


@dataclass(frozen=True)
class Settings:
    recipe: str = "autoencoder"
    model_class: str | None = None
    data_class: str | None = None
    task: Literal["fit", "test", "predict", "describe"] = "fit"
    strategy: Literal["ddp", "fsdp", "pipeline"] = "ddp"
    partitions: PositiveInt = 2
    microbatches: PositiveInt | None = None
    pipeline: Literal["simple", "interleaved"] = "simple"
    data_group: str | None = None
    data_workers: PositiveInt | None = None
    compile: bool = False
    compile_mode: Literal["default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs"] = (
        "default"
    )
    epochs: PositiveInt = 5
    max_steps: PositiveInt | Literal[-1] | None = None
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    processes_per_host: PositiveInt | None = None
    precision: Precision = "32-true"
    find_unused_parameters: bool = True
    collectives_in_steps: bool = False
    monitor: str = "val_loss"
    monitor_mode: Literal["min", "max"] = "min"
    early_stopping_patience: NonNegativeInt | None = None
    checkpoint_every_steps: PositiveInt | None = None
    checkpoint_every_seconds: PositiveFloat | None = None
    resume_from: str | None = None
    join_timeout: PositiveFloat = 900
    peer_timeout: PositiveFloat = 60
    stall_timeout: PositiveFloat = 1800

    @property
    def stages(self) -> int:
        """How many ranks it takes to hold one replica of the model."""
        return self.partitions if self.strategy == "pipeline" and self.task != "predict" else 1

    @classmethod
    def read(cls, hyperparameters: Mapping[str, str]) -> "Settings":
        """Convert the container's own keys and leave the others to the recipe."""
        declared = get_type_hints(cls, include_extras=True)
        return cls(
            **{
                field: convert(key, hyperparameters[key], declared[field])
                for key, field in SETTING_FIELDS.items()
                if key in hyperparameters
            }
        )


SETTING_FIELDS = {canonical(field): field for field in Settings.__annotations__}
