"""How an optional feature joins the core. The features themselves are in `extensions/`."""

from collections.abc import Callable
from typing import Any, NoReturn

from lightning_byoc.runtime.protocols import JobLoader, JobStrategy
from lightning_byoc.sagemaker.failure import JobError
from lightning_byoc.sagemaker.job import Job
from lightning_byoc.sagemaker.settings import Settings

# It takes the arguments of the DDP strategy that it replaces.
MakeStrategy = Callable[..., JobStrategy]


class Extension:
    """The supervisor calls these methods too, so they import torch only when a worker needs it."""

    # The value of the hyperparameter `strategy` that selects this extension, and its name in the log.
    strategy: str | None = None
    title = "PyTorch DDP"

    def hyperparameters(self, settings: Settings) -> dict[str, Any]:
        """The extension's own hyperparameters, with their values in this job."""
        return {}

    def defaults(self, job: Job) -> dict[str, str]:
        """Hyperparameters that follow from the SDK's `distribution` argument."""
        return {}

    def check_job(self, job: Job, settings: Settings, processes: int | None) -> None:
        """Raise JobError if the job cannot work. `processes` is None until the GPUs are counted."""

    def check_model(self, settings: Settings, model_class: type, batch_size: Any = None) -> None:
        """Raise JobError if the user's model cannot work."""

    def strategy_class(self, settings: Settings, world: int) -> MakeStrategy | None:
        """The strategy that takes the place of DDP."""
        return None

    def helper_work(self) -> Callable[[Any], NoReturn] | None:
        """What the worker of a host that does not train runs, for as long as the others do."""
        return None

    def adapt_loader(self, loader: JobLoader, made_in_epoch: int) -> None:
        """Change how a training loader gets its batches."""


def extensions_of(job: Job) -> tuple[Extension, ...]:
    return job.extensions


def strategy_extension(job: Job, settings: Settings) -> Extension:
    offered = {"ddp": Extension()} | {it.strategy: it for it in extensions_of(job) if it.strategy}
    if settings.strategy not in offered:
        raise JobError(
            f"hyperparameter 'strategy' cannot be {settings.strategy!r}. This installation has "
            f"{', '.join(offered)}. Every strategy but ddp needs its folder in lightning_byoc/extensions."
        )
    return offered[settings.strategy]
