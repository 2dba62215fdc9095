"""What `task=test` and `task=predict` read and write."""

from pathlib import Path

from lightning_byoc.sagemaker.failure import JobError
from lightning_byoc.sagemaker.job import SOURCE_CHANNEL, Job

MODEL_CHANNEL = "model"
SCORING_TASKS = ("test", "predict")


def scored_channel(job: Job, task: str) -> str | None:
    """The channel named after the task; failing that `test`, `train`, or the only other one."""
    if MODEL_CHANNEL not in job.channels:
        raise JobError(
            f"task={task} needs a channel named '{MODEL_CHANNEL}', with model.tar.gz or its files. "
            f"This job has {sorted(job.channels)}."
        )
    others = sorted(job.channels.keys() - {MODEL_CHANNEL, SOURCE_CHANNEL})
    if named := next((name for name in (task, "test", "train") if name in others), None):
        return named
    if len(others) > 1:
        raise JobError(f"task={task} cannot choose among the channels {others}. Name one '{task}'.")
    return others[0] if others else None


def predictions_file(job: Job, complete: bool = True) -> Path:
    """It gets its final name only once every worker of the host has finished."""
    name = f"predictions-{job.cluster.current_host}.jsonl"
    return job.output_data_dir / (name if complete else f"{name}.partial")
