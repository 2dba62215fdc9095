"""Attach the container to a Trainer, whoever built it."""

from typing import Any

from lightning import Trainer
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy

from lightning_byoc.checkpoints.fingerprint import Fingerprint
from lightning_byoc.compat.loops import allow_skipped_steps, install_loops
from lightning_byoc.compat.metrics import redirect_logging
from lightning_byoc.compat.patching import extend
from lightning_byoc.compat.trainer import callbacks_of, ddp_options, replace_strategy, wrap_run
from lightning_byoc.data.job_loaders import JobLoaders
from lightning_byoc.runtime.distributed import DistContext
from lightning_byoc.runtime.extension import strategy_extension
from lightning_byoc.sagemaker.failure import JobError
from lightning_byoc.training.metrics import MetricAggregator
from lightning_byoc.training.monitor_mode import Patience
from lightning_byoc.training.run import Run
from lightning_byoc.training.steps import JobSteps
from lightning_byoc.training.strategy import SampleWeightedDDP
from lightning_byoc.worker import Worker


def attach(
    trainer: Trainer, worker: Worker, ranks: DistContext, fingerprint: Fingerprint | None = None
) -> Run:
    """Make the Trainer share its data among the ranks, save checkpoints, resume, stop and report.

    It keeps its callbacks, loggers, plugins and DDP options. `fingerprint` describes the training
    run, so that another run's checkpoint is refused. Call this once, before `fit` or `test`.
    """
    _check(trainer, ranks)
    run = make_run(trainer, worker, ranks, fingerprint or Fingerprint())
    wrap_run(trainer, lambda _, ckpt_path: run.running(ckpt_path))
    return run


def make_run(trainer: Trainer, worker: Worker, ranks: DistContext, fingerprint: Fingerprint) -> Run:
    """The caller must surround each call of the Trainer with the result's `running`."""
    settings = worker.settings
    loaders = JobLoaders(trainer, worker.job, settings, ranks)
    metrics = MetricAggregator(trainer, ranks, loaders, settings.monitor)
    strategy: Any = trainer.strategy
    if ranks.is_one_device:
        extend(strategy, JobSteps, _settings=settings, _metrics=metrics)
    else:
        extension = strategy_extension(worker.job, settings)
        strategy_class = extension.strategy_class(settings, ranks.world) or SampleWeightedDDP
        strategy = strategy_class(settings, metrics, ddp_options(trainer.strategy))
        replace_strategy(trainer, strategy)
    run = Run(worker, strategy, metrics, fingerprint)

    install_loops(trainer, run)
    redirect_logging(trainer, metrics.training, metrics.evaluation)
    if ranks.acts_as_one_device:
        allow_skipped_steps(trainer)
    if (patience := settings.early_stopping_patience) is not None and settings.task == "fit":
        callbacks_of(trainer).append(Patience(settings.monitor, patience=patience))
    return run


def _check(trainer: Trainer, ranks: DistContext) -> None:
    if isinstance(trainer.strategy, SampleWeightedDDP):
        raise JobError("this Trainer is attached already.")
    if type(trainer.strategy) not in (DDPStrategy, SingleDeviceStrategy):
        raise JobError(
            f"the Trainer's {type(trainer.strategy).__name__} cannot be used. Use DDPStrategy, and choose "
            "how to split the model with the hyperparameter 'strategy'."
        )
    if (trainer.num_nodes, trainer.num_devices) != (ranks.cluster.num_nodes, ranks.per_host):
        raise JobError(
            f"the Trainer has num_nodes={trainer.num_nodes} and devices={trainer.num_devices}, but the job "
            f"runs on {ranks.cluster.num_nodes} host(s) x {ranks.per_host} process(es)."
        )
