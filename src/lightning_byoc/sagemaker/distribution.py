"""The SDK's `distribution` argument only adds flags to the hyperparameters. The image must act on them."""

from typing import Any

from pydantic import PositiveInt

from lightning_byoc.contract.job import Job
from lightning_byoc.contract.settings import Settings
from lightning_byoc.contract.values import as_text, convert

_FLAGS = {
    "sagemaker-torch-distributed-enabled": "torch_distributed",
    "sagemaker-pytorch-ddp-enabled": "pytorchddp",
    "sagemaker-distributed-dataparallel-enabled": "smdistributed.dataparallel (or pytorchddp)",
    "sagemaker-mpi-enabled": "mpi",
}
_MPI_PROCESSES = "sagemaker-mpi-num-of-processes-per-host"
# The settings of SageMaker's retired model-parallel library that mean the same here, with its defaults.
_MODEL_PARALLEL = {"partitions": 1, "microbatches": 1, "pipeline": "interleaved"}


def model_parallel_defaults(job: Job) -> dict[str, str]:
    """The hyperparameters that `mp_parameters` stands for."""
    asked = _model_parallel(job)
    if "partitions" not in asked:
        return {}
    if asked.get("pipeline") == "_only_forward":
        del asked["pipeline"]
    return {"strategy": "pipeline"} | {
        key: as_text(asked.get(key, it)) for key, it in _MODEL_PARALLEL.items()
    }


def distribution_notes(job: Job, settings: Settings) -> list[str]:
    """Log lines that say what became of the SDK's flags."""
    kind = {"ddp": "PyTorch DDP", "fsdp": "PyTorch FSDP2", "pipeline": "a PyTorch pipeline"}[
        settings.strategy
    ]
    notes = [f"The {name} distribution runs as {kind}." for name in _requested(job)]
    if asked := _model_parallel(job):
        notes.append(f"The smdistributed.modelparallel distribution runs as {kind}.")
    taken = model_parallel_defaults(job)
    return notes + [
        f"mp_parameters: {key}={value} has no equivalent here, and is passed over."
        for key, value in asked.items()
        if taken.get(key) != as_text(value)
    ]


def _model_parallel(job: Job) -> dict[str, Any]:
    return dict(convert("mp_parameters", job.platform.get("mp-parameters", "{}"), dict[str, Any]))


def _requested(job: Job) -> list[str]:
    return [name for key, name in _FLAGS.items() if convert(key, job.platform.get(key, "false"), bool)]


def mpi_processes_per_host(job: Job) -> int | None:
    if "mpi" not in _requested(job) or _MPI_PROCESSES not in job.platform:
        return None
    return int(convert(_MPI_PROCESSES, job.platform[_MPI_PROCESSES], PositiveInt))
