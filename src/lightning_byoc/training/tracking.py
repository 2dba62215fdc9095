"""Lightning's loggers for TensorBoard and MLflow. A job with no other logger gets TensorBoard's."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from lightning.pytorch.loggers import Logger, MLFlowLogger, TensorBoardLogger

from lightning_byoc.sagemaker.failure import JobError
from lightning_byoc.sagemaker.job import Job
from lightning_byoc.sagemaker.log_lines import say


class _PatientMLflow(MLFlowLogger):
    """A tracking server that goes away must not take the job with it."""

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        with _survived():
            super().log_metrics(metrics, step)

    def finalize(self, status: str = "success") -> None:
        with _survived():
            super().finalize(status)


def open_trackers(
    job: Job, hyperparameters: Mapping[str, str], mlflow_run: str | None, has_logger: bool
) -> list[Logger]:
    """Only rank 0's write anything. A resumed job passes the MLflow run that it had."""
    trackers: list[Logger] = []
    try:
        if job.tensorboard_dir or not (has_logger or job.mlflow_uri):
            folder = job.tensorboard_dir or job.output_data_dir / "tensorboard"
            trackers.append(TensorBoardLogger(folder, "", "", default_hp_metric=False))
        if job.mlflow_uri:
            trackers.append(_open_mlflow(job, hyperparameters, mlflow_run))
    except ModuleNotFoundError as error:
        raise JobError(f"tracking needs `pip install 'lightning-byoc[tracking]'`: {error}") from error
    return trackers


def has_mlflow(loggers: list[Logger]) -> bool:
    return any(isinstance(logger, MLFlowLogger) for logger in loggers)


def mlflow_run(trackers: list[Logger]) -> str | None:
    return next((tracker.run_id for tracker in trackers if isinstance(tracker, MLFlowLogger)), None)


def _open_mlflow(job: Job, hyperparameters: Mapping[str, str], run: str | None) -> Logger:
    from mlflow.exceptions import MlflowException

    # MLflow's own retries would hold every rank up for minutes at each epoch.
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "2")
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_TIMEOUT", "10")
    try:
        tracker = _PatientMLflow(job.mlflow_experiment, job.name, job.mlflow_uri, run_id=run)
        arguments: dict[str, Any] = {} if run else dict(hyperparameters)
        tracker.log_hyperparams(arguments)
    except MlflowException as error:
        raise JobError(f"MLFLOW_TRACKING_URI cannot be used: {error}") from error
    return tracker


@contextmanager
def _survived() -> Iterator[None]:
    from mlflow.exceptions import MlflowException

    try:
        yield
    except MlflowException as error:
        say(f"Warning: MLflow was not updated: {error}")
