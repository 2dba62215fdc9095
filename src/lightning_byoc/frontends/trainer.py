"""The Trainer arguments that follow from a recipe's hyperparameters."""

import sys
from typing import Any

from lightning import Callback
from lightning.pytorch.callbacks import TQDMProgressBar

from lightning_byoc.frontends.recipe import ResolvedRecipe
from lightning_byoc.runtime.device import choose_precision
from lightning_byoc.sagemaker.job import Job
from lightning_byoc.worker import Worker


def trainer_options(recipe: ResolvedRecipe, worker: Worker) -> dict[str, Any]:
    settings = recipe.settings
    return {
        "precision": choose_precision(settings.precision, worker.on_gpus),
        # As in Lightning, max-steps alone lifts the limit on epochs.
        "max_epochs": -1
        if (settings.max_steps or -1) > 0 and "epochs" not in settings.given
        else settings.epochs,
        "max_steps": settings.max_steps or -1,
        "default_root_dir": worker.job.output_data_dir,
        "enable_progress_bar": bool(progress_bar(worker.job)),
        # `attach` adds the job's own loggers and checkpoints.
        "logger": False,
        "enable_checkpointing": False,
        "enable_autolog_hparams": False,
        "num_sanity_val_steps": 0,
        "enable_model_summary": False,
        **recipe.trainer_arguments,
    }


def progress_bar(job: Job) -> list[Callback]:
    """A terminal gets one. In CloudWatch, a bar would bury the metric lines."""
    return [TQDMProgressBar(refresh_rate=10)] if job.on_laptop and sys.stdout.isatty() else []
