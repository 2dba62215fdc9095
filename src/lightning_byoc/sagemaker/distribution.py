"""The SDK's `distribution` argument only adds flags to the hyperparameters. The image must act on them."""

from collections.abc import Mapping
from typing import Any

from pydantic import PositiveInt

from lightning_byoc.sagemaker.job import Job
from lightning_byoc.sagemaker.values import as_text, convert

_FLAGS = {
    "sagemaker-torch-distributed-enabled": "torch_distributed",
    "sagemaker-pytorch-ddp-enabled": "pytorchddp",
    "sagemaker-distributed-dataparallel-enabled": "smdistributed.dataparallel (or pytorchddp)",
    "sagemaker-mpi-enabled": "mpi",
}
_MPI_PROCESSES = "sagemaker-mpi-num-of-processes-per-host"


def distribution_notes(job: Job, strategy: str, taken: Mapping[str, str]) -> list[str]:
    """Log lines that say what became of the SDK's flags. `taken` holds the mp_parameters that apply."""
    notes = [f"The {name} distribution runs as {strategy}." for name in _requested(job)]
    if asked := mp_parameters(job):
        notes.append(f"The smdistributed.modelparallel distribution runs as {strategy}.")
    return notes + [
        f"mp_parameters: {key}={value} has no equivalent here, and is passed over."
        for key, value in asked.items()
        if taken.get(key) != as_text(value)
    ]


def mp_parameters(job: Job) -> dict[str, Any]:
    """The settings of SageMaker's retired model-parallel library."""
    return dict(convert("mp_parameters", job.platform.get("mp-parameters", "{}"), dict[str, Any]))


def _requested(job: Job) -> list[str]:
    return [name for key, name in _FLAGS.items() if convert(key, job.platform.get(key, "false"), bool)]


def mpi_processes_per_host(job: Job) -> int | None:
    if "mpi" not in _requested(job) or _MPI_PROCESSES not in job.platform:
        return None
    return int(convert(_MPI_PROCESSES, job.platform[_MPI_PROCESSES], PositiveInt))
