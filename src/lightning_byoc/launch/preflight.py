"""The mistakes that can be found before a worker starts. `byoc submit` looks for some of them too."""

import os
import shutil
import tempfile
from dataclasses import replace
from pathlib import Path

from lightning_byoc.contract.failure import JobError
from lightning_byoc.contract.job import Job
from lightning_byoc.contract.scoring import MODEL_CHANNEL, SCORING_TASKS, scored_channel
from lightning_byoc.contract.settings import Settings
from lightning_byoc.contract.sync import IGNORED


def with_writable_outputs(job: Job, scratch: Path) -> Job:
    checkpoints = job.checkpoint_dir
    root_is_locked = job.root.exists() and not os.access(job.root, os.W_OK)
    if root_is_locked and checkpoints.parent == job.root and not checkpoints.exists():
        # Nobody asked for checkpoints, and a container that is not root cannot make their folder.
        job = replace(job, checkpoint_dir=scratch / "checkpoints")
    for folder in (job.model_dir, job.data_dir, job.checkpoint_dir):
        try:
            folder.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryFile(dir=folder, buffering=0, suffix=IGNORED) as probe:
                probe.write(b"0")
        except OSError as error:
            raise JobError(f"cannot write to {folder}: {error.strerror}.") from error
    return job


def check_channels(job: Job, settings: Settings) -> None:
    if settings.resume_from and job.cluster.trains and settings.resume_from not in job.channels:
        raise JobError(
            f"resume-from is '{settings.resume_from}', but this job's channels are {sorted(job.channels)}."
        )
    sharded = sorted(name for name, channel in job.channels.items() if channel.sharded)
    if settings.task in SCORING_TASKS:
        scored_channel(job, settings.task)
        if MODEL_CHANNEL in sharded:
            raise JobError(f"channel '{MODEL_CHANNEL}' is ShardedByS3Key, but every host needs all of it.")
        if settings.data_group:
            raise JobError(f"data-group feeds training, and task is '{settings.task}'.")
    if settings.data_group and "train" in sharded:
        raise JobError(
            "channel 'train' is ShardedByS3Key, but with a data-group any data host may be asked for any "
            "sample. Make it FullyReplicated, with FastFile mode if it is large."
        )


def check_files(job: Job, settings: Settings) -> None:
    scoring = settings.task in SCORING_TASKS
    name = scored_channel(job, settings.task) if scoring else "train"
    if not (channel := job.channels.get(name or "")) or not channel.is_empty:
        return
    if scoring and not channel.sharded:
        raise JobError(f"there is nothing to score: channel '{name}' is empty.")
    if channel.sharded and not scoring:
        raise JobError(
            f"{job.cluster.current_host} has no samples: channel 'train' is ShardedByS3Key, and sharding "
            f"gives each host whole files. Upload at least {len(job.cluster.training_hosts)} files."
        )


def check_ranks(job: Job, settings: Settings, processes: int) -> None:
    hosts, stages = len(job.cluster.training_hosts), settings.stages
    if remainder := (ranks := hosts * processes) % stages:
        counts = " or ".join(str(count) for count in (ranks - remainder, ranks - remainder + stages) if count)
        divisors = [count for count in range(1, ranks + 1) if not ranks % count]
        raise JobError(
            f"partitions is {stages}, which does not divide {ranks} rank(s): {hosts} host(s) x {processes} "
            f"process(es). Use {counts} ranks, or partitions of {divisors}."
        )
    if processes % stages and any(channel.sharded for channel in job.channels.values()):
        raise JobError(
            f"a pipeline's {stages} partitions need the same batch, so with a ShardedByS3Key channel they "
            f"must be on one host, and a host runs {processes} process(es). Use FullyReplicated."
        )


def check_compiler(settings: Settings) -> None:
    if settings.compile and settings.task == "fit" and not shutil.which(os.environ.get("CXX", "g++")):
        raise JobError(
            "compile=true needs a C++ compiler and Python's headers, and g++ is missing. Build the image "
            'with --build-arg APT_PACKAGES="g++ python3-dev".'
        )
