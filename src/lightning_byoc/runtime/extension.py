"""How an optional feature joins the core. The features themselves are in `extensions/`."""

from functools import cache
from typing import TYPE_CHECKING, Any

from lightning_byoc.sagemaker.failure import JobError
from lightning_byoc.sagemaker.job import Job
from lightning_byoc.sagemaker.settings import Settings
from lightning_byoc.worker import Work

if TYPE_CHECKING:
    from lightning_byoc.data.loaders import Loader
    from lightning_byoc.training.strategy import SampleWeightedDDP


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

    def strategy_class(self, settings: Settings, world: int) -> "type[SampleWeightedDDP] | None":
        """The strategy that takes the place of DDP."""
        return None

    def helper_work(self, job: Job) -> Work | None:
        """What this host runs for as long as the others train, if it does not train itself."""
        return None

    def adapt_loader(self, loader: "Loader", made_in_epoch: int) -> None:
        """Change how a training loader gets its batches."""


@cache
def installed() -> list[Extension]:
    try:
        from lightning_byoc.extensions import EXTENSIONS
    except ImportError:  # a fork may delete the folder
        return []
    return EXTENSIONS


def for_strategy(settings: Settings) -> Extension:
    offered = {"ddp": Extension()} | {it.strategy: it for it in installed() if it.strategy}
    if settings.strategy not in offered:
        raise JobError(
            f"hyperparameter 'strategy' cannot be {settings.strategy!r}. This installation has "
            f"{', '.join(offered)}. Every strategy but ddp needs its folder in lightning_byoc/extensions."
        )
    return offered[settings.strategy]
